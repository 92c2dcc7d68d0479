"""What ``effort=high`` adds to ``auto``: views that learn their metric, and the stack of them all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hsinet.models.one_by_one import State, TrainingSet
from hsinet.numerics.threads import side_by_side
from hsinet.preprocessing.views import Treatment, Views
from hsinet.solvers.blend import consensus, leeway_of, stacking_weights
from hsinet.solvers.learnt_views import LearntFit, LearntView, Problem

#: Saved models refer to these by position.
LEARNT = (
    LearntView(Treatment("raw", 0, ""), curved=False, knots=32),
    LearntView(Treatment("raw", 1, "narrow"), curved=False, knots=48),
    LearntView(Treatment("raw", 1, "narrow"), knots=16),
    LearntView(Treatment("snv", 1, "narrow"), knots=16),
    LearntView(Treatment("snv", 2, "medium"), knots=16),
    LearntView(Treatment("snv", 0, ""), components=64, whitening=0.15, reach=2),
    LearntView(Treatment("snv", 1, "narrow"), components=48, whitening=0.5),
    LearntView(Treatment("raw", 1, "narrow"), components=48, whitening=0.35),
)


class HighEffort:
    """Stacks the blend of ``auto``'s own views with a blend of learnt views.

    The learnt views are blended first, so that their number does not outvote the others where groups are few.
    Its tensors join those of ``auto``, whose ``support`` it shares.
    """

    def __init__(self, views: Views, landmarks: int) -> None:
        self.views, self.landmarks = views, landmarks

    def learn(self, train: TrainingSet, by_views: Tensor) -> tuple[State, Tensor]:
        """From the views' held-out predictions (rows, outputs): the tensors to keep, and the stack's own."""
        learnt, by_learnt = self._learn_views(train)
        stack, held_out = _stack([by_views, by_learnt], train)
        return _named("stack", stack) | _named("learnt", learnt), held_out

    def answer(self, state: State, x: Tensor, by_views: Tensor) -> Tensor:
        """The stack's predictions for preprocessed spectra, given the views'."""
        stack = _part("stack", state)
        parts = (lambda: by_views, lambda: self._by_learnt(_part("learnt", state), x, state["support"]))
        return _stacked([parts[number]() for number in _used(stack)], stack)

    def blend(self, state: State, views: dict[str, float]) -> dict[str, float]:
        """Every part that has a share, by name, given the views' shares among themselves."""
        learnt = dict(zip(map(str, LEARNT), state["learnt_shares"].tolist(), strict=True))
        parts = zip(state["stack_shares"].tolist(), (views, learnt), strict=True)
        return {name: whole * share for whole, part in parts for name, share in part.items() if whole * share}

    def _learn_views(self, train: TrainingSet) -> tuple[State, Tensor]:
        condensed, support = self.views.condense(train.x), train.support(self.landmarks)

        def fit(view: LearntView) -> tuple[LearntFit, Tensor]:
            x = self.views.treated(condensed, view.treatment)
            landmarks = x[support] if len(support) < len(x) else None
            problem = Problem(view, x, train.y, train.groups, landmarks, self.landmarks, train.seed)
            return problem.fit(), problem.held_out(train.folds)

        fits, predictions = zip(*side_by_side(fit, LEARNT, train.x.device), strict=True)
        state, held_out = _stack(predictions, train)
        for number, fitted in enumerate(fits):
            state |= _named(str(number), fitted._asdict())
        return state | {"rows": support.new_tensor(len(support))}, held_out

    def _by_learnt(self, state: State, x: Tensor, support: Tensor) -> Tensor:
        rows, predictions = int(state["rows"]), []
        spectra = self.views.condense(x), support[:rows]
        for number in _used(state):
            view, fit = LEARNT[number], LearntFit(**_part(str(number), state))
            treated, against = (self.views.treated(part, view.treatment) for part in spectra)
            predictions.append(
                fit._replace(weights=fit.weights[:rows]).predict(treated, against, view.curved)
            )
        return _stacked(predictions, state)


def _stack(held_out: Sequence[Tensor], train: TrainingSet) -> tuple[State, Tensor]:
    """The ``shares`` and ``leeway`` of a stack of these held-out predictions, and its own."""
    predictions = torch.stack(list(held_out))
    shares = stacking_weights(train.y - predictions, int(train.groups.max()) + 1)
    used = predictions[shares > 0]
    stack = {"shares": shares, "leeway": leeway_of(train.y - used, shares[shares > 0, None])}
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
