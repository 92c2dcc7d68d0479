"""Find data errors among a trait's lab values: missing-value codes, lost decimal points and mixed units.

Distance from the mean proves nothing, because real traits are skewed, have true zeros and have second modes. So
there are three steps:

1. Values are *unusual* if a gap separates them from the rest, and the tail of the rest cannot explain that gap. The
   values are searched first, then their residuals from their relatives, then their residuals from their spectra.
2. Unusual values are true if their relatives or their spectra confirm them.
3. Otherwise they are errors if a wrong decimal point or sign explains them, or if no heavy tail can.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property

import numpy as np
from scipy.special import gammaln, ndtr, pdtrc, stdtr

from hsinet.formats.numbers import find_missing_codes, matches_missing_code

# Thresholds for p-values.
P_LOOSE = 0.02  # for relatives to confirm values, or to contradict a value that a known mistake explains
P_DEFAULT = 0.005  # for a gap before several values, or before zero, to be unusual
P_STRICT = 0.0002  # where no known mistake explains a value, or only its spectrum contradicts it
_P_SINGLE = 0.1  # for a gap before a single value to be examined further

_FEW = 3  # up to this many unusual values can be separate mistakes; more are one batch, or a second mode
_MAX_TAIL_VALUES = 30  # distinct values from which a tail is estimated
_MIN_VALUES = 4  # with fewer distinct values, nothing is judged
_TOP_SCORE = 10  # the highest value of a trait that can be a score
_BATCH_SD = 0.1  # the SD of the log ratio of two batches' true means
# Student's t is fitted to the residuals on this grid. Scales and bins are in units of the mean absolute residual.
_T_DEGREES_OF_FREEDOM = np.c_[[1, 2, 3, 5, 10, 20, 50, 200]]  # from heavy tails to normal ones
_T_SCALES = np.geomspace(0.05, 2, 40)
_BIN_EDGES = np.geomspace(0.02, 2000, 200)
_LOG_10 = np.log(10)
Numbers = np.ndarray | float
# The side of the distribution on which unusual values lie.
_UP = 1
_DOWN = -1

_FEATURES = 64  # for speed, a spectrum is summed into this many bands before the ridge regression
_MAX_FITTED = 2000  # samples in the ridge regression, for speed
_MIN_FITTED = 12  # with fewer samples, spectra are not used as evidence
_MIN_PER_PLACE = 5  # values that a site or block needs to get a mean of its own
_PENALTIES = np.geomspace(1e-6, 10, 8)  # ridge penalties per sample, on autoscaled bands
_LEVERAGE_RATIO = 4  # a spectrum is unlike the rest if its leverage is this many times their 95th percentile


class Finding(IntEnum):
    """The verdict on one lab value, from ordinary to certainly wrong."""

    ORDINARY = 0  # not unusual, or unusual and confirmed by relatives
    UNUSUAL = 1  # nothing confirms the value and nothing contradicts it
    CONFIRMED_BY_SPECTRUM = 2  # without its spectrum, the value would count as an error
    CONTRADICTED_BY_SPECTRUM = 3  # only its spectrum suggests an error
    CONTRADICTED = 4  # by its relatives, or by all other values
    CODE = 5  # a missing-value code, such as -99


def judge_values(values: np.ndarray, evidence: "Evidence | None" = None) -> np.ndarray:
    """Check a trait's values for data errors, and return a :class:`Finding` for each, shape (samples,).

    Args:
        values: (samples,) with NaN for missing. A sample with repeat scans is listed once.
        evidence: The samples' relatives and spectra, where there are any.

    Example:
        >>> lignin = np.array([24.1, 23.2, -99, 25.3, 238, 22.8, 26.0, 24.4, 23.7, 25.1])
        >>> [Finding(finding).name for finding in judge_values(lignin) if finding]
        ['CODE', 'CONTRADICTED']
    """
    codes = _is_missing_code(values)
    trait = _OutlierSearch(np.where(codes, np.nan, values), evidence or Evidence())
    trait.search()
    return np.where(codes, Finding.CODE, trait.findings)


class _OutlierSearch:
    """The search for data errors in one trait. Unusual values are set aside, so that they cannot hide others."""

    def __init__(self, values: np.ndarray, evidence: "Evidence") -> None:
        # A mostly negative trait is mirrored. In a trait with one sign, zeros are set aside and judged separately.
        nonzero = values[np.isfinite(values) & (values != 0)]
        is_negative = np.count_nonzero(nonzero < 0) > len(nonzero) / 2  # such as δ13C
        self.values = -values if is_negative else values
        self.has_one_sign = np.count_nonzero(self.values < 0) <= max(2, len(nonzero) / 10)
        self.evidence = evidence
        self.findings = np.zeros(len(values), int)
        self.undecided = np.zeros(len(values), bool)  # set aside, and to be judged again with more evidence
        self.ordinary = np.isfinite(values)  # not set aside
        if self.has_one_sign:
            self.ordinary &= values != 0

    def search(self) -> None:
        """Fill ``findings``, by comparing the values with their median, their relatives and their spectra in turn.

        ``findings`` gets a verdict for each value, from ordinary to wrong.
        """
        if len(np.unique(self.values[self.ordinary])) < _MIN_VALUES:
            return
        while self._judge_beyond_gaps(np.median(self.values[self.ordinary])):
            pass
        if self.has_one_sign:
            self._judge_zeros()
        self._search_residuals(self.evidence.predict_from_relatives)
        low, high = np.quantile(self.values[self.ordinary], [0.05, 0.95])
        if high > 3 * low > 0:  # in a narrower trait, the steps above find every misplaced decimal point
            self._search_residuals(self.evidence.predict_from_spectra, by_spectrum=True)

    def _search_residuals(
        self, predict: Callable[[np.ndarray], np.ndarray], by_spectrum: bool = False
    ) -> None:
        """Search the residuals from ``predict`` for outliers, and judge the undecided values again.

        ``predict`` maps the ordinary values (samples,) to expected values. ``by_spectrum`` says that it uses the
        spectra. Undecided values are those that an earlier search set aside without finding them wrong. This updates
        ``findings`` and ``ordinary``.
        """
        undecided = self.undecided & (self.findings <= Finding.UNUSUAL)
        if undecided.sum() > 2 * _FEW:  # so many are kept in the fit, to give their own sites a mean
            self.ordinary |= undecided
        expected = predict(self.ordinary_values)
        if self.has_one_sign:
            expected = expected.clip(np.quantile(np.abs(self.values[self.ordinary]), 0.02))
        self.ordinary |= undecided
        self._judge_beyond_gaps(expected, by_spectrum)

    @property
    def ordinary_values(self) -> np.ndarray:
        """The trait's values (samples,), with NaN in place of those that were set aside as unusual."""
        return np.where(self.ordinary, self.values, np.nan)

    def _judge_beyond_gaps(self, expected: np.ndarray | float, by_spectrum: bool = False) -> bool:
        """Find the values whose residuals from ``expected`` are separated from the rest by a gap, and judge them.

        Their verdicts go into ``findings``, and they are removed from the mask ``ordinary``. Returns whether there were
        any. ``by_spectrum`` says that ``expected`` was predicted from the spectra.
        """
        expected = np.broadcast_to(expected, self.values.shape)
        found = False
        for side in (_UP, _DOWN):
            residuals = self._to_light_tail_scale(self.ordinary_values, side) - self._to_light_tail_scale(
                expected, side
            )
            edge = self._edge_of_gap(residuals)
            if edge is None:
                continue
            found = True
            rows = residuals >= edge
            self.ordinary &= ~rows
            finding = _Outliers(self, rows, expected, side).finding(by_spectrum)
            self.findings[rows] = np.maximum(self.findings[rows], finding)
            if finding > Finding.UNUSUAL:
                continue
            if rows.sum() > 2 * _FEW:  # a second mode can hold errors too
                mode = _OutlierSearch(np.where(rows, self.values, np.nan), self.evidence)
                mode.search()
                self.findings[rows] = np.maximum(self.findings, mode.findings)[rows]
                # A whole site or year that is high can hide a wrong value of another one.
                self.undecided |= rows & _fills_levels(rows, self.evidence.places, self.values)
                continue
            self.undecided |= rows & (rows.sum() <= _FEW)
            # The most extreme value is judged again alone, if it is far from the other outliers too.
            last = residuals == np.nanmax(residuals)
            nearer = self.values[rows & ~last]
            if len(nearer) and _is_far_beyond(self.values[last][0], nearer):
                self.findings[last] = _Outliers(self, last, expected, side).finding(by_spectrum)
        return found

    def _to_light_tail_scale(self, values: np.ndarray, side: int) -> np.ndarray:
        """Transform values so that real traits have a light tail on ``side``, and that side becomes the upper one.

        The upper side uses the logarithm. The lower side uses the square root, since a poor plot's value can be
        close to zero. A trait with both signs is not transformed.
        """
        if not self.has_one_sign:
            return side * values
        if side == _UP:
            return np.log(np.where(values > 0, values, np.nan))
        return -np.sign(values) * np.sqrt(np.abs(values))

    def _edge_of_gap(self, residuals: np.ndarray) -> float | None:
        """Return the first value beyond the most significant gap in the upper half of ``residuals``, or None."""
        rows = np.isfinite(residuals)
        levels = np.unique(residuals[rows])
        if len(levels) < _MIN_VALUES or _is_score(self.values[rows]):
            return None
        outer = np.flatnonzero(levels[1:] >= np.median(residuals[rows])) + 1
        p_values = {}
        # Only the three widest gaps are tested.
        for first in outer[np.argsort(levels[outer - 1] - levels[outer])[:_FEW]]:
            edge = levels[first]
            beyond = len(levels) - first
            p_value = _gap_p_value(levels[: first + 1], beyond)
            if _is_past_scale(self.values[rows & (residuals < edge)], self.values[residuals >= edge].min()):
                p_value = 0
            if p_value < (_P_SINGLE if beyond == 1 else P_DEFAULT):
                p_values[edge] = p_value
        return min(p_values, key=p_values.__getitem__, default=None)

    def _judge_zeros(self) -> None:
        """Decide whether the trait's zeros are true values or stand for "missing", and store that in ``findings``.

        Any number of zeros can be true: a toxin under the detection limit, or a stem without heartwood.
        """
        zeros = self.values == 0
        others = self.values[self.ordinary]
        if not zeros.any() or _is_score(others):
            return
        p_value = _gap_p_value(self._to_light_tail_scale(np.append(np.unique(others)[::-1], 0), _DOWN))
        if p_value >= P_DEFAULT:
            return
        unusual = _Outliers(self, zeros, np.full(len(zeros), np.median(others)), _DOWN)
        if unusual.relatives_confirm() and not unusual.is_batch():
            return
        # The more zeros there are, the further from the other values they must lie to be a code for missing.
        share = zeros.sum() / (zeros.sum() + len(others))
        are_strays = p_value < P_STRICT and (zeros.sum() == 1 or share <= 0.01)
        if are_strays or others.mean() > min(5 + 10 * share, 9) * others.std():
            finding = Finding.CONFIRMED_BY_SPECTRUM if unusual.spectra_confirm() else Finding.CONTRADICTED
        elif unusual.spectra_confirm():
            finding = Finding.ORDINARY
        else:
            finding = Finding.CONTRADICTED_BY_SPECTRUM if unusual.spectra_contradict() else Finding.UNUSUAL
        self.findings[zeros] = finding


