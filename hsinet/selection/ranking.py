"""The ranked list of candidates: families, or individual trees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
import pandas as pd

from hsinet.breeding.fit import Estimates
from hsinet.selection.index import Index

_DRAWS, _FEWEST_DRAWS, _VALUES_DRAWN = 2000, 200, 20_000_000


@dataclass(frozen=True)
class Candidates:
    """What can be selected, with its effects on the traits."""

    names: Mapping[str, np.ndarray]  # the columns that name them: group, or id and group
    family: np.ndarray  # (candidates,) codes; −1 where unknown
    assayed: np.ndarray  # (candidates,) whether the lab has every trait
    known: np.ndarray  # (candidates,) whether anything speaks for or against it
    effects: Estimates  # (traits, candidates)
    facts: Mapping[str, np.ndarray]  # the ranking's last columns
    # Those without a row in the table, as individuals of the kinship. Among families, they come last.
    untested: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def chosen(self, score: np.ndarray, count: int, max_per_family: int | None = None) -> np.ndarray:
        """(candidates,) the ``count`` highest, passing over those whose family is full. None, if all are equal."""
        order = np.flatnonzero(self.known)[np.argsort(-score[self.known], kind="stable")]
        if max_per_family:
            family = self.family[order]
            order = order[(pd.Series(family).groupby(family).cumcount() < max_per_family) | (family < 0)]
        chosen = np.zeros(len(score), bool)
        chosen[order[:count]] = np.ptp(score[self.known]) > 0
        return chosen


def ranking(
    candidates: Candidates,
    traits: Sequence[str],
    index: Index,
    level: float,
    max_per_family: int | None = None,
) -> pd.DataFrame:
    """The candidates from the best down, indexed by their places in ``candidates``.

    One of which nothing is known is last and has no rank; so has every one if the index is flat.
    """
    score = index.coefficients @ candidates.effects.value + 0.0
    errors, doubt = index.errors(candidates.effects)
    count, reach = index.count(int(candidates.known.sum())), NormalDist().inv_cdf((1 + level) / 2)
    selected = candidates.chosen(score, count, max_per_family)
    ranked, chance = candidates.known & selected.any(), np.full(len(score), np.nan)
    if ranked.any():
        chance[ranked] = _chance_of_top(score[ranked], doubt[ranked], count)

    rank = pd.Series(score).where(ranked).rank(ascending=False, method="first").astype("Int64")
    first = {
        **candidates.names,
        "rank": rank,
        "index": score,
        "selected": selected,
        "assayed": candidates.assayed,
    }
    later = {"index_lower": score - reach * doubt, "index_upper": score + reach * doubt, "chance_top": chance}
    labels = [
        f"{trait} (trait)" if trait in {*first, *later, *candidates.facts} else trait for trait in traits
    ]
    values = index.mean[:, None] + candidates.effects.value
    for label, value, margin in zip(labels, values, reach * errors, strict=True):
        later |= {f"{label}_lower": value - margin, f"{label}_upper": value + margin}
    columns = [*first.items(), *zip(labels, values, strict=True), *later.items(), *candidates.facts.items()]
    table = pd.concat([pd.Series(column, name=name) for name, column in columns], axis=1)
    return table.sort_values("rank", kind="stable")


def _chance_of_top(score: np.ndarray, doubt: np.ndarray, count: int) -> np.ndarray:
    """How often each candidate's true index is among the top ``count``, given its error."""
    rng, hits = np.random.default_rng(0), np.zeros(len(score))
    rounds = int(np.clip(_VALUES_DRAWN // len(score), _FEWEST_DRAWS, _DRAWS)) // 100
    for _ in range(rounds):
        draws = score + doubt * rng.standard_normal((100, len(score)))
        hits += np.bincount(np.argpartition(-draws, count - 1)[:, :count].ravel(), minlength=len(score))
    return hits / (100 * rounds)
