"""A model's preprocessing: its settings, and the sequence of steps that they define.

A *member* is one of the fits that run together, each with its own training rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.building import store_arguments
from hsinet.errors import InputError, check_choice, check_integer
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
WHITENED_COMPONENTS = 96  # a network's default number of principal components


class Preprocess(nn.Module):
    """A model's preprocessing: band choice, scatter correction, derivatives, standardising, principal components.

    Every model applies ``steps``, in :meth:`transform`. Closed-form models then standardise inside their solvers.
    Networks continue with ``standardise`` and ``projections``, in :meth:`forward`. What the steps learn from the
    training rows is stored in this module's buffers.

    Args:
        keep: The ranges to use, in nm and with their ends, such as ``[[1100, 1350], [1450, 2400]]``. Empty is all.
        drop: The ranges to leave out, in the same form.
        scatter: None, ``snv``, ``msc`` or ``emsc``. For networks, ``both`` puts the SNV beside the spectrum.
        derivative: The derivative of a Savitzky-Golay filter. 0 only smooths, and None applies no filter.
        window: The filter's width: an odd number of bands, or a share such as 0.03 of each unbroken stretch of bands.
            None is 0.02. A share gives at least 5 bands, and leaves a stretch of under 20 bands unfiltered.
        order: The degree of the filter's polynomial.
        scale: Divide each band by its standard deviation in the training rows.
        components: For networks: replace the bands by this many principal components, if there are more bands.
        detrend: The degree of a polynomial baseline to subtract, after scatter correction.
        max_bands: For networks: after the filter, average neighbouring bands until a tissue has about this many.

    >>> preprocess = Preprocess(keep=[1000, 1200], scatter="snv")
    >>> preprocess.bind(Bands.from_wavelengths([1000, 1100, 1200, 1300]))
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

    @store_arguments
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
        check_choice("preprocess.scatter", scatter, (None, *_SCATTER))
        self.scale = check_choice("preprocess.scale", scale, (True, False))
        self.components = None if components is None else check_integer("preprocess.components", components)
        order = check_integer("preprocess.order", order, least=0, most=8)
        derivative = (
            None if derivative is None else check_integer("preprocess.derivative", derivative, 0, order)
        )
        share = window if isinstance(window, float) and 0 < window < 1 else 0.02
        window = (
            None if window in (None, share) else check_integer("preprocess.window", window, order + 1, 2001)
        )
        if window is not None and window % 2 == 0:
            raise InputError(f"preprocess.window must be odd, not {window}.")

        self.steps: list[Step] = [self.band_choice]
        if scatter is not None:
            self.steps.append(_SCATTER[scatter]())
        if detrend is not None:
            self.steps.append(Detrend(check_integer("preprocess.detrend", detrend, least=0, most=6)))
        if derivative is not None:
            self.steps.append(SavitzkyGolay(window, order, derivative, share))
        if max_bands is not None:
            self.steps.append(Average(check_integer("preprocess.max_bands", max_bands)))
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
        """Whether a step learns from the training rows, as MSC does, so that each fit (member) has its own spectra."""
        return any(type(step).fit is not Step.fit for step in self.steps)

    @property
    def inherits_whitened_spectra(self) -> bool:
        """Whether this preprocessing comes from a saved network that was trained on whitened spectra."""
        return False

    def bind(self, bands: Bands, whitened: bool = False, in_order: bool = False) -> None:
        """Adapt the steps to the input's bands. This sets the ``columns`` that are read, and the output's ``width``.

        Args:
            bands: The bands of the raw spectra.
            whitened: Give partly whitened principal components, even if ``components`` is None.
            in_order: With ``whitened``, give the spectra that are rebuilt from those components.
        """
        layout = Layout(bands, list(bands.tissues.values()))
        for step in self.steps:
            layout = step.bind(layout)
        self.columns = self.band_choice.columns
        self.bands = bands[self.columns]
        self.tissues = layout.tissues
        self.stretches = layout.stretches
        self.treated_wavelengths = layout.bands.wavelengths
        self.treated_width = treated = len(layout.bands)
        self.width = min(self.components or (WHITENED_COMPONENTS if whitened else treated), treated)
        self.projections: list[Step] = []
        if whitened and in_order:
            self.projections = [WhitenedSpectra(self.width)]
            self.width = treated
        elif whitened or self.width < treated:
            self.projections = [PrincipalComponents(self.width, whitened)]

    def fit_transform(self, x: Tensor, train: Tensor) -> Tensor:
        """Fit ``steps`` to raw spectra ``x``, store what they learn as buffers, and return the treated spectra.

        ``train`` (members, rows) marks the training rows of each member (one of the fits that run together). The result
        is that of :meth:`transform`.
        """
        x = x[None]
        for step in self.steps:
            x = step.transform(x, self._store_buffers(step.fit(x, train)))
        return x

    def fit(self, x: Tensor, train: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Fit all steps, the standardising and the projections to the rows that ``train`` (members, rows) marks.

        A member is one of the fits that run together. What the steps learn is stored as buffers.

        Returns:
            ``values``, ``mean`` and ``gain``, where the network's input for ``x`` is ``(values - mean) * gain``.
                ``values`` is (1 or members, rows, width), so that members share one copy where they can.
        """
        treated = self.fit_transform(x, train)
        scaling = self._store_buffers(self.standardise.fit(treated, train))
        if not self.projections:
            return treated, scaling["mean"], scaling["gain"]
        scores = self._fit_projections(treated, scaling, train)
        return scores, torch.zeros_like(scores[:, 0]), torch.ones_like(scores[:, 0])

    def transform(self, x: Tensor) -> Tensor:
        """Apply ``steps`` to raw spectra (rows, bands).

        The result is (1, rows, bands), or (fits, rows, bands) if a step learns from each fit's training rows.
        """
        return self._apply_steps(self.steps, x[None])

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """Convert raw spectra (rows, bands) to a network's input (fits, rows, width)."""
        return self.network_inputs(self.transform(x), dtype)

    def network_inputs(self, treated: Tensor, dtype: torch.dtype) -> Tensor:
        """Standardise and project the output of :meth:`transform`, to a network's input (fits, rows, width)."""
        return self._apply_steps([self.standardise, *self.projections], treated.to(dtype))

    def ridge_views(self, x: Tensor, treated: Tensor) -> list[Tensor]:
        """Return the inputs of the ridge regressions that are blended with a network.

        Normally the only input is ``treated``, the :meth:`transform` of the raw spectra ``x``. With ``scatter=both``
        there are three: the kept raw bands, and each half of ``treated``.
        """
        if not self.has_two_views:
            return [treated]
        measured = self._apply_steps(self.steps[: self.steps.index(self.band_choice) + 1], x[None])
        return [measured, *treated.chunk(2, -1)]

    def for_member(self, x: Tensor, member: int) -> Tensor:
        """Convert raw spectra (rows, bands) to the network's input (rows, width) for the fit number ``member``."""
        steps = [*self.steps, self.standardise, *self.projections]
        return self._apply_steps(steps, x[None], slice(member, member + 1))[0]

    def _apply_steps(self, steps: list[Step], x: Tensor, members: slice = slice(None)) -> Tensor:
        """Apply fitted steps in order, with what they learnt for the fits that ``members`` selects."""
        learnt = {name: tensor[members] for name, tensor in self.named_buffers()}
        for step in steps:
            x = step.transform(x, learnt)
        return x

    def _fit_projections(self, treated: Tensor, scaling: Learnt, train: Tensor) -> Tensor:
        """Fit the principal component steps, store them as buffers, and return their float32 output.

        The output is (members, rows, width), where a member is one training set in ``train``. Members are fitted one at
        a time, to save memory. Members with the same training rows share one fit.
        """
        set_of_member = train.unique(dim=0, return_inverse=True)[1].tolist()
        outputs = {}
        buffers = {}
        for row_set in set(set_of_member):
            first = set_of_member.index(row_set)
            member = slice(first, first + 1)
            learnt = {name: tensor[member] for name, tensor in scaling.items()}
            z = self.standardise.transform(treated.expand(len(train), -1, -1)[member], learnt)
            for step in self.projections:
                learnt |= step.fit(z, train[member])
                z = step.transform(z, learnt)
            outputs[row_set] = z.float()
            buffers[row_set] = {name: learnt[name].float() for name in learnt if name not in scaling}
        states = [buffers[row_set] for row_set in set_of_member]
        self._store_buffers({name: torch.cat([state[name] for state in states]) for name in states[0]})
        return torch.cat([outputs[row_set] for row_set in set_of_member])

    def _store_buffers(self, learnt: Learnt) -> Learnt:
        """Register learnt tensors as buffers, so that they are saved with the model, and return them."""
        for name, tensor in learnt.items():
            self.register_buffer(name, tensor)
        return learnt


GRID = "grid"  # the buffer with a saved network's bands and mean spectrum: see `Regrid.from_grid`


@dataclass
class Regrid(Step):
    """Linear interpolation of new spectra onto the bands of a saved network.

    What is interpolated is each spectrum's difference from the network's mean spectrum. So fine detail that the new
    spectra lack comes from the mean, and beyond their ends the difference stays constant.
    """

    sources: np.ndarray  # (2, bands) the given columns below and above each band
    weights: np.ndarray  # (2, bands)
    offset: np.ndarray  # (bands,)

    @classmethod
    def from_grid(cls, given: Bands, grid: np.ndarray) -> "Regrid":
        """Make the interpolation from the ``given`` bands to a saved network's bands.

        ``grid`` (3, bands) holds each saved band's wavelength, its tissue's index in ``given``, and its mean.
        """
        wavelengths, tissues, mean = grid
        parts = list(given.tissues.values())
        positions = np.zeros(len(mean))  # each saved band's fractional column among the given bands
        expected = np.zeros(len(given))  # the mean spectrum on the given bands
        for number in np.unique(tissues):
            part = parts[int(number)]
            in_tissue = tissues == number
            nm = given.wavelengths[part]
            positions[in_tissue] = np.interp(wavelengths[in_tissue], nm, np.arange(part.start, part.stop))
            expected[part] = np.interp(nm, wavelengths[in_tissue], mean[in_tissue])
        sources = np.stack([np.floor(positions), np.ceil(positions)]).astype(int)
        weights = np.stack([1 - positions % 1, positions % 1])
        return cls(sources, weights, mean - (expected[sources] * weights).sum(0))

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        """Interpolate spectra (..., given bands) onto the saved network's bands."""
        near = x[..., torch.as_tensor(self.sources, device=x.device)]
        return (near * x.new_tensor(self.weights)).sum(-2) + x.new_tensor(self.offset)


class Inherited(Preprocess):
    """The fixed preprocessing of a fine-tuned network, taken from the saved network that it starts from.

    It learns nothing, since the saved weights are valid only with the scales and axes that they were trained on.

    Args:
        like: A preprocessing with the same settings.
        learnt: The saved preprocessing's buffers, and ``grid`` (1, 3, bands) for :class:`Regrid`.
    """

    def __init__(self, like: Preprocess, learnt: Mapping[str, Tensor]) -> None:
        super().__init__(**vars(like)["arguments"])
        self.learnt = dict(learnt)
        self.own_steps = self.steps

    @property
    def inherits_whitened_spectra(self) -> bool:
        """Whether the saved network was trained on spectra that were rebuilt from whitened principal components."""
        return "axis_gains" in self.learnt

    def bind(self, bands: Bands, *args: Any, **options: Any) -> None:
        """Bind the steps to the saved network's bands, and put an interpolation from the new ``bands`` first."""
        grid = self.learnt[GRID][0].cpu().numpy()
        regrid = Regrid.from_grid(bands, grid)
        self.steps = self.own_steps
        super().bind(Bands(grid[0], np.array(list(bands.tissues))[grid[1].astype(int)]), *args, **options)
        self.steps = [regrid, *self.own_steps]
        self.columns = np.unique(regrid.sources[:, self.columns])
        self.bands = bands[self.columns]

    def fit(self, x: Tensor, train: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Store a copy of the saved buffers for each fit in ``train``, and learn nothing.

        Returns the network's inputs, and a mean of 0 and a gain of 1, because the inputs need no more scaling.
        """
        self._store_buffers({name: tensor.to(x.device) for name, tensor in self.learnt.items()})
        values = self.forward(x)
        self._store_buffers({name: torch.cat([tensor] * len(train)) for name, tensor in self.named_buffers()})
        ones = values.new_ones(len(train), self.width)
        return values, 0 * ones, ones


def inherit_preprocessing(preprocess: Preprocess, state: Mapping[str, Tensor]) -> Preprocess:
    """Return the saved preprocessing if ``state`` is a fine-tuned network's, and otherwise ``preprocess``."""
    prefix = "preprocess."
    learnt = {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}
    return Inherited(preprocess, learnt) if GRID in learnt else preprocess