@dataclass(frozen=True, eq=False)
class _Outliers:
    """The values of a trait that lie beyond one gap, with the tests of whether they are true or errors."""

    trait: _OutlierSearch
    rows: np.ndarray  # (samples,) mask
    expected: np.ndarray  # (samples,) the predicted values, from which the residuals were taken
    side: int  # _UP or _DOWN

    def finding(self, by_spectrum: bool) -> Finding:
        """Return the verdict on these outliers. ``by_spectrum`` says that the expected values come from the spectra."""
        if not self._are_errors(by_spectrum):
            is_reported = (
                self._tail_p_value < P_DEFAULT if self.rows.sum() <= _FEW else self._mistake_odds > 1
            )
            is_reported = is_reported and not by_spectrum and not self.relatives_confirm()
            return Finding.UNUSUAL if is_reported else Finding.ORDINARY
        if not self.is_batch() and self.spectra_confirm():
            return Finding.ORDINARY if by_spectrum else Finding.CONFIRMED_BY_SPECTRUM
        return Finding.CONTRADICTED_BY_SPECTRUM if by_spectrum else Finding.CONTRADICTED

    def _are_errors(self, by_spectrum: bool) -> bool:
        """Whether these outliers are more likely data errors than a heavy tail or a true second mode.

        ``by_spectrum`` says that the expected values come from the spectra.
        """
        count = int(self.rows.sum())
        share = count / np.isfinite(self.trait.values).sum()
        if count <= _FEW:
            if self._tail_p_value >= self._p_threshold(by_spectrum):
                return False
            values = np.unique(self.trait.values[self.rows])
            if len(values) == 1 or _is_far_beyond(values[0], values[-1:]):
                return True
        if count > _FEW and _fills_levels(self.rows, self.trait.evidence.materials, self.trait.values):
            return False
        if self.is_batch():
            return self._mistake_odds > 0.1
        # Separate mistakes are rare, but a second mode is seldom small. Under a second mode, the relatives' p-value
        # has a beta distribution.
        # The odds for mistakes are even if 2.5% of the values are outliers, and fall as that share grows.
        prior_odds = max((0.025 / share) ** 2, 0.04)
        odds_of_mode = max(self._relatives_p_value, 1e-300) ** (1 / count - 1) / count
        return bool(prior_odds * self._mistake_odds > odds_of_mode)

    def _p_threshold(self, by_spectrum: bool) -> float:
        """Return the p-value below which a few outliers are judged to be errors.

        The threshold is higher if a misplaced decimal point or a wrong sign explains them. ``by_spectrum`` says that
        they were found by their residuals from a calibration.
        """
        has_wrong_sign = self.trait.has_one_sign and self.trait.values[self.rows].max() < 0
        is_explained = has_wrong_sign or self._mistake_odds > 0.01
        if by_spectrum:  # a poor calibration also makes large errors
            return P_STRICT if is_explained else 0.0
        if not is_explained:
            return P_STRICT
        # The loose threshold is only for high values of a narrow trait (quartiles within a factor of 2, few zeros).
        # A failed plot can give any low value, and in a wide trait a decimal point could explain any high value.
        is_narrow = np.subtract(*np.quantile(self._log_ratios, [0.75, 0.25])) < np.log(2)
        is_narrow &= np.mean(self.trait.values == 0) < 0.05
        return P_LOOSE if is_narrow and self.side == _UP else P_LOOSE / 10

    @cached_property
    def _log_ratios(self) -> np.ndarray:
        """The logarithm of each positive ordinary value divided by its expected value."""
        usable = self.trait.ordinary & (self.trait.values > 0) & (self.expected > 0)
        return np.log(self.trait.values[usable] / self.expected[usable])

    def is_batch(self) -> bool:
        """Whether these outliers fill adjacent rows, as one lab's values do, and are not just a few families."""
        known = np.isfinite(self.trait.values)
        positions = np.flatnonzero(self.rows[known])
        steps = np.diff(self.trait.values[known])
        is_sorted = (steps >= 0).all() or (steps <= 0).all()
        if len(positions) <= _FEW or np.ptp(positions) >= len(positions) or is_sorted:
            return False
        groups = self.trait.evidence.groups
        if groups is None or len(positions) > known.sum() / 6:
            return True
        # A short run of rows is a batch only if its families also have values outside the run.
        return bool(np.isin(groups[known & ~self.rows], groups[self.rows]).any())

    def relatives_confirm(self) -> bool:
        """Whether there are several outliers and their families show that they are true."""
        return self.rows.sum() > 1 and self._relatives_p_value < P_LOOSE

    def spectra_confirm(self) -> bool:
        """Whether the outliers' spectra are unlike all others, or predict extreme values on the same side."""
        if self.trait.evidence.have_unusual_spectra(self.rows, self.trait.ordinary):
            return True
        scores = self._spectrum_scores
        if not len(scores):
            return False
        threshold = 3 if len(scores) == 1 else max(1, 2.5 / np.sqrt(len(scores)))  # in SDs
        return bool(scores.mean() > threshold)

    def spectra_contradict(self) -> bool:
        """Whether the spectra predict the trait well, and yet predict ordinary values for these outliers."""
        others = self.trait.ordinary_values
        errors = self._spectral_predictions - others
        # The spectra predict well if R² is at least 0.5. An ordinary prediction is under 1 SD towards the outliers.
        if not len(self._spectrum_scores) or np.nanvar(errors) > 0.5 * np.nanvar(others):
            return False
        return bool(self._spectrum_scores.mean() < 1)

    @cached_property
    def _spectral_predictions(self) -> np.ndarray:
        """The values (samples,) that the spectra predict, after a fit to the ordinary values."""
        return self.trait.evidence.predict_from_spectra(self.trait.ordinary_values)

    @cached_property
    def _spectrum_scores(self) -> np.ndarray:
        """The z-scores of the values that the outliers' spectra predict; positive towards the outliers' side."""
        return self._z_scores(self._spectral_predictions)[self.rows & np.isfinite(self._spectral_predictions)]

    def _z_scores(self, predicted: np.ndarray) -> np.ndarray:
        """Standardise ``predicted`` (samples,) by the ordinary samples' predictions; positive is the outliers' side."""
        usual = predicted[self.trait.ordinary & np.isfinite(predicted)]
        if len(usual) < _MIN_VALUES or not usual.std():
            return np.zeros(len(predicted))
        return self.side * (predicted - usual.mean()) / usual.std()

    @cached_property
    def _mistake_odds(self) -> float:
        """The Bayes factor for "these outliers have a wrong decimal point or sign" against "they are a second mode".

        It is large if the corrected values have the level and the spread of the ordinary values. The second mode may
        have any level, and has a similar spread.
        """
        trait = self.trait
        usual = self._log_ratios
        if not trait.has_one_sign or len(usual) < _FEW:
            return 0.0
        ratios = trait.values[self.rows] / self.expected[self.rows]
        logs = np.log(np.abs(ratios)) - usual.mean()
        decades = np.round(logs / _LOG_10)
        if ((decades == 0) == (ratios > 0)).any() or not usual.std():  # each must need exactly one correction
            return 0.0
        corrected = logs - decades * _LOG_10
        freedom = len(usual) - 1
        error = np.sqrt(usual.var(ddof=1) * (1 / len(logs) + 1 / len(usual)) + self.is_batch() * _BATCH_SD**2)
        odds = _LOG_10 * np.exp(_log_t_density(corrected.mean(), freedom, error))
        if len(logs) > _FEW or np.ptp(self.trait.values[self.rows]):
            # The logarithm of a ratio of SDs is close to normal.
            error = np.sqrt(1 / (len(logs) - 1) + 0.5 / freedom + self.is_batch() * _BATCH_SD**2)
            ratio = np.log(max(corrected.std(ddof=1) / usual.std(ddof=1), 0.1))
            same, free = (_log_t_density(ratio, freedom, scale) for scale in (error, error + 0.5))
            odds *= np.exp(same - free)
        return float(odds)

    @cached_property
    def _tail_p_value(self) -> float:
        """The probability that a table of this size has a true value as extreme as the mildest of these outliers.

        The residuals are modelled by Student's t, on the original scale and on the log scale. The result is averaged
        over both, and over a grid of widths and degrees of freedom, weighted by how well each fits the other values.
        """
        trait = self.trait
        others = (trait.findings <= Finding.UNUSUAL) & np.isfinite(trait.values + self.expected) & ~self.rows
        others = np.flatnonzero(others & ((trait.values != 0) | (not trait.has_one_sign)))
        sample = np.r_[np.flatnonzero(self.rows), others]
        values = trait.values[sample]
        expected = self.expected[sample]
        count = self.rows.sum()
        scales = [(values - expected, 0.0)]  # the residuals, and the logarithm of the Jacobian
        # A failed plot can give any value near zero. So the log scale is not used for values under 1/30 of expected.
        if values.min() > 0 and expected.min() > 0 and (values / expected)[:count].max() > 1 / 30:
            scales.append((np.log(values / expected), -np.log(values[count:]).sum()))
        likelihoods = []
        p_values = []
        for residuals, jacobian in scales:
            outlying, usual = np.split(np.abs(residuals - np.median(residuals[count:])), [count])
            unit = usual.mean() or 1.0
            counts = np.bincount(np.searchsorted(_BIN_EDGES, usual / unit), minlength=len(_BIN_EDGES) + 1)
            likelihoods.append(_bin_densities() @ counts - len(usual) * np.log(unit) + jacobian)
            p_values.append(stdtr(_T_DEGREES_OF_FREEDOM, -outlying.min() / unit / _T_SCALES))
        # The prior favours light tails, which most traits have.
        weights = _T_DEGREES_OF_FREEDOM * np.exp(likelihoods - np.max(likelihoods))
        return float(len(others) * np.average(p_values, weights=weights))

    @cached_property
    def _relatives_p_value(self) -> float:
        """The p-value of the evidence that these outliers run in families; 0.5 if no relatives are known.

        It combines two tests: the outliers cluster in families, and their other relatives deviate in the same
        direction.
        """
        trait = self.trait
        groups = trait.evidence.groups
        if groups is None:
            return 0.5
        sizes = np.bincount(groups[np.isfinite(trait.values)])
        related_share = (
            (sizes * (sizes - 1)).sum() / sizes.sum() / (sizes.sum() - 1)
        )  # the share of all pairs
        if not related_share:
            return 0.5
        counts = np.bincount(groups[self.rows])
        pairs = (counts * (counts - 1)).sum() / 2
        all_pairs = counts.sum() * (counts.sum() - 1) / 2
        share = counts.sum() / sizes.sum()
        # A large share makes many pairs whatever the families, so their count varies less than Poisson's.
        variance = all_pairs * related_share * (1 - share) ** 2
        # Test the number of related pairs: by the normal distribution if many are expected, otherwise by Poisson's.
        if all_pairs * related_share > 20:
            p_values = [ndtr((all_pairs * related_share - pairs) / np.sqrt(variance))]
        else:
            p_values = [pdtrc(pairs - 1, all_pairs * related_share) if pairs else 1.0]
        means = trait.evidence.mean_of_relatives(trait.ordinary_values)
        has_relatives = self.rows & np.isfinite(means)
        if has_relatives.any():
            weights = np.bincount(groups[has_relatives])
            p_values.append(ndtr(-self._z_scores(means)[has_relatives].sum() / np.linalg.norm(weights)))
        return float(min(len(p_values) * min(p_values), 1))


