"""Find slips among lab values: codes for a gap, lost decimal points and other units.

Distance from the mean makes no slip, for real traits are skewed. A slip lies beyond an empty stretch that the tail
of the other values cannot explain.
"""

import numpy as np
from scipy.special import gammainc, ndtr

_CODES = (-9, -99, -999, -9999, -99999, 99, 999, 9999, 99999)
_TAIL = 30  # distinct values, at most, that tell how a tail thins out
_DOUBTFUL, _UNLIKELY, _REMOTE = 0.02, 0.004, 1e-4  # chances of so wide a gap
_JUMP = 1.8  # the least ratio of a slip to the nearest sound value
_TOP_SCORE = 10
_HEAVY = 7  # median deviations, or 4.7 SD of a normal trait: a tail that reaches so far is heavy


def value_slips(values: np.ndarray) -> np.ndarray:
    """(rows,) which of a trait's values are slips. NaN is none.

    >>> value_slips(np.array([24.1, 23.2, 0, 25.3, 238, 22.8, 26.0, 24.4, 23.7, 25.1])).nonzero()[0].tolist()
    [2, 4]
    """
    slips = _coded(values)
    while len(sound := np.unique(values[np.isfinite(values) & ~slips & (values != 0)])) >= 4:
        sign = -1 if np.median(sound) < 0 else 1  # a negative trait, such as δ13C, is mirrored
        rest = np.where(slips, np.nan, sign * values)
        known = np.sort(rest[np.isfinite(rest)])
        found = (rest > _highest_sound(known)) | (rest < _lowest_sound(known))
        if not (found := _past_heavy_tails(rest, found)).any():
            break
        slips |= found
    return slips | ((values == 0) & _zeros_stand_apart(values[np.isfinite(values) & ~slips]))


def _coded(values: np.ndarray) -> np.ndarray:
    """Codes for a missing value, however many there are."""
    slips = np.zeros(len(values), bool)
    coded = np.isin(values, _CODES)
    if len(rest := np.unique(values[np.isfinite(values) & ~coded])) < 2:
        return slips
    low, high = rest[0], rest[-1]
    for code in np.unique(values[coded]):
        outwards = np.append(rest if code > 0 else -rest[::-1], abs(code))
        remote = abs(code) > _JUMP * outwards[-2] and _gap_chance(outwards, len(rest)) < _REMOTE
        if remote or code < 0 <= low or max(low - code, code - high) > 10 * (high - low):
            slips |= values == code
    return slips


def _jumps(logs: np.ndarray) -> list[int]:
    """The positions that follow a wide step in rising logarithms."""
    return (np.flatnonzero(np.diff(logs) > np.log(_JUMP)) + 1).tolist()


