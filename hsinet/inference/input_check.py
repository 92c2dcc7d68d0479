"""The check on new spectra before a fitted model sees them: bands are matched, and so is the unit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hsinet.errors import InputError, some
from hsinet.evaluation.domain import LEVEL_RATIO, Domain
from hsinet.formats.bands import Bands, are_numbered, empty_tissues, with_stand_ins
from hsinet.formats.spectrometers import read_spectra
from hsinet.formats.tables import Table
from hsinet.formats.tables.assemble import is_instrument_file

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_SAME_NM = 0.006  # headers rounded to two decimals name the same band
_MOST_FRACTION = 1.5  # spectra of a higher level are not fractions
_DARKEST = 1e-4  # noise takes a reflectance below zero, where it has no absorbance
_NOISE_MARGIN = 20  # nm; beside impossible readings, the bands are noisy too
_LIGHT = ("reflectance", "transmittance")


@dataclass(frozen=True)
class Conversion:
    """The way from the unit of new spectra to that of a model's training spectra."""

    given: str
    learnt: str
    instruction: str  # for a user who converts a table
    quantities: tuple[str, ...]  # the spectra's source must state one of these, or they are not converted
    function: Callable[[np.ndarray], np.ndarray]
    is_linear: bool = False

    @property
    def note(self) -> str:
        return f"The spectra are converted from {self.given} to {self.learnt}, which the model learnt from."


def _absorbance(fractions: np.ndarray) -> np.ndarray:
    return -np.log10(np.maximum(fractions, _DARKEST))


_TO_FRACTIONS = Conversion("percent", "fractions", "Divide them by 100", _LIGHT, lambda x: x / 100, True)
_TO_PERCENT = Conversion("fractions", "percent", "Multiply them by 100", _LIGHT, lambda x: x * 100, True)
_CONVERSIONS = (
    _TO_FRACTIONS,
    _TO_PERCENT,
    Conversion(
        "absorbance",
        "reflectance as fractions",
        "Convert them with R = 10^-A",
        ("absorbance",),
        lambda x: 10.0**-x,
    ),
    Conversion(
        "absorbance",
        "reflectance in percent",
        "Convert them with R = 100 × 10^-A",
        ("absorbance",),
        lambda x: 100 * 10.0**-x,
    ),
    Conversion("reflectance", "absorbance", "Convert them with A = -log10(R)", _LIGHT, _absorbance),
    Conversion(
        "reflectance in percent",
        "absorbance",
        "Convert them with A = -log10(R / 100)",
        _LIGHT,
        lambda x: _absorbance(x / 100),
    ),
)


@dataclass(frozen=True, eq=False)
class BandMatching:
    """A sparse matrix (given bands, wanted bands) that makes the wanted bands from the given ones.

    SciPy is slow to import, so it is used only if a band has to be interpolated.
    """

    rows: np.ndarray  # (entries,) a given band
    columns: np.ndarray  # (entries,) the wanted band that it adds to
    weights: np.ndarray  # (entries,)
    shape: tuple[int, int]

    @property
    def bands_read(self) -> np.ndarray:
        """The given bands that are needed, in rising order."""
        return np.unique(self.rows)

    @cached_property
    def interpolates(self) -> bool:
        return bool((self.weights != 1).any())

    @cached_property
    def selection(self) -> slice | np.ndarray | None:
        """The given band that each wanted band is, if all are given. It is a slice if they are neighbours."""
        if self.interpolates or len(self.rows) < self.shape[1]:
            return None
        return slice(self.rows[0], self.rows[-1] + 1) if (np.diff(self.rows) == 1).all() else self.rows

    def apply(self, x: np.ndarray) -> np.ndarray:
        """Spectra (rows, given bands) in the wanted bands. Neighbouring bands are not copied."""
        if self.selection is not None:
            return x[:, self.selection]
        if self.interpolates:
            return np.ascontiguousarray(x @ self._matrix.astype(x.dtype))
        wanted = np.zeros((len(x), self.shape[1]), x.dtype)
        wanted[:, self.columns] = x[:, self.rows]
        return wanted

    def nonzero(self) -> tuple[np.ndarray, np.ndarray]:
        return self.rows, self.columns

    def __getitem__(self, rows: np.ndarray) -> "csr_array":
        return self._matrix[rows]

    @cached_property
    def _matrix(self) -> "csr_array":
        from scipy.sparse import csr_array

        return csr_array((self.weights, (self.rows, self.columns)), shape=self.shape)


