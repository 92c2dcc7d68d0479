"""Check new spectra before a fitted model predicts from them: match their bands and their unit to the model's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hsinet.errors import InputError, first_few
from hsinet.evaluation.domain import MAX_SCALE_RATIO, Domain
from hsinet.formats.bands import Bands, are_numbered, empty_tissues, fill_empty_tissues
from hsinet.formats.spectrometers import read_spectra
from hsinet.formats.tables import Table
from hsinet.formats.tables.assemble import is_instrument_file

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Wavelengths within this many nm are the same band, because headers may be rounded to two decimals.
_SAME_NM = 0.006
_MAX_FRACTION = 1.5  # spectra with a higher typical value are not fractions from 0 to 1
_MIN_REFLECTANCE = 1e-4  # a floor for the logarithm, because noise can take a reflectance below zero
_NOISE_MARGIN = 20  # nm; bands this close to an impossible reading are noisy too
# The quantities that are a fraction, or a percentage, of the light.
_LIGHT_QUANTITIES = ("reflectance", "transmittance")


@dataclass(frozen=True)
class Conversion:
    """A conversion of new spectra to the unit of a model's training spectra, such as percent to fractions."""

    from_unit: str
    to_unit: str
    instruction: str  # tells a user how to convert a table
    # Spectra are converted automatically only if their source states one of these.
    quantities: tuple[str, ...]
    function: Callable[[np.ndarray], np.ndarray]
    is_linear: bool = False

    @property
    def note(self) -> str:
        """The note that tells the user that this conversion was applied."""
        return (
            f"The spectra are converted from {self.from_unit} to {self.to_unit}, which the model learnt from."
        )


def _absorbance(fractions: np.ndarray) -> np.ndarray:
    """Convert reflectance or transmittance, as fractions, to absorbance."""
    return -np.log10(np.maximum(fractions, _MIN_REFLECTANCE))


_TO_FRACTIONS = Conversion(
    "percent", "fractions", "Divide them by 100", _LIGHT_QUANTITIES, lambda x: x / 100, True
)
_TO_PERCENT = Conversion(
    "fractions", "percent", "Multiply them by 100", _LIGHT_QUANTITIES, lambda x: x * 100, True
)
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
    Conversion(
        "reflectance", "absorbance", "Convert them with A = -log10(R)", _LIGHT_QUANTITIES, _absorbance
    ),
    Conversion(
        "reflectance in percent",
        "absorbance",
        "Convert them with A = -log10(R / 100)",
        _LIGHT_QUANTITIES,
        lambda x: _absorbance(x / 100),
    ),
)


@dataclass(frozen=True, eq=False)
class BandMatching:
    """A linear map that selects or interpolates the bands that a model wants from the bands that are given.

    It is a sparse matrix (given bands, wanted bands) in coordinate form. SciPy is slow to import, so it is used only if
    a band has to be interpolated.
    """

    rows: np.ndarray  # (entries,) a given band
    columns: np.ndarray  # (entries,) the wanted band that it adds to
    weights: np.ndarray  # (entries,)
    shape: tuple[int, int]

    @property
    def bands_read(self) -> np.ndarray:
        """The positions of the given bands that are needed, in ascending order."""
        return np.unique(self.rows)

    @cached_property
    def interpolates(self) -> bool:
        """Whether any wanted band is interpolated, and not just copied."""
        return bool((self.weights != 1).any())

    @cached_property
    def selection(self) -> slice | np.ndarray | None:
        """An index that picks the wanted bands from the given bands, and is a slice if they are adjacent.

        It is None if any wanted band must be interpolated or filled with zero.
        """
        if self.interpolates or len(self.rows) < self.shape[1]:
            return None
        return slice(self.rows[0], self.rows[-1] + 1) if (np.diff(self.rows) == 1).all() else self.rows

    def apply(self, x: np.ndarray) -> np.ndarray:
        """Map spectra (rows, given bands) to (rows, wanted bands). The result may share the memory of ``x``."""
        if self.selection is not None:
            return x[:, self.selection]
        if self.interpolates:
            return np.ascontiguousarray(x @ self.matrix.astype(x.dtype))
        wanted = np.zeros((len(x), self.shape[1]), x.dtype)
        wanted[:, self.columns] = x[:, self.rows]
        return wanted

    @cached_property
    def matrix(self) -> "csr_array":
        """The map as a SciPy sparse matrix (given bands, wanted bands)."""
        from scipy.sparse import csr_array

        return csr_array((self.weights, (self.rows, self.columns)), shape=self.shape)


