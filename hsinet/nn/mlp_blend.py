"""A blend of many small MLPs, each on its own view of the spectrum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import whole
from hsinet.evaluation.study import Samples, Task
from hsinet.idle import IdleRule, Use
from hsinet.nn.architectures import DenseBody
from hsinet.nn.losses import loss_for
from hsinet.nn.network import LinearHead, Net, widths
from hsinet.numerics.arrays import inverse_sd, principal_components
from hsinet.numerics.execution import as_tensor, side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.preprocessing.step import LENGTH, whitening
from hsinet.preprocessing.views import Treatment, View, Views
from hsinet.solvers.blend import calibrate, consensus, exponential_weights, leeway_of, probabilities
from hsinet.solvers.model import OneByOneModel, State, TrainingSet
from hsinet.solvers.ridge import ROWS, Pilot, noise_grid, pilot, primal_path, squared_errors

_WHOLE = [("raw", 0, ""), ("snv", 0, ""), ("raw", 1, "narrow"), ("raw", 1, "medium"), ("snv", 1, "narrow")]
_WHOLE += [("snv", 1, "medium"), ("raw", 2, "medium"), ("snv", 2, "wide")]
_WHOLE += [("raw", 1, "wide"), ("snv", 1, "wide"), ("raw", 1, "broad")]
_IN_PARTS = [("raw", 0, ""), ("raw", 1, "medium"), ("snv", 1, "medium"), ("raw", 2, "medium")]
_COMPONENTS, _CLASS_COMPONENTS = 48, 96
_PREFIX = "net_"
SCALES_BANDS_ITSELF = IdleRule(
    "preprocess.scale preprocess=center",
    lambda use: True,
    "with model=auto or mlp_blend, which scales the bands itself.",
    unless="preprocess.scale=true",
)


class Blended(NamedTuple):
    """One fit of the blend."""

    state: State  # what ``MLPBlendModel.answer`` needs
    held_out: Tensor  # (rows, outputs): each training row, predicted by the networks that left it out


class MLPBlendModel(OneByOneModel):
    """The blend. :class:`hsinet.models.MLPBlend` describes the arguments."""

    chooses_treatments = True
    idle_rules = (
        *OneByOneModel.idle_rules,
        SCALES_BANDS_ITSELF,
        IdleRule(
            "trainer.max_epochs",
            lambda use: True,
            "with model=mlp_blend. Set model.steps.",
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
        self.hidden, self.steps = widths("model.hidden", hidden), whole("model.steps", steps, most=10**6)
        self.ranges = whole("model.ranges", ranges, least=0)

    @classmethod
    def trains_networks(cls, use: Use) -> bool:
        return True

    def bind(self, task: Task) -> None:
        super().bind(task)
        self.lay_views(self.preprocess.tissues, self.preprocess.stretches)

    def lay_views(self, tissues: list[slice], stretches: list[slice]) -> None:
        """Work out the candidates for spectra of this layout."""
        self.views = Views(tissues, stretches)
        usable = {view.treatment for view in self.views.all}
        usable |= {kind._replace(window="broad") for kind in usable if kind.window == "wide"}
        parts = sorted({(view.start, view.stop) for view in self.views.all} - {(0, 1)})
        listed = [(treatment, (0.0, 1.0)) for treatment in _WHOLE]
        listed += [(treatment, part) for treatment in _IN_PARTS for part in parts]
        self.candidates = [
            View(Treatment(*treatment), *part, scale=True, curved=False)
            for treatment, part in listed
            if treatment in usable
        ]
        width = min(_CLASS_COMPONENTS if self.task.classes else _COMPONENTS, sum(self.views.lengths))
        self.networks = ViewNetworks(width, self.hidden, self.steps, bool(self.task.classes))

    def learn(self, train: TrainingSet) -> State:
        return self.learn_held_out(train).state

    def learn_held_out(self, train: TrainingSet) -> Blended:
        """Fit, and give the inner held-out predictions too, by which another blend can weigh this one."""
        classes, mean, variance = bool(self.task.classes), train.y.mean(0), train.y.var(0, correction=0)
        y = train.y if classes else (train.y - mean) * inverse_sd(variance)
        numbers, inputs = self._entrants(train, y)
        weights, outputs = self.networks.train(train, y, inputs)
        held_out = (outputs if classes else outputs * variance.sqrt() + mean).flatten(0, 1)
        shares = exponential_weights(train.y - held_out, classes)
        leeway = leeway_of(train.y - held_out, shares)
        scores = consensus(held_out, shares, leeway)
        longest = max(len(view.axes) for view in inputs)
        state = {
            "numbers": torch.tensor(numbers, device=y.device),
            "sizes": torch.tensor([len(numbers), len(train.sizes)], device=y.device),
            "means": torch.stack([_padded(view.mean, longest) for view in inputs]),
            "axes": torch.stack([_padded(view.axes, longest) for view in inputs]),
            "scaling": torch.stack([mean, variance.sqrt()]),
            "shares": shares.unflatten(0, outputs.shape[:2]),
            "leeway": leeway,
            **weights,
        }
        if not classes:
            return Blended(state, scores)
        state["calibration"] = calibrate(scores, train.y)
        return Blended(state, probabilities(scores, state["calibration"]))

    def answer(self, state: State, x: Tensor) -> Tensor:
        count, folds = state["sizes"].tolist()
        views = [self.candidates[number] for number in state["numbers"][:count].tolist()]
        condensed = self.views.condense(x)
        treated = {kind: self.views.treated(condensed, kind) for kind in {view.treatment for view in views}}
        scores = []
        for view, mean, axes in zip(views, state["means"], state["axes"], strict=False):
            columns = view.columns(treated[view.treatment])
            width = columns.shape[1]
            scores.append((columns - mean[:width].to(x.dtype)) @ axes[:width].to(x.dtype))
        outputs = self.networks.predict(state, torch.stack(scores), folds).flatten(0, 1)
        if not self.task.classes:
            outputs = outputs * state["scaling"][1] + state["scaling"][0]
        blended = consensus(outputs, state["shares"][:, :count].flatten(0, 1), state["leeway"])
        return probabilities(blended, state["calibration"]) if self.task.classes else blended

    def parts(self, state: State, column: int) -> dict[str, float]:
        numbers, shares = state["numbers"], state["shares"]
        return {
            f"{self.candidates[number].seen}, {kind}": share
            for kind, by_view in zip(("MLP", "linear"), shares[..., column].tolist(), strict=False)
            for number, share in zip(numbers.tolist(), by_view, strict=True)
            if share >= 0.001
        }

    def member_bytes(self, samples: Samples) -> int:
        layers = sum(map(math.prod, pairwise(self.networks.body.widths)))
        return 8 * len(self.candidates) * (sum(self.views.lengths) * self.networks.width + 5 * layers)

    def row_floats(self) -> int:
        shared = 5 * len(self.candidates) * self.networks.body.floats  # members take turns
        return super().row_floats() + shared // len(self.members)

    def _entrants(self, train: TrainingSet, y: Tensor) -> tuple[list[int], list[ViewInputs]]:
        """The views that get networks, by number: all of the whole spectrum, and the most promising ranges."""
        treated = self.views.all_treated(train.x, (view.treatment for view in self.candidates))
        views = [view for view in self.candidates if self.ranges or view.stop - view.start == 1]

        def inputs_of(view: View) -> ViewInputs:
            return view_inputs(view.columns(treated[view.treatment]), y, train, self.networks)

        inputs = side_by_side(inputs_of, views, y.device)
        entire = sum(view.stop - view.start == 1 for view in views)
        parts = sorted(range(entire, len(views)), key=lambda number: inputs[number].pilot.error)
        numbers = [*range(entire), *sorted(parts[: self.ranges])]
        return numbers, [inputs[number] for number in numbers]


class ViewInputs(NamedTuple):
    """A view's whitened principal components, and what ridge regression makes of them."""

    mean: Tensor  # (columns,)
    axes: Tensor  # (columns, width), with the columns' scaling
    pilot: Pilot
    columns: Tensor  # (rows, columns)

    def scores(self) -> Tensor:
        return ((self.columns - self.mean) @ self.axes.to(self.mean.dtype)).float()