def match_bands(given: Bands, wanted: Bands, source: str) -> BandMatching:
    """Match by tissue, and interpolate by wavelength."""
    offered = {name.casefold(): part for name, part in given.tissues.items()}
    rows = []
    columns = []
    weights = []
    for tissue, part in wanted.tissues.items():
        found = offered.get(tissue.casefold())
        if found is None and len(offered) == len(wanted.tissues) == 1 and not (tissue and "" not in offered):
            found = slice(0, len(given))  # one spectrum on each side, and no two names to disagree
        if found is None:
            needs = (
                f"the {tissue} spectrum, named like {wanted[part].headers[0]}" if tissue else "one spectrum"
            )
            has = some(filter(None, given.tissues)) or "one without a tissue's name"
            raise InputError(f"The model needs {needs}. {source} has {has}.")
        block = interpolation(given.wavelengths[found], wanted.wavelengths[part], source)
        rows.append(block.rows + found.start)
        columns.append(block.columns + part.start)
        weights.append(block.weights)
    return BandMatching(
        np.concatenate(rows), np.concatenate(columns), np.concatenate(weights), (len(given), len(wanted))
    )


def interpolation(given: np.ndarray, wanted: np.ndarray, source: str) -> BandMatching:
    """The matching that interpolates spectra, by a cubic through the four nearest bands.

    Wavelengths are in nm and rise. A wanted band may lie half a step beyond the given ones, and in no hole.
    """
    after = np.searchsorted(given, wanted).clip(1, max(len(given) - 1, 1)) % len(given)
    nearest = np.where(wanted - given[after - 1] < given[after] - wanted, after - 1, after)
    distance = np.abs(given[nearest] - wanted)
    same = distance <= _SAME_NM
    steps = np.pad(np.diff(given), 2, mode="edge") if len(given) > 3 else np.zeros(len(given) + 3)
    usual = np.median([steps[nearest + shift] for shift in range(4)], axis=0)
    beyond = (wanted < given[0]) | (wanted > given[-1])
    if (missed := ~same & (distance > np.where(beyond, 0.51, 1.01) * usual)).any():
        start = int(missed.argmax())
        stop = start + int(np.append(missed[start:], False).argmin()) - 1
        span = f"{wanted[start]:g},{wanted[stop]:g}"
        raise InputError(
            f"{source} does not cover {wanted[start]:g} to {wanted[stop]:g} nm: its bands run from {given[0]:g} to "
            f"{given[-1]:g} nm, and the model needs {wanted[0]:g} to {wanted[-1]:g} nm. "
            f"Scan that range, or train again without it: 'preprocess.drop=[[{span}]]'."
        )
    between = np.flatnonzero(~same)
    exact = np.flatnonzero(same)
    nodes = (after[between] - 2).clip(0, len(given) - 4)[:, None] + np.arange(4)
    weights = np.ones(nodes.shape)
    for other in range(1, 4):
        others = given[np.roll(nodes, other, axis=1)]
        weights *= (wanted[between, None] - others) / (given[nodes] - others)
    entries = np.concatenate([np.ones(len(exact)), weights.ravel()])
    rows = np.concatenate([nearest[exact], nodes.ravel()])
    columns = np.concatenate([exact, between.repeat(4)])
    return BandMatching(rows, columns, entries, (len(given), len(wanted)))


