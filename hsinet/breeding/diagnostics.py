"""Diagnostics of a trial's genetic signal: its agreement between blocks, sites and tissues, and its size by band."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd

from hsinet.breeding.mixed_model import TrialFit
from hsinet.breeding.trial import Trial
from hsinet.evaluation.resampling import benjamini_hochberg, bootstrap_interval, sign_flip_test

BEST_SHARE = 0.2  # the share of the groups that count as a site's best
# How many bands get a heritability. Families in blocks are much faster to fit than other designs.
_MAX_BANDS = 400
_MAX_BANDS_OF_OTHER_DESIGNS = 40
_VALUES_PER_CHUNK = 2**21  # trees × bands that are fitted together; 16 MB


def correlation(first: np.ndarray, second: np.ndarray, method: str = "pearson") -> float:
    """The Pearson or Spearman correlation of two vectors, over the positions where neither is NaN.

    It is NaN if there are fewer than three such positions, or if a vector is constant there.
    """
    return float(pd.DataFrame({0: first, 1: second}).corr(method, min_periods=3).iloc[0, 1])


def _block_deviations(count: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Each family×block cell's ``mean`` (..., families, blocks), minus the average of the cell means in its block.

    The result is NaN where ``count`` is 0.
    """
    filled = count > 0
    centre = (mean * filled).sum(-2, keepdims=True) / np.maximum(filled.sum(-2, keepdims=True), 1)
    return np.where(filled, mean - centre, np.nan)


def concordance(trial: Trial) -> pd.DataFrame:
    """For each trait, Spearman's correlation between the family means in the odd and in the even blocks.

    The table has the columns ``target``, ``groups`` (the families in both halves) and ``spearman``.
    """
    rows = []
    by_trait = _block_deviations(trial.cells.count, trial.cells.mean)
    for trait, deviations in zip(trial.traits, by_trait, strict=True):
        blocks = pd.DataFrame(deviations).dropna(axis=1, how="all")
        odd, even = (blocks.iloc[:, start::2].mean(axis=1).to_numpy() for start in (0, 1))
        rows.append((trait, int((~np.isnan(odd + even)).sum()), correlation(odd, even, "spearman")))
    return pd.DataFrame(rows, columns=["target", "groups", "spearman"])


def tissue_pairs(traits: Sequence[str], tissues: Sequence[str]) -> list[tuple[int, int]]:
    """The pairs of positions of traits whose names differ only in the tissue that they start with.

    >>> tissue_pairs(["bark_lignin", "height", "wood_lignin"], ["bark", "wood"])
    [(0, 2)]
    """
    suffixes = [
        (position, trait[len(tissue) :].casefold())
        for tissue in dict.fromkeys(name.casefold() for name in tissues if name)
        for position, trait in enumerate(traits)
        if trait.casefold().startswith(tissue)
    ]
    return [
        (first, second)
        for (first, first_suffix), (second, second_suffix) in combinations(suffixes, 2)
        if first_suffix == second_suffix and first != second
    ]


