"""The preprocessing that lives inside a model: its settings, and the list of steps that they stand for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.building import keeps_arguments
from hsinet.errors import InputError, one_of, whole
from hsinet.formats.bands import Bands
from hsinet.idle import IdleRule
from hsinet.preprocessing.step import (
    Average,
    BandChoice,
    Layout,
    Learnt,
    PrincipalComponents,
    Ranges,
    Standardise,
    Step,
    WhitenedSpectra,
)
from hsinet.preprocessing.treatments import EMSC, MSC, SNV, BesideSNV, Detrend, SavitzkyGolay

_SCATTER: dict[str, type[Step]] = {"snv": SNV, "msc": MSC, "emsc": EMSC, "both": BesideSNV}
WHITENED_COMPONENTS = 96


class Preprocess(nn.Module):
    """A model's preprocessing: band choice, scatter correction, derivatives, standardising, principal components.

    ``steps`` treat the spectra for every model, in :meth:`transform`. Closed-form models then standardise within
    their solvers; networks go on through ``standardise`` and ``projections``, in :meth:`forward`. Whatever the
    steps learn becomes this module's buffers.

    Args:
        keep, drop: Ranges in nm, ends included, such as ``[[1100, 1350], [1450, 2400]]``.
        scatter: None, ``snv``, ``msc`` or ``emsc``. For networks, ``both`` puts the SNV beside the spectrum.
        derivative: None for no Savitzky-Golay filter, 0 to smooth only.
        window: An odd count of bands, or a share of each stretch such as 0.03; None is 0.02. A share takes 5
            bands at least, and leaves a stretch shorter than 20 bands as it is.
        scale: Divide each band by its standard deviation in the training rows.
        components: For networks: go on with so many principal components, if there are more bands than that.
        detrend: The degree of a polynomial baseline to subtract, after scatter correction.
        max_bands: For networks: average neighbours, after the filter, down to about so many bands in a tissue.

    >>> preprocess = Preprocess(keep=[1000, 1200], scatter="snv")
    >>> preprocess.bind(Bands.of([1000, 1100, 1200, 1300]))
    >>> preprocess.transform(torch.tensor([[1.0, 3, 5, 9]]))
    tensor([[[-1.,  0.,  1.]]])
    """

    idle_rules = (
        IdleRule(
            "preprocess.window preprocess.order",
            lambda use: use["preprocess.derivative"] is None,
            "without a Savitzky-Golay filter. Add preprocess.derivative=1, or 0 to smooth only.",
        ),
        IdleRule(
            "preprocess.components",
            lambda use: use.closed_form,
            "except on networks. Use model=mlp, or model.components for PLS.",
            unless="preprocess.components=null",
        ),
        IdleRule(
            "preprocess.max_bands",
            lambda use: use.closed_form,
            "except on networks, such as model=mlp.",
            unless="preprocess.max_bands=null",
        ),
    )

    @keeps_arguments
    def __init__(
        self,
        keep: Ranges = (),
        drop: Ranges = (),
        scatter: str | None = None,
        derivative: int | None = None,
        window: float | None = 11,
        order: int = 2,
        scale: bool = True,
        components: int | None = None,
        detrend: int | None = None,
        max_bands: int | None = None,
    ) -> None:
        super().__init__()
        self.band_choice = BandChoice(keep, drop)
        one_of("preprocess.scatter", scatter, (None, *_SCATTER))
        self.scale = one_of("preprocess.scale", scale, (True, False))
        self.components = None if components is None else whole("preprocess.components", components)
        order = whole("preprocess.order", order, least=0, most=8)
        derivative = None if derivative is None else whole("preprocess.derivative", derivative, 0, order)
        share = window if isinstance(window, float) and 0 < window < 1 else 0.02
        window = None if window in (None, share) else whole("preprocess.window", window, order + 1, 2001)
        if window is not None and window % 2 == 0:
            raise InputError(f"preprocess.window must be odd, not {window}.")

        self.steps: list[Step] = [self.band_choice]
        if scatter is not None:
            self.steps.append(_SCATTER[scatter]())
        if detrend is not None:
            self.steps.append(Detrend(whole("preprocess.detrend", detrend, least=0, most=6)))
        if derivative is not None:
            self.steps.append(SavitzkyGolay(window, order, derivative, share))
        if max_bands is not None:
            self.steps.append(Average(whole("preprocess.max_bands", max_bands)))
        given = {"components": components, "max_bands": max_bands, "scatter=both": scatter == "both"}
        self.for_networks = [name for name in given if given[name]]
        self.has_two_views = scatter == "both"
        self.standardise = Standardise(self.scale)

    @property
    def linear(self) -> bool:
        """Whether :meth:`transform` is linear in the spectra."""
        return all(step.linear for step in self.steps)

    @property
    def per_member(self) -> bool:
        """Whether a step of :meth:`transform` learns, and so gives each member spectra of its own."""
        return any(type(step).fit is not Step.fit for step in self.steps)

    @property
    def inherits_whitened_spectra(self) -> bool:
        """Whether it comes from a saved network that was trained on whitened spectra."""
        return False

    def bind(self, bands: Bands, whitened: bool = False, in_order: bool = False) -> None:
        """Work out which input ``columns`` are read, their ``bands``, and the output's ``width``.

        A network that asks for ``whitened`` principal components gets them even if ``components`` is None.
        If it needs the bands ``in_order``, it gets the spectra that those components add up to.
        """
        layout = Layout(bands, list(bands.tissues.values()))
        for step in self.steps:
            layout = step.bind(layout)
        self.columns = self.band_choice.columns
        self.bands, self.tissues, self.stretches = bands[self.columns], layout.tissues, layout.stretches
        self.treated_wavelengths = layout.bands.wavelengths
        self.treated_width = treated = len(layout.bands)
        self.width = min(self.components or (WHITENED_COMPONENTS if whitened else treated), treated)
        self.projections: list[Step] = (
            [PrincipalComponents(self.width, whitened)] if whitened or self.width < treated else []
        )
        if whitened and in_order:
            self.projections, self.width = [WhitenedSpectra(self.width)], treated

    def fit_transform(self, x: Tensor, train: Tensor) -> Tensor:
        """Fit ``steps`` to each member's rows, marked in ``train`` (members, rows), and return :meth:`transform`."""
        x = x[None]
        for step in self.steps:
            x = step.transform(x, self._remember(step.fit(x, train)))
        return x

    def fit(self, x: Tensor, train: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Fit every step. The output for ``x`` is ``(values - mean) * gain`` of the three that are returned.

        ``values`` is (1 or members, rows, width), so that members need no copies of their own if they can share.
        """
        treated = self.fit_transform(x, train)
        scaling = self._remember(self.standardise.fit(treated, train))
        if not self.projections:
            return treated, scaling["mean"], scaling["gain"]
        scores = self._fit_projections(treated, scaling, train)
        return scores, torch.zeros_like(scores[:, 0]), torch.ones_like(scores[:, 0])

    def transform(self, x: Tensor) -> Tensor:
        """Raw spectra (rows, bands) to treated ones (1, rows, bands), or (members, rows, bands) if ``per_member``."""
        return self._through(self.steps, x[None])

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """Raw spectra (rows, bands) to a network's input (members, rows, width)."""
        return self.network_inputs(self.transform(x), dtype)

    def network_inputs(self, treated: Tensor, dtype: torch.dtype) -> Tensor:
        """The rest of :meth:`forward`, after :meth:`transform`."""
        return self._through([self.standardise, *self.projections], treated.to(dtype))

    def ridge_views(self, x: Tensor, treated: Tensor) -> list[Tensor]:
        """What a ridge regression beside a network sees of raw spectra and of their :meth:`transform`.

        That is the treated spectra. Two views count separately, and the kept bands as measured are a third.
        """
        if not self.has_two_views:
            return [treated]
        measured = self._through(self.steps[: self.steps.index(self.band_choice) + 1], x[None])
        return [measured, *treated.chunk(2, -1)]

    def for_member(self, x: Tensor, member: int) -> Tensor:
        """:meth:`forward` for one member alone, (rows, width)."""
        steps = [*self.steps, self.standardise, *self.projections]
        return self._through(steps, x[None], slice(member, member + 1))[0]

    def _through(self, steps: list[Step], x: Tensor, members: slice = slice(None)) -> Tensor:
        learnt = {name: tensor[members] for name, tensor in self.named_buffers()}
        for step in steps:
            x = step.transform(x, learnt)
        return x

    def _fit_projections(self, treated: Tensor, scaling: Learnt, train: Tensor) -> Tensor:
        """One member at a time, to save memory; and each training set once, since a sweep's trials share folds."""
        sets = train.unique(dim=0, return_inverse=True)[1].tolist()
        fits = {}
        for member in map(sets.index, set(sets)):
            one = slice(member, member + 1)
            learnt = {name: tensor[one] for name, tensor in scaling.items()}
            z = self.standardise.transform(treated.expand(len(train), -1, -1)[one], learnt)
            for step in self.projections:
                learnt |= step.fit(z, train[one])
                z = step.transform(z, learnt)
            fits[sets[member]] = (
                z.float(),
                {name: learnt[name].float() for name in learnt if name not in scaling},
            )
        scores, states = zip(*(fits[rows] for rows in sets), strict=True)
        self._remember({name: torch.cat([state[name] for state in states]) for name in states[0]})
        return torch.cat(scores)

    def _remember(self, learnt: Learnt) -> Learnt:
        for name, tensor in learnt.items():
            self.register_buffer(name, tensor)
        return learnt


GRID = "grid"


@dataclass
class Regrid(Step):
    """Spectra on other bands. What is interpolated is a spectrum's difference from the mean on those bands.

    So detail that coarse spectra lack comes from the mean, and beyond their ends the difference stays level.
    """

    sources: np.ndarray  # (2, bands) the given columns below and above each band
    weights: np.ndarray  # (2, bands)
    offset: np.ndarray  # (bands,)

    @classmethod
    def of(cls, given: Bands, grid: np.ndarray) -> "Regrid":
        """``grid`` (3, bands) has each band's wavelength, its tissue's number in ``given``, and its mean."""
        (wavelengths, tissues, mean), parts = grid, list(given.tissues.values())
        places, expected = np.zeros(len(mean)), np.zeros(len(given))
        for number in np.unique(tissues):
            part, own = parts[int(number)], tissues == number
            nm = given.wavelengths[part]
            places[own] = np.interp(wavelengths[own], nm, np.arange(part.start, part.stop))
            expected[part] = np.interp(nm, wavelengths[own], mean[own])
        sources = np.stack([np.floor(places), np.ceil(places)]).astype(int)
        weights = np.stack([1 - places % 1, places % 1])
        return cls(sources, weights, mean - (expected[sources] * weights).sum(0))

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        near = x[..., torch.as_tensor(self.sources, device=x.device)]
        return (near * x.new_tensor(self.weights)).sum(-2) + x.new_tensor(self.offset)


class Inherited(Preprocess):
    """Preprocessing that learns nothing: a network's weights suit only the scales and axes that they were trained on.

    Args:
        like: A preprocessing with the same settings.
        learnt: The saved one's buffers, and ``grid`` (1, 3, bands) for :class:`Regrid`.
    """

    def __init__(self, like: Preprocess, learnt: Mapping[str, Tensor]) -> None:
        super().__init__(**vars(like)["arguments"])
        self.learnt, self.own_steps = dict(learnt), self.steps

    @property
    def inherits_whitened_spectra(self) -> bool:
        return "axis_gains" in self.learnt

    def bind(self, bands: Bands, *args: Any, **wishes: Any) -> None:
        grid = self.learnt[GRID][0].cpu().numpy()
        regrid, self.steps = Regrid.of(bands, grid), self.own_steps
        super().bind(Bands(grid[0], np.array(list(bands.tissues))[grid[1].astype(int)]), *args, **wishes)
        self.steps = [regrid, *self.own_steps]
        self.columns = np.unique(regrid.sources[:, self.columns])
        self.bands = bands[self.columns]

    def fit(self, x: Tensor, train: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self._remember({name: tensor.to(x.device) for name, tensor in self.learnt.items()})
        values = self.forward(x)
        self._remember({name: torch.cat([tensor] * len(train)) for name, tensor in self.named_buffers()})
        ones = values.new_ones(len(train), self.width)
        return values, 0 * ones, ones


def inherited(preprocess: Preprocess, state: Mapping[str, Tensor]) -> Preprocess:
    """The preprocessing that a fine-tuned network's state holds. For any other state, ``preprocess`` itself."""
    prefix = "preprocess."
    learnt = {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}
    return Inherited(preprocess, learnt) if GRID in learnt else preprocess
