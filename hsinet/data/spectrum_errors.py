"""Find data errors among spectra: scans that cannot be true, and spikes in single bands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hsinet.formats.numbers import find_missing_codes, matches_missing_code

_BLOCK_CELLS = 2**17  # values that are processed at a time, so that they fit the CPU's cache
_SAMPLE_ROWS = 64  # spectra from which the typical values are estimated
_PROBE_BANDS = 21  # evenly spaced bands, on which every spectrum gets a quick first check
_DEAD_RATIO = 0.02  # a reading under this share of the typical reading counts as zero
_MIN_SMOOTH_BANDS = 20  # with fewer bands, adjacent bands need not be similar


@dataclass(frozen=True)
class Fault:
    """The kind of fault in one spectrum, and the bands that show it."""

    kind: str  # "flat", "code", "dead" or "scale": see `find_faulty_spectra`
    first_band: int  # the first and last positions of the bands that show the fault
    last_band: int

    def describe(self, spectrum: np.ndarray, headers: Sequence[str]) -> str:
        """Describe the fault for a message, given the faulty spectrum (bands,) and the bands' headers."""
        value = spectrum[self.first_band]
        first = headers[self.first_band]
        if self.kind == "flat":
            return f"{np.nanmax(spectrum):g} in every band"
        if self.kind == "dead":
            return f"it stays at {value:.3g} from band {first} to band {headers[self.last_band]}"
        if self.kind == "scale":
            return f"{value:g} at band {first}, on another scale than the other spectra"
        return f"{value:g} at band {first}"


def find_faulty_spectra(spectra: np.ndarray) -> dict[int, Fault]:
    """Find the rows of ``spectra`` (rows, bands) that cannot be true, and return the fault of each by row.

    A faulty spectrum is flat, holds a missing-value code such as 65535, is dead (constant or zero) in a stretch of
    bands, or is on another scale than the rest. A row without any value is not faulty.

    >>> spectra = np.linspace(0.1, 0.5, 8) + np.arange(6)[:, None] / 100
    >>> spectra[4, 5:] = 0
    >>> find_faulty_spectra(spectra)
    {4: Fault(kind='dead', first_band=5, last_band=7)}
    """
    bands = spectra.shape[1]
    low, high = _row_extremes(spectra)
    scanned = np.isfinite(low) & np.isfinite(high)
    flat = scanned & (low == high) & (bands > 3)  # a grey pixel of a photograph is flat
    if flat.sum() == scanned.sum():
        return {}
    faults = dict.fromkeys(np.flatnonzero(flat).tolist(), Fault("flat", 0, bands - 1))
    suspects = scanned & ~flat & (matches_missing_code(low) | matches_missing_code(high))
    ordinary = scanned & ~flat & ~suspects
    probes = spectra[:, _probe_bands(bands)]
    if ordinary.sum() >= 4:
        faults |= _find_dead_stretches(spectra, probes, ordinary)
        ordinary[list(faults)] = False
        # Spectra with large negative values, such as derivatives, are centred on zero.
        is_centred = np.median(low[ordinary]) < -0.5 * np.median(high[ordinary]) if ordinary.any() else True
        for row in _find_off_scale_rows(probes, ordinary, is_centred).tolist():
            band = int(np.nanargmax(np.abs(spectra[row])))
            faults[row] = Fault("scale", band, band)
            ordinary[row] = False
    in_suspects = spectra[np.flatnonzero(suspects)[:_SAMPLE_ROWS]].ravel()
    codes = find_missing_codes(
        np.r_[low[ordinary | suspects], high[ordinary | suspects], in_suspects], margin=0.5
    )
    for row in np.flatnonzero(suspects & (np.isin(low, codes) | np.isin(high, codes))).tolist():
        band = int(np.isin(spectra[row], codes).argmax())
        faults[row] = Fault("code", band, band)
    return dict(sorted(faults.items()))


