"""Checks on a trial's family signal: between blocks, between tissues and along the spectrum."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from hsinet.breeding.fit import TrialFit
from hsinet.breeding.trial import Trial
from hsinet.evaluation.resampling import benjamini_hochberg, bootstrap_interval, sign_flip_test

_MOST_BANDS, _MOST_BANDS_OF_OTHER_DESIGNS = 400, 40
_VALUES_AT_ONCE = 2**21


def correlation(first: np.ndarray, second: np.ndarray, method: str = "pearson") -> float:
    """Over the positions where both are known; NaN if there are under three, or one is constant."""
    return float(pd.DataFrame({0: first, 1: second}).corr(method, min_periods=3).iloc[0, 1])


def block_deviations(count: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Cell means (..., families, blocks) less their block's mean cell; NaN where a cell is empty."""
    filled = count > 0
    centre = (mean * filled).sum(-2, keepdims=True) / np.maximum(filled.sum(-2, keepdims=True), 1)
    return np.where(filled, mean - centre, np.nan)


def concordance(trial: Trial) -> pd.DataFrame:
    """Spearman's correlation of family means between two blocks, or else between odd and even blocks."""
    rows = []
    for trait, deviations in zip(
        trial.traits, block_deviations(trial.cells.count, trial.cells.mean), strict=True
    ):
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
    trial: Trial, effects: TrialFit, pairs: Sequence[tuple[int, int]], seed: int = 0
) -> pd.DataFrame:
    """For each pair of traits, the mean difference within trees and the correlation of the BLUPs.

    Relatives' differences are not independent, so the interval and the test resample whole families.
    """
    blups = np.where(trial.assays.T > 0, effects.blup, np.nan)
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
    most = _MOST_BANDS if trial.model.plain else _MOST_BANDS_OF_OTHER_DESIGNS
    chosen = np.arange(0, len(trial.bands), math.ceil(len(trial.bands) / most) or 1)
    size = max(len(trial.spectra), trial.design.families * trial.design.blocks)
    shares = [np.empty(0)]
    for bands in filter(len, np.array_split(chosen, 1 + len(chosen) * size // _VALUES_AT_ONCE)):
        values = trial.spectra[:, bands]
        fit = trial.fit(np.where(np.isfinite(values), values, np.nan))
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
    lab = block_deviations(trial.cells.count, trial.cells.mean)
    spectra = block_deviations(~np.isnan(predicted), np.nan_to_num(predicted))
    others = (~np.isnan(lab)).sum(2, keepdims=True) - ~np.isnan(lab)
    elsewhere = (np.nansum(lab, 2, keepdims=True) - np.nan_to_num(lab)) / np.where(others > 0, others, np.nan)
    rows = [
        (
            trait,
            *(correlation(each[position].ravel(), elsewhere[position].ravel()) for each in (spectra, lab)),
        )
        for position, trait in enumerate(trial.traits)
    ]
    return pd.DataFrame(rows, columns=["target", "spectra", "lab"]).dropna(subset="spectra")
