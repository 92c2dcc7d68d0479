"""The level at which a trial's spectra were scanned: each plot or tree, or once for a whole family."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import pandas as pd

from hsinet.breeding.family_model import Design
from hsinet.breeding.trial import Trial
from hsinet.data.copies import crossed, equal_spectra, joined

_MOST_FAMILIES = 0.8
_LEAST_TREES_CENTRED = 20  # in a typical block or site; the mean of fewer would take genetics with it


@dataclass(frozen=True)
class Scans:
    """Which rows hold a scan of their own. A spectrum that stands on several rows of a family is one scan."""

    scan: np.ndarray  # (trees,) codes
    counted: np.ndarray  # (trees,) bool: one row for each scan, with lab values if any of its rows has them
    per_family: np.ndarray  # (families,) how many scans
    one_a_family: bool  # whether most families with lab values have a single scan
    copied: bool  # whether those scans also stand on several rows, so that their own plots are not known

    @classmethod
    def of(cls, trial: Trial) -> "Scans":
        family = trial.design.family
        scan = crossed(family, joined(np.arange(len(family)), equal_spectra(trial.spectra), largest=1))
        assayed = ~np.isnan(trial.values).all(1)
        order = np.argsort(~assayed, kind="stable")
        counted = np.zeros(len(family), bool)
        counted[order[np.unique(scan[order], return_index=True)[1]]] = True
        counted &= trial.scanned

        per_family = np.bincount(family[counted], minlength=len(trial.families))
        judged = per_family > 0
        if trial.traits:
            judged &= trial.assays.any(1)
        single = judged & (per_family == 1)
        one_a_family = single.sum() > _MOST_FAMILIES * judged.sum()
        copied = one_a_family and (trial.scans[single] > 1).mean() > 0.5
        return cls(scan, counted, per_family, bool(one_a_family), bool(copied))

    def design(self, trial: Trial) -> Design:
        """Where the scans stand. Copied ones stand in no block."""
        design = trial.design[self.counted]
        return replace(design, block=0 * design.block, blocks=1) if self.copied else design

    def for_calibration(self, trial: Trial) -> Trial:
        """The trial with the spectra that a calibration should learn from. No lab value has a part in this.

        A family's single spectrum is put on all its rows, so that it is calibrated against all its lab values.
        Spectra of plots lose the differences between blocks or sites, which the mixed model ignores.
        """
        family = trial.design.family
        spectra = trial.spectra if self.copied else _centred_within_places(trial, trial.spectra)
        lacking = self.one_a_family & ~trial.scanned & (self.per_family[family] == 1)
        if lacking.any():
            row_of_scan = np.zeros(len(trial.families), int)
            row_of_scan[family[self.counted]] = np.flatnonzero(self.counted)
            spectra = spectra[np.where(lacking, row_of_scan[family], np.arange(len(family)))]
        if self.copied or lacking.any():
            spectra = _centred_within_places(trial, spectra)
        return replace(trial, spectra=spectra)

    def place(self, trial: Trial, predicted: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, bool]:
        """Each scan's prediction once, from ``predicted`` (trees, traits); and whether it has a row for each family.

        A prediction stands on the row that was scanned, where it can share a residual with that plot's lab
        ``values`` (trees, traits). A copied one belongs to no plot, unless the values show which was scanned.
        """
        if not self.copied:
            return np.where(self.counted[:, None], predicted, np.nan), False
        family = trial.design.family
        by_family = pd.DataFrame(predicted).groupby(family).mean().to_numpy()
        block = _scanned_block(trial, by_family[family], values)
        if block is None:
            return by_family, True
        order = np.argsort(trial.design.block != block, kind="stable")
        rows = order[np.unique(family[order], return_index=True)[1]]
        placed = np.full(predicted.shape, np.nan)
        placed[rows] = by_family
        return placed, False


def _scanned_block(trial: Trial, predicted: np.ndarray, values: np.ndarray) -> int | None:
    """The block whose lab values agree with the families' predictions clearly more than the other blocks' do."""
    family, block = trial.design.family, trial.design.block
    is_paired = ~np.isnan(predicted + values)
    x, y = (pd.DataFrame(np.where(is_paired, part, np.nan)) for part in (predicted, values))
    x -= x.groupby(block).transform("mean")
    y -= y.groupby(block).transform("mean")
    y -= y.groupby(family).transform("mean")
    products = (x / x.std() * y / y.std()).sum(axis=1)
    by_block = products.groupby([block, family]).sum().groupby(level=0)
    z = (by_block.sum() / by_block.agg(np.linalg.norm)).dropna()
    if len(z) < 2 or z.max() < NormalDist().inv_cdf(1 - 0.05 / len(z)):
        return None
    return int(z.idxmax())


def _centred_within_places(trial: Trial, spectra: np.ndarray) -> np.ndarray:
    """The ``spectra`` (trees, bands), moved so that the assayed trees of each block, or else site, have one mean."""
    learnt_from = ~np.isnan(spectra).any(1) & ~np.isnan(trial.values).all(1)
    site = trial.factors.only("site")
    places = [trial.design.block]
    if site is not None:
        places.append(pd.factorize(site[: len(spectra)], use_na_sentinel=False)[0])
    for place in places:
        sizes = np.bincount(place[learnt_from])
        filled = np.flatnonzero(sizes)
        if len(filled) > 1 and np.median(sizes[filled]) >= _LEAST_TREES_CENTRED:
            means = np.stack([spectra[learnt_from & (place == code)].mean(0) for code in filled])
            shifts = np.zeros((place.max() + 1, spectra.shape[1]))
            shifts[filled] = means.mean(0) - means
            centred = shifts[place]
            centred += spectra
            return centred
    return spectra
