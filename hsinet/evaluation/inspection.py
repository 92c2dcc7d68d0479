"""A summary of spectra that needs no target: mean spectra by group, principal components, and outlying scans."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from hsinet.data.spectrum_errors import find_faulty_spectra, find_spikes
from hsinet.evaluation.domain import held_out_distances, principal_axes
from hsinet.formats.bands import MIN_SPECTRUM_BANDS, Bands

MIN_SAMPLES = 15  # with fewer samples, no scan is called an outlier by its distance
UNLIKE = "it is unlike the others"
_COMPONENTS = 5
# The PCA is fitted on a random sample of about this many values, but on no fewer than _MIN_PCA_ROWS spectra.
_PCA_VALUES = 3_000_000
_MIN_PCA_ROWS = 1500
# A band that is missing in a larger share of the scans is left out; the scans are kept.
_MAX_MISSING_SHARE = 0.1
_CHUNK_VALUES = 2**20  # values that are copied at once, to bound the memory


@dataclass(frozen=True, eq=False)
class SpectraSummary:
    """The summary of one tissue's spectra that ``hsinet inspect`` reports.

    An *ordinary* scan has no data error and is no outlier. The means and the principal components are computed from the
    ordinary scans only.
    """

    tissue: str
    bands: Bands
    spectra: np.ndarray  # (rows, bands)
    dropped_bands: list[str]  # the headers of bands that were left out because many scans lack them
    scanned: np.ndarray  # (rows,) which rows have a spectrum
    faults: dict[int, str]  # by row, a description of the scan's data error
    distances: np.ndarray  # (3, rows) T², Q and the larger, each over its limit; NaN where not measured
    ordinary: np.ndarray  # (rows,) scanned, without a fault, and within the limits
    scores: np.ndarray  # (rows, components); NaN without a whole spectrum
    loadings: np.ndarray  # (bands, components)
    shares: np.ndarray  # (components,) each component's share of the variance
    counts: np.ndarray  # (groups,) the number of ordinary scans
    means: np.ndarray  # (groups, bands)
    sds: np.ndarray  # (groups, bands)

    @property
    def odd(self) -> np.ndarray:
        """A mask (rows,) of the scans that have a data error or are outliers."""
        return np.asarray(self.scanned & ~self.ordinary)

    @property
    def share_between_groups(self) -> float:
        """The share of the spectra's variance that the groups explain, as an adjusted R² from 0 to 1.

        It is NaN if there is only one group, or if no group has two scans.
        """
        has_scans = self.counts > 0
        counts = self.counts[has_scans]
        means = self.means[has_scans]
        if not 1 < len(counts) < counts.sum():
            return np.nan
        within = (counts - 1) @ np.nan_to_num(np.square(self.sds[has_scans])).sum(1)
        between = counts @ np.square(means - counts @ means / counts.sum()).sum(1)
        total_variance = (within + between) / (counts.sum() - 1)
        return max(0.0, 1 - within / (counts.sum() - len(counts)) / max(total_variance, 1e-300))

    def copies(self) -> list[tuple[int, int]]:
        """Find duplicate spectra among the scans that have no data error and are not outliers.

        Returns pairs of (row, first row with that spectrum).
        """
        if len(self.bands) < MIN_SPECTRUM_BANDS:  # a few bands can be equal by chance
            return []
        rows = np.flatnonzero(self.ordinary)
        weights = np.random.default_rng(0).random(len(self.bands))
        # Equal spectra have equal random projections. Each match is then checked band by band.
        codes = pd.factorize(np.einsum("rb,b->r", self.spectra, weights)[rows])[0]
        first = rows[np.unique(codes, return_index=True)[1][codes]]
        pairs = zip(rows[rows != first].tolist(), first[rows != first].tolist(), strict=True)
        return [
            (row, other) for row, other in pairs if np.array_equal(self.spectra[row], self.spectra[other])
        ]


def summarise_spectra(
    tissue: str, bands: Bands, spectra: np.ndarray, samples: np.ndarray, groups: np.ndarray
) -> SpectraSummary:
    """Compute the group means, the principal components and the outliers of one tissue's spectra.

    Args:
        tissue: The tissue's name, which may be empty.
        bands: The wavelengths of the spectra.
        spectra: (rows, bands), with NaN for a missing value.
        samples: (rows,) sample codes. Repeat scans share a code, so that they cannot hide each other as outliers.
        groups: (rows,) group codes from 0.
    """
    missing = ~np.isfinite(spectra)
    scanned = ~missing.all(1)
    # Keep a band if at most one scan, or at most _MAX_MISSING_SHARE of the scans, lacks it.
    kept = missing.sum(0) - np.count_nonzero(~scanned) <= max(1, _MAX_MISSING_SHARE * scanned.sum())
    kept |= not kept.any()  # if every band would be dropped, keep them all
    dropped_bands = bands[~kept].headers
    if dropped_bands:
        bands = bands[kept]
        spectra = spectra[:, kept]
        missing = missing[:, kept]
    faults = _describe_faults(spectra, bands.headers, missing, scanned)

    ordinary = scanned.copy()
    ordinary[list(faults)] = False
    distances = np.full((3, len(spectra)), np.nan)
    if len(np.unique(samples[ordinary])) >= MIN_SAMPLES:
        codes = np.unique(samples[ordinary], return_inverse=True)[1]
        distances[:, ordinary] = held_out_distances(spectra if ordinary.all() else spectra[ordinary], codes)
        ordinary &= distances[2] <= 1

    pca_rows = max(_MIN_PCA_ROWS, _PCA_VALUES // len(bands))
    fitted = spectra[np.random.default_rng(0).permutation(np.flatnonzero(ordinary))[:pca_rows]]
    centre, loadings, variances = principal_axes(fitted, _COMPONENTS)
    total_variance = np.square(fitted - centre).sum() / max(1, len(fitted) - 1)
    with np.errstate(all="ignore"):
        scores = spectra @ loadings - centre @ loadings
    scores[missing.any(1)] = np.nan
    counts, means, sds = _group_moments(spectra, centre, groups, ordinary)
    return SpectraSummary(
        tissue=tissue,
        bands=bands,
        spectra=spectra,
        dropped_bands=dropped_bands,
        scanned=scanned,
        faults=faults,
        distances=distances,
        ordinary=ordinary,
        scores=scores,
        loadings=loadings,
        shares=variances / max(total_variance, 1e-300),
        counts=counts,
        means=means,
        sds=sds,
    )


def _describe_faults(
    spectra: np.ndarray, headers: list[str], missing: np.ndarray, scanned: np.ndarray
) -> dict[int, str]:
    """Describe, by row, the missing values and data errors that other commands would refuse or repair.

    ``missing`` (rows, bands) marks the missing values, and ``scanned`` (rows,) the rows that have any value.
    """
    faults = {}
    for row, fault in find_faulty_spectra(spectra).items():
        words = fault.describe(spectra[row], headers)
        faults[row] = words if fault.kind == "dead" else f"it has {words}"
    for row in np.flatnonzero(scanned & missing.any(1)).tolist():
        count = missing[row].sum()
        more = f" and {count - 1:,} more" if count > 1 else ""
        faults[row] = f"it has no value at band {headers[missing[row].argmax()]}{more}"
    has_no_fault = scanned.copy()
    has_no_fault[list(faults)] = False
    for row, band in find_spikes(spectra, has_no_fault):
        faults.setdefault(row, f"it has a stray reading, {spectra[row, band]:g} at band {headers[band]}")
    return faults


def _group_moments(
    spectra: np.ndarray, centre: np.ndarray, groups: np.ndarray, used: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each group's row count (groups,), mean spectrum and SD (groups, bands) over the ``used`` rows.

    ``centre`` (bands,) is subtracted before the squares are summed, to avoid a loss of precision.
    """
    counts = np.bincount(groups[used], minlength=groups.max() + 1)
    sums = np.zeros((len(counts), spectra.shape[1]))
    squares = np.zeros_like(sums)
    rows = np.flatnonzero(used)
    for chunk in np.array_split(rows, len(rows) * spectra.shape[1] // max(_CHUNK_VALUES, sums.size) + 1):
        indicators = sparse.csc_array(
            (np.ones(len(chunk)), (groups[chunk], np.arange(len(chunk)))), (len(counts), len(chunk))
        )
        centred = spectra[chunk] - centre
        sums += indicators @ centred
        squares += indicators @ np.square(centred, out=centred)
    sizes = counts[:, None]
    with np.errstate(all="ignore"):
        variances = np.where(sizes > 1, (squares - sums**2 / sizes) / (sizes - 1), np.nan)
        return counts, centre + sums / sizes, np.sqrt(variances.clip(0))
