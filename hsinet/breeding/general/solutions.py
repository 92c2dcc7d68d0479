"""The solutions of the mixed-model equations at the fitted variances, and the errors of any sum of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from hsinet.breeding.general.elimination import Factor
from hsinet.breeding.general.equations import EffectOrder, Equations

_FLOATS_KEPT = 2**26


@dataclass(frozen=True)
class Solution:
    """One trial's effects. A *contrast* is a row of weights on them."""

    factor: Factor
    effects: np.ndarray  # (equations,) in the values' units, about their plain mean
    counted: np.ndarray  # (equations,) false for an effect that is held at zero
    mean: float

    def values(self, contrasts: sparse.csr_array) -> np.ndarray:
        return np.asarray(contrasts @ self.effects + 0.0)

    def errors(self, contrasts: sparse.csr_array) -> np.ndarray:
        """Their prediction error variances, over the residual variance."""
        return self.factor.variances(
            0, sparse.csr_array(contrasts @ sparse.diags_array(self.counted.astype(float)))
        )


class Solver:
    """Solves for a batch of values, which are ``centre + spread · scaled`` (records, batch), a trial at a time."""

    def __init__(
        self, layout: EffectOrder, scaled: np.ndarray, centre: np.ndarray, spread: np.ndarray
    ) -> None:
        self.layout, self.scaled, self.centre, self.spread = layout, scaled, centre, spread
        self._kept: dict[int, Solution] = {}

    @cached_property
    def _equations(self) -> Equations:
        return Equations(self.layout, self.scaled)

    def values(self, trial: int) -> np.ndarray:
        return np.asarray(self.centre[trial] + self.spread[trial] * self.scaled[:, trial])

    def solution(self, trial: int, ratios: np.ndarray) -> Solution:
        """At the trial's variance ``ratios``, which must be the same whenever it is asked for."""
        if trial not in self._kept:
            plan = self.layout.plan
            if (len(self._kept) + 1) * (len(plan.core) ** 2 + plan.slots) > _FLOATS_KEPT:
                self._kept.clear()
            self._kept[trial] = self._solve(trial, ratios)
        return self._kept[trial]

    def _solve(self, trial: int, ratios: np.ndarray) -> Solution:
        layout, equations = self.layout, self._equations
        factor, solved = equations.solved(np.array([trial]), ratios[None])
        counted, known = equations.active[:, trial].copy(), equations.known[:, trial]
        for span, ratio in zip(layout.spans, ratios, strict=True):
            counted[span] = ratio > 0
        effects = solved[:, 0] * counted * self.spread[trial]
        weights = layout.fixed.T @ known.astype(float) / max(1, known.sum())
        weights[: layout.blocks] = counted[: layout.blocks] / max(1, counted[: layout.blocks].sum())
        return Solution(factor, effects, counted, self.centre[trial] + weights @ effects[: len(weights)])
