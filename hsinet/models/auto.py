"""The default model: a blend of linear and kernel ridge regressions on many treatments of the spectrum."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import one_of, whole
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.models.high_effort import HighEffort
from hsinet.models.one_by_one import OneByOne, State, TrainingSet
from hsinet.numerics.arrays import TALL_ROWS, even_slices
from hsinet.numerics.execution import as_tensor
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.preprocessing.views import FINE, Treatment, Views
from hsinet.solvers.blend import consensus, exponential_weights, leeway_of
from hsinet.solvers.probabilities import calibrate, probabilities
from hsinet.solvers.ridge import squared_errors
from hsinet.solvers.view_ridge import Rows, ViewFit, fit_views, matern

_SLIGHT = 0.02  # of the heaviest view's share; lighter ones are dropped, to make predicting quick
_THINNED_ROWS, _LEAST_OF_CLASS = 20_000, 200
_TREATED_BYTES = 2**29


class Auto(OneByOne):
    """A blend of ridge regressions on many views of the spectrum, weighted by their errors on inner grouped folds.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        screen_rows: With well over this many training rows, the views first compete on a sample of them.
        finalists: The fewest views that each target then takes to all rows; half are linear.
        landmarks: With over twice as many training rows, kernels are taken against this many of them.
        effort: ``normal``, or ``high`` to blend networks and views that learn what to look at, too.

    Example:
        >>> Auto(finalists=4).finalists
        4
    """

    chooses_treatments = True  # so a benchmark offers it the spectra as measured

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
            state |= self.further.learn(train, held_out, self.cuda_graphs)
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