def _log_t_density(x: Numbers, freedom: Numbers, scale: Numbers) -> np.ndarray:
    """The log density at ``x`` of Student's t with ``freedom`` degrees of freedom, centre 0 and this ``scale``."""
    constant = gammaln((freedom + 1) / 2) - gammaln(freedom / 2) - np.log(scale * np.sqrt(np.pi * freedom))
    return constant - (freedom + 1) / 2 * np.log1p((x / scale) ** 2 / freedom)


@cache
def _bin_densities() -> np.ndarray:
    """The log density of Student's t at the middle of each residual bin, shape (degrees of freedom, scales, bins)."""
    middles = np.r_[_BIN_EDGES[0] / 2, np.sqrt(_BIN_EDGES[1:] * _BIN_EDGES[:-1]), _BIN_EDGES[-1]]
    return _log_t_density(middles, _T_DEGREES_OF_FREEDOM[:, :, None], _T_SCALES[:, None])


def _gap_p_value(levels: np.ndarray, beyond: int = 1) -> float:
    """Return the p-value of the gap before the last of the sorted ``levels``, if the others are an exponential tail.

    The gap is then exponential too, and its ratio to the tail's mean excess has an F distribution. ``beyond`` is the
    number of values past the gap. With more of them a narrower gap is expected, so the gap is multiplied by √beyond, up
    to 3.
    """
    inside = levels[:-1]
    count = min(max(len(inside) // 2, 6), len(inside) - 1, _MAX_TAIL_VALUES)
    if count < 3:
        return 1.0
    excess = np.sum(inside[-count:] - inside[-count - 1])
    gap = max(levels[-1] - inside[-1], 0) * min(np.sqrt(beyond), 3)
    return float((1 + gap / excess) ** -count)


def _fills_levels(rows: np.ndarray, levels: np.ndarray | None, values: np.ndarray) -> bool:
    """Whether the samples under the mask ``rows`` make up nearly whole ``levels``, such as whole sites or species.

    Only samples with a finite value count. ``levels`` are codes (samples,), or None if there are no levels. A level is
    filled if it has over three samples and 80% of them are under the mask. At least 90% of the masked samples must be
    in filled levels.
    """
    if levels is None:
        return False
    sizes = np.bincount(levels, np.isfinite(values))
    is_filled = (np.bincount(levels, rows) >= 0.8 * sizes) & (sizes > _FEW)
    return bool(is_filled[levels[rows]].mean() >= 0.9)


def _is_far_beyond(value: float, others: np.ndarray) -> bool:
    """Whether the size of ``value`` is over three times that of all ``others``, or under a third of all."""
    return bool(abs(value) > 3 * np.abs(others).max() or abs(value) < np.abs(others).min() / 3)


def _is_missing_code(values: np.ndarray) -> np.ndarray:
    """Return a mask (samples,) of the missing-value codes, such as -99 and 9999, that lie far from the other values."""
    coded = matches_missing_code(values)
    if not coded.any():
        return coded
    found = np.isin(values, find_missing_codes(values))
    others = np.unique(values[np.isfinite(values) & ~coded])
    for code in np.unique(values[coded & ~found]) if len(others) > 1 else ():
        # A possible code that lies nearer to the other values is accepted too, if their tail cannot reach it.
        outwards = np.append(others if code > 0 else -others[::-1], abs(code))
        if abs(code) > 2 * outwards[-2] and _gap_p_value(outwards) < P_STRICT:
            found |= values == code
    return found


def _is_score(values: np.ndarray) -> bool:
    """Whether ``values`` look like scores: repeated whole or half points from 0 to 10. Any such score can be true."""
    if values.min() < 0 or values.max() > _TOP_SCORE or (values % 0.5).any():
        return False
    return len(values) >= 2 * len(np.unique(values)) > 2


def _is_past_scale(marks: np.ndarray, value: float) -> bool:
    """Whether ``value`` is far above the top of a scoring scale, such as 55 among ``marks`` from 1 to 5.

    ``marks`` must look like scores, and at least five must have the top score. That excludes counts, in which the
    highest value is rare. ``value`` must be over 10, and over five times the top score.
    """
    top = marks.max()
    return _is_score(marks) and np.sum(marks == top) >= 5 and value > max(5 * top, _TOP_SCORE)


# What relatives and spectra say of a value


@dataclass(frozen=True, eq=False)
class Evidence:
    """The samples' relatives, places and spectra, from which each sample's value can be predicted without itself.

    These quick and rough predictions serve only to judge unusual values. They never enter a model or a score. The
    argument ``values`` of each method is a trait's ordinary values (samples,), with NaN for all others.
    """

    groups: np.ndarray | None = None  # (samples,) codes from 0; a sample without relatives has its own
    places: np.ndarray | None = None  # (samples,) codes of the sites and blocks
    spectra: np.ndarray | None = None  # (rows, bands), NaN where not scanned
    spectrum_rows: np.ndarray | None = None  # each sample's row in ``spectra``, if not the same
    materials: np.ndarray | None = None  # (samples,) codes of the species, tissues or ages

    def select_rows(self, rows: np.ndarray) -> "Evidence":
        """Return the evidence for the given ``rows`` only, which are the first row of each sample."""
        groups, places, materials = (
            None if codes is None else codes[rows] for codes in (self.groups, self.places, self.materials)
        )
        return Evidence(groups, places, self.spectra, rows, materials)

    def mean_of_relatives(self, values: np.ndarray) -> np.ndarray:
        """Return the mean residual of each sample's relatives from their site or block means, shape (samples,).

        The result is NaN where no relative has a value.
        """
        if self.groups is None:
            return np.full(len(values), np.nan)
        residuals = _winsorize(values - self._place_means(values))
        known = np.isfinite(residuals)
        residuals = np.nan_to_num(residuals)
        counts = np.bincount(self.groups, known)[self.groups] - known
        sums = np.bincount(self.groups, residuals)[self.groups] - residuals
        return sums / np.where(counts > 0, counts, np.nan)

    def predict_from_relatives(self, values: np.ndarray) -> np.ndarray:
        """Predict each sample's value (samples,) from its site or block and its relatives; NaN if neither is known."""
        if self.groups is None and self.places is None:
            return np.full(len(values), np.nan)
        is_positive = np.nanmin(values) > 0
        if is_positive:  # effects on a positive trait usually multiply
            values = np.log(values)
        means = self._place_means(values)
        relatives = np.nan_to_num(self.mean_of_relatives(values))
        residuals = _winsorize(values - means)
        slope = np.nansum(residuals * relatives) / max(np.sum(relatives[np.isfinite(residuals)] ** 2), 1e-300)
        expected = means + np.clip(slope, 0, 1) * relatives
        return np.exp(expected) if is_positive else expected

    def predict_from_spectra(self, values: np.ndarray) -> np.ndarray:
        """Predict each sample's value (samples,) from its spectrum, by leave-one-out ridge regression.

        The values or their logarithms are fitted, whichever predicts better. The result is NaN without enough
        spectra.
        """
        ridge = self._build_ridge(np.isfinite(values))
        if ridge is None:
            return np.full(len(values), np.nan)
        values = _winsorize(values)
        candidates = [ridge.predict(values)]
        if np.nanmin(values) > 0:
            candidates.append(np.exp(ridge.predict(np.log(values)).clip(max=700)))
        return min(candidates, key=lambda predicted: np.nanmean(np.abs(predicted - values)))

    def have_unusual_spectra(self, samples: np.ndarray, ordinary: np.ndarray) -> bool:
        """Whether the spectra under the mask ``samples`` have a far higher leverage than those under ``ordinary``."""
        ridge = self._build_ridge(ordinary)
        if ridge is None:
            return False
        leverage = ridge.leverage()
        own = leverage[samples & np.isfinite(leverage)]
        if not len(own):
            return False
        return bool(np.median(own) > _LEVERAGE_RATIO * np.quantile(leverage[ridge.fitted], 0.95))

    def _place_means(self, values: np.ndarray) -> np.ndarray:
        """Return the mean value of each sample's site or block, or the overall mean if that place has few values."""
        known = np.isfinite(values)
        values = _winsorize(values)[known]
        if self.places is None:
            return np.full(len(known), values.mean())
        places = self.places.max() + 1
        counts = np.bincount(self.places[known], minlength=places)
        sums = np.bincount(self.places[known], values, places)
        return np.where(counts >= _MIN_PER_PLACE, sums / counts.clip(1), values.mean())[self.places]

    @cached_property
    def _features(self) -> np.ndarray | None:
        """The samples' spectra summed into at most 64 bands, shape (samples, features); None without spectra."""
        if self.spectra is None or not self.spectra.shape[1]:
            return None
        bands = self.spectra.shape[1]
        starts = np.unique(np.arange(_FEATURES) * bands // _FEATURES)
        sums = np.add.reduceat(self.spectra, starts, axis=1)
        return sums if self.spectrum_rows is None else sums[self.spectrum_rows]

    def _build_ridge(self, usable: np.ndarray) -> "_Ridge | None":
        """Set up a ridge regression on the spectra under the mask ``usable``; None if there are too few."""
        if self._features is None:
            return None
        fitted = np.flatnonzero(usable & np.isfinite(self._features).all(1))
        if len(fitted) < _MIN_FITTED:
            return None
        return _Ridge(self._features, fitted[:: len(fitted) // _MAX_FITTED + 1])


class _Ridge:
    """Ridge regression on autoscaled features. A fitted sample is predicted as if it had been left out."""

    def __init__(self, features: np.ndarray, fitted: np.ndarray) -> None:
        sd = features[fitted].std(0)
        scaled = (features - features[fitted].mean(0)) / np.where(sd > 0, sd, np.inf)
        self.variances, axes = np.linalg.eigh(scaled[fitted].T @ scaled[fitted])
        self.scores = scaled @ axes
        self.fitted = fitted

    def predict(self, values: np.ndarray) -> np.ndarray:
        """Fit ``values`` (samples,) and predict all samples, with the penalty of least leave-one-out error."""
        scores = self.scores[self.fitted]
        y = values[self.fitted]
        inverses = 1 / (self.variances[:, None] + len(y) * _PENALTIES)
        slopes = inverses * (scores.T @ (y - y.mean()))[:, None]
        errors = ((y - y.mean())[:, None] - scores @ slopes) / (1 - 1 / len(y) - scores**2 @ inverses)
        best = np.abs(errors).mean(0).argmin()
        predicted = y.mean() + self.scores @ slopes[:, best]
        predicted[self.fitted] = y - errors[:, best]
        return predicted

    def leverage(self) -> np.ndarray:
        """Return the leverage (samples,): each spectrum's scaled squared Mahalanobis distance from the others."""
        # A small ridge penalty keeps weak components from dominating. A fitted sample gets its leave-one-out value.
        leverage = self.scores**2 @ (1 / (self.variances + 0.01 * len(self.fitted)))
        leverage[self.fitted] /= 1 - leverage[self.fitted]
        return leverage


def _winsorize(values: np.ndarray) -> np.ndarray:
    """Clip the lowest and highest 2% of the values, so that an undetected error has little weight."""
    known = np.sort(values[np.isfinite(values)])
    outer = round(0.02 * len(known))
    return values.clip(known[outer], known[-1 - outer])