def match_bands(given: Bands, wanted: Bands, source: str) -> BandMatching:
    """Return the map from the ``given`` bands to the ``wanted`` bands: matched by tissue, interpolated by wavelength.

    Raises:
        InputError: A wanted tissue or wavelength range is missing. ``source`` names the spectra in the message.
    """
    given_tissues = {name.casefold(): part for name, part in given.tissues.items()}
    one_tissue_each = len(given_tissues) == len(wanted.tissues) == 1
    rows = []
    columns = []
    weights = []
    for tissue, part in wanted.tissues.items():
        given_part = given_tissues.get(tissue.casefold())
        # Two single spectra match unless both have a tissue name and the names differ.
        if given_part is None and one_tissue_each and (not tissue or "" in given_tissues):
            given_part = slice(0, len(given))
        if given_part is None:
            needs = (
                f"the {tissue} spectrum, named like {wanted[part].headers[0]}" if tissue else "one spectrum"
            )
            has = first_few(filter(None, given.tissues)) or "one without a tissue's name"
            raise InputError(f"The model needs {needs}. {source} has {has}.")
        block = interpolate_bands(given.wavelengths[given_part], wanted.wavelengths[part], source)
        rows.append(block.rows + given_part.start)
        columns.append(block.columns + part.start)
        weights.append(block.weights)
    return BandMatching(
        np.concatenate(rows), np.concatenate(columns), np.concatenate(weights), (len(given), len(wanted))
    )


