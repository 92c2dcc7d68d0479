"""Data errors among a trait's lab values: codes for missing, lost decimal points and mixed units.

Distance from the mean proves nothing, because real traits are skewed, have true zeros and have second modes. So
there are three steps:

1. Values are *unusual* if a gap parts them from the rest, and the tail of the rest cannot explain that gap. The
   values are searched first, then their departures from their relatives, then those from their spectra.
2. Unusual values are true if their relatives or their spectra confirm them.
3. Otherwise they are errors if a wrong decimal point or sign explains them, or if no heavy tail can.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property

import numpy as np
from scipy.special import gammaln, ndtr, pdtrc, stdtr

from hsinet.formats.numbers import is_code, remote_codes

P_LOOSE = 0.02  # relatives confirm values under this chance, and contradict one that a mistake explains
P_DEFAULT = 0.005  # a gap before several values, or before zero, is unusual under this chance
P_STRICT = 0.0002  # is asked for where no known mistake explains a value, or only a spectrum speaks
_P_SINGLE = 0.1  # a gap before one value is looked at under this chance
_FEW = 3  # so many unusual values can be separate mistakes; more are one batch, or a second mode
_TAIL = 30  # the most distinct values that describe a tail
_LEAST_VALUES = 4
_TOP_SCORE = 10
_BATCH_SD = 0.1  # by how much the true means of two batches differ, as a ratio's logarithm
_FREEDOMS = np.c_[[1, 2, 3, 5, 10, 20, 50, 200]]  # of Student's t: from heavy tails to normal ones
_WIDTHS = np.geomspace(0.05, 2, 40)  # of Student's t, in mean absolute departures
_BIN_EDGES = np.geomspace(0.02, 2000, 200)  # of the departures, in the same unit
_DECADE = np.log(10)
Numbers = np.ndarray | float
_UP = 1
_DOWN = -1

_FEATURES = 64  # the spectrum is averaged down to so many bands
_MOST_FITTED = 2000  # samples
_LEAST_FITTED = 12
_LEAST_IN_PLACE = 5
_PENALTIES = np.geomspace(1e-6, 10, 8)  # per sample, on autoscaled bands
_UNLIKE = 4  # times the leverage that 95% of the spectra stay under


class Finding(IntEnum):
    """What was found about one value."""

    ORDINARY = 0  # or unusual, and confirmed by relatives
    UNUSUAL = 1  # nothing confirms it and nothing contradicts it
    CONFIRMED_BY_SPECTRUM = 2  # it would be an error otherwise
    CONTRADICTED_BY_SPECTRUM = 3  # only its spectrum shows it
    CONTRADICTED = 4  # by its relatives, or by all other values
    CODE = 5  # a code for missing, which cannot be true


def judge_values(values: np.ndarray, evidence: "Evidence | None" = None) -> np.ndarray:
    """The :class:`Finding` for each of a trait's values.

    Args:
        values: (samples,) with NaN for missing. Repeat scans of a sample stand once.
        evidence: The samples' relatives and spectra, where there are any.

    Example:
        >>> lignin = np.array([24.1, 23.2, -99, 25.3, 238, 22.8, 26.0, 24.4, 23.7, 25.1])
        >>> [Finding(finding).name for finding in judge_values(lignin) if finding]
        ['CODE', 'CONTRADICTED']
    """
    codes = _missing_codes(values)
    trait = _Trait(np.where(codes, np.nan, values), evidence or Evidence())
    trait.search()
    return np.where(codes, Finding.CODE, trait.findings)


class _Trait:
    """The search through one trait. It sets unusual values aside, so that they cannot hide others."""

    def __init__(self, values: np.ndarray, evidence: "Evidence") -> None:
        nonzero = values[np.isfinite(values) & (values != 0)]
        is_negative = np.count_nonzero(nonzero < 0) > len(nonzero) / 2  # such as δ13C
        self.values = -values if is_negative else values
        self.has_one_sign = np.count_nonzero(self.values < 0) <= max(2, len(nonzero) / 10)
        self.evidence = evidence
        self.findings = np.zeros(len(values), int)
        self.undecided = np.zeros(len(values), bool)
        self.ordinary = np.isfinite(values)
        if self.has_one_sign:
            self.ordinary &= values != 0

    def search(self) -> None:
        if len(np.unique(self.values[self.ordinary])) < _LEAST_VALUES:
            return
        while self._search_around(np.median(self.values[self.ordinary])):
            pass
        if self.has_one_sign:
            self._judge_zeros()
        self._search_again(self.evidence.from_relatives)
        low, high = np.quantile(self.values[self.ordinary], [0.05, 0.95])
        if high > 3 * low > 0:  # in a narrower trait every lost decimal point has been found
            self._search_again(self.evidence.from_spectra, by_spectrum=True)

    def _search_again(self, predict: Callable[[np.ndarray], np.ndarray], by_spectrum: bool = False) -> None:
        """Search the departures from predictions. A few values that were set aside as true are judged again."""
        undecided = self.undecided & (self.findings <= Finding.UNUSUAL)
        if undecided.sum() > 2 * _FEW:  # so many are needed to predict their own places
            self.ordinary |= undecided
        expected = predict(self.others)
        if self.has_one_sign:
            expected = expected.clip(np.quantile(np.abs(self.values[self.ordinary]), 0.02))
        self.ordinary |= undecided
        self._search_around(expected, by_spectrum)

    @property
    def others(self) -> np.ndarray:
        """The ordinary values, with NaN for all others."""
        return np.where(self.ordinary, self.values, np.nan)

    def _search_around(self, expected: np.ndarray | float, by_spectrum: bool = False) -> bool:
        """Judge the values that lie beyond a gap, as seen from the expected ones. True if there were any."""
        expected = np.broadcast_to(expected, self.values.shape)
        found = False
        for side in (_UP, _DOWN):
            reach = self._scaled(self.others, side) - self._scaled(expected, side)
            if (edge := self._edge_of_gap(reach)) is None:
                continue
            found = True
            rows = reach >= edge
            self.ordinary &= ~rows
            finding = _Unusual(self, rows, expected, side).finding(by_spectrum)
            self.findings[rows] = np.maximum(self.findings[rows], finding)
            if finding > Finding.UNUSUAL:
                continue
            if rows.sum() > 2 * _FEW:  # a second mode can hold errors too
                mode = _Trait(np.where(rows, self.values, np.nan), self.evidence)
                mode.search()
                self.findings[rows] = np.maximum(self.findings, mode.findings)[rows]
                # A whole site or year that is high can hide a wrong value of another one.
                self.undecided |= rows & _fills_levels(rows, self.evidence.places, self.values)
                continue
            self.undecided |= rows & (rows.sum() <= _FEW)
            last = reach == np.nanmax(reach)
            nearer = self.values[rows & ~last]
            if len(nearer) and _is_far_beyond(self.values[last][0], nearer):
                self.findings[last] = _Unusual(self, last, expected, side).finding(by_spectrum)
        return found

    def _scaled(self, values: np.ndarray, side: int) -> np.ndarray:
        """The values on the scale where true traits have a light tail on this side, which then points up.

        That is the logarithm above. Below it is the square root, since a poor plot's value can come close to zero.
        """
        if not self.has_one_sign:
            return side * values
        if side == _UP:
            return np.log(np.where(values > 0, values, np.nan))
        return -np.sign(values) * np.sqrt(np.abs(values))

    def _edge_of_gap(self, reach: np.ndarray) -> float | None:
        """The first level beyond the most unusual gap, if there is one. At most half lie beyond it."""
        rows = np.isfinite(reach)
        levels = np.unique(reach[rows])
        if len(levels) < _LEAST_VALUES or _is_score(self.values[rows]):
            return None
        outer = np.flatnonzero(levels[1:] >= np.median(reach[rows])) + 1
        chances = {}
        for first in outer[np.argsort(levels[outer - 1] - levels[outer])[:_FEW]]:
            edge, beyond = levels[first], len(levels) - first
            chance = _gap_chance(levels[: first + 1], beyond)
            if _is_past_scale(self.values[rows & (reach < edge)], self.values[reach >= edge].min()):
                chance = 0
            if chance < (_P_SINGLE if beyond == 1 else P_DEFAULT):
                chances[edge] = chance
        return min(chances, key=chances.__getitem__, default=None)

    def _judge_zeros(self) -> None:
        """Zeros can be true in any number: a toxin under the detection limit, or a stem without heartwood."""
        zeros, others = self.values == 0, self.values[self.ordinary]
        if not zeros.any() or _is_score(others):
            return
        chance = _gap_chance(self._scaled(np.append(np.unique(others)[::-1], 0), _DOWN))
        if chance >= P_DEFAULT:
            return
        unusual = _Unusual(self, zeros, np.full(len(zeros), np.median(others)), _DOWN)
        if unusual.relatives_confirm() and not unusual.is_batch():
            return
        # The more zeros there are, the further from the other values they must lie to be a code for missing.
        share = zeros.sum() / (zeros.sum() + len(others))
        are_strays = chance < P_STRICT and (zeros.sum() == 1 or share <= 0.01)
        if are_strays or others.mean() > min(5 + 10 * share, 9) * others.std():
            finding = Finding.CONFIRMED_BY_SPECTRUM if unusual.spectra_confirm() else Finding.CONTRADICTED
        elif unusual.spectra_confirm():
            finding = Finding.ORDINARY
        else:
            finding = Finding.CONTRADICTED_BY_SPECTRUM if unusual.spectra_contradict() else Finding.UNUSUAL
        self.findings[zeros] = finding


@dataclass(frozen=True, eq=False)
class _Unusual:
    """Values of a trait that lie beyond one gap, and what speaks for or against them."""

    trait: _Trait
    rows: np.ndarray  # (samples,) mask
    expected: np.ndarray  # (samples,)
    side: int

    def finding(self, by_spectrum: bool) -> Finding:
        """What they are. ``by_spectrum`` says that the expected values come from the spectra."""
        if not self._are_errors(by_spectrum):
            is_named = self._tail_chance < P_DEFAULT if self.rows.sum() <= _FEW else self._mistake_odds > 1
            is_named = is_named and not by_spectrum and not self.relatives_confirm()
            return Finding.UNUSUAL if is_named else Finding.ORDINARY
        if not self.is_batch() and self.spectra_confirm():
            return Finding.ORDINARY if by_spectrum else Finding.CONFIRMED_BY_SPECTRUM
        return Finding.CONTRADICTED_BY_SPECTRUM if by_spectrum else Finding.CONTRADICTED

    def _are_errors(self, by_spectrum: bool) -> bool:
        count = int(self.rows.sum())
        share = count / np.isfinite(self.trait.values).sum()
        if count <= _FEW:
            if self._tail_chance >= self._limit_of_chance(by_spectrum):
                return False
            values = np.unique(self.trait.values[self.rows])
            if len(values) == 1 or _is_far_beyond(values[0], values[-1:]):
                return True
        if count > _FEW and _fills_levels(self.rows, self.trait.evidence.materials, self.trait.values):
            return False
        if self.is_batch():
            return self._mistake_odds > 0.1
        # Separate mistakes are rare, and a second mode seldom is. Its relatives' chance has a beta distribution.
        prior_odds = max((0.025 / share) ** 2, 0.04)
        odds_of_mode = max(self._relatives_chance, 1e-300) ** (1 / count - 1) / count
        return bool(prior_odds * self._mistake_odds > odds_of_mode)

    def _limit_of_chance(self, by_spectrum: bool) -> float:
        """How unlikely a few values must be, to count as errors."""
        has_wrong_sign = self.trait.has_one_sign and self.trait.values[self.rows].max() < 0
        is_explained = has_wrong_sign or self._mistake_odds > 0.01
        if by_spectrum:  # a poor calibration also makes large errors
            return P_STRICT if is_explained else 0.0
        if not is_explained:
            return P_STRICT
        # A plot that failed can give any low value, and in a wide trait a decimal point explains any high one.
        is_narrow = np.subtract(*np.quantile(self._log_ratios, [0.75, 0.25])) < np.log(2)
        is_narrow &= np.mean(self.trait.values == 0) < 0.05
        return P_LOOSE if is_narrow and self.side == _UP else P_LOOSE / 10

    @cached_property
    def _log_ratios(self) -> np.ndarray:
        """The logarithms of the ordinary values over their expected ones."""
        usable = self.trait.ordinary & (self.trait.values > 0) & (self.expected > 0)
        return np.log(self.trait.values[usable] / self.expected[usable])

    def is_batch(self) -> bool:
        """Whether they follow each other in the table, as one lab's values do, and are not just a few families."""
        known = np.isfinite(self.trait.values)
        positions = np.flatnonzero(self.rows[known])
        steps = np.diff(self.trait.values[known])
        is_sorted = (steps >= 0).all() or (steps <= 0).all()
        if len(positions) <= _FEW or np.ptp(positions) >= len(positions) or is_sorted:
            return False
        if (groups := self.trait.evidence.groups) is None or len(positions) > known.sum() / 6:
            return True
        return bool(np.isin(groups[known & ~self.rows], groups[self.rows]).any())

    def relatives_confirm(self) -> bool:
        return self.rows.sum() > 1 and self._relatives_chance < P_LOOSE

    def spectra_confirm(self) -> bool:
        """Whether their spectra are unlike all others, or predict values as far out on this side."""
        if self.trait.evidence.are_unlike_spectra(self.rows, self.trait.ordinary):
            return True
        if not len(scores := self._spectrum_scores):
            return False
        return bool(scores.mean() > (3 if len(scores) == 1 else max(1, 2.5 / np.sqrt(len(scores)))))

    def spectra_contradict(self) -> bool:
        """Whether spectra predict the other values well, and ordinary values for these."""
        others = self.trait.others
        errors = self._from_spectra - others
        if not len(self._spectrum_scores) or np.nanvar(errors) > 0.5 * np.nanvar(others):
            return False
        return bool(self._spectrum_scores.mean() < 1)

    @cached_property
    def _from_spectra(self) -> np.ndarray:
        return self.trait.evidence.from_spectra(self.trait.others)

    @cached_property
    def _spectrum_scores(self) -> np.ndarray:
        return self._scores(self._from_spectra)[self.rows & np.isfinite(self._from_spectra)]

    def _scores(self, predicted: np.ndarray) -> np.ndarray:
        """(samples,) how far the predictions lie to this side, in SDs of those for the ordinary values."""
        usual = predicted[self.trait.ordinary & np.isfinite(predicted)]
        if len(usual) < _LEAST_VALUES or not usual.std():
            return np.zeros(len(predicted))
        return self.side * (predicted - usual.mean()) / usual.std()

    @cached_property
    def _mistake_odds(self) -> float:
        """The Bayes factor for wrong decimal points or signs, against a mode of any level and a like spread.

        It is large if the corrected values have the level and the spread of the ordinary ones.
        """
        trait, usual = self.trait, self._log_ratios
        if not trait.has_one_sign or len(usual) < _FEW:
            return 0.0
        ratios = trait.values[self.rows] / self.expected[self.rows]
        logs = np.log(np.abs(ratios)) - usual.mean()
        decades = np.round(logs / _DECADE)
        if ((decades == 0) == (ratios > 0)).any() or not usual.std():  # each needs one correction
            return 0.0
        corrected = logs - decades * _DECADE
        freedom = len(usual) - 1
        error = np.sqrt(usual.var(ddof=1) * (1 / len(logs) + 1 / len(usual)) + self.is_batch() * _BATCH_SD**2)
        odds = _DECADE * np.exp(_log_t_density(corrected.mean(), freedom, error))
        if len(logs) > _FEW or np.ptp(self.trait.values[self.rows]):
            # The logarithm of a ratio of SDs is close to normal.
            error = np.sqrt(1 / (len(logs) - 1) + 0.5 / freedom + self.is_batch() * _BATCH_SD**2)
            ratio = np.log(max(corrected.std(ddof=1) / usual.std(ddof=1), 0.1))
            same, free = (_log_t_density(ratio, freedom, scale) for scale in (error, error + 0.5))
            odds *= np.exp(same - free)
        return float(odds)

    @cached_property
    def _tail_chance(self) -> float:
        """The chance that the table has a true value as far out as the nearest of these.

        The departures from the expected values follow Student's t, as they stand or in logarithms. Each scale and
        each weight of the tails counts by how well it fits the other values.
        """
        trait = self.trait
        others = (trait.findings <= Finding.UNUSUAL) & np.isfinite(trait.values + self.expected) & ~self.rows
        others = np.flatnonzero(others & ((trait.values != 0) | (not trait.has_one_sign)))
        sample = np.r_[np.flatnonzero(self.rows), others]
        values, expected, count = trait.values[sample], self.expected[sample], self.rows.sum()
        scales = [(values - expected, 0.0)]  # the departures, and the logarithm of the Jacobian
        # A failed plot can give any value near zero, so logarithms can show no more than one lost decimal place.
        if values.min() > 0 and expected.min() > 0 and (values / expected)[:count].max() > 1 / 30:
            scales.append((np.log(values / expected), -np.log(values[count:]).sum()))
        likelihoods, chances = [], []
        for departures, jacobian in scales:
            own, usual = np.split(np.abs(departures - np.median(departures[count:])), [count])
            unit = usual.mean() or 1.0
            counts = np.bincount(np.searchsorted(_BIN_EDGES, usual / unit), minlength=len(_BIN_EDGES) + 1)
            likelihoods.append(_bin_densities() @ counts - len(usual) * np.log(unit) + jacobian)
            chances.append(stdtr(_FREEDOMS, -own.min() / unit / _WIDTHS))
        # The prior favours light tails, which most traits have.
        weights = _FREEDOMS * np.exp(likelihoods - np.max(likelihoods))
        return float(len(others) * np.average(chances, weights=weights))

    @cached_property
    def _relatives_chance(self) -> float:
        """The chance that they gather in families as they do, or that their other relatives lean so far their way."""
        trait = self.trait
        if (groups := trait.evidence.groups) is None:
            return 0.5
        sizes = np.bincount(groups[np.isfinite(trait.values)])
        if not (related := (sizes * (sizes - 1)).sum() / sizes.sum() / (sizes.sum() - 1)):
            return 0.5
        counts = np.bincount(groups[self.rows])
        pairs, all_pairs = (counts * (counts - 1)).sum() / 2, counts.sum() * (counts.sum() - 1) / 2
        share = counts.sum() / sizes.sum()
        # A large share makes many pairs whatever the families, so their count varies less than Poisson's.
        variance = all_pairs * related * (1 - share) ** 2
        if all_pairs * related > 20:
            chances = [ndtr((all_pairs * related - pairs) / np.sqrt(variance))]
        else:
            chances = [pdtrc(pairs - 1, all_pairs * related) if pairs else 1.0]
        means = trait.evidence.mean_of_relatives(trait.others)
        leaning = self.rows & np.isfinite(means)
        if leaning.any():
            weights = np.bincount(groups[leaning])
            chances.append(ndtr(-self._scores(means)[leaning].sum() / np.linalg.norm(weights)))
        return float(min(len(chances) * min(chances), 1))


