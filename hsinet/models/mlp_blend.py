"""A blend of many small MLPs, each on its own view of the spectrum."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hsinet.errors import whole
from hsinet.evaluation.study import Samples, Task
from hsinet.models.network import widths
from hsinet.models.networks.views import ViewInputs, ViewNetworks, view_inputs
from hsinet.models.one_by_one import OneByOne, State, TrainingSet
from hsinet.numerics.arrays import inverse_sd
from hsinet.numerics.execution import side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.preprocessing.views import Treatment, View, Views
from hsinet.solvers.blend import consensus, exponential_weights, leeway_of
from hsinet.solvers.probabilities import calibrate, probabilities

_WHOLE = [("raw", 0, ""), ("snv", 0, ""), ("raw", 1, "narrow"), ("raw", 1, "medium"), ("snv", 1, "narrow")]
_WHOLE += [("snv", 1, "medium"), ("raw", 2, "medium"), ("snv", 2, "wide")]
_WHOLE += [("raw", 1, "wide"), ("snv", 1, "wide"), ("raw", 1, "broad")]
_IN_PARTS = [("raw", 0, ""), ("raw", 1, "medium"), ("snv", 1, "medium"), ("raw", 2, "medium")]
_COMPONENTS, _CLASS_COMPONENTS = 48, 96


class Blended(NamedTuple):
    """One fit of the blend."""

    state: State  # what ``MLPBlend.answer`` needs
    held_out: (
        Tensor  # (rows, outputs): each training row, as predicted by the networks that left its fold out
    )


class MLPBlend(OneByOne):
    """Small MLPs on many views of the spectrum, weighted by their errors on inner grouped folds.

    Each view has one network for each inner fold, which it leaves out. All of a fit's networks train as one pack.
    For numbers, each view's ridge regression takes part too.

    Args:
        preprocess: What the spectra go through before the views' own treatments.
        hidden: The widths of each network's layers.
        steps: The length of training. It grows with the root of the rows beyond 1,000.
        ranges: How many views of a half or a quarter of the bands take part: those where ridge regression does best.

    Example:
        >>> MLPBlend(steps=200).steps
        200
    """

    chooses_treatments = True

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
        weights, outputs = self.networks.train(train, y, inputs, self.cuda_graphs)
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

        def prepared(view: View) -> ViewInputs:
            return view_inputs(view.columns(treated[view.treatment]), y, train, self.networks)

        inputs = side_by_side(prepared, views, y.device)
        entire = sum(view.stop - view.start == 1 for view in views)
        parts = sorted(range(entire, len(views)), key=lambda number: inputs[number].pilot.error)
        numbers = [*range(entire), *sorted(parts[: self.ranges])]
        return numbers, [inputs[number] for number in numbers]


def _padded(tensor: Tensor, length: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])
