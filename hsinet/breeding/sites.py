"""Several sites: each group's value at each, and how far the sites agree."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hsinet.breeding.fit import TrialFit
from hsinet.breeding.trial import Trial

BEST_SHARE = 0.2  # of the groups, which count as a site's best


def site_values(trial: Trial, fit: TrialFit, directions: np.ndarray) -> pd.DataFrame:
    """Each group's effect at each site where the trait was measured, with its rank among those that grew there.

    Rank 1 is the highest value, or the lowest where ``directions`` (traits,) has −1.
    """
    model = trial.model
    if len(model.sites) < 2:
        return pd.DataFrame(
            columns=["group", "target", "site", "value", "pev", "reliability", "trees", "rank"]
        )
    found = fit.by_site
    trees = _trees_by_site(trial)
    cells = np.nonzero(trees.any(2, keepdims=True) & (trees.any(1, keepdims=True) | model.related))
    values = pd.DataFrame(
        {
            "group": trial.families[cells[2]],
            "target": np.array(trial.traits, dtype=object)[cells[0]],
            "site": model.sites[cells[1]],
            **{name: getattr(found, name)[cells] for name in ("value", "pev", "reliability")},
            "trees": trees[cells],
        }
    )
    grown = (values.value * directions[cells[0]])[values.trees > 0].groupby([values.target, values.site])
    return values.assign(rank=grown.rank(method="min", ascending=False).astype("Int64"))


@dataclass(frozen=True)
class SiteOrders:
    """How the sites order the groups by a weighted sum of the traits, of which more is better."""

    correlation: float  # genetic, between sites (Burdon's type B)
    p: float  # that it is 1
    orders: Mapping[str, np.ndarray]  # by site, the names of the groups that grew there, the best first
    best_shared: Mapping[
        str, float
    ]  # by site, the share of its best that are the best of those over all sites

    @classmethod
    def of(cls, trial: Trial, fit: TrialFit, weights: np.ndarray) -> "SiteOrders | None":
        """None, unless a trait with one of the ``weights`` (traits,) can be compared between sites.

        The traits are independent in the model, so their variances add up, and their p has Bonferroni's correction.
        """
        term = trial.model.place("site")
        if term is None:
            return None
        used = np.flatnonzero(weights)
        trees = _trees_by_site(trial, used)
        shared = fit.groups.variance.mean(1)[used]
        total = shared + fit.variance("site")[used]
        compared = fit.estimated[used, term] & (total > 0) & (trees.any(2).sum(1) > 1)
        if not compared.any():
            return None
        squares = weights[used] ** 2 * compared
        overall = weights @ fit.merit.value
        local = np.tensordot(weights[used], fit.by_site.value[used], 1)
        orders = {}
        best_shared = {}
        for site, values, counts in zip(trial.model.sites, local, trees.sum(0), strict=True):
            grown = np.flatnonzero(counts)
            if len(grown):
                count = math.ceil(BEST_SHARE * len(grown))
                here, everywhere = (
                    grown[np.argsort(-score[grown], kind="stable")] for score in (values, overall)
                )
                orders[site] = trial.families[here]
                best_shared[site] = float(np.isin(here[:count], everywhere[:count]).mean())
        p = min(1, fit.site_p[used][compared].min() * compared.sum())
        return cls(float(squares @ shared / (squares @ total)), float(p), orders, best_shared)

    @property
    def odd_site(self) -> str:
        """The site whose best agree least with those over all sites."""
        return min(self.best_shared, key=self.best_shared.__getitem__)


def site_agreement(by_trait: Mapping[str, SiteOrders]) -> pd.DataFrame:
    """``site_agreement.csv``: a row for each trait, with the site that agrees least."""
    rows = [
        (trait, found.correlation, found.p, found.odd_site, found.best_shared[found.odd_site])
        for trait, found in by_trait.items()
    ]
    return pd.DataFrame(rows, columns=["target", "genetic_correlation", "p", "site", "best_shared"])


def _trees_by_site(trial: Trial, traits: np.ndarray | slice = slice(None)) -> np.ndarray:
    """How many trees have a value (traits, sites, families)."""
    known = ~np.isnan(trial.values[:, traits])
    trees = np.zeros((known.shape[1], len(trial.model.sites), len(trial.families)), int)
    tree, trait = np.nonzero(known)
    np.add.at(trees, (trait, trial.model.site[tree], trial.design.family[tree]), 1)
    return trees
