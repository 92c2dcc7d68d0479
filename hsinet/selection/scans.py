"""The level at which a trial's spectra were taken: one for each plot or tree, or one for a whole family."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import pandas as pd

from hsinet.breeding.family_model import Design
from hsinet.breeding.trial import Trial
from hsinet.data.copies import combination_codes, link_equal_spectra, merge_linked_units

# A trial counts as scanned once for each family if more than this share of its families have a single scan. The few
# others could not give a variance within families.
_SINGLE_SCAN_SHARE = 0.8
# Spectra are centred within blocks or sites only if the median one has this many trees. The mean of fewer trees holds
# genetic differences, which centring would remove.
_MIN_TREES_TO_CENTRE = 20


@dataclass(frozen=True)
class Scans:
    """The distinct scans of a trial. A spectrum that was copied to several rows of a family is one scan."""

    scan_of_row: np.ndarray  # (trees,) a code that rows with the same scan share
    # (trees,) true on one row of each scan: the first with lab values, if there is one
    is_counted: np.ndarray
    count_per_family: np.ndarray  # (families,) distinct scans
    one_per_family: bool  # whether most families with lab values have a single scan
    # Whether most of those single scans are on several rows, so that their plots are unknown.
    are_copied: bool

    @classmethod
    def from_trial(cls, trial: Trial) -> "Scans":
        """Find the rows of each family that have exactly the same spectrum, and count them as one scan."""
        family = trial.design.family
        spectrum_code = merge_linked_units(
            np.arange(len(family)), link_equal_spectra(trial.spectra), largest=1
        )
        scan_of_row = combination_codes(family, spectrum_code)

        is_assayed = ~np.isnan(trial.values).all(1)
        is_counted = np.zeros(len(family), bool)
        is_counted[_first_row_of_each(scan_of_row, preferred=is_assayed)] = True
        is_counted &= trial.scanned
        count_per_family = np.bincount(family[is_counted], minlength=len(trial.families))

        # The trial counts as scanned once for each family if most families with scans and lab values have one scan.
        # These scans count as copied if over half of them stand on several rows.
        is_relevant = count_per_family > 0
        if trial.traits:  # a table to predict has none
            is_relevant &= trial.assays.any(1)
        has_single_scan = is_relevant & (count_per_family == 1)
        one_per_family = has_single_scan.sum() > _SINGLE_SCAN_SHARE * is_relevant.sum()
        are_copied = one_per_family and (trial.scans[has_single_scan] > 1).mean() > 0.5
        return cls(scan_of_row, is_counted, count_per_family, bool(one_per_family), bool(are_copied))

    def design(self, trial: Trial) -> Design:
        """The family and block of each distinct scan.

        If each family's single scan was copied to its rows (``are_copied``), its block is unknown, so all get block 0.
        """
        design = trial.design[self.is_counted]
        return replace(design, block=np.zeros_like(design.block), blocks=1) if self.are_copied else design

    def trial_for_calibration(self, trial: Trial) -> Trial:
        """The trial with its spectra prepared for a calibration. No lab value affects them, so none can leak.

        A family's single spectrum is copied to all its rows, so that it is calibrated against all its lab values.
        Spectra are centred within large blocks or sites, since the mixed model ignores the differences between these.
        """
        family = trial.design.family
        # ``are_copied`` means that the table already repeats each family's spectrum on its rows.
        spectra = trial.spectra if self.are_copied else _centre_within_blocks(trial, trial.spectra)
        gets_copy = self.one_per_family & ~trial.scanned & (self.count_per_family[family] == 1)
        if gets_copy.any():
            scanned_row_of_family = np.zeros(len(trial.families), int)
            scanned_row_of_family[family[self.is_counted]] = np.flatnonzero(self.is_counted)
            spectra = spectra[np.where(gets_copy, scanned_row_of_family[family], np.arange(len(family)))]
        if self.are_copied or gets_copy.any():
            spectra = _centre_within_blocks(trial, spectra)
        return replace(trial, spectra=spectra)

    def assign_predictions(
        self, trial: Trial, predicted: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """Arrange spectral predictions for the mixed model, so that each distinct scan enters it once.

        A prediction goes on the row that was scanned, where it shares a residual with that plot's lab values. The
        prediction of a copied scan belongs to its family and to no plot, unless the lab values show which block was
        scanned.

        Args:
            predicted: (trees, traits) predictions from each row's spectrum.
            values: (trees, traits) lab values.

        Returns:
            The predictions, and whether they are (families, traits). If not, they are (trees, traits), with NaN on
            the rows that hold no scan of their own.
        """
        if not self.are_copied:
            return np.where(self.is_counted[:, None], predicted, np.nan), False
        family = trial.design.family
        by_family = family_means(trial, predicted)
        block = _find_scanned_block(trial, by_family[family], values)
        if block is None:
            return by_family, True
        by_row = np.full(predicted.shape, np.nan)
        by_row[_first_row_of_each(family, preferred=trial.design.block == block)] = by_family
        return by_row, False


def family_means(trial: Trial, values: np.ndarray) -> np.ndarray:
    """Each family's mean (families, columns) of ``values`` (trees, columns). Missing values are skipped."""
    return pd.DataFrame(values).groupby(trial.design.family).mean().to_numpy()


