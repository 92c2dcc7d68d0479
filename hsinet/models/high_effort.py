"""What ``effort=high`` adds to ``auto``: views that learn their metric, networks, and the stack of them all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hsinet.evaluation.study import Samples, Task
from hsinet.models.mlp_blend import MLPBlend
from hsinet.models.one_by_one import State, TrainingSet
from hsinet.numerics.execution import side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.preprocessing.views import Treatment
from hsinet.solvers.blend import consensus, leeway_of, stacking_weights
from hsinet.solvers.learnt_views import LearntFit, LearntView, Problem
from hsinet.solvers.probabilities import calibrate, probabilities

#: Saved models refer to these by position.
LEARNT = (
    LearntView(Treatment("raw", 0, ""), curved=False, knots=32),
    LearntView(Treatment("raw", 1, "narrow"), curved=False, knots=48),
    LearntView(Treatment("raw", 1, "narrow"), knots=16),
    LearntView(Treatment("snv", 1, "narrow"), knots=16),
    LearntView(Treatment("snv", 2, "medium"), knots=16),
    LearntView(Treatment("snv", 0, "medium"), components=64, whitening=0.15, reach=2),
    LearntView(Treatment("raw", 0, "medium"), components=64, whitening=0.35, reach=2),
    LearntView(Treatment("snv", 1, "narrow"), components=48, whitening=0.5),
    LearntView(Treatment("raw", 1, "narrow"), components=48, whitening=0.35),
)
#: Spelt out, since saved models do not hold them.
NETWORKS: dict[str, Any] = {"hidden": (48, 48), "steps": 750, "ranges": 8}


class HighEffort:
    """Stacks the blend of ``auto``'s own views with a blend of learnt views and a blend of networks.

    Each kind is blended first, so that its number cannot outvote the others where groups are few. Classes are stacked
    as probabilities. The tensors join those of ``auto``, whose ``support`` the learnt views share.
    """

    def __init__(self, task: Task, preprocess: Preprocess, landmarks: int) -> None:
        self.classes, self.landmarks = bool(task.classes), landmarks
        self.networks = MLPBlend(preprocess, **NETWORKS)
        self.networks.bind(task)
        self.views = self.networks.views

    def learn(self, train: TrainingSet, by_views: Tensor, cuda_graphs: bool) -> State:
        """The tensors to keep, given the views' held-out predictions (rows, outputs)."""
        learnt, by_learnt = self._learn_views(train)
        self.networks.cuda_graphs = cuda_graphs
        networks, by_networks = self.networks.learn_held_out(train)
        stack, _ = _stack([by_views, by_learnt, by_networks], train, self.classes)
        return _named("stack", stack) | _named("learnt", learnt) | _named("networks", networks)

    def answer(self, state: State, x: Tensor, by_views: Tensor) -> Tensor:
        """The stack's predictions for preprocessed spectra, given the views'."""
        stack = _part("stack", state)
        blends = (
            lambda: by_views,
            lambda: self._by_learnt(_part("learnt", state), x, state["support"]),
            lambda: self.networks.answer(_part("networks", state), x),
        )
        return _stacked([blends[number]() for number in _used(stack)], stack)

    def parts(self, state: State, views: dict[str, float]) -> dict[str, float]:
        """Every part that has a share, by name, given the views' shares among themselves."""
        learnt = dict(zip(map(str, LEARNT), state["learnt_shares"].tolist(), strict=True))
        networks = self.networks.parts(_part("networks", state), 0)
        blends = zip(state["stack_shares"].tolist(), (views, learnt, networks), strict=True)
        return {
            name: whole * share for whole, parts in blends for name, share in parts.items() if whole * share
        }

    def fit_bytes(self, samples: Samples) -> int:
        """Roughly the memory that one fit's tensors take."""
        axes = sum(view.components for view in LEARNT) * sum(self.views.lengths)
        return self.networks.member_bytes(samples) + 16 * axes

    def _learn_views(self, train: TrainingSet) -> tuple[State, Tensor]:
        condensed, support = self.views.condense(train.x), train.support(self.landmarks)

        def fit(view: LearntView) -> tuple[State, Tensor]:
            x = self.views.treated(condensed, view.treatment)
            landmarks = x[support] if len(support) < len(x) else None
            problem = Problem(view, x, train.y, train.groups, landmarks, self.landmarks, train.seed)
            fitted, held_out = problem.fit()._asdict(), problem.held_out(train.folds)
            if self.classes:
                fitted["calibration"] = calibrate(held_out, train.y)
                held_out = probabilities(held_out, fitted["calibration"])
            return fitted, held_out

        fits, predictions = zip(*side_by_side(fit, LEARNT, train.x.device), strict=True)
        state, held_out = _stack(predictions, train, self.classes)
        for number, fitted in enumerate(fits):
            state |= _named(str(number), fitted)
        return state | {"rows": support.new_tensor(len(support))}, held_out

    def _by_learnt(self, state: State, x: Tensor, support: Tensor) -> Tensor:
        rows, predictions = int(state["rows"]), []
        spectra = self.views.condense(x), support[:rows]
        for number in _used(state):
            view, fitted = LEARNT[number], _part(str(number), state)
            fit = LearntFit(
                fitted["mean"], fitted["gain"], fitted["axes"], fitted["weights"][:rows], fitted["offset"]
            )
            treated, against = (self.views.treated(part, view.treatment) for part in spectra)
            scores = fit.predict(treated, against, view.curved)
            predictions.append(probabilities(scores, fitted["calibration"]) if self.classes else scores)
        return _stacked(predictions, state)


def _stack(held_out: Sequence[Tensor], train: TrainingSet, classes: bool) -> tuple[State, Tensor]:
    """The ``shares`` and ``leeway`` of a stack of these held-out predictions, and its own."""
    predictions = torch.stack(list(held_out))
    shares = stacking_weights(train.y - predictions, int(train.groups.max()) + 1)
    used = predictions[shares > 0]
    leeway = leeway_of(train.y - used, shares[shares > 0, None])
    # No probability is brought in, or they would not sum to 1.
    stack = {"shares": shares, "leeway": torch.ones_like(leeway) if classes else leeway}
    return stack, _stacked(used.unbind(), stack)


def _used(stack: State) -> list[int]:
    return stack["shares"].nonzero()[:, 0].tolist()


def _stacked(predictions: Sequence[Tensor], stack: State) -> Tensor:
    """Blend the predictions of the parts that have a share."""
    return consensus(torch.stack(list(predictions)), stack["shares"][_used(stack), None], stack["leeway"])


def _named(part: str, state: State) -> State:
    return {f"{part}_{name}": tensor for name, tensor in state.items()}


def _part(part: str, state: State) -> State:
    """Undoes :func:`_named`."""
    prefix = f"{part}_"
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
