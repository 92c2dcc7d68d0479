"""Checks on a trial's family signal: between blocks, sites and tissues, and band by band."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd

from hsinet.breeding.mixed_model import TrialFit
from hsinet.breeding.trial import Trial
from hsinet.evaluation.resampling import benjamini_hochberg, bootstrap_interval, sign_flip_test

BEST_SHARE = 0.2  # of the groups, which count as a site's best
_MOST_BANDS = 400
_MOST_BANDS_OF_OTHER_DESIGNS = 40
_VALUES_AT_ONCE = 2**21


def correlation(first: np.ndarray, second: np.ndarray, method: str = "pearson") -> float:
    """Over the positions where both are known; NaN if there are under three, or one is constant."""
    return float(pd.DataFrame({0: first, 1: second}).corr(method, min_periods=3).iloc[0, 1])


def _block_deviations(count: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Cell means (..., families, blocks) less their block's mean cell; NaN where a cell is empty."""
    filled = count > 0
    centre = (mean * filled).sum(-2, keepdims=True) / np.maximum(filled.sum(-2, keepdims=True), 1)
    return np.where(filled, mean - centre, np.nan)


def concordance(trial: Trial) -> pd.DataFrame:
    """Spearman's correlation of family means between two blocks, or else between odd and even blocks."""
    rows = []
    by_trait = _block_deviations(trial.cells.count, trial.cells.mean)
    for trait, deviations in zip(trial.traits, by_trait, strict=True):
        blocks = pd.DataFrame(deviations).dropna(axis=1, how="all")
        odd, even = (blocks.iloc[:, start::2].mean(axis=1).to_numpy() for start in (0, 1))
        rows.append((trait, int((~np.isnan(odd + even)).sum()), correlation(odd, even, "spearman")))
    return pd.DataFrame(rows, columns=["target", "groups", "spearman"])


def tissue_pairs(traits: Sequence[str], tissues: Sequence[str]) -> list[tuple[int, int]]:
    """Traits whose names differ only in the tissue that they start with."""
    rests = [
        (position, trait[len(tissue) :].casefold())
        for tissue in dict.fromkeys(name.casefold() for name in tissues if name)
        for position, trait in enumerate(traits)
        if trait.casefold().startswith(tissue)
    ]
    return [(a, b) for (a, rest), (b, other) in combinations(rests, 2) if rest == other and a != b]


def tissue_contrasts(
    trial: Trial, blups: np.ndarray, pairs: Sequence[tuple[int, int]], seed: int = 0
) -> pd.DataFrame:
    """For each pair of traits, the mean difference within trees and the correlation of ``blups`` (traits, families).

    Relatives' differences are not independent, so the interval and the test resample whole families.
    """
    blups = np.where(trial.assays.T > 0, blups, np.nan)
    rows = []
    for a, b in pairs:
        within_trees = pd.Series(trial.values[:, a] - trial.values[:, b]).dropna()
        if within_trees.empty:
            continue
        families = within_trees.groupby(trial.design.family[within_trees.index])
        lower, upper = bootstrap_interval(families.mean().to_numpy(), families.size().to_numpy(), seed=seed)
        p = float(sign_flip_test(families.sum().to_numpy(), draws=10_000, seed=seed))
        related = (correlation(blups[a], blups[b], method) for method in ("pearson", "spearman"))
        rows.append((trial.traits[a], trial.traits[b], within_trees.mean(), lower, upper, p, *related))
    columns = ["first", "second", "difference", "lower", "upper", "p", "blup_pearson", "blup_spearman"]
    contrasts = pd.DataFrame(rows, columns=columns)
    contrasts.insert(6, "p_adjusted", benjamini_hochberg(contrasts["p"].to_numpy()) if rows else np.nan)
    return contrasts


def band_shares(trial: Trial) -> pd.DataFrame:
    """The genetic share of the variance at evenly spaced bands; NaN where it cannot be estimated."""
    model = replace(trial.model.without_field(), residual_by_site=False)  # these would take too long
    most = _MOST_BANDS if model.plain else _MOST_BANDS_OF_OTHER_DESIGNS
    chosen = np.arange(0, len(trial.bands), math.ceil(len(trial.bands) / most) or 1)
    size = max(len(trial.spectra), trial.design.families * trial.design.blocks)
    shares = [np.empty(0)]
    for bands in filter(len, np.array_split(chosen, 1 + len(chosen) * size // _VALUES_AT_ONCE)):
        values = trial.spectra[:, bands]
        fit = model.fit(np.where(np.isfinite(values), values, np.nan))
        shares.append(np.where(fit.estimable, fit.share, np.nan))
    shown = trial.bands[chosen]
    return pd.DataFrame(
        {"tissue": shown.tissue, "wavelength": shown.wavelengths, "share": np.concatenate(shares)}
    )


def cross_block_accuracy(trial: Trial, predicted: np.ndarray) -> pd.DataFrame:
    """Correlations of each block's held-out predictions (traits, families, blocks) with lab values in other blocks.

    Different trees share only their family, so what one tree's spectrum and assay have in common cannot lift it.
    ``lab`` is the same figure for the block's own lab values, which is what perfect spectra would reach.
    """
    lab = _block_deviations(trial.cells.count, trial.cells.mean)
    spectra = _block_deviations(~np.isnan(predicted), np.nan_to_num(predicted))
    others = (~np.isnan(lab)).sum(2, keepdims=True) - ~np.isnan(lab)
    elsewhere = (np.nansum(lab, 2, keepdims=True) - np.nan_to_num(lab)) / np.where(others > 0, others, np.nan)
    rows = [
        (trait, correlation(predictions.ravel(), other.ravel()), correlation(own.ravel(), other.ravel()))
        for trait, predictions, own, other in zip(trial.traits, spectra, lab, elsewhere, strict=True)
    ]
    return pd.DataFrame(rows, columns=["target", "spectra", "lab"]).dropna(subset="spectra")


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
    best_shared: Mapping[str, float]  # by site, the share of its best that are also the best overall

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
                here = grown[np.argsort(-values[grown], kind="stable")]
                everywhere = grown[np.argsort(-overall[grown], kind="stable")]
                orders[site] = trial.families[here]
                best_shared[site] = float(np.isin(here[:count], everywhere[:count]).mean())
        p = min(1, fit[used].p_value(term)[compared].min() * compared.sum())
        return cls(float(squares @ shared / (squares @ total)), float(p), orders, best_shared)

    @property
    def odd_site(self) -> str:
        """The site whose best agree least with those over all sites."""
        return min(self.best_shared, key=self.best_shared.__getitem__)


def _trees_by_site(trial: Trial, traits: np.ndarray | slice = slice(None)) -> np.ndarray:
    """How many trees have a value (traits, sites, families)."""
    known = ~np.isnan(trial.values[:, traits])
    trees = np.zeros((known.shape[1], len(trial.model.sites), len(trial.families)), int)
    tree, trait = np.nonzero(known)
    np.add.at(trees, (trait, trial.model.site[tree], trial.design.family[tree]), 1)
    return trees
