"""A look at spectra before there is a target: their means by group, their principal components, and the odd scans."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from hsinet.data.spectrum_errors import find_faulty_spectra, find_stray_readings
from hsinet.evaluation.domain import held_out_distances, principal_axes
from hsinet.formats.bands import SURELY_A_SPECTRUM, Bands

LEAST_SAMPLES = 15  # fewer cannot show what is usual
UNLIKE = "it is unlike the others"
_COMPONENTS = 5
_FITTED_VALUES = 3_000_000  # the components come from about so many, or from _FITTED_ROWS spectra
_FITTED_ROWS = 1500
_MOST_GAPS = 0.1  # a band that a larger share of the scans lacks is left out, and is no fault of theirs
_PIECE_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class Overview:
    """What the spectra of one tissue show. Means and components are of the ordinary scans alone."""

    tissue: str
    bands: Bands
    spectra: np.ndarray  # (rows, bands)
    lacking_bands: list[str]  # the headers of those that are left out
    scanned: np.ndarray  # (rows,) which rows have a spectrum
    faults: dict[int, str]  # by row, why a scan cannot be right
    distances: np.ndarray  # (3, rows) T², Q and the larger, each over its limit; NaN where not measured
    ordinary: np.ndarray  # (rows,) scanned, without a fault, and within the limits
    scores: np.ndarray  # (rows, components); NaN without a whole spectrum
    loadings: np.ndarray  # (bands, components)
    shares: np.ndarray  # (components,) of the variance
    counts: np.ndarray  # (groups,) ordinary scans
    means: np.ndarray  # (groups, bands)
    sds: np.ndarray  # (groups, bands)

    @property
    def odd(self) -> np.ndarray:
        """(rows,) the scans that have a fault, or are unlike the others."""
        return np.asarray(self.scanned & ~self.ordinary)

    @property
    def share_between_groups(self) -> float:
        """The share of the variance that the groups explain, less what they would by chance; NaN if it is unknown."""
        held = self.counts > 0
        counts, means = self.counts[held], self.means[held]
        if not 1 < len(counts) < counts.sum():
            return np.nan
        within = (counts - 1) @ np.nan_to_num(np.square(self.sds[held])).sum(1)
        between = counts @ np.square(means - counts @ means / counts.sum()).sum(1)
        total_variance = (within + between) / (counts.sum() - 1)
        return max(0.0, 1 - within / (counts.sum() - len(counts)) / max(total_variance, 1e-300))

    def copies(self) -> list[tuple[int, int]]:
        """The ordinary rows whose spectrum equals an earlier one, each with the first that has it."""
        if len(self.bands) < SURELY_A_SPECTRUM:  # a few bands can be equal by chance
            return []
        rows = np.flatnonzero(self.ordinary)
        weights = np.random.default_rng(0).random(len(self.bands))
        codes = pd.factorize(np.einsum("rb,b->r", self.spectra, weights)[rows])[0]
        first = rows[np.unique(codes, return_index=True)[1][codes]]
        pairs = zip(rows[rows != first].tolist(), first[rows != first].tolist(), strict=True)
        return [
            (row, other) for row, other in pairs if np.array_equal(self.spectra[row], self.spectra[other])
        ]


def overview_of(
    tissue: str, bands: Bands, spectra: np.ndarray, samples: np.ndarray, groups: np.ndarray
) -> Overview:
    """Look at one tissue's spectra (rows, bands), in which NaN is a gap.

    Args:
        samples: (rows,) codes. Repeat scans share one, and so cannot make each other look usual.
        groups: (rows,) codes from 0.
    """
    gaps = ~np.isfinite(spectra)
    scanned = ~gaps.all(1)
    kept = gaps.sum(0) - np.count_nonzero(~scanned) <= max(1, _MOST_GAPS * scanned.sum())
    kept |= not kept.any()
    lacking_bands = bands[~kept].headers
    if lacking_bands:
        bands, spectra, gaps = bands[kept], spectra[:, kept], gaps[:, kept]
    faults = _faults(spectra, bands.headers, gaps, scanned)

    ordinary = scanned.copy()
    ordinary[list(faults)] = False
    distances = np.full((3, len(spectra)), np.nan)
    if len(np.unique(samples[ordinary])) >= LEAST_SAMPLES:
        codes = np.unique(samples[ordinary], return_inverse=True)[1]
        distances[:, ordinary] = held_out_distances(spectra if ordinary.all() else spectra[ordinary], codes)
        ordinary &= distances[2] <= 1

    most_rows = max(_FITTED_ROWS, _FITTED_VALUES // len(bands))
    fitted = spectra[np.random.default_rng(0).permutation(np.flatnonzero(ordinary))[:most_rows]]
    centre, loadings, variances = principal_axes(fitted, _COMPONENTS)
    total_variance = np.square(fitted - centre).sum() / max(1, len(fitted) - 1)
    with np.errstate(all="ignore"):
        scores = spectra @ loadings - centre @ loadings
    scores[gaps.any(1)] = np.nan
    moments = _moments(spectra, centre, groups, ordinary)
    return Overview(
        tissue, bands, spectra, lacking_bands, scanned, faults, distances, ordinary, scores, loadings,
        variances / max(total_variance, 1e-300), *moments,
    )  # fmt: skip


def _faults(spectra: np.ndarray, headers: list[str], gaps: np.ndarray, scanned: np.ndarray) -> dict[int, str]:
    """By row, in words: the gaps and the data errors that other commands would refuse or repair."""
    faults = {}
    for row, fault in find_faulty_spectra(spectra).items():
        words = fault.in_words(spectra[row], headers)
        faults[row] = words if fault.kind == "dead" else f"it has {words}"
    for row in np.flatnonzero(scanned & gaps.any(1)).tolist():
        more = f" and {count - 1:,} more" if (count := gaps[row].sum()) > 1 else ""
        faults[row] = f"it has no value at band {headers[gaps[row].argmax()]}{more}"
    sound = scanned.copy()
    sound[list(faults)] = False
    for row, band in find_stray_readings(spectra, sound):
        faults.setdefault(row, f"it has a stray reading, {spectra[row, band]:g} at band {headers[band]}")
    return faults


def _moments(
    spectra: np.ndarray, centre: np.ndarray, groups: np.ndarray, used: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group's count, mean and SD over the ``used`` rows. Sums are taken about ``centre``, to keep their digits."""
    counts = np.bincount(groups[used], minlength=groups.max() + 1)
    sums = np.zeros((len(counts), spectra.shape[1]))
    squares = np.zeros_like(sums)
    rows = np.flatnonzero(used)
    for piece in np.array_split(rows, len(rows) * spectra.shape[1] // max(_PIECE_VALUES, sums.size) + 1):
        members = sparse.csc_array(
            (np.ones(len(piece)), (groups[piece], np.arange(len(piece)))), (len(counts), len(piece))
        )
        centred = spectra[piece] - centre
        sums += members @ centred
        squares += members @ np.square(centred, out=centred)
    sizes = counts[:, None]
    with np.errstate(all="ignore"):
        variances = np.where(sizes > 1, (squares - sums**2 / sizes) / (sizes - 1), np.nan)
        return counts, centre + sums / sizes, np.sqrt(variances.clip(0))