@dataclass(frozen=True, eq=False)
class InputCheck:
    """A model's bands and applicability domain, against which new spectra are checked."""

    bands: Bands  # what the model takes
    used: np.ndarray  # those of its columns that it looks at
    domain: Domain  # over the used columns

    @classmethod
    def fit(cls, bands: Bands, used: np.ndarray, x: np.ndarray, groups: np.ndarray) -> "InputCheck":
        return cls(bands, used, Domain.fit(x if len(used) == len(bands) else x[:, used], groups))

    def arrays(self) -> dict[str, np.ndarray]:
        """What :meth:`restored` needs beside the bands."""
        return {"used": self.used, **asdict(self.domain)}

    @classmethod
    def restored(cls, bands: Bands, arrays: Mapping[str, np.ndarray]) -> "InputCheck":
        """Raises ValueError or IndexError if the arrays do not suit the bands."""
        renamed = {"spread": "std"}  # since version 1
        domain = Domain(**{renamed.get(name, name): arrays[name] for name in arrays if name != "used"})
        input_check = cls(bands, arrays["used"], domain)
        input_check.domain.distance(np.zeros((1, len(bands[input_check.used]))))
        return input_check

    def matching(self, given: Bands, source: str) -> BandMatching:
        """From the given bands to the model's. Those that it does not use get 0."""
        if self._is_by_position(given):
            if len(given) != len(self.bands):
                raise InputError(
                    f"The model knows its {len(self.bands):,} bands only by number, and {source} has {len(given):,}. "
                    "Give spectra with the bands that it learnt from."
                )
            given = self.bands
        to_used = match_bands(given, self.bands[self.used], source)
        return replace(to_used, columns=self.used[to_used.columns], shape=(len(given), len(self.bands)))

    def _is_by_position(self, given: Bands) -> bool:
        """Whether the model has only numbers for its bands, and one given spectrum has wavelengths."""
        if not are_numbered(self.bands.wavelengths) or are_numbered(given.wavelengths):
            return False
        return len(given.tissues) == len(self.bands.tissues) == 1

    def admit(self, table: Table, matching: BandMatching) -> tuple[np.ndarray, np.ndarray]:
        """The table's spectra in the model's bands and unit, and their rows.

        Those are all rows but the ones that lack a tissue that the model needs.
        """
        return self.admit_converted(table, matching)[1:]

    def admit_converted(self, table: Table, matching: BandMatching) -> tuple[Table, np.ndarray, np.ndarray]:
        """The table with its own bands in the model's unit, followed by what :meth:`admit` gives."""
        x = matching.apply(table.spectra)
        rows = np.arange(len(table))
        if not (whole := np.isfinite(np.einsum("rb->r", x))).all():
            read = matching.bands_read
            spectra = table.spectra[:, read]
            bands = table.bands[read]
            replace(table, spectra=with_stand_ins(spectra, bands), bands=bands).require_spectra()
            for tissue, empty in empty_tissues(spectra, bands).items():
                if count := np.count_nonzero(empty):
                    what = f"{tissue} spectrum".strip()
                    table.note(f"{count:,} rows have no {what}, and so no prediction that needs it.")
            x = x[whole]
            rows = rows[whole]
        if self._is_by_position(table.bands):
            table.note(
                "The model knows no wavelengths, so the bands are matched by position, from the shortest."
            )
        if matching.interpolates:
            table.note(
                f"The bands of {table.source} differ from the model's, and were resampled by wavelength."
            )
        if len(x) and not self.is_in_unit(x):
            conversion = self.conversion(x, table.source, _stated_quantity(table))
            if conversion:
                table.note(conversion.note)
                table = replace(table, spectra=conversion.function(table.spectra))
                x = matching.apply(table.spectra[rows])
        return table, x, rows

    def is_in_unit(self, x: np.ndarray) -> bool:
        """Whether matched spectra (rows, bands) are so like the training spectra that their unit is not in doubt."""
        sample = self._sample(x)
        domain = self.domain
        # Very noisy bands widen the domain until it holds spectra of any level. Centred spectra have no level.
        is_centred = _level(domain.mean) < _level(domain.std)
        is_level = is_centred or 1 / LEVEL_RATIO < self._level_ratio(sample) < LEVEL_RATIO
        return bool(is_level and np.median(domain.distance(sample)) <= 1)

    def conversion(self, x: np.ndarray, source: str, quantity: str | None) -> Conversion | None:
        """What brings spectra to the unit of the training spectra; None if they need nothing.

        Spectra in another unit are refused, unless their source states the quantity that the conversion takes.

        Args:
            x: (rows, bands) matched spectra that failed :meth:`is_in_unit`.
            source: Their name in a message.
            quantity: What their source says that they are, such as ``"reflectance"``. It is empty for a table
                that does not say, and None where the caller cannot convert.
        """
        sample = self._sample(x)
        usual = np.median(sample, axis=0)
        ratio = self._level_ratio(sample)
        given = _level(usual)
        learnt = _level(self.domain.mean)
        # A dark scan is no fraction of a percent, so the factor 100 must lead to or from a level of percent.
        ends = ((_TO_PERCENT, learnt), (_TO_FRACTIONS, given))
        excluded = [conversion for conversion, percent in ends if percent <= _MOST_FRACTION]
        possible = [conversion for conversion in _CONVERSIONS if conversion not in excluded]
        stated = [conversion for conversion in possible if quantity in conversion.quantities]
        if found := self._conversion_by_shape(usual, stated):
            return found
        # For another material than the training set's, the levels alone tell percent from fractions.
        are_levels_usual = min(given, learnt) <= _MOST_FRACTION and max(given, learnt) <= 100 * _MOST_FRACTION
        if are_levels_usual and _TO_PERCENT in stated and ratio < 1 / 3:
            return _TO_PERCENT
        if are_levels_usual and _TO_FRACTIONS in stated and ratio > 10:
            return _TO_FRACTIONS
        found = self._conversion_by_shape(usual, possible)
        if found:
            fault = f"look like {found.given}, but the model learnt from {found.learnt}."
        elif not 1 / LEVEL_RATIO < ratio < LEVEL_RATIO:
            fault = (
                f"are {ratio:.3g} times as large as the training spectra. They are on another scale, such as "
                "percent against fractions or raw counts against reflectance."
            )
        else:
            return None
        raise InputError(f"The spectra in {source} {fault} {_cure(found, quantity)}")

    def _conversion_by_shape(self, usual: np.ndarray, conversions: list[Conversion]) -> Conversion | None:
        """The conversion among these, if any, that turns a spectrum (used bands,) into the training mean."""
        if not conversions:
            return None
        mean = self.domain.mean
        with np.errstate(all="ignore"):
            converted = np.nan_to_num([conversion.function(usual) for conversion in conversions])
            misfits = _level(converted - mean)
            best = int(np.argmin(misfits))
            is_near = misfits[best] < min(0.4 * _level(mean), _level(usual - mean) / 3)
            quiet = np.abs(converted[best] - mean) <= 3 * misfits[best]
            is_alike = quiet.sum() < 3 or np.corrcoef(converted[best, quiet], mean[quiet])[0, 1] > 0.8
        return conversions[best] if is_near and is_alike else None

    def _sample(self, x: np.ndarray) -> np.ndarray:
        return x[:: math.ceil(len(x) / 64), self.used]

    def _level_ratio(self, sample: np.ndarray) -> float:
        """How many times as large as the training spectra these (rows, used bands) are."""
        return float(np.median(_level(sample)) / _level(np.hypot(self.domain.mean, self.domain.std)))

    def simulated(self, rows: int) -> np.ndarray:
        """(rows, bands) seeded random spectra that vary as the training spectra did. Unused bands hold 1."""
        domain = self.domain
        steps = (domain.axes * np.sqrt(domain.variances)).T * domain.std
        spectra = np.ones((rows, len(self.bands)))
        spectra[:, self.used] = (
            domain.mean + np.random.default_rng(0).standard_normal((rows, len(steps))) @ steps
        )
        return spectra

    def distance(self, x: np.ndarray) -> np.ndarray:
        """(rows,) how far matched spectra are from the training set; its limit is 1."""
        return self.domain.distance(x if len(self.used) == len(self.bands) else x[:, self.used])

    def outside(self, x: np.ndarray) -> np.ndarray:
        """(rows,) which matched spectra are unlike the training set."""
        return self.distance(x) > 1