def _first_row_of_each(codes: np.ndarray, preferred: np.ndarray) -> np.ndarray:
    """For each distinct value of ``codes`` (rows,), its first ``preferred`` row, or else its first row."""
    order = np.argsort(~preferred, kind="stable")
    return order[np.unique(codes[order], return_index=True)[1]]


def _find_scanned_block(trial: Trial, predicted: np.ndarray, values: np.ndarray) -> int | None:
    """The block from which the families' copied spectra were taken, or None if the data do not show one.

    A spectrum shares the environment of its own plot. So in the scanned block, a plot's departure from its family's
    mean lab value correlates with the family's prediction. Each block gets a one-sided test of that at 5%, with
    Bonferroni's correction. ``predicted`` and the lab ``values`` are (trees, traits).
    """
    family = trial.design.family
    block = trial.design.block
    is_paired = ~np.isnan(predicted + values)
    spectral = pd.DataFrame(np.where(is_paired, predicted, np.nan))
    spectral -= spectral.groupby(block).transform("mean")
    lab = pd.DataFrame(np.where(is_paired, values, np.nan))
    lab -= lab.groupby(block).transform("mean")
    lab -= lab.groupby(family).transform("mean")

    products = (spectral / spectral.std() * lab / lab.std()).sum(axis=1)
    plot_sums_by_block = products.groupby([block, family]).sum().groupby(level=0)
    z = (plot_sums_by_block.sum() / plot_sums_by_block.agg(np.linalg.norm)).dropna()
    if len(z) < 2 or z.max() < NormalDist().inv_cdf(1 - 0.05 / len(z)):
        return None
    return int(z.idxmax())


def _centre_within_blocks(trial: Trial, spectra: np.ndarray) -> np.ndarray:
    """Shift ``spectra`` (trees, bands) so that the assayed trees of every block have the same mean spectrum.

    If the blocks are too small, sites take their place. If those are too small as well, nothing is shifted.
    """
    is_training = ~np.isnan(spectra).any(1) & ~np.isnan(trial.values).all(1)
    site = trial.factors.single_column("site")
    groupings = [trial.design.block]
    if site is not None:
        groupings.append(pd.factorize(site[: len(spectra)], use_na_sentinel=False)[0])
    for codes in groupings:
        sizes = np.bincount(codes[is_training])
        present = np.flatnonzero(sizes)
        if len(present) > 1 and np.median(sizes[present]) >= _MIN_TREES_TO_CENTRE:
            means = np.stack([spectra[is_training & (codes == code)].mean(0) for code in present])
            shifts = np.zeros((codes.max() + 1, spectra.shape[1]))
            shifts[present] = means.mean(0) - means
            centred = shifts[codes]
            centred += spectra  # in place, to save a copy of all spectra
            return centred
    return spectra
