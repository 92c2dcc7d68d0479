"""Data errors among spectra: scans that cannot be true, and single readings that their neighbours contradict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hsinet.formats.numbers import is_code, remote_codes

_BLOCK = 2**17  # cells that are read at a time
_SAMPLE = 64  # spectra that show what is usual
_PROBES = 21  # evenly spaced bands, in which every spectrum is looked at first
_DEAD = 0.02  # a reading under this share of the usual one is next to zero
_LEAST_SMOOTH = 20  # with fewer bands, neighbours say nothing of each other


@dataclass(frozen=True)
class Fault:
    """Why a spectrum cannot be true."""

    kind: str  # flat, code, dead or scale
    first_band: int  # of those that show it
    last_band: int

    def in_words(self, spectrum: np.ndarray, headers: Sequence[str]) -> str:
        """What is wrong with the spectrum (bands,)."""
        value, first = spectrum[self.first_band], headers[self.first_band]
        if self.kind == "flat":
            return f"{np.nanmax(spectrum):g} in every band"
        if self.kind == "dead":
            return f"it stays at {value:.3g} from band {first} to band {headers[self.last_band]}"
        return f"{value:g} at band {first}{', on another scale than the others' * (self.kind == 'scale')}"


def find_faulty_spectra(spectra: np.ndarray) -> dict[int, Fault]:
    """The spectra (rows, bands) that cannot be true, by row. An empty row is not one of them.

    Such a spectrum is flat, holds a code such as 65535, is dead in a stretch of bands, or is on another scale.

    >>> spectra = np.linspace(0.1, 0.5, 8) + np.arange(6)[:, None] / 100
    >>> spectra[4, 5:] = 0
    >>> find_faulty_spectra(spectra)
    {4: Fault(kind='dead', first_band=5, last_band=7)}
    """
    bands = spectra.shape[1]
    low, high = _extremes(spectra)
    scanned = np.isfinite(low) & np.isfinite(high)
    flat = scanned & (low == high) & (bands > 3)  # a grey pixel of a photograph is flat
    if flat.sum() == scanned.sum():
        return {}
    faults = dict.fromkeys(np.flatnonzero(flat).tolist(), Fault("flat", 0, bands - 1))
    suspects = scanned & ~flat & (is_code(low) | is_code(high))
    ordinary = scanned & ~flat & ~suspects
    probes = spectra[:, _probe_bands(bands)]
    if ordinary.sum() >= 4:
        faults |= _dead_stretches(spectra, probes, ordinary)
        ordinary[list(faults)] = False
        is_centred = np.median(low[ordinary]) < -0.5 * np.median(high[ordinary]) if ordinary.any() else True
        for row in _on_another_scale(probes, ordinary, is_centred).tolist():
            band = int(np.nanargmax(np.abs(spectra[row])))
            faults[row] = Fault("scale", band, band)
            ordinary[row] = False
    in_suspects = spectra[np.flatnonzero(suspects)[:_SAMPLE]].ravel()
    codes = remote_codes(np.r_[low[ordinary | suspects], high[ordinary | suspects], in_suspects], margin=0.5)
    for row in np.flatnonzero(suspects & (np.isin(low, codes) | np.isin(high, codes))).tolist():
        band = int(np.isin(spectra[row], codes).argmax())
        faults[row] = Fault("code", band, band)
    return dict(sorted(faults.items()))


def find_stray_readings(spectra: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, int]]:
    """The row and band of each reading that leaps out of a smooth spectrum, as 0, -1 or a lost decimal point does.

    It is far from the other rows' values there, and the step to it is far larger than the row's steps elsewhere.
    Bands that are noisy in all rows are passed over. ``rows`` (rows,) masks the spectra to search.
    """
    sample = _sample(spectra, rows)
    if spectra.shape[1] < _LEAST_SMOOTH or len(sample) < 8:
        return
    usual = np.median(sample, 0)
    calm = _calm_bands(sample)
    reach = 8 * np.median(np.abs(sample - usual), 0)
    reach[(reach == 0) | ~calm] = np.inf
    low, high = usual - reach, usual + reach
    for start, block in _blocks(spectra):
        far = (block < low) | (block > high)
        counts = far.sum(1)
        for row in np.flatnonzero((counts > 0) & (counts <= 3) & rows[start : start + len(block)]).tolist():
            steps = np.abs(np.diff(block[row] - usual))
            elsewhere = steps[calm[1:] & calm[:-1] & ~far[row, 1:] & ~far[row, :-1]].max(initial=0)
            for band in np.flatnonzero(far[row]).tolist():
                leap = steps[max(band - 1, 0) : band + 1].min()
                size = max(np.abs(block[row, neighbours(band, len(usual))]).max(), np.abs(usual).mean() / 3)
                if leap > 10 * elsewhere and leap > 0.75 * size:
                    yield start + row, band


def neighbours(band: int, bands: int) -> list[int]:
    """The bands on either side of one."""
    return [other for other in (band - 1, band + 1) if 0 <= other < bands]


def _dead_stretches(spectra: np.ndarray, probes: np.ndarray, rows: np.ndarray) -> dict[int, Fault]:
    """The spectra that jump to one value, or to nearly zero, and stay there for a tenth of the bands or more.

    The jump tells a failed detector from water, which also reflects nothing in the infrared, but fades gradually.
    """
    sample, bands = _sample(spectra, rows), spectra.shape[1]
    if not len(sample):
        return {}
    usual = np.quantile(np.abs(sample), 0.9, axis=0)
    varies = np.quantile(np.abs(np.diff(sample)), 0.9, axis=0) > 0
    width = max(2, round(bands / 10), _longest_by_chance(np.abs(sample) < _DEAD * usual, spectra.size) + 1)
    if bands >= _LEAST_SMOOTH:
        width = max(width, _longest_by_chance(np.diff(sample) == 0, spectra.size) + 2)
    if width >= bands:
        return {}
    is_low = np.abs(probes) < _DEAD * usual[_probe_bands(bands)]
    is_still = (probes[:, 1:] == probes[:, :-1]) | (is_low[:, 1:] & is_low[:, :-1])
    candidates = np.flatnonzero(is_still.any(1) & rows)
    faults = {}
    for start, block in _blocks(spectra, candidates):
        steps = np.abs(np.diff(block))
        is_low = np.abs(block) < _DEAD * usual
        is_still = is_low[:, 1:] & is_low[:, :-1]
        if bands >= _LEAST_SMOOTH:  # two of a few bands can be equal by chance
            is_still |= steps == 0
        mean_step = np.nansum(steps * ~is_still, 1, keepdims=True) / (~is_still).sum(1, keepdims=True).clip(1)
        is_jump = ~is_still & (steps > np.minimum(5 * mean_step, 0.4 * np.maximum(usual[1:], usual[:-1])))
        is_jump &= steps > 0.1 * usual.mean()
        # A window is dead if this row is still in all of it, while other rows vary in most of it.
        is_dead = (_window_sums(is_still, width - 1) == width - 1) & (
            _window_sums(varies[None], width - 1) > (width - 1) / 2
        )
        is_jump = np.pad(is_jump, ((0, 0), (1, 1)))
        is_dead &= is_jump[:, : is_dead.shape[1]] | is_jump[:, width:]
        for row in np.flatnonzero(is_dead.any(1)).tolist():
            stretch = np.cumsum(np.r_[0, ~is_still[row]])
            dead = np.flatnonzero(stretch == stretch[is_dead[row].argmax()])
            faults[int(candidates[start + row])] = Fault("dead", int(dead[0]), int(dead[-1]))
    return faults


def _longest_by_chance(flags: np.ndarray, cells: int) -> int:
    """The longest run of flags that noise or rounding may give in so many cells, judged by those that stand alone."""
    padded = np.pad(flags, ((0, 0), (1, 1)))
    share = np.mean(flags & ~padded[:, :-2] & ~padded[:, 2:])
    return int(np.log(1e-4 / cells) / np.log(min(2 * share, 0.9))) if share else 0


def _probe_bands(bands: int) -> np.ndarray:
    return np.unique(np.linspace(0, bands - 1, _PROBES).round().astype(int))


def _window_sums(flags: np.ndarray, width: int) -> np.ndarray:
    """(rows, columns − width + 1) how many flags are set in each window of columns."""
    sums = np.pad(np.cumsum(flags, 1, dtype=np.int32), ((0, 0), (1, 0)))
    return sums[:, width:] - sums[:, :-width]


def _on_another_scale(probes: np.ndarray, rows: np.ndarray, is_centred: bool) -> np.ndarray:
    """The rows whose level is far above or below that of the rest, as percent is among fractions.

    Water is twenty times darker than a leaf, so a factor under forty counts only for a few bright rows. A level is
    the third largest of the probes, which stray readings cannot raise.
    """
    sizes = np.nan_to_num(np.abs(probes))
    place = max(probes.shape[1] - 3, probes.shape[1] // 2)
    level = np.partition(sizes, place, axis=1)[:, place]
    rows = rows & (level > 0)
    levels, wrong = np.sort(level[rows]), np.zeros(len(level), bool)
    middle = len(levels) // 2
    for first in np.flatnonzero(levels[1:] > 4 * levels[:-1]) + 1:
        if first > middle:
            are_few = len(levels) - first <= min(3, len(levels) / 20)
            if np.median(levels[first:]) > (8 if are_few else 40) * levels[middle]:
                wrong |= level >= levels[first]
        elif not is_centred and np.median(levels[first:]) > 40 * np.median(levels[:first]):
            wrong |= level < levels[first]
    return np.flatnonzero(wrong & rows)


def _calm_bands(sample: np.ndarray) -> np.ndarray:
    """(bands,) all but those that are mostly noise, as where water vapour leaves a field spectrometer no light."""
    bends = np.diff(sample, 2)
    roughness = np.median(np.abs(bends - np.median(bends, 0)), 0)
    return ~np.pad(roughness > 10 * np.median(roughness), 1, "edge")


def _sample(spectra: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Evenly spaced spectra without gaps, from the rows under this mask."""
    sample = spectra[np.flatnonzero(rows)[:: max(1, rows.sum() // _SAMPLE)]]
    return sample[np.isfinite(sample).all(1)]


def _extremes(spectra: np.ndarray) -> np.ndarray:
    """(2, rows) each row's least and greatest value."""
    extremes = np.empty((2, len(spectra)))
    for start, block in _blocks(spectra):
        extremes[:, start : start + len(block)] = np.fmin.reduce(block, 1), np.fmax.reduce(block, 1)
    return extremes


def _blocks(spectra: np.ndarray, rows: np.ndarray | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """All spectra, or those at these positions, in blocks that fit the cache, each after the count before it."""
    step = max(1, _BLOCK // spectra.shape[1])
    for start in range(0, len(spectra if rows is None else rows), step):
        yield start, spectra[slice(start, start + step) if rows is None else rows[start : start + step]]
