"""The default model: a blend of linear and kernel ridge regressions on many treatments of the spectrum.

``effort=high`` adds views that learn their metric and a blend of networks, and stacks the three blends.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import one_of, whole
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.idle import IdleRule, Use
from hsinet.nn.mlp_blend import SCALES_BANDS_ITSELF, MLPBlendModel
from hsinet.numerics.arrays import TALL_ROWS, even_slices
from hsinet.numerics.execution import as_tensor, side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.preprocessing.views import FINE, Treatment, Views
from hsinet.solvers.blend import (
    calibrate,
    consensus,
    exponential_weights,
    is_clear_gain,
    leeway_of,
    probabilities,
    stacking_weights,
)
from hsinet.solvers.model import OneByOneModel, State, TrainingSet
from hsinet.solvers.ridge import squared_errors
from hsinet.solvers.views import LearntFit, LearntView, Problem, Rows, ViewFit, fit_views, matern

_SLIGHT = 0.02  # of the heaviest view's share; lighter ones are dropped, to make predicting quick
_THINNED_ROWS, _LEAST_OF_CLASS = 20_000, 200
_TREATED_BYTES = 2**29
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


class AutoModel(OneByOneModel):
    """The blend. :class:`hsinet.models.Auto` describes the arguments."""

    chooses_treatments = True
    idle_rules = (
        *OneByOneModel.idle_rules,
        SCALES_BANDS_ITSELF,
        IdleRule(
            "trainer.max_epochs",
            lambda use: True,
            "except on networks, such as model=mlp.",
            unless="trainer.max_epochs=null",
        ),
    )

    def __init__(
        self,
        preprocess: Preprocess | None = None,
        screen_rows: int = 300,
        finalists: int = 8,
        landmarks: int = 600,
        effort: str = "normal",
    ) -> None:
        super().__init__(preprocess)
        self.screen_rows = whole("model.screen_rows", screen_rows, least=32, most=10_000)
        self.finalists = whole("model.finalists", finalists, least=2)
        self.landmarks = whole("model.landmarks", landmarks, least=16, most=10_000)
        self.effort = one_of("model.effort", effort, ("normal", "high"))
        self.joint = effort == "normal"  # what a view learns to look at differs from trait to trait

    @classmethod
    def trains_networks(cls, use: Use) -> bool:
        return bool(use["model.effort"] == "high")

    def bind(self, task: Task) -> None:
        super().bind(task)
        self.views = Views(self.preprocess.tissues, self.preprocess.stretches)
        self.further = HighEffort(task, self.preprocess, self.landmarks) if self.effort == "high" else None

    def thinned(self, samples: Samples, member: Member) -> Member:
        """Of very many rows a random sample, in which a rare class keeps enough to be learnt."""
        if member.train.sum() <= TALL_ROWS:
            return member
        order = np.random.default_rng(member.seed).permutation(np.flatnonzero(member.train))
        kept = np.zeros_like(member.train)
        kept[order[:_THINNED_ROWS]] = True
        if samples.labels is not None:
            labels = samples.labels[order]
            for label in range(samples.task.outputs):
                kept[order[labels == label][:_LEAST_OF_CLASS]] = True
        return replace(member, train=kept)

    def learn(self, train: TrainingSet) -> State:
        entered = self._finalists(train)
        numbers = entered.any(1).nonzero()[:, 0]
        fitted = self._fit(train, numbers.tolist())
        residuals = torch.stack([fit.residuals for fit in fitted])
        shares = exponential_weights(
            residuals.masked_fill(~entered[numbers, None], torch.inf), bool(self.task.classes)
        )
        shares = shares * (shares >= _SLIGHT * shares.amax(0))
        used = shares.any(1)
        shares, residuals = shares[used] / shares.sum(0), residuals[used]
        kept = [fit for fit, use in zip(fitted, used.tolist(), strict=True) if use]
        leeway = leeway_of(residuals, shares)
        layout = [(len(fit.mean), len(fit.weights)) for fit in kept]
        state = {
            "support": self.views.condense(train.x[train.support(self.landmarks)]),
            "numbers": numbers[used],
            "layout": numbers.new_tensor(layout),  # each view's part of the next two
            "scaling": torch.cat([torch.stack([fit.mean, fit.gain], 1) for fit in kept]),
            "weights": torch.cat([fit.weights for fit in kept]),
            "offsets": torch.stack([fit.offset for fit in kept]) + train.y.mean(0),
            "shares": shares,
            "leeway": leeway,
        }
        if self.further or self.task.classes:
            held_out = train.y - consensus(residuals, shares, leeway)
        if self.task.classes:
            state["calibration"] = calibrate(held_out, train.y)
            held_out = probabilities(held_out, state["calibration"])
        if self.further:
            state |= self.further.learn(train, held_out)
        return state

    def answer(self, state: State, x: Tensor) -> Tensor:
        count = int(state["layout"][:, 0].count_nonzero())
        numbers, (widths, lengths) = state["numbers"][:count].tolist(), state["layout"][:count].T.tolist()
        scalings = state["scaling"][: sum(widths)].split(widths)
        weights = state["weights"][: sum(lengths)].split(lengths)
        condensed, predictions = self.views.condense(x), {}
        for treatment, alike in self._by_treatment(numbers).items():
            treated, support = x if treatment == FINE else self.views.treated(condensed, treatment), None
            for number in alike:
                view, at = self.views.all[number], numbers.index(number)
                mean, gain = scalings[at].T.contiguous()
                features = (view.columns(treated) - mean) * gain
                if view.curved:
                    if support is None:
                        support = self.views.treated(state["support"][: lengths[at]], treatment)
                    features = matern(features, (view.columns(support) - mean) * gain)
                predictions[number] = torch.addmm(state["offsets"][at], features, weights[at])
        stacked = torch.stack([predictions[number] for number in numbers])
        scores = consensus(stacked, state["shares"][:count], state["leeway"])
        predicted = probabilities(scores, state["calibration"]) if self.task.classes else scores
        return self.further.answer(state, x, predicted) if self.further else predicted

    def parts(self, state: State, column: int) -> dict[str, float]:
        pairs = zip(state["numbers"].tolist(), state["shares"][:, column].tolist(), strict=True)
        views = {str(self.views.all[number]): share for number, share in pairs if share}
        return self.further.parts(state, views) if self.further else views

    def member_bytes(self, samples: Samples) -> int:
        support, bands = min(len(samples.x), 2 * self.landmarks), sum(self.views.lengths)
        views = 16 * (support * bands + len(self.views.all) * (support + bands) * samples.task.outputs)
        return (views + self.further.fit_bytes(samples)) * len(self.task.targets) if self.further else views

    def row_floats(self) -> int:
        shared = 4 * self.landmarks + 4 * len(self.views.all) * self.task.outputs  # members take turns
        shared += self.further.networks.row_floats() if self.further else 0
        return super().row_floats() + shared // len(self.members)

    def _finalists(self, train: TrainingSet) -> Tensor:
        """(views, outputs): which views each output takes to all rows."""
        views, device = self.views.all, train.x.device
        entered = torch.ones(len(views), train.y.shape[1], dtype=torch.bool, device=device)
        count = max(self.finalists, int(len(views) * (self.screen_rows / len(train.x)) ** 2))
        if 2 * count > len(views):  # the trial would cost more than it saves
            return entered
        fitted = self._fit(train.sample(self.screen_rows), range(len(views)))
        errors = squared_errors(torch.stack([fit.residuals for fit in fitted]), bool(self.task.classes))
        if views[-1].treatment == FINE:  # it is slow on many rows, so it must win outright
            errors[-1].masked_fill_(errors[-1] > errors[:-1].amin(0), torch.inf)
        curved = torch.tensor([view.curved for view in views], device=device)[:, None]
        # A sample understates what curvature gains with more rows, so the two kinds of kernel do not compete.
        entered.fill_(False)
        outputs = torch.arange(entered.shape[1], device=device)
        for kind in (curved, ~curved):
            order = errors.masked_fill(~kind, torch.inf).argsort(dim=0, stable=True)
            entered[order[: count // 2], outputs] = True
        return entered

    def _fit(self, train: TrainingSet, numbers: Iterable[int]) -> list[ViewFit]:
        """The views of these numbers, each with its residuals on the inner folds."""
        groups, support = as_tensor(train.groups, train.x.device), train.support(self.landmarks)
        rows = Rows(train.y - train.y.mean(0), groups, train.sizes, support, bool(self.task.classes))
        numbers, fitted = list(numbers), dict[int, ViewFit]()
        by_treatment = list(chain(*self._by_treatment(numbers).values()))
        # On very many rows, only a few treatments are held at a time.
        most = max(torch.get_num_threads(), _TREATED_BYTES // (16 * len(train.x) * sum(self.views.lengths)))
        for run in even_slices(len(numbers), most):
            views = [self.views.all[number] for number in by_treatment[run]]
            treated = self.views.all_treated(train.x, (view.treatment for view in views))
            fitted.update(zip(by_treatment[run], fit_views(views, treated, rows), strict=True))
        return [fitted[number] for number in numbers]

    def _by_treatment(self, numbers: Iterable[int]) -> dict[Treatment, list[int]]:
        treatments: dict[Treatment, list[int]] = {}
        for number in numbers:
            treatments.setdefault(self.views.all[number].treatment, []).append(number)
        return treatments


class HighEffort:
    """Stacks the blend of ``auto``'s own views with a blend of learnt views and a blend of networks.

    Each kind is blended first, so that its number cannot outvote the others where groups are few. Classes are stacked
    as probabilities. Unless the stack clearly beats ``auto``'s own views on the inner folds, those alone predict.
    The tensors join those of ``auto``, whose ``support`` the learnt views share.
    """

    def __init__(self, task: Task, preprocess: Preprocess, landmarks: int) -> None:
        self.classes, self.landmarks = bool(task.classes), landmarks
        self.networks = MLPBlendModel(preprocess, **NETWORKS)
        self.networks.bind(task)
        self.views = self.networks.views

    def learn(self, train: TrainingSet, by_views: Tensor) -> State:
        """The tensors to keep, given the views' held-out predictions (rows, outputs)."""
        learnt, by_learnt = self._learn_views(train)
        networks, by_networks = self.networks.learn_held_out(train)
        stack, by_stack = _stack([by_views, by_learnt, by_networks], train, self.classes)
        if not is_clear_gain(train.y, by_views, by_stack, train.groups, self.classes):
            stack["shares"] = stack["shares"].new_tensor([1, 0, 0])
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