def view_inputs(columns: Tensor, y: Tensor, train: TrainingSet, networks: ViewNetworks) -> ViewInputs:
    """From a view's columns for all training rows. The axes and the pilot need only a sample of those."""
    rows = train.some_rows(ROWS)
    at, mean = as_tensor(rows, y.device), columns.mean(0)
    gain = inverse_sd(columns.var(0, correction=0))
    found, variances = principal_components(z := (columns[at] - mean) * gain, networks.width)
    axes = torch.nn.functional.pad(found * whitening(variances), (0, networks.width - len(variances)))
    sizes = np.unique(train.folds[rows], return_counts=True)[1].tolist()
    return ViewInputs(
        mean, (axes * gain[:, None]).float(), pilot(z @ axes, y[at], sizes, networks.classes), columns
    )


class ViewNetworks:
    """One MLP for each view and inner fold. It holds shapes and settings, never weights.

    For numbers, each view also has a network without hidden layers, which is solved as ridge regression. A trait
    that is linear in faint components would take gradient descent too long. The outputs' first axis has these kinds.
    """

    def __init__(self, width: int, hidden: Sequence[int], steps: int, classes: bool) -> None:
        self.width, self.steps, self.classes = width, steps, classes
        self.body, self.head = DenseBody(width, hidden), LinearHead(loss_for(None, 1, classes, False))

    def train(self, train: TrainingSet, y: Tensor, inputs: Sequence[ViewInputs]) -> tuple[State, Tensor]:
        """The weights (views, folds, ...), and each row's held-out outputs (kinds, views, rows, outputs)."""
        assert train.train_networks is not None
        scores = torch.stack([view.scores() for view in inputs])
        weights = train.train_networks(self, train, y, scores, [view.pilot for view in inputs])
        state = {_PREFIX + name: weight.unflatten(0, (len(inputs), -1)) for name, weight in weights.items()}
        held_out = [
            self._outputs(state, part, fold) for fold, part in enumerate(scores.split(train.sizes, 1))
        ]
        kinds = [torch.cat(held_out, 1).to(y.dtype)]
        if not self.classes:
            lines = zip(*(_linear(view, y, train.sizes) for view in scores), strict=True)
            state["ridge"], straight = map(torch.stack, lines)
            kinds.append(straight)
        return state, torch.stack(kinds)

    def predict(self, state: State, scores: Tensor, folds: int) -> Tensor:
        """Each view's scores (views, rows, width) to the mean of its networks' outputs (kinds, views, ...)."""
        outputs = [self._outputs(state, scores.float(), fold).to(scores.dtype) for fold in range(folds)]
        straight = [] if self.classes else [scores @ state["ridge"][: len(scores)].to(scores.dtype)]
        return torch.stack([torch.stack(outputs).mean(0), *straight])

    def _outputs(self, state: State, scores: Tensor, fold: int) -> Tensor:
        names = [name for name in state if name.startswith(_PREFIX)]
        weights = {
            name.removeprefix(_PREFIX): state[name][: len(scores), fold].contiguous() for name in names
        }
        outputs = Net(self.body, self.head, ["silu"])(weights, scores)
        return outputs.softmax(-1) if self.classes else outputs


def _linear(scores: Tensor, y: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """Ridge regression on one view's scores: its weights (width, outputs) and held-out outputs (rows, outputs)."""
    path = primal_path(scores.to(y.dtype), y, sizes, len(y) * noise_grid(y, LENGTH).square())
    best, outputs = squared_errors(path.residuals, False).argmin(0), torch.arange(y.shape[1], device=y.device)
    return path.weights[best, :, outputs].T, y - path.residuals[best, :, outputs].T


def _padded(tensor: Tensor, length: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])