def _log_t_density(x: Numbers, freedom: Numbers, scale: Numbers) -> np.ndarray:
    constant = gammaln((freedom + 1) / 2) - gammaln(freedom / 2) - np.log(scale * np.sqrt(np.pi * freedom))
    return constant - (freedom + 1) / 2 * np.log1p((x / scale) ** 2 / freedom)


@cache
def _bin_densities() -> np.ndarray:
    """(freedoms, widths, bins) the log density of Student's t in the middle of each bin."""
    middles = np.r_[_BIN_EDGES[0] / 2, np.sqrt(_BIN_EDGES[1:] * _BIN_EDGES[:-1]), _BIN_EDGES[-1]]
    return _log_t_density(middles, _FREEDOMS[:, :, None], _WIDTHS[:, None])


def _gap_chance(levels: np.ndarray, beyond: int = 1) -> float:
    """The chance of the gap before the last of these rising levels, if those before it are an exponential tail.

    The gap is then exponential too, and its ratio to the tail's mean excess has an F distribution. It is narrower
    the more values lie ``beyond`` it, which is allowed for in part.
    """
    inside = levels[:-1]
    count = min(max(len(inside) // 2, 6), len(inside) - 1, _TAIL)
    if count < 3:
        return 1.0
    excess = np.sum(inside[-count:] - inside[-count - 1])
    gap = max(levels[-1] - inside[-1], 0) * min(np.sqrt(beyond), 3)
    return float((1 + gap / excess) ** -count)


def _fills_levels(rows: np.ndarray, levels: np.ndarray | None, values: np.ndarray) -> bool:
    """Whether these rows are, but for a few, all that have a value at some of the levels, such as sites."""
    if levels is None:
        return False
    sizes = np.bincount(levels, np.isfinite(values))
    is_filled = (np.bincount(levels, rows) >= 0.8 * sizes) & (sizes > _FEW)
    return bool(is_filled[levels[rows]].mean() >= 0.9)


def _is_far_beyond(value: float, others: np.ndarray) -> bool:
    """Whether a value is not of one mode with these."""
    return bool(abs(value) > 3 * np.abs(others).max() or abs(value) < np.abs(others).min() / 3)


def _missing_codes(values: np.ndarray) -> np.ndarray:
    """(samples,) codes such as -99 and 9999 that lie clear of the other values, however many there are."""
    coded = is_code(values)
    if not coded.any():
        return coded
    found = np.isin(values, remote_codes(values))
    others = np.unique(values[np.isfinite(values) & ~coded])
    for code in np.unique(values[coded & ~found]) if len(others) > 1 else ():
        # A nearer code is one too, if the tail of the other values cannot reach it.
        outwards = np.append(others if code > 0 else -others[::-1], abs(code))
        if abs(code) > 2 * outwards[-2] and _gap_chance(outwards) < P_STRICT:
            found |= values == code
    return found


def _is_score(values: np.ndarray) -> bool:
    """Whether these are many marks on a short scale, in whole or half points. Any such mark can be true."""
    if values.min() < 0 or values.max() > _TOP_SCORE or (values % 0.5).any():
        return False
    return len(values) >= 2 * len(np.unique(values)) > 2


def _is_past_scale(marks: np.ndarray, value: float) -> bool:
    """Whether a value is far past a score's top mark. A count has no top mark that many rows reach."""
    top = marks.max()
    return _is_score(marks) and np.sum(marks == top) >= 5 and value > max(5 * top, _TOP_SCORE)


# What relatives and spectra say of a value


@dataclass(frozen=True, eq=False)
class Evidence:
    """The samples' relatives and spectra. No prediction uses the sample's own value.

    These quick and rough predictions serve only to judge unusual values. They never enter a model or a score.
    Each method takes a trait's ordinary values (samples,), with NaN for all others.
    """

    groups: np.ndarray | None = None  # (samples,) codes from 0; a sample without relatives has its own
    places: np.ndarray | None = None  # (samples,) codes of the sites and blocks
    spectra: np.ndarray | None = None  # (rows, bands), NaN where not scanned
    spectrum_rows: np.ndarray | None = None  # each sample's row in ``spectra``, if not the same
    materials: np.ndarray | None = None  # (samples,) codes of the species, tissues or ages

    def of_samples(self, rows: np.ndarray) -> "Evidence":
        """From the evidence of all rows, that of the samples whose first ``rows`` these are."""
        groups, places, materials = (
            None if codes is None else codes[rows] for codes in (self.groups, self.places, self.materials)
        )
        return Evidence(groups, places, self.spectra, rows, materials)

    def mean_of_relatives(self, values: np.ndarray) -> np.ndarray:
        """(samples,) the relatives' mean departure from their places; NaN where no relative has a value."""
        if self.groups is None:
            return np.full(len(values), np.nan)
        departures = _without_extremes(values - self._place_means(values))
        known, departures = np.isfinite(departures), np.nan_to_num(departures)
        counts = np.bincount(self.groups, known)[self.groups] - known
        sums = np.bincount(self.groups, departures)[self.groups] - departures
        return sums / np.where(counts > 0, counts, np.nan)

    def from_relatives(self, values: np.ndarray) -> np.ndarray:
        """(samples,) the values that the places and relatives predict; NaN if there are neither."""
        if self.groups is None and self.places is None:
            return np.full(len(values), np.nan)
        is_positive = np.nanmin(values) > 0
        if is_positive:  # effects on such a trait multiply as a rule
            values = np.log(values)
        means = self._place_means(values)
        relatives = np.nan_to_num(self.mean_of_relatives(values))
        own = _without_extremes(values - means)
        slope = np.nansum(own * relatives) / max(np.sum(relatives[np.isfinite(own)] ** 2), 1e-300)
        expected = means + np.clip(slope, 0, 1) * relatives
        return np.exp(expected) if is_positive else expected

    def from_spectra(self, values: np.ndarray) -> np.ndarray:
        """(samples,) the values that a ridge regression predicts, of the values or their logarithms; else NaN."""
        if (ridge := self._ridge(np.isfinite(values))) is None:
            return np.full(len(values), np.nan)
        values = _without_extremes(values)
        candidates = [ridge.predict(values)]
        if np.nanmin(values) > 0:
            candidates.append(np.exp(ridge.predict(np.log(values)).clip(max=700)))
        return min(candidates, key=lambda predicted: np.nanmean(np.abs(predicted - values)))

    def are_unlike_spectra(self, samples: np.ndarray, ordinary: np.ndarray) -> bool:
        """Whether these samples' spectra are far from those of the ordinary ones. Both are masks."""
        if (ridge := self._ridge(ordinary)) is None:
            return False
        leverage = ridge.leverage()
        if not len(own := leverage[samples & np.isfinite(leverage)]):
            return False
        return bool(np.median(own) > _UNLIKE * np.quantile(leverage[ridge.fitted], 0.95))

    def _place_means(self, values: np.ndarray) -> np.ndarray:
        """(samples,) the mean of each one's place, or of all if that place has few values."""
        known = np.isfinite(values)
        values = _without_extremes(values)[known]
        if self.places is None:
            return np.full(len(known), values.mean())
        places = self.places.max() + 1
        counts = np.bincount(self.places[known], minlength=places)
        sums = np.bincount(self.places[known], values, places)
        return np.where(counts >= _LEAST_IN_PLACE, sums / counts.clip(1), values.mean())[self.places]

    @cached_property
    def _features(self) -> np.ndarray | None:
        if self.spectra is None or not (bands := self.spectra.shape[1]):
            return None
        starts = np.unique(np.arange(_FEATURES) * bands // _FEATURES)
        sums = np.add.reduceat(self.spectra, starts, axis=1)
        return sums if self.spectrum_rows is None else sums[self.spectrum_rows]

    def _ridge(self, usable: np.ndarray) -> "_Ridge | None":
        if self._features is None:
            return None
        fitted = np.flatnonzero(usable & np.isfinite(self._features).all(1))
        if len(fitted) < _LEAST_FITTED:
            return None
        return _Ridge(self._features, fitted[:: len(fitted) // _MOST_FITTED + 1])


class _Ridge:
    """Ridge regression on autoscaled features. A fitted sample is predicted as if it had been left out."""

    def __init__(self, features: np.ndarray, fitted: np.ndarray) -> None:
        sd = features[fitted].std(0)
        scaled = (features - features[fitted].mean(0)) / np.where(sd > 0, sd, np.inf)
        self.variances, axes = np.linalg.eigh(scaled[fitted].T @ scaled[fitted])
        self.scores = scaled @ axes
        self.fitted = fitted

    def predict(self, values: np.ndarray) -> np.ndarray:
        """(samples,) with the penalty that gives the least leave-one-out error."""
        scores, y = self.scores[self.fitted], values[self.fitted]
        inverses = 1 / (self.variances[:, None] + len(y) * _PENALTIES)
        slopes = inverses * (scores.T @ (y - y.mean()))[:, None]
        errors = ((y - y.mean())[:, None] - scores @ slopes) / (1 - 1 / len(y) - scores**2 @ inverses)
        best = np.abs(errors).mean(0).argmin()
        predicted = y.mean() + self.scores @ slopes[:, best]
        predicted[self.fitted] = y - errors[:, best]
        return predicted

    def leverage(self) -> np.ndarray:
        """(samples,) each spectrum's squared Mahalanobis distance from the other fitted ones."""
        leverage = self.scores**2 @ (1 / (self.variances + 0.01 * len(self.fitted)))
        leverage[self.fitted] /= 1 - leverage[self.fitted]
        return leverage


def _without_extremes(values: np.ndarray) -> np.ndarray:
    """The values, with the outer 2% on each side drawn in, so that an unfound error has little weight."""
    known = np.sort(values[np.isfinite(values)])
    outer = round(0.02 * len(known))
    return values.clip(known[outer], known[-1 - outer])