def _gap_chance(levels: np.ndarray, first: int) -> float:
    """The chance of the gap below ``levels[first]``, were the rising ``levels`` under it an exponential tail.

    The gap is then exponential, and its ratio to the tail's mean excess has an F distribution.
    """
    count = min(max(first // 2, 6), first - 1, _TAIL)
    if count < 3:
        return 1.0
    excess = np.sum(levels[first - count : first] - levels[first - count - 1])
    return float((1 + max(levels[first] - levels[first - 1], 0) / excess) ** -count) if excess else 1.0


def _highest_sound(known: np.ndarray) -> float:
    """The greatest of the sorted values that is no slip. Tails are tested in logarithms, so skew is allowed for."""
    return _below_gap(known, _floor(known) if known[len(known) // 10] < 0 else 0.0)


def _floor(known: np.ndarray) -> float:
    """A stand-in for zero, well below the bulk of a trait that takes both signs."""
    low, high = np.quantile(np.unique(known), [0.25, 0.75])
    return float(low - 2 * (high - low))


def _below_gap(known: np.ndarray, floor: float) -> float:
    levels = np.unique(known[known > floor])
    logs, alpha = np.log(levels - floor), _REMOTE if floor else _UNLIKELY
    for first in _jumps(logs):
        beyond = known >= levels[first]
        remote = _gap_chance(logs, first) < alpha or _past_scale(known[~beyond], levels[first])
        if remote and _are_strays(known - floor, beyond):
            return float(levels[first - 1])
    return np.inf


def _lowest_sound(known: np.ndarray) -> float:
    """The least of the sorted values that is no slip.

    A value near zero is remote in logarithms even where it is only a poor plot's, so it must be remote as it stands
    too.
    """
    levels = np.unique(known)[::-1]
    if _is_score(known):
        return -np.inf
    positive = int(np.sum(levels > 0))
    logs = -np.log(levels[:positive])
    for first in _jumps(logs):
        alpha = _DOUBTFUL if levels[first] < np.median(known) / 6 else _REMOTE**2
        remote = _gap_chance(-levels, first) < alpha and _gap_chance(logs, first) < _UNLIKELY
        if remote and _are_strays(known, known <= levels[first]):
            return float(levels[first - 1])
    if 4 <= positive < len(levels) and _zero_is_remote(known, levels, positive):
        return float(levels[positive - 1])
    mirrored = -known[::-1]
    return min(-_below_gap(mirrored, _floor(mirrored)), 0) if levels[-1] < 0 else -np.inf


def _zero_is_remote(known: np.ndarray, levels: np.ndarray, positive: int) -> bool:
    """Whether the values of zero or less are slips. The first ``positive`` of the falling ``levels`` are above it.

    Zeros may stand for any number of gaps, but many zeros are more often true than a few.
    """
    rest, chance = levels[:positive], _gap_chance(-levels, positive)
    if rest.mean() < 3 * rest.std() or np.sum(known < 0) > max(2, len(known) / 10):
        return False
    few = levels[positive] == 0 and np.sum(known <= 0) <= max(2, len(known) / 20)
    clear = positive >= 8 and rest.mean() > 4.5 * rest.std() and rest[-1] > 2 * rest.std()
    return bool(chance < _UNLIKELY or (few and (clear or chance < _DOUBTFUL)))


def _zeros_stand_apart(known: np.ndarray) -> bool:
    """Whether a few zeros lie clear of a finely measured trait, however widely it varies.

    True zeros are a tail that is cut off there, so other values come near them. The chance is that of so many zeros
    and nothing between them and the least other value, in a normal trait.
    """
    rest, zeros = known[known != 0], np.sum(known == 0)
    if not 0 < zeros <= len(known) / 10 or rest.min() < 0 < rest.max():
        return False
    levels, mean, sd = np.unique(np.abs(rest)), abs(rest.mean()), rest.std()
    if len(levels) < 20 or levels[0] < 3 * np.diff(levels).min() or mean < 2.2 * sd:  # counts, or skewed
        return False
    at_zero, below_least = len(known) * ndtr((np.array([0, levels[0]]) - mean) / sd)
    return bool(gammainc(zeros, at_zero) * np.exp(at_zero - below_least) < _UNLIKELY)


def _past_heavy_tails(values: np.ndarray, strays: np.ndarray) -> np.ndarray:
    """The ``strays``, less those that only carry on a heavy tail, which thins out as a power does. Zero never does."""
    sound = np.isfinite(values) & ~strays
    if (
        not strays.any()
        or not _is_heavy(values[sound])
        or not _is_heavy(np.log(values[sound & (values > 0)]))
    ):
        return strays
    offsets, strays = values - np.median(values[sound]), strays.copy()
    for reach in (offsets, -offsets):
        tail = np.unique(reach[sound & (reach > 0)])
        for level in np.unique(reach[strays & (reach > 0) & (values != 0)]):
            tail = np.append(tail, level)
            if len(tail) <= _TAIL or _gap_chance(np.log(tail), len(tail) - 1) < _DOUBTFUL / 2:
                break
            strays &= reach != level
    return strays


def _is_heavy(values: np.ndarray) -> bool:
    if len(values) <= _TAIL:
        return False
    reach = np.abs(values - np.median(values))
    return bool(0 < _HEAVY * np.median(reach) < reach.max())


def _is_score(values: np.ndarray) -> bool:
    """Whether these are many marks on a short scale, in whole or half points."""
    if values.min() < 0 or values.max() > _TOP_SCORE or (values % 0.5).any():
        return False
    return len(values) >= 2 * len(np.unique(values)) > 2


def _past_scale(marks: np.ndarray, value: float) -> bool:
    """Whether a value is far past a score's top mark. A count has no top mark that many rows reach."""
    top = marks.max()
    return _is_score(marks) and np.sum(marks == top) >= 5 and value > max(5 * top, _TOP_SCORE)


def _are_strays(known: np.ndarray, beyond: np.ndarray) -> bool:
    """Whether the values beyond a gap are slips, and not a second kind of sample."""
    share, strays, rest = beyond.mean(), np.unique(known[beyond & (known > 0)]), known[~beyond & (known > 0)]
    if share > 0.5 or not len(rest):
        return False
    if len(strays) <= 3 and share <= 0.05:
        return True
    decades = abs(np.log10(strays[len(strays) // 2] / np.median(rest)))
    if share <= 0.05:
        return bool(decades > 0.8)
    # So many are slips only if they are the same trait in another unit: the rest, times a power of ten.
    tolerance = 0.02 + 3 * np.log10(rest).std() / np.sqrt(len(strays))
    return bool(
        decades > 0.8 and abs(decades - round(decades)) < tolerance and (share <= 0.25 or decades > 1.5)
    )