def tissue_contrasts(
    trial: Trial, blups: np.ndarray, pairs: Sequence[tuple[int, int]], seed: int = 0
) -> pd.DataFrame:
    """Compare pairs of traits, such as lignin in two tissues.

    The table gives their mean difference within trees, and the correlation of their BLUPs. Relatives' differences are
    not independent, so the interval and the test resample whole families.

    Args:
        trial: The trial.
        blups: (traits, families).
        pairs: Positions of two traits each. The result has a row for each pair that some tree has both values of.
        seed: The seed of the resampling.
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
        correlations = (correlation(blups[a], blups[b], method) for method in ("pearson", "spearman"))
        rows.append((trial.traits[a], trial.traits[b], within_trees.mean(), lower, upper, p, *correlations))
    columns = ["first", "second", "difference", "lower", "upper", "p", "blup_pearson", "blup_spearman"]
    contrasts = pd.DataFrame(rows, columns=columns)
    contrasts.insert(6, "p_adjusted", benjamini_hochberg(contrasts["p"].to_numpy()) if rows else np.nan)
    return contrasts


def band_shares(trial: Trial) -> pd.DataFrame:
    """The genetic share of the variance of the spectra at evenly spaced bands; NaN where it cannot be estimated.

    The table has the columns ``tissue``, ``wavelength`` and ``share``.
    """
    model = replace(trial.model.without_field(), residual_by_site=False)  # these would take too long
    max_bands = _MAX_BANDS if model.is_plain else _MAX_BANDS_OF_OTHER_DESIGNS
    chosen = np.arange(0, len(trial.bands), math.ceil(len(trial.bands) / max_bands) or 1)
    size = max(len(trial.spectra), trial.design.families * trial.design.blocks)
    shares = [np.empty(0)]
    for bands in filter(len, np.array_split(chosen, 1 + len(chosen) * size // _VALUES_PER_CHUNK)):
        values = trial.spectra[:, bands]
        fit = model.fit(np.where(np.isfinite(values), values, np.nan))
        shares.append(np.where(fit.estimable, fit.share, np.nan))
    shown = trial.bands[chosen]
    return pd.DataFrame(
        {"tissue": shown.tissue, "wavelength": shown.wavelengths, "share": np.concatenate(shares)}
    )


def cross_block_accuracy(trial: Trial, predicted: np.ndarray) -> pd.DataFrame:
    """For each trait, correlate a family's predictions in one block with its lab values in the other blocks.

    The spectra and the lab values then come from different trees, which share only their family. So a tree's own
    environment cannot raise this correlation. ``predicted`` (traits, families, blocks) holds the mean held-out
    prediction from the spectra of each family×block cell.

    Returns:
        A table with ``target``; ``spectra``, that correlation; and ``lab``, the same correlation for the block's own
        lab values, which is what perfect predictions would reach.
    """
    lab = _block_deviations(trial.cells.count, trial.cells.mean)
    spectra = _block_deviations(~np.isnan(predicted), np.nan_to_num(predicted))
    other_blocks = (~np.isnan(lab)).sum(2, keepdims=True) - ~np.isnan(lab)
    mean_elsewhere = (np.nansum(lab, 2, keepdims=True) - np.nan_to_num(lab)) / np.where(
        other_blocks > 0, other_blocks, np.nan
    )
    rows = [
        (trait, correlation(predictions.ravel(), other.ravel()), correlation(own.ravel(), other.ravel()))
        for trait, predictions, own, other in zip(trial.traits, spectra, lab, mean_elsewhere, strict=True)
    ]
    return pd.DataFrame(rows, columns=["target", "spectra", "lab"]).dropna(subset="spectra")


def site_values(trial: Trial, fit: TrialFit, directions: np.ndarray) -> pd.DataFrame:
    """``sites.csv``: each group's effect and rank at each site where the trait was measured.

    Rank 1 is the highest value, or the lowest for a trait whose entry in ``directions`` (traits,) is −1.
    """
    model = trial.model
    if len(model.sites) < 2:
        return pd.DataFrame(
            columns=["group", "target", "site", "value", "pev", "reliability", "trees", "rank"]
        )
    estimates = fit.by_site
    trees = _trees_by_site(trial)
    cells = np.nonzero(trees.any(2, keepdims=True) & (trees.any(1, keepdims=True) | model.related))
    trait, site, family = cells
    values = pd.DataFrame(
        {
            "group": trial.families[family],
            "target": np.array(trial.traits, dtype=object)[trait],
            "site": model.sites[site],
            "value": estimates.value[cells],
            "pev": estimates.pev[cells],
            "reliability": estimates.reliability[cells],
            "trees": trees[cells],
        }
    )
    signed_values = (values.value * directions[trait])[values.trees > 0].groupby([values.target, values.site])
    return values.assign(rank=signed_values.rank(method="min", ascending=False).astype("Int64"))


@dataclass(frozen=True)
class SiteRankings:
    """Each site's ranking of the groups by one trait or an index, and how well the sites agree."""

    correlation: float  # the genetic correlation between sites (Burdon's type B)
    p: float  # the p-value for a correlation of 1
    rankings: Mapping[str, np.ndarray]  # by site, the names of the groups that grew there, the best first
    best_shared: Mapping[str, float]  # by site, the share of its best groups that are also the best overall

    @classmethod
    def from_fit(cls, trial: Trial, fit: TrialFit, weights: np.ndarray) -> "SiteRankings | None":
        """Rank the groups at each site by the sum of the traits times ``weights`` (traits,), where higher is better.

        Returns None if no weighted trait can be compared between sites. The traits are treated as independent, so
        their variances add up, and their p-values get Bonferroni's correction.
        """
        term = trial.model.term_index("site")
        if term is None:
            return None
        used = np.flatnonzero(weights)
        trees = _trees_by_site(trial, used)
        genetic = fit.groups.variance.mean(1)[used]
        total = genetic + fit.variance("site")[used]
        is_comparable = fit.estimated[used, term] & (total > 0) & (trees.any(2).sum(1) > 1)
        if not is_comparable.any():
            return None
        squared_weights = weights[used] ** 2 * is_comparable
        overall = weights @ fit.merit.value
        by_site = np.tensordot(weights[used], fit.by_site.value[used], 1)
        rankings = {}
        best_shared = {}
        for site, values, counts in zip(trial.model.sites, by_site, trees.sum(0), strict=True):
            grown = np.flatnonzero(counts)
            if len(grown):
                count = math.ceil(BEST_SHARE * len(grown))
                at_site = grown[np.argsort(-values[grown], kind="stable")]
                over_all_sites = grown[np.argsort(-overall[grown], kind="stable")]
                rankings[site] = trial.families[at_site]
                best_shared[site] = float(np.isin(at_site[:count], over_all_sites[:count]).mean())
        p = min(1, fit[used].p_value(term)[is_comparable].min() * is_comparable.sum())
        return cls(
            float(squared_weights @ genetic / (squared_weights @ total)), float(p), rankings, best_shared
        )

    @property
    def least_typical_site(self) -> str:
        """The site whose best groups overlap least with the best groups over all sites."""
        return min(self.best_shared, key=self.best_shared.__getitem__)


def _trees_by_site(trial: Trial, traits: np.ndarray | slice = slice(None)) -> np.ndarray:
    """(traits, sites, families) how many trees have a value of each of the chosen ``traits``."""
    known = ~np.isnan(trial.values[:, traits])
    trees = np.zeros((known.shape[1], len(trial.model.sites), len(trial.families)), int)
    tree, trait = np.nonzero(known)
    np.add.at(trees, (trait, trial.model.site[tree], trial.design.family[tree]), 1)
    return trees