def unreadable_rows(table: Table, rows: np.ndarray, matching: BandMatching) -> np.ndarray:
    """Those of ``rows`` whose stated reflectance is impossible in bands that a model reads, with a note.

    Outdoors, no light arrives in the water bands, and the instrument divides noise by noise. If that leaves no
    row, the table is refused.
    """
    if not len(rows) or _stated_quantity(table) not in _LIGHT:
        return rows[:0]
    read = matching.bands_read
    spectra = table.spectra[np.ix_(rows, read)]
    white = 100 if np.median(_level(spectra)) > _MOST_FRACTION else 1
    impossible = (spectra > 2 * white) | (spectra < -0.5 * white)
    # Where most bands are impossible, the unit is wrong, and the row is only marked as outside.
    noisy = impossible.any(1) & (impossible.mean(1) < 0.5)
    if not noisy.any():
        return rows[:0]
    nm = np.unique(table.bands.wavelengths[read][impossible[noisy].any(0)])
    stretches = np.split(nm, np.flatnonzero(np.diff(nm) > 4 * _NOISE_MARGIN) + 1)
    ranges = ",".join(f"[{part[0] - _NOISE_MARGIN:.0f},{part[-1] + _NOISE_MARGIN:.0f}]" for part in stretches)
    names = table.rows[rows[noisy]].tolist() if table.ids is None else table.ids[rows[noisy]]
    finding = (
        f"In {table.source}, there is no prediction for {some(names)}: bands that the model uses hold readings "
        f"that no sample can give, up to {np.abs(spectra[noisy]).max() / white:.0%}. If those bands are noise, as "
        f"the water bands are outdoors, train without them: add 'preprocess.drop=[{ranges}]'."
    )
    if noisy.sum() == len(table):
        raise InputError(finding)
    table.note(finding)
    return rows[noisy]