def interpolate_bands(given: np.ndarray, wanted: np.ndarray, source: str) -> BandMatching:
    """Return the map that resamples spectra from the ``given`` to the ``wanted`` wavelengths (nm, ascending).

    Each wanted band is a copy of the equal given band, or else a cubic (Lagrange) interpolation of the four nearest.

    Raises:
        InputError: A wanted band lies in a gap of the given bands, or over half a step beyond their range. ``source``
            names the spectra in the message.
    """
    after = np.searchsorted(given, wanted).clip(1, max(len(given) - 1, 1)) % len(given)
    nearest = np.where(wanted - given[after - 1] < given[after] - wanted, after - 1, after)
    distance = np.abs(given[nearest] - wanted)
    same = distance <= _SAME_NM
    steps = np.pad(np.diff(given), 2, mode="edge") if len(given) > 3 else np.zeros(len(given) + 3)
    local_step = np.median([steps[nearest + shift] for shift in range(4)], axis=0)
    beyond = (wanted < given[0]) | (wanted > given[-1])
    # The limits are half a step outside the range and one step inside it, plus 1% of a step.
    missed = ~same & (distance > np.where(beyond, 0.51, 1.01) * local_step)
    if missed.any():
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
    """The bands, the unit and the applicability domain of a model, against which new spectra are checked.

    *Matched* spectra are new spectra that have been resampled to the model's ``bands``.
    """

    bands: Bands  # the columns of the model's input
    used: np.ndarray  # the positions of the bands that affect its predictions
    domain: Domain  # over the used columns

    @classmethod
    def fit(cls, bands: Bands, used: np.ndarray, x: np.ndarray, groups: np.ndarray) -> "InputCheck":
        """Learn from the training spectra ``x`` (rows, bands) what new spectra should look like.

        ``used`` are the positions of the bands that the model uses, and ``groups`` (rows,) are group codes.
        """
        return cls(bands, used, Domain.fit(x if len(used) == len(bands) else x[:, used], groups))

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a saved model stores for this check."""
        return {"used": self.used, **asdict(self.domain)}

    @classmethod
    def from_arrays(cls, bands: Bands, arrays: Mapping[str, np.ndarray]) -> "InputCheck":
        """Rebuild a check from its saved arrays. Raises ValueError or IndexError if they do not fit ``bands``."""
        renamed = {"spread": "std"}  # version 1 of the format called it spread
        domain = Domain(**{renamed.get(name, name): arrays[name] for name in arrays if name != "used"})
        input_check = cls(bands, arrays["used"], domain)
        # Measuring one spectrum fails if the arrays' shapes disagree.
        input_check.domain.distance(np.zeros((1, len(bands[input_check.used]))))
        return input_check

    def matching(self, given: Bands, source: str) -> BandMatching:
        """Return the map from the ``given`` bands to the model's. Bands that the model does not use are set to 0.

        ``source`` names the spectra in messages.
        """
        if self._is_by_position(given):
            if len(given) != len(self.bands):
                raise InputError(
                    f"The model knows its {len(self.bands):,} bands only by number, and {source} has {len(given):,}. "
                    "Give spectra with the same bands as the training spectra."
                )
            given = self.bands
        to_used = match_bands(given, self.bands[self.used], source)
        return replace(to_used, columns=self.used[to_used.columns], shape=(len(given), len(self.bands)))

    def _is_by_position(self, given: Bands) -> bool:
        """Return whether bands must be matched by position, since only the given bands have wavelengths."""
        if not are_numbered(self.bands.wavelengths) or are_numbered(given.wavelengths):
            return False
        return len(given.tissues) == len(self.bands.tissues) == 1

    def prepare_spectra(self, table: Table, matching: BandMatching) -> tuple[np.ndarray, np.ndarray]:
        """Convert a table's spectra to the model's bands and unit.

        Returns:
            The spectra (rows, model's bands) and their row numbers. Rows that lack a tissue that the model needs are
                left out.
        """
        return self.prepare_table(table, matching)[1:]

    def prepare_table(self, table: Table, matching: BandMatching) -> tuple[Table, np.ndarray, np.ndarray]:
        """Convert a table's spectra to the model's bands and unit, and add a note for each change.

        Returns:
            The table, with its own bands but in the model's unit; the spectra (rows, model's bands); and their row
                numbers. Rows that lack a tissue that the model needs are left out of the last two.
        """
        x = matching.apply(table.spectra)
        rows = np.arange(len(table))
        is_complete = np.isfinite(np.einsum("rb->r", x))
        if not is_complete.all():
            read = matching.bands_read
            spectra = table.spectra[:, read]
            bands = table.bands[read]
            # A tissue that is missing entirely is allowed. A spectrum with only some values missing is refused here.
            replace(table, spectra=fill_empty_tissues(spectra, bands), bands=bands).require_spectra()
            for tissue, empty in empty_tissues(spectra, bands).items():
                count = np.count_nonzero(empty)
                if count:
                    what = f"{tissue} spectrum".strip()
                    table.note(f"{count:,} rows have no {what}, so the predictions that need it are empty.")
            x = x[is_complete]
            rows = rows[is_complete]
        if self._is_by_position(table.bands):
            table.note(
                "The model knows no wavelengths, so the bands are matched by position, shortest wavelength first."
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
        """Return whether spectra (rows, model's bands) are clearly in the unit of the training spectra.

        That is so if their scale is plausible, and most of them lie inside the applicability domain.
        """
        sample = self._subsample(x)
        domain = self.domain
        # Very noisy bands widen the domain until it holds spectra of any scale, so the scale is checked too.
        # Mean-centred training spectra have no scale to compare with.
        is_centred = _typical_value(domain.mean) < _typical_value(domain.std)
        has_same_scale = is_centred or 1 / MAX_SCALE_RATIO < self._scale_ratio(sample) < MAX_SCALE_RATIO
        return bool(has_same_scale and np.median(domain.distance(sample)) <= 1)

    def conversion(self, x: np.ndarray, source: str, quantity: str | None) -> Conversion | None:
        """Return the conversion of new spectra to the training spectra's unit, or None if they need none.

        Args:
            x: (rows, model's bands) spectra that failed :meth:`is_in_unit`.
            source: The spectra's name in a message.
            quantity: What their source says that they measure, such as ``"reflectance"``. It is empty if the source
                does not say, and None if the caller cannot convert spectra.

        Raises:
            InputError: The spectra seem to be in another unit, but ``quantity`` does not confirm a conversion.
        """
        sample = self._subsample(x)
        median_spectrum = np.median(sample, axis=0)
        ratio = self._scale_ratio(sample)
        new_value = _typical_value(median_spectrum)
        training_value = _typical_value(self.domain.mean)
        # A factor of 100 is possible only if the larger side looks like percent. Otherwise a scan is just very dark.
        possible = list(_CONVERSIONS)
        if training_value <= _MAX_FRACTION:
            possible.remove(_TO_PERCENT)
        if new_value <= _MAX_FRACTION:
            possible.remove(_TO_FRACTIONS)
        confirmed = [conversion for conversion in possible if quantity in conversion.quantities]
        found = self._conversion_by_shape(median_spectrum, confirmed)
        if found:
            return found
        # Spectra of another material have another shape. Their size alone can still tell percent from fractions.
        are_fractions_and_percent = (
            min(new_value, training_value) <= _MAX_FRACTION
            and max(new_value, training_value) <= 100 * _MAX_FRACTION
        )
        if are_fractions_and_percent and _TO_PERCENT in confirmed and ratio < 1 / 3:
            return _TO_PERCENT
        if are_fractions_and_percent and _TO_FRACTIONS in confirmed and ratio > 10:
            return _TO_FRACTIONS
        found = self._conversion_by_shape(median_spectrum, possible)
        if found:
            fault = f"look like {found.from_unit}, but the model learnt from {found.to_unit}."
        elif not 1 / MAX_SCALE_RATIO < ratio < MAX_SCALE_RATIO:
            fault = (
                f"are {ratio:.3g} times as large as the training spectra. They are on another scale, such as "
                "percent against fractions or raw counts against reflectance."
            )
        else:
            return None
        raise InputError(f"The spectra in {source} {fault} {_unit_advice(found, quantity)}")

    def _conversion_by_shape(self, spectrum: np.ndarray, conversions: list[Conversion]) -> Conversion | None:
        """Return the conversion that makes ``spectrum`` (used bands,) resemble the mean training spectrum, or None.

        The converted spectrum must be near the mean, much nearer than before, and correlated with it.
        """
        if not conversions:
            return None
        mean = self.domain.mean
        with np.errstate(all="ignore"):
            converted = np.nan_to_num([conversion.function(spectrum) for conversion in conversions])
            misfits = _typical_value(converted - mean)
            best = int(np.argmin(misfits))
            is_near = misfits[best] < min(0.4 * _typical_value(mean), _typical_value(spectrum - mean) / 3)
            # Bands with a far larger misfit than the others are left out of the correlation.
            is_quiet_band = np.abs(converted[best] - mean) <= 3 * misfits[best]
            is_correlated = (
                is_quiet_band.sum() < 3
                or np.corrcoef(converted[best, is_quiet_band], mean[is_quiet_band])[0, 1] > 0.8
            )
        return conversions[best] if is_near and is_correlated else None

    def _subsample(self, x: np.ndarray) -> np.ndarray:
        """Return at most 64 evenly spaced rows of spectra (rows, model's bands), in the bands that the model uses."""
        return x[:: math.ceil(len(x) / 64), self.used]

    def _scale_ratio(self, sample: np.ndarray) -> float:
        """Return the typical value of spectra (rows, used bands), divided by that of the training spectra."""
        return float(
            np.median(_typical_value(sample)) / _typical_value(np.hypot(self.domain.mean, self.domain.std))
        )

    def simulated(self, rows: int) -> np.ndarray:
        """Return random spectra (rows, bands) with the mean and principal components of the training spectra.

        The seed is fixed. Bands that the model does not use are set to 1.
        """
        domain = self.domain
        steps = domain.component_spectra()
        spectra = np.ones((rows, len(self.bands)))
        spectra[:, self.used] = (
            domain.mean + np.random.default_rng(0).standard_normal((rows, len(steps))) @ steps
        )
        return spectra

    def distance(self, x: np.ndarray) -> np.ndarray:
        """Return how far (rows,) spectra (rows, model's bands) are from the training spectra.

        A distance above 1 is outside the applicability domain.
        """
        return self.domain.distance(x if len(self.used) == len(self.bands) else x[:, self.used])

    def outside(self, x: np.ndarray) -> np.ndarray:
        """Return a mask (rows,) of the spectra (rows, model's bands) that lie outside the applicability domain."""
        return self.distance(x) > 1


def rows_with_impossible_readings(table: Table, rows: np.ndarray, matching: BandMatching) -> np.ndarray:
    """Return those of ``rows`` that have an impossible reflectance in a band that the model reads.

    This happens outdoors, where no light arrives in the water bands and the instrument divides noise by noise. Only
    tables that state that they hold reflectance or transmittance are checked. The rows are listed in a note. If every
    row of the table is affected, InputError is raised instead.
    """
    if not len(rows) or _stated_quantity(table) not in _LIGHT_QUANTITIES:
        return rows[:0]
    read = matching.bands_read
    spectra = table.spectra[np.ix_(rows, read)]
    full_scale = 100 if np.median(_typical_value(spectra)) > _MAX_FRACTION else 1
    # A reflectance over 200% or under −50% is impossible.
    impossible = (spectra > 2 * full_scale) | (spectra < -0.5 * full_scale)
    # Where most bands are impossible, the unit is wrong, and the row is only marked as outside.
    noisy = impossible.any(1) & (impossible.mean(1) < 0.5)
    if not noisy.any():
        return rows[:0]
    nm = np.unique(table.bands.wavelengths[read][impossible[noisy].any(0)])
    stretches = np.split(nm, np.flatnonzero(np.diff(nm) > 4 * _NOISE_MARGIN) + 1)
    ranges = ",".join(f"[{part[0] - _NOISE_MARGIN:.0f},{part[-1] + _NOISE_MARGIN:.0f}]" for part in stretches)
    names = table.rows[rows[noisy]].tolist() if table.ids is None else table.ids[rows[noisy]]
    message = (
        f"In {table.source}, there is no prediction for {first_few(names)}: bands that the model uses hold readings "
        f"that no sample can give, up to {np.abs(spectra[noisy]).max() / full_scale:.0%}. If those bands are noise, "
        f"as the water bands are outdoors, train without them: add 'preprocess.drop=[{ranges}]'."
    )
    if noisy.sum() == len(table):
        raise InputError(message)
    table.note(message)
    return rows[noisy]


def _typical_value(spectra: np.ndarray) -> np.ndarray:
    """Return the 75th percentile of the absolute values of each spectrum (..., bands), which ignores noisy bands."""
    return np.quantile(np.abs(spectra), 0.75, axis=-1)


def _stated_quantity(table: Table) -> str:
    """Return what a table's spectra measure, such as ``"reflectance"``, or ``""`` if that is unknown or mixed.

    It is read from the ``quantity`` column that ``extract`` writes, or from a spectrometer's file.
    """
    stated = set()
    column = table.find("quantity")
    if column:
        stated = {str(cell).strip().casefold() for cell in table.facts[column].unique()}
    elif Path(table.source).is_file() and is_instrument_file(Path(table.source)):
        stated = {spectrum.quantity for spectrum in read_spectra(table.source)}
    return stated.pop() if len(stated) == 1 else ""


def _unit_advice(conversion: Conversion | None, quantity: str | None) -> str:
    """Return the sentences of an error message that tell the user how to correct spectra in another unit.

    ``conversion`` is the likely conversion, if any. ``quantity`` is what the source states, as in
    :meth:`InputCheck.conversion`. A stated quantity means a scan or an instrument's file, which the user cannot edit.
    """
    instruction = conversion.instruction if conversion else "Convert them"
    if quantity:
        advice = (
            f"{instruction} in the table that hsinet extract writes, or train on spectra that were measured "
            "like these."
        )
        if quantity not in (*_LIGHT_QUANTITIES, "absorbance"):
            advice += (
                " Scans are converted for you once they are reflectance: give their white reference or, for a "
                "calibrated cube, the stored value that means 100% reflectance, such as scale=1 or scale=100."
            )
        return advice
    if conversion and quantity is not None:
        return (
            f"{instruction}. Or add a column named 'quantity' with {conversion.quantities[0]!r} in every row, "
            "and hsinet converts them."
        )
    return f"{instruction}."
