"""What a sample's relatives and its spectrum say about its lab value, in a quick and rough way.

These predictions serve only to judge unusual values. They never enter a model or a score.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_FEATURES = 64  # the spectrum is averaged down to so many bands
_MOST_FITTED, _LEAST_FITTED = 2000, 12  # samples
_LEAST_IN_PLACE = 5
_PENALTIES = np.geomspace(1e-6, 10, 8)  # per sample, on autoscaled bands
_UNLIKE = 4  # times the leverage that 95% of the spectra stay under


@dataclass(frozen=True, eq=False)
class Evidence:
    """The samples' relatives and spectra. No prediction uses the sample's own value.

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
