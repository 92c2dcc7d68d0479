"""A weighted average (blend) of many small MLPs, each on its own *view*: a pretreatment and range of the spectrum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hsinet.errors import check_integer
from hsinet.evaluation.study import Samples, Task
from hsinet.idle import ConfigContext, IdleRule
from hsinet.nn.architectures import DenseBody
from hsinet.nn.losses import make_loss
from hsinet.nn.network import LinearHead, Net, widths
from hsinet.numerics.arrays import fold_sizes, inverse_sd, principal_components
from hsinet.numerics.execution import as_tensor, parallel_map
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.preprocessing.step import INPUT_NORM, whitening_gains
from hsinet.preprocessing.views import Treatment, View, Views
from hsinet.solvers.blend import (
    calibrate,
    calibrated_probabilities,
    deviation_limit,
    exponential_weights,
    robust_blend,
)
from hsinet.solvers.model import OneByOneModel, State, TrainingSet
from hsinet.solvers.ridge import PILOT_ROWS, Pilot, fit_pilot, noise_grid, primal_path, squared_errors

#: The pretreatments (scatter correction, derivative, window) of the whole spectrum. Saved models use their order.
_FULL_RANGE_TREATMENTS = [
    ("raw", 0, ""), ("snv", 0, ""), ("raw", 1, "narrow"), ("raw", 1, "medium"), ("snv", 1, "narrow"),
    ("snv", 1, "medium"), ("raw", 2, "medium"), ("snv", 2, "wide"), ("raw", 1, "wide"), ("snv", 1, "wide"),
    ("raw", 1, "broad"),
]  # fmt: skip
#: The pretreatments that are also tried on parts of the spectrum.
_PART_RANGE_TREATMENTS = [("raw", 0, ""), ("raw", 1, "medium"), ("snv", 1, "medium"), ("raw", 2, "medium")]
_COMPONENTS = 48  # the principal components that each network gets, for numeric targets
_CLASS_COMPONENTS = 96
_PREFIX = "net_"  # starts the stored names of the networks' weights
SCALES_BANDS_ITSELF = IdleRule(
    "preprocess.scale preprocess=center",
    lambda use: True,
    "with model=auto or model=mlp_blend, which scale the bands themselves.",
    unless="preprocess.scale=true",
)


class BlendFit(NamedTuple):
    """The result of fitting the blend of MLPs once."""

    state: State  # what ``MLPBlendModel.answer`` needs
    held_out: Tensor  # (rows, outputs): each training row, predicted by the networks that left it out


class MLPBlendModel(OneByOneModel):
    """A blend of small MLPs. :class:`hsinet.models.MLPBlend` describes the arguments."""

    chooses_treatments = True
    idle_rules = (
        *OneByOneModel.idle_rules,
        SCALES_BANDS_ITSELF,
        IdleRule(
            "trainer.max_epochs",
            lambda use: True,
            "with model=mlp_blend. Set model.steps instead, as in model.steps=2000.",
            unless="trainer.max_epochs=null",
        ),
        IdleRule(
            "model.ranges",
            lambda use: bool(use.tasks) and all(len(task.x.T) < 32 for task in use.tasks),
            "on fewer than 32 bands, which are not cut into ranges.",
            unless="model.ranges=0",
        ),
    )

    def __init__(
        self,
        preprocess: Preprocess | None = None,
        hidden: Sequence[int] = (64, 64),
        steps: int = 1200,
        ranges: int = 8,
    ) -> None:
        super().__init__(preprocess)
        self.hidden = widths("model.hidden", hidden)
        self.steps = check_integer("model.steps", steps, most=10**6)
        self.ranges = check_integer("model.ranges", ranges, least=0)

    @classmethod
    def trains_networks(cls, use: ConfigContext) -> bool:
        return True

    def bind(self, task: Task) -> None:
        """Set the model up for the task's bands, and list the candidate views (pretreatments and wavelength ranges)."""
        super().bind(task)
        self.views = Views(self.preprocess.tissues, self.preprocess.stretches)
        usable = {view.treatment for view in self.views.all}
        usable |= {treatment._replace(window="broad") for treatment in usable if treatment.window == "wide"}
        ranges = sorted({(view.start, view.stop) for view in self.views.all} - {(0, 1)})
        listed = [(treatment, (0.0, 1.0)) for treatment in _FULL_RANGE_TREATMENTS]
        listed += [(treatment, band_range) for treatment in _PART_RANGE_TREATMENTS for band_range in ranges]
        self.candidates = [
            View(Treatment(*treatment), *band_range, scale=True, curved=False)
            for treatment, band_range in listed
            if treatment in usable
        ]
        width = min(_CLASS_COMPONENTS if self.task.classes else _COMPONENTS, sum(self.views.lengths))
        self.networks = ViewNetworks(width, self.hidden, self.steps, bool(self.task.classes))

    def learn(self, train: TrainingSet) -> State:
        return self.learn_held_out(train).state

    def learn_held_out(self, train: TrainingSet) -> BlendFit:
        """Train and blend the networks. Return their tensors and the blend's predictions on the inner folds.

        Each network reads one view (a pretreatment and wavelength range). The predictions let ``model=auto`` weigh
        this blend against others.
        """
        classes = bool(self.task.classes)
        mean = train.y.mean(0)
        variance = train.y.var(0, correction=0)
        y = train.y if classes else (train.y - mean) * inverse_sd(variance)
        numbers, inputs = self._choose_views(train, y)
        weights, outputs = self.networks.train(train, y, inputs)
        held_out = (outputs if classes else outputs * variance.sqrt() + mean).flatten(0, 1)
        shares = exponential_weights(train.y - held_out, classes)
        leeway = deviation_limit(train.y - held_out, shares)
        scores = robust_blend(held_out, shares, leeway)
        longest = max(len(view.axes) for view in inputs)
        state = {
            "numbers": torch.tensor(numbers, device=y.device),
            "sizes": torch.tensor([len(numbers), len(train.sizes)], device=y.device),
            "means": torch.stack([_pad_rows(view.mean, longest) for view in inputs]),
            "axes": torch.stack([_pad_rows(view.axes, longest) for view in inputs]),
            "scaling": torch.stack([mean, variance.sqrt()]),
            "shares": shares.unflatten(0, outputs.shape[:2]),
            "leeway": leeway,  # how far a prediction may lie from the median before it is clipped
            **weights,
        }
        if not classes:
            return BlendFit(state, scores)
        state["calibration"] = calibrate(scores, train.y)
        return BlendFit(state, calibrated_probabilities(scores, state["calibration"]))

    def answer(self, state: State, x: Tensor) -> Tensor:
        """Predict values or class probabilities (rows, outputs) from preprocessed spectra, by blending the networks.

        ``state`` has the fitted tensors. Each network reads the PCA scores of one view (a pretreatment and
        wavelength range).
        """
        count, folds = state["sizes"].tolist()
        views = [self.candidates[number] for number in state["numbers"][:count].tolist()]
        condensed = self.views.condense(x)
        treatments = {view.treatment for view in views}
        treated = {treatment: self.views.treated(condensed, treatment) for treatment in treatments}
        scores = []
        for view, mean, axes in zip(views, state["means"], state["axes"], strict=False):
            columns = view.columns(treated[view.treatment])
            width = columns.shape[1]
            scores.append((columns - mean[:width].to(x.dtype)) @ axes[:width].to(x.dtype))
        outputs = self.networks.predict(state, torch.stack(scores), folds).flatten(0, 1)
        if not self.task.classes:
            outputs = outputs * state["scaling"][1] + state["scaling"][0]  # the targets' SD and mean
        blended = robust_blend(outputs, state["shares"][:, :count].flatten(0, 1), state["leeway"])
        return calibrated_probabilities(blended, state["calibration"]) if self.task.classes else blended

    def parts(self, state: State, column: int) -> dict[str, float]:
        """Return the description and weight of each MLP or linear model with at least 0.1% of one output's blend."""
        weights = {}
        for kind, shares in zip(("MLP", "linear"), state["shares"][..., column].tolist(), strict=False):
            for number, share in zip(state["numbers"].tolist(), shares, strict=True):
                if share >= 0.001:
                    weights[f"{self.candidates[number].seen}, {kind}"] = share
        return weights

    def member_bytes(self, samples: Samples) -> int:
        """Estimate the bytes of memory that one fit's principal axes and network weights need."""
        network_weights = sum(map(math.prod, pairwise(self.networks.body.widths)))
        return (
            8 * len(self.candidates) * (sum(self.views.lengths) * self.networks.width + 5 * network_weights)
        )

    def row_floats(self) -> int:
        """Estimate how many numbers are in memory during prediction, for each fit (member) and row."""
        shared = 5 * len(self.candidates) * self.networks.body.floats  # members predict one at a time
        return super().row_floats() + shared // len(self.members)

    def _choose_views(self, train: TrainingSet, y: Tensor) -> tuple[list[int], list[ViewInputs]]:
        """Choose the views (pretreatments and wavelength ranges) that get networks.

        These are all views of the whole spectrum, and the ``ranges`` partial views on which a quick ridge regression
        (the pilot) has the lowest error. Return their numbers among the candidates, and their inputs.
        """
        treated = self.views.apply_treatments(train.x, (view.treatment for view in self.candidates))
        # start and stop are fractions of the spectrum, so a difference of 1 is the whole spectrum.
        views = [view for view in self.candidates if self.ranges or view.stop - view.start == 1]

        def fit_inputs(view: View) -> ViewInputs:
            return fit_view_inputs(view.columns(treated[view.treatment]), y, train, self.networks)

        inputs = parallel_map(fit_inputs, views, y.device)
        full_range_count = sum(view.stop - view.start == 1 for view in views)
        partial_views = sorted(
            range(full_range_count, len(views)), key=lambda number: inputs[number].pilot.error
        )
        numbers = [*range(full_range_count), *sorted(partial_views[: self.ranges])]
        return numbers, [inputs[number] for number in numbers]