def find_spikes(spectra: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the row and band of each spike: one reading far from a smooth spectrum, such as a stray 0 or -1.

    A spike is far from the other rows' values in its band, and the step to it is over ten times the row's largest
    step elsewhere. Bands that are noisy in all rows are ignored. ``rows`` (rows,) masks the ``spectra`` (rows,
    bands) to search.
    """
    sample = _sample_spectra(spectra, rows)
    if spectra.shape[1] < _MIN_SMOOTH_BANDS or len(sample) < 8:
        return
    typical = np.median(sample, 0)
    is_quiet = _low_noise_bands(sample)
    tolerance = 8 * np.median(np.abs(sample - typical), 0)
    tolerance[(tolerance == 0) | ~is_quiet] = np.inf
    low = typical - tolerance
    high = typical + tolerance
    for start, block in _iter_blocks(spectra):
        far = (block < low) | (block > high)
        counts = far.sum(1)
        # Only a spectrum with one to three far readings is searched for spikes.
        for row in np.flatnonzero((counts > 0) & (counts <= 3) & rows[start : start + len(block)]).tolist():
            steps = np.abs(np.diff(block[row] - typical))
            largest_other_step = steps[is_quiet[1:] & is_quiet[:-1] & ~far[row, 1:] & ~far[row, :-1]].max(
                initial=0
            )
            for band in np.flatnonzero(far[row]).tolist():
                jump = steps[max(band - 1, 0) : band + 1].min()
                size = max(
                    np.abs(block[row, adjacent_bands(band, len(typical))]).max(), np.abs(typical).mean() / 3
                )
                # The step must also be large compared with the readings themselves.
                if jump > 10 * largest_other_step and jump > 0.75 * size:
                    yield start + row, band


def adjacent_bands(band: int, bands: int) -> list[int]:
    """Return the positions of the one or two bands next to ``band``, in a spectrum of ``bands`` bands."""
    return [other for other in (band - 1, band + 1) if 0 <= other < bands]


def _find_dead_stretches(spectra: np.ndarray, probes: np.ndarray, rows: np.ndarray) -> dict[int, Fault]:
    """Find the spectra that jump to one value, or to nearly zero, and stay there for a tenth of the bands or more.

    The jump separates a failed detector from water, which also reflects nothing in the infrared but fades gradually.
    ``probes`` (rows, few bands) serve as a quick first check, and ``rows`` (rows,) masks the spectra to search.
    """
    sample = _sample_spectra(spectra, rows)
    bands = spectra.shape[1]
    if not len(sample):
        return {}
    typical = np.quantile(np.abs(sample), 0.9, axis=0)
    varies = np.quantile(np.abs(np.diff(sample)), 0.9, axis=0) > 0
    width = max(
        2, round(bands / 10), _longest_chance_run(np.abs(sample) < _DEAD_RATIO * typical, spectra.size) + 1
    )
    if bands >= _MIN_SMOOTH_BANDS:
        width = max(width, _longest_chance_run(np.diff(sample) == 0, spectra.size) + 2)
    if width >= bands:
        return {}
    is_low = np.abs(probes) < _DEAD_RATIO * typical[_probe_bands(bands)]
    is_constant = (probes[:, 1:] == probes[:, :-1]) | (is_low[:, 1:] & is_low[:, :-1])
    candidates = np.flatnonzero(is_constant.any(1) & rows)
    faults = {}
    for start, block in _iter_blocks(spectra, candidates):
        steps = np.abs(np.diff(block))
        is_low = np.abs(block) < _DEAD_RATIO * typical
        is_constant = is_low[:, 1:] & is_low[:, :-1]
        if bands >= _MIN_SMOOTH_BANDS:  # two of a few bands can be equal by chance
            is_constant |= steps == 0
        mean_step = np.nansum(steps * ~is_constant, 1, keepdims=True) / (~is_constant).sum(
            1, keepdims=True
        ).clip(1)
        # A jump is over 5 times the row's mean step or over 40% of the typical reading, and over 10% of the mean level.
        is_jump = ~is_constant & (
            steps > np.minimum(5 * mean_step, 0.4 * np.maximum(typical[1:], typical[:-1]))
        )
        is_jump &= steps > 0.1 * typical.mean()
        # A window is dead if this row is constant in all of it, while other rows vary in most of it.
        is_dead = (_window_sums(is_constant, width - 1) == width - 1) & (
            _window_sums(varies[None], width - 1) > (width - 1) / 2
        )
        is_jump = np.pad(is_jump, ((0, 0), (1, 1)))
        is_dead &= is_jump[:, : is_dead.shape[1]] | is_jump[:, width:]
        for row in np.flatnonzero(is_dead.any(1)).tolist():
            stretch = np.cumsum(np.r_[0, ~is_constant[row]])
            dead = np.flatnonzero(stretch == stretch[is_dead[row].argmax()])
            faults[int(candidates[start + row])] = Fault("dead", int(dead[0]), int(dead[-1]))
    return faults


def _longest_chance_run(flags: np.ndarray, cells: int) -> int:
    """Estimate the longest run of true flags that noise or rounding would give by chance in ``cells`` values.

    The chance of a flag is estimated from the isolated ones in ``flags`` (rows, bands).
    """
    padded = np.pad(flags, ((0, 0), (1, 1)))
    share = np.mean(flags & ~padded[:, :-2] & ~padded[:, 2:])
    # The run length that has a probability of 1e-4 in the whole table, if the chance of a flag is doubled.
    return int(np.log(1e-4 / cells) / np.log(min(2 * share, 0.9))) if share else 0


def _probe_bands(bands: int) -> np.ndarray:
    """Return the positions of up to 21 evenly spaced bands, out of ``bands``."""
    return np.unique(np.linspace(0, bands - 1, _PROBE_BANDS).round().astype(int))


def _window_sums(flags: np.ndarray, width: int) -> np.ndarray:
    """Count the true ``flags`` (rows, columns) in each sliding window. Returns (rows, columns − width + 1)."""
    sums = np.pad(np.cumsum(flags, 1, dtype=np.int32), ((0, 0), (1, 0)))
    return sums[:, width:] - sums[:, :-width]


def _find_off_scale_rows(probes: np.ndarray, rows: np.ndarray, is_centred: bool) -> np.ndarray:
    """Return the positions of the spectra whose level is far from the rest, as percentages are among fractions.

    A spectrum's level is the third largest of its ``probes`` (rows, few bands), so a spike does not raise it. True
    levels can differ widely: water is twenty times darker than a leaf. So a level must differ by a factor of 40, or of
    8 for up to three bright rows. ``rows`` masks the spectra to compare. If they are centred on zero (``is_centred``),
    a low level is no fault.
    """
    sizes = np.nan_to_num(np.abs(probes))
    rank = max(probes.shape[1] - 3, probes.shape[1] // 2)
    level = np.partition(sizes, rank, axis=1)[:, rank]
    rows = rows & (level > 0)
    levels = np.sort(level[rows])
    is_off_scale = np.zeros(len(level), bool)
    middle = len(levels) // 2
    # Examine each place where the sorted levels jump by a factor over 4.
    for first in np.flatnonzero(levels[1:] > 4 * levels[:-1]) + 1:
        if first > middle:
            are_few = len(levels) - first <= min(3, len(levels) / 20)
            if np.median(levels[first:]) > (8 if are_few else 40) * levels[middle]:
                is_off_scale |= level >= levels[first]
        elif not is_centred and np.median(levels[first:]) > 40 * np.median(levels[:first]):
            is_off_scale |= level < levels[first]
    return np.flatnonzero(is_off_scale & rows)


def _low_noise_bands(sample: np.ndarray) -> np.ndarray:
    """Return a mask (bands,) that is false for bands that are mostly noise, such as water vapour bands outdoors.

    A band is noisy if its second differences vary over ten times as much as those of the median band.
    """
    bends = np.diff(sample, 2)
    roughness = np.median(np.abs(bends - np.median(bends, 0)), 0)
    return ~np.pad(roughness > 10 * np.median(roughness), 1, "edge")


def _sample_spectra(spectra: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return about 64 evenly spaced spectra without missing values, from those under the mask ``rows``."""
    sample = spectra[np.flatnonzero(rows)[:: max(1, rows.sum() // _SAMPLE_ROWS)]]
    return sample[np.isfinite(sample).all(1)]


def _row_extremes(spectra: np.ndarray) -> np.ndarray:
    """Return the minimum and maximum of each spectrum, shape (2, rows), ignoring NaN."""
    extremes = np.empty((2, len(spectra)))
    for start, block in _iter_blocks(spectra):
        extremes[:, start : start + len(block)] = np.fmin.reduce(block, 1), np.fmax.reduce(block, 1)
    return extremes


def _iter_blocks(spectra: np.ndarray, rows: np.ndarray | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (start, block) for cache-sized blocks of all spectra, or of those at the positions ``rows``.

    ``start`` is the number of spectra in the earlier blocks.
    """
    step = max(1, _BLOCK_CELLS // spectra.shape[1])
    for start in range(0, len(spectra if rows is None else rows), step):
        yield start, spectra[slice(start, start + step) if rows is None else rows[start : start + step]]
