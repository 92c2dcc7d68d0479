"""The default model: a weighted average (blend) of ridge regressions on many views of the spectrum.

A *view* is one pretreatment and wavelength range, with a linear or a Matérn kernel. ``effort=high`` adds views that
learn their metric and a blend of networks, and combines the three blends by stacking.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import check_choice, check_integer
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.idle import ConfigContext, IdleRule
from hsinet.nn.mlp_blend import SCALES_BANDS_ITSELF, MLPBlendModel
from hsinet.numerics.arrays import TALL_ROWS, even_slices
from hsinet.numerics.execution import as_tensor, parallel_map
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.preprocessing.views import FINE, Treatment, Views
from hsinet.solvers.blend import (
    calibrate,
    calibrated_probabilities,
    deviation_limit,
    exponential_weights,
    is_significant_gain,
    robust_blend,
    stacking_weights,
)
from hsinet.solvers.model import OneByOneModel, State, TrainingSet
from hsinet.solvers.ridge import squared_errors
from hsinet.solvers.views import LearntFit, LearntProblem, LearntView, Rows, ViewFit, fit_views, matern

_MIN_RELATIVE_WEIGHT = 0.02  # views below this fraction of the largest weight are dropped, to predict faster
_SAMPLED_ROWS = 20_000  # a tall table is reduced to a random sample of this many rows
_MIN_ROWS_PER_CLASS = 200  # that sample is extended until each class has this many rows, or all of its rows
_TREATED_BYTES = 2**29  # the memory that pretreated copies of the spectra may use at one time
#: The views of ``effort=high`` that learn their metric. Saved models refer to them by position.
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
#: The settings of the networks of ``effort=high``. Saved models do not store them, and so depend on these values.
NETWORKS: dict[str, Any] = {"hidden": (48, 48), "steps": 750, "ranges": 8}


class AutoModel(OneByOneModel):
    """The default model, a blend of ridge regressions. :class:`hsinet.models.Auto` describes the arguments."""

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
        self.screen_rows = check_integer("model.screen_rows", screen_rows, least=32, most=10_000)
        self.finalists = check_integer("model.finalists", finalists, least=2)
        self.landmarks = check_integer("model.landmarks", landmarks, least=16, most=10_000)
        self.effort = check_choice("model.effort", effort, ("normal", "high"))
        self.joint = effort == "normal"  # at high effort, each trait learns metrics of its own

    @classmethod
    def trains_networks(cls, use: ConfigContext) -> bool:
        return bool(use["model.effort"] == "high")

    def bind(self, task: Task) -> None:
        """Set the model up for the task's bands, and list the possible views (pretreatments and wavelength ranges)."""
        super().bind(task)
        self.views = Views(self.preprocess.tissues, self.preprocess.stretches)
        self.further = HighEffort(task, self.preprocess, self.landmarks) if self.effort == "high" else None

    def subsample_member(self, samples: Samples, member: Member) -> Member:
        """Return the fit (member) with a random sample of its training rows, if it has very many.

        Each class keeps at least ``_MIN_ROWS_PER_CLASS`` rows, or all its rows if it has fewer.
        """
        if member.train.sum() <= TALL_ROWS:
            return member
        order = np.random.default_rng(member.seed).permutation(np.flatnonzero(member.train))
        kept = np.zeros_like(member.train)
        kept[order[:_SAMPLED_ROWS]] = True
        if samples.labels is not None:
            labels = samples.labels[order]
            for label in range(samples.task.outputs):
                kept[order[labels == label][:_MIN_ROWS_PER_CLASS]] = True
        return replace(member, train=kept)

    def learn(self, train: TrainingSet) -> State:
        """Fit the most promising views, weight them by their held-out errors, and return the tensors of the blend.

        A view is a ridge regression on one pretreatment and wavelength range. ``further`` adds the models of
        ``effort=high``.
        """
        is_finalist = self._screen_views(train)
        numbers = is_finalist.any(1).nonzero()[:, 0]
        fitted = self._fit_views(train, numbers.tolist())
        residuals = torch.stack([fit.residuals for fit in fitted])
        shares = exponential_weights(
            residuals.masked_fill(~is_finalist[numbers, None], torch.inf), bool(self.task.classes)
        )
        shares = shares * (shares >= _MIN_RELATIVE_WEIGHT * shares.amax(0))
        used = shares.any(1)
        shares = shares[used] / shares.sum(0)
        residuals = residuals[used]
        kept = [fit for fit, is_used in zip(fitted, used.tolist(), strict=True) if is_used]
        leeway = deviation_limit(residuals, shares)
        layout = [(len(fit.mean), len(fit.weights)) for fit in kept]
        state = {
            # The training spectra that a kernel compares new spectra with.
            "support": self.views.condense(train.x[train.support(self.landmarks)]),
            "numbers": numbers[used],
            "layout": numbers.new_tensor(layout),  # each view's number of rows in "scaling" and "weights"
            "scaling": torch.cat([torch.stack([fit.mean, fit.gain], 1) for fit in kept]),
            "weights": torch.cat([fit.weights for fit in kept]),
            "offsets": torch.stack([fit.offset for fit in kept]) + train.y.mean(0),
            "shares": shares,
            "leeway": leeway,  # how far a prediction may lie from the median before it is clipped
        }
        if self.further or self.task.classes:
            held_out = train.y - robust_blend(residuals, shares, leeway)
        if self.task.classes:
            state["calibration"] = calibrate(held_out, train.y)
            held_out = calibrated_probabilities(held_out, state["calibration"])
        if self.further:
            state |= self.further.learn(train, held_out)
        return state

    def answer(self, state: State, x: Tensor) -> Tensor:
        """Predict values or class probabilities (rows, outputs) from preprocessed spectra, by blending the views.

        A view is a ridge regression on one pretreatment and wavelength range. A curved view uses a Matérn kernel
        between ``x`` and stored training spectra (the support). ``state`` has the tensors from :meth:`learn`.
        """
        count = int(state["layout"][:, 0].count_nonzero())  # the remaining entries are padding
        numbers = state["numbers"][:count].tolist()
        feature_counts, weight_counts = state["layout"][:count].T.tolist()
        scalings = state["scaling"][: sum(feature_counts)].split(feature_counts)
        weights = state["weights"][: sum(weight_counts)].split(weight_counts)
        condensed = self.views.condense(x)
        predictions = {}
        for treatment, view_numbers in self._group_by_treatment(numbers).items():
            treated = x if treatment == FINE else self.views.treated(condensed, treatment)
            support = None  # pretreated only if a curved view needs it
            for number in view_numbers:
                view = self.views.all[number]
                position = numbers.index(number)
                mean, gain = scalings[position].T.contiguous()
                features = (view.columns(treated) - mean) * gain
                if view.curved:
                    if support is None:
                        support = self.views.treated(state["support"][: weight_counts[position]], treatment)
                    features = matern(features, (view.columns(support) - mean) * gain)
                predictions[number] = torch.addmm(state["offsets"][position], features, weights[position])
        stacked = torch.stack([predictions[number] for number in numbers])
        scores = robust_blend(stacked, state["shares"][:count], state["leeway"])
        predicted = calibrated_probabilities(scores, state["calibration"]) if self.task.classes else scores
        return self.further.answer(state, x, predicted) if self.further else predicted

    def parts(self, state: State, column: int) -> dict[str, float]:
        """Return the description and the weight of each ridge regression (view) or network in one output's blend."""
        pairs = zip(state["numbers"].tolist(), state["shares"][:, column].tolist(), strict=True)
        views = {str(self.views.all[number]): share for number, share in pairs if share}
        return self.further.parts(state, views) if self.further else views

    def member_bytes(self, samples: Samples) -> int:
        """Estimate the bytes of memory that one fit's tensors need."""
        support = min(len(samples.x), 2 * self.landmarks)  # the training spectra that are stored for kernels
        bands = sum(self.views.lengths)
        view_bytes = 16 * (support * bands + len(self.views.all) * (support + bands) * samples.task.outputs)
        return (
            (view_bytes + self.further.fit_bytes(samples)) * len(self.task.targets)
            if self.further
            else view_bytes
        )

    def row_floats(self) -> int:
        """Estimate how many numbers are in memory during prediction, for each fit (member) and row."""
        # Members predict one at a time, so they share this memory.
        shared = 4 * self.landmarks + 4 * len(self.views.all) * self.task.outputs
        shared += self.further.networks.row_floats() if self.further else 0
        return super().row_floats() + shared // len(self.members)

    def _screen_views(self, train: TrainingSet) -> Tensor:
        """Try all views on a sample of the rows, and return a mask (views, outputs) of the best for each output.

        A view is a ridge regression on one pretreatment and wavelength range. Only the best views are later fitted on
        all rows. On a small table the screening is skipped, and all views are kept.
        """
        views = self.views.all
        device = train.x.device
        is_finalist = torch.ones(len(views), train.y.shape[1], dtype=torch.bool, device=device)
        count = max(self.finalists, int(len(views) * (self.screen_rows / len(train.x)) ** 2))
        if 2 * count > len(views):  # screening would cost more than it saves
            return is_finalist
        fitted = self._fit_views(train.sample(self.screen_rows), range(len(views)))
        errors = squared_errors(torch.stack([fit.residuals for fit in fitted]), bool(self.task.classes))
        if views[-1].treatment == FINE:  # all bands, not averaged: slow, so kept only if it is best
            errors[-1].masked_fill_(errors[-1] > errors[:-1].amin(0), torch.inf)
        curved = torch.tensor([view.curved for view in views], device=device)[:, None]
        # Curved (Matérn) kernels improve more with more rows than linear ones. So half of the kept views are of
        # each kind.
        is_finalist.fill_(False)
        outputs = torch.arange(is_finalist.shape[1], device=device)
        for kind in (curved, ~curved):
            order = errors.masked_fill(~kind, torch.inf).argsort(dim=0, stable=True)
            is_finalist[order[: count // 2], outputs] = True
        return is_finalist

    def _fit_views(self, train: TrainingSet, view_numbers: Iterable[int]) -> list[ViewFit]:
        """Fit the views with these numbers, and return their fits in that order, with their held-out residuals.

        A view is a ridge regression on one pretreatment and wavelength range.
        """
        groups = as_tensor(train.groups, train.x.device)
        support = train.support(self.landmarks)
        rows = Rows(train.y - train.y.mean(0), groups, train.sizes, support, bool(self.task.classes))
        numbers = list(view_numbers)
        by_treatment = list(chain(*self._group_by_treatment(numbers).values()))
        # With very many rows, only a few pretreated copies of the spectra fit in memory at a time.
        treatment_bytes = 16 * len(train.x) * sum(self.views.lengths)
        batch_size = max(torch.get_num_threads(), _TREATED_BYTES // treatment_bytes)
        fitted: dict[int, ViewFit] = {}
        for batch in even_slices(len(numbers), batch_size):
            views = [self.views.all[number] for number in by_treatment[batch]]
            treated = self.views.apply_treatments(train.x, (view.treatment for view in views))
            fitted.update(zip(by_treatment[batch], fit_views(views, treated, rows), strict=True))
        return [fitted[number] for number in numbers]

    def _group_by_treatment(self, numbers: Iterable[int]) -> dict[Treatment, list[int]]:
        """Group the numbers of views (candidate regressions) by their pretreatment, so that each is computed once."""
        treatments: dict[Treatment, list[int]] = {}
        for number in numbers:
            treatments.setdefault(self.views.all[number].treatment, []).append(number)
        return treatments


class HighEffort:
    """The extra work of ``effort=high``: it stacks the ordinary views, the learnt views and a blend of networks.

    A view is a ridge regression on one pretreatment, and a learnt view also learns its distance metric. To stack is to
    take a weighted mean, with weights fitted to held-out predictions. Each of the three kinds is first blended by
    itself, so that a kind with many models does not dominate when there are few groups. Classes are stacked as
    probabilities. Unless the stack is significantly better on the inner folds, the ordinary views predict alone. The
    tensors are stored with those of :class:`AutoModel`, whose ``support`` they share.
    """

    def __init__(self, task: Task, preprocess: Preprocess, landmarks: int) -> None:
        self.classes = bool(task.classes)
        self.landmarks = landmarks
        self.networks = MLPBlendModel(preprocess, **NETWORKS)
        self.networks.bind(task)
        self.views = self.networks.views

    def learn(self, train: TrainingSet, by_views: Tensor) -> State:
        """Fit the extra models of ``effort=high`` and the weights of their mean (the stack), and return their tensors.

        The extra models are networks, and ridge regressions with a learnt metric. ``by_views`` (rows, outputs) are the
        held-out predictions of the ordinary ridge blend. That blend gets all the weight unless the stack is
        significantly better.
        """
        learnt, by_learnt = self._learn_views(train)
        networks, by_networks = self.networks.learn_held_out(train)
        stack, by_stack = _fit_stack([by_views, by_learnt, by_networks], train, self.classes)
        if not is_significant_gain(train.y, by_views, by_stack, train.groups, self.classes):
            stack["shares"] = stack["shares"].new_tensor([1, 0, 0])
        return _add_prefix("stack", stack) | _add_prefix("learnt", learnt) | _add_prefix("networks", networks)

    def answer(self, state: State, x: Tensor, by_views: Tensor) -> Tensor:
        """Predict from preprocessed spectra ``x`` with the stack: a weighted mean of three blends of models.

        The blends are the ordinary ridge regressions (whose predictions are ``by_views``), those with a learnt metric,
        and the networks. A blend with zero weight is not computed.
        """
        stack = _select_prefix("stack", state)
        blends = (
            lambda: by_views,
            lambda: self._predict_by_learnt_views(_select_prefix("learnt", state), x, state["support"]),
            lambda: self.networks.answer(_select_prefix("networks", state), x),
        )
        return _apply_stack([blends[number]() for number in _used_parts(stack)], stack)

    def parts(self, state: State, views: dict[str, float]) -> dict[str, float]:
        """Return the description and overall weight of every model that has any weight in the final prediction.

        ``views`` holds the weights of the ordinary ridge regressions (views) within their own blend.
        """
        learnt = dict(zip(map(str, LEARNT), state["learnt_shares"].tolist(), strict=True))
        networks = self.networks.parts(_select_prefix("networks", state), 0)
        weights: dict[str, float] = {}
        for blend_weight, blend in zip(
            state["stack_shares"].tolist(), (views, learnt, networks), strict=True
        ):
            weights |= {
                name: blend_weight * weight for name, weight in blend.items() if blend_weight * weight
            }
        return weights

    def fit_bytes(self, samples: Samples) -> int:
        """Estimate the bytes of memory for one fit's networks and its ridge regressions with a learnt metric."""
        axes = sum(view.components for view in LEARNT) * sum(self.views.lengths)
        return self.networks.member_bytes(samples) + 16 * axes

    def _learn_views(self, train: TrainingSet) -> tuple[State, Tensor]:
        """Fit all learnt views (ridge regressions with a learnt metric), and the weights of their mean.

        Return their tensors, and that weighted mean of their held-out predictions.
        """
        condensed = self.views.condense(train.x)
        support = train.support(self.landmarks)

        def fit(view: LearntView) -> tuple[State, Tensor]:
            """Fit one ridge regression with a learnt metric, and return its tensors and its held-out predictions.

            For classes, the predictions are calibrated probabilities.
            """
            x = self.views.treated(condensed, view.treatment)
            landmarks = x[support] if len(support) < len(x) else None
            problem = LearntProblem(view, x, train.y, train.groups, landmarks, self.landmarks, train.seed)
            fitted = problem.fit()._asdict()
            held_out = problem.predict_held_out(train.folds)
            if self.classes:
                fitted["calibration"] = calibrate(held_out, train.y)
                held_out = calibrated_probabilities(held_out, fitted["calibration"])
            return fitted, held_out

        fits, predictions = zip(*parallel_map(fit, LEARNT, train.x.device), strict=True)
        state, held_out = _fit_stack(predictions, train, self.classes)
        for number, fitted in enumerate(fits):
            state |= _add_prefix(str(number), fitted)
        return state | {"rows": support.new_tensor(len(support))}, held_out

    def _predict_by_learnt_views(self, state: State, x: Tensor, support: Tensor) -> Tensor:
        """Return the weighted mean prediction (rows, outputs) of the ridge regressions with a learnt metric.

        ``x`` are preprocessed spectra. ``support`` are the stored training spectra that a kernel compares them with.
        """
        rows = int(state["rows"])  # the remaining support rows are padding
        condensed = self.views.condense(x)
        support = support[:rows]
        predictions = []
        for number in _used_parts(state):
            view = LEARNT[number]
            fitted = _select_prefix(str(number), state)
            fit = LearntFit(
                fitted["mean"], fitted["gain"], fitted["axes"], fitted["weights"][:rows], fitted["offset"]
            )
            treated = self.views.treated(condensed, view.treatment)
            scores = fit.predict(treated, self.views.treated(support, view.treatment), view.curved)
            predictions.append(
                calibrated_probabilities(scores, fitted["calibration"]) if self.classes else scores
            )
        return _apply_stack(predictions, state)


def _fit_stack(held_out: Sequence[Tensor], train: TrainingSet, classes: bool) -> tuple[State, Tensor]:
    """Fit a stack: the weights of a mean of several models, from their held-out predictions, each (rows, outputs).

    ``classes`` says that the predictions are class probabilities.

    Returns:
        The tensors ``shares`` (the weights) and ``leeway`` (how far a prediction may lie from the median before it
        is clipped); and the weighted mean of the held-out predictions.
    """
    predictions = torch.stack(list(held_out))
    shares = stacking_weights(train.y - predictions, int(train.groups.max()) + 1)
    used = predictions[shares > 0]
    leeway = deviation_limit(train.y - used, shares[shares > 0, None])
    # Probabilities must not be clipped, or they would not sum to 1. A leeway of 1 never clips them.
    stack = {"shares": shares, "leeway": torch.ones_like(leeway) if classes else leeway}
    return stack, _apply_stack(used.unbind(), stack)


def _used_parts(stack: State) -> list[int]:
    """Return the numbers of the models that have a weight above zero in a stack (a weighted mean of models)."""
    return stack["shares"].nonzero()[:, 0].tolist()


def _apply_stack(predictions: Sequence[Tensor], stack: State) -> Tensor:
    """Return the weighted mean of several models' predictions, each clipped to within ``leeway`` of their median.

    ``stack`` has the weights. ``predictions`` has one entry for each model whose weight is above zero, in order.
    """
    return robust_blend(
        torch.stack(list(predictions)), stack["shares"][_used_parts(stack), None], stack["leeway"]
    )


def _add_prefix(prefix: str, state: State) -> State:
    """Return the tensors with ``prefix`` and an underscore put before each name."""
    return {f"{prefix}_{name}": tensor for name, tensor in state.items()}


def _select_prefix(prefix: str, state: State) -> State:
    """Return the tensors whose names start with ``prefix`` and an underscore, with that start removed."""
    start = f"{prefix}_"
    return {name.removeprefix(start): tensor for name, tensor in state.items() if name.startswith(start)}