class ViewInputs(NamedTuple):
    """The networks' inputs for one view (a pretreatment and wavelength range): its whitened principal components."""

    mean: Tensor  # (columns,)
    axes: Tensor  # (columns, width), including the columns' scaling and the whitening
    pilot: Pilot  # the result of a quick ridge regression on the components
    columns: Tensor  # (rows, columns) the training spectra in this view

    def scores(self) -> Tensor:
        """Return the training rows' whitened principal component scores (rows, width), in float32."""
        return ((self.columns - self.mean) @ self.axes.to(self.mean.dtype)).float()


def fit_view_inputs(columns: Tensor, y: Tensor, train: TrainingSet, networks: ViewNetworks) -> ViewInputs:
    """Fit a whitened PCA to the training spectra ``columns``, and a quick ridge regression (pilot) to its scores.

    ``columns`` are one view: one pretreatment and wavelength range. Both fits use only a sample of the rows if
    there are many.
    """
    rows = train.random_rows(PILOT_ROWS)
    index = as_tensor(rows, y.device)
    mean = columns.mean(0)
    gain = inverse_sd(columns.var(0, correction=0))
    scaled = (columns[index] - mean) * gain
    axes, variances = principal_components(scaled, networks.width)
    axes = torch.nn.functional.pad(axes * whitening_gains(variances), (0, networks.width - len(variances)))
    unscaled_axes = (axes * gain[:, None]).float()
    pilot = fit_pilot(scaled @ axes, y[index], fold_sizes(train.folds[rows]), networks.classes)
    return ViewInputs(mean, unscaled_axes, pilot, columns)