def _level(spectra: np.ndarray) -> np.ndarray:
    """The size of each spectrum (..., bands). Noise in up to a quarter of the bands does not decide it."""
    return np.quantile(np.abs(spectra), 0.75, axis=-1)


def _stated_quantity(table: Table) -> str:
    """What all the spectra are, by the column that ``extract`` writes or by the spectrometer's file; or empty."""
    stated = set()
    if column := table.find("quantity"):
        stated = {str(cell).strip().casefold() for cell in table.facts[column].unique()}
    elif Path(table.source).is_file() and is_instrument_file(Path(table.source)):
        stated = {spectrum.quantity for spectrum in read_spectra(table.source)}
    return stated.pop() if len(stated) == 1 else ""


def _cure(conversion: Conversion | None, quantity: str | None) -> str:
    """What the user can do about spectra in another unit. Nobody can edit the numbers in an instrument's file."""
    instruction = conversion.instruction if conversion else "Convert them"
    if quantity:
        cure = (
            f"{instruction} in the table that hsinet extract writes, or train on spectra that were measured "
            "like these."
        )
        if quantity not in (*_LIGHT, "absorbance"):
            cure += (
                " Scans are converted for you once they are reflectance: give their white reference or, for a "
                "calibrated cube, the stored value of reflectance 1, such as scale=1 or scale=100."
            )
        return cure
    if conversion and quantity is not None:
        return (
            f"{instruction}. Or add a column named 'quantity' with {conversion.quantities[0]!r} in every row, "
            "and hsinet converts them."
        )
    return f"{instruction}."