class ViewNetworks:
    """The shapes and settings of the blend's MLPs, one for each view and inner fold. Weights are passed in.

    A view is a pretreatment and wavelength range. For numeric targets each view also gets a ridge regression, because
    gradient descent is slow to learn a trait that is linear in components of low variance. The first axis of the
    outputs runs over these *kinds*: MLP, then ridge.
    """

    def __init__(self, width: int, hidden: Sequence[int], steps: int, classes: bool) -> None:
        """Store the shapes and settings that all the MLPs share.

        Each has ``width`` inputs, hidden layers of the widths ``hidden``, and a budget of ``steps`` training steps.
        ``classes`` says that the target is a class, not a number.
        """
        self.width = width
        self.steps = steps
        self.classes = classes
        self.body = DenseBody(width, hidden)
        self.head = LinearHead(make_loss(None, outputs=1, classes=classes, weighted=False))

    def train(self, train: TrainingSet, y: Tensor, inputs: Sequence[ViewInputs]) -> tuple[State, Tensor]:
        """Train one MLP for each view and inner fold and, for numeric targets, one ridge regression for each view.

        A view is a pretreatment and wavelength range. Its pilot, a quick ridge regression, sets the MLPs' noise
        and weight decay.

        Returns:
            Their weights by name, and each row's held-out outputs (kinds, views, rows, outputs).
        """
        assert train.train_networks is not None
        scores = torch.stack([view.scores() for view in inputs])
        weights = train.train_networks(self, train, y, scores, [view.pilot for view in inputs])
        state = {_PREFIX + name: weight.unflatten(0, (len(inputs), -1)) for name, weight in weights.items()}
        held_out = [
            self._fold_outputs(state, fold_scores, fold)
            for fold, fold_scores in enumerate(scores.split(train.sizes, 1))
        ]
        kinds = [torch.cat(held_out, 1).to(y.dtype)]
        if not self.classes:
            ridge_fits = zip(*(_fit_ridge(view, y, train.sizes) for view in scores), strict=True)
            state["ridge"], ridge_outputs = map(torch.stack, ridge_fits)
            kinds.append(ridge_outputs)
        return state, torch.stack(kinds)

    def predict(self, state: State, scores: Tensor, folds: int) -> Tensor:
        """Predict (kinds, views, rows, outputs) from each view's scores (views, rows, width).

        A view is a pretreatment and wavelength range. The kinds are the MLP and, for numeric targets, ridge
        regression. A view's MLP output is the mean over the networks of its inner folds.
        """
        outputs = [self._fold_outputs(state, scores.float(), fold).to(scores.dtype) for fold in range(folds)]
        ridge_outputs = [] if self.classes else [scores @ state["ridge"][: len(scores)].to(scores.dtype)]
        return torch.stack([torch.stack(outputs).mean(0), *ridge_outputs])

    def _fold_outputs(self, state: State, scores: Tensor, fold: int) -> Tensor:
        """Return the outputs (views, rows, outputs) of the MLPs that were trained without one inner fold."""
        names = [name for name in state if name.startswith(_PREFIX)]
        weights = {
            name.removeprefix(_PREFIX): state[name][: len(scores), fold].contiguous() for name in names
        }
        outputs = Net(self.body, self.head, ["silu"])(weights, scores)
        return outputs.softmax(-1) if self.classes else outputs


def _fit_ridge(scores: Tensor, y: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """Fit a ridge regression to PCA scores, with the penalty that is best on the inner folds for each output.

    The rows are sorted by inner fold, and ``sizes`` gives each fold's number of rows.

    Returns:
        The weights (width, outputs), and the held-out predictions (rows, outputs).
    """
    path = primal_path(scores.to(y.dtype), y, sizes, len(y) * noise_grid(y, INPUT_NORM).square())
    best = squared_errors(path.residuals, pooled=False).argmin(0)
    outputs = torch.arange(y.shape[1], device=y.device)
    return path.weights[best, :, outputs].T, y - path.residuals[best, :, outputs].T


def _pad_rows(tensor: Tensor, length: int) -> Tensor:
    """Append zeros along the first axis until the tensor has ``length`` rows."""
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])
