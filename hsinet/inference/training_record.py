"""A compact record of a model's training rows, by which they are recognised if they are later offered as new data."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hsinet.errors import InputError
from hsinet.evaluation.study import Samples
from hsinet.formats.bands import Bands
from hsinet.formats.stored.saved_model import bands_from_json, bands_to_json
from hsinet.inference.input_check import match_bands

if TYPE_CHECKING:
    from hsinet.evaluation.held_out import HeldOut

_SKETCH_SIZE = 8  # random projections that are stored for each spectrum
_MAX_SPACING_ROWS = 500  # sketches from which the distance between nearest neighbours is estimated
# Two sketches are of the same spectrum within this share of that distance, which allows for rounding in a file.
_MATCH_DISTANCE = 0.03


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """What a saved model keeps about its training rows, in place of the data themselves.

    A *sketch* is a few random projections of a spectrum. A *digest* is a 64-bit hash.

    Attributes:
        sketches: (spectra, 8) the sketches of the training spectra, in the bands that the model uses.
        assays: (assays,) a digest of each sample's id with its lab value.
        accuracy: A classifier's held-out accuracy and the number of rows that it is based on. Empty for regression.
        groups: (groups,) a digest of each group's name.
        other_bands: The bands and the sketches of spectra that the model was trained on before it was transferred or
            fine-tuned to other bands.
        is_partial: Whether some training spectra are unknown, because hsinet 0.1 trained the model or 0.2 transferred
            it.
    """

    sketches: np.ndarray
    assays: np.ndarray
    accuracy: np.ndarray
    groups: np.ndarray = field(default_factory=lambda: group_digests([]))
    other_bands: tuple[tuple[Bands, np.ndarray], ...] = ()
    is_partial: bool = False

    @classmethod
    def from_samples(
        cls, samples: Samples, used: np.ndarray, ids: np.ndarray | None, held: "HeldOut | None"
    ) -> "TrainingRecord":
        """Summarise a model's training rows as hashes and random projections, by which they can be recognised later.

        Args:
            samples: The training data. Only rows with a target value are recorded.
            used: The positions of the bands that the model uses.
            ids: (rows,) the sample names, if there are any.
            held: The held-out predictions, from which a classifier's accuracy is taken.
        """
        known = samples.known
        columns = samples.y.T if samples.labels is None else [samples.labels]
        digests = [
            _unique_assay_digests(target, None if ids is None else ids[known], values[known])
            for target, values in zip(samples.task.targets, columns, strict=True)
        ]
        accuracy = [np.nan, 0] if samples.task.classes else []
        if held and held.classes:
            accuracy = [1 - held.loss.mean(), len(np.unique(held.rows))]
        groups = group_digests([] if samples.group_names is None else sorted(set(samples.group_names[known])))
        sketches = sketch_spectra(samples.known_spectra(used))
        return cls(sketches, np.concatenate(digests), np.array(accuracy, float), groups)

    @classmethod
    def from_assays(cls, assays: np.ndarray) -> "TrainingRecord":
        """Make a record of training rows that has only ``assays``: hashes of each sample's id with its lab value.

        It is for a model that was saved without any record of its training spectra.
        """
        return cls(np.empty((0, _SKETCH_SIZE)), assays, np.array([np.nan, 0]), is_partial=True)

    def merge_with_earlier(
        self, earlier: "TrainingRecord", used: Bands, earlier_used: Bands
    ) -> "TrainingRecord":
        """Merge this record of training rows with that of the ``earlier`` model, from which this model was made.

        ``used`` are the bands that this model uses, and ``earlier_used`` those that the earlier model uses.
        """
        sketches = [self.sketches]
        other_bands = list(self.other_bands)
        for bands, known in [(earlier_used, earlier.sketches), *earlier.other_bands]:
            if np.array_equal(bands.wavelengths, used.wavelengths):
                sketches.append(known)
            else:
                other_bands.append((bands, known))
        return replace(
            self,
            sketches=np.concatenate(sketches),
            assays=np.union1d(self.assays, earlier.assays),
            groups=np.union1d(self.groups, earlier.groups),
            other_bands=tuple(other_bands),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a saved model stores for this record of its training rows."""
        arrays = {name: getattr(self, name) for name in ("sketches", "assays", "accuracy", "groups")}
        for number, (bands, sketches) in enumerate(self.other_bands):
            described = json.dumps(bands_to_json(bands)).encode()
            arrays[f"other_bands/{number}/bands"] = np.frombuffer(described, np.uint8)
            arrays[f"other_bands/{number}/sketches"] = sketches
        return arrays | {"is_partial": np.array([self.is_partial])}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "TrainingRecord | None":
        """Rebuild the record of a model's training rows from its saved arrays.

        Returns None if there are no arrays. Raises ValueError if they are damaged.
        """
        if not arrays:
            return None
        rest = dict(arrays)
        other_bands: list[tuple[Bands, np.ndarray]] = []
        while f"other_bands/{len(other_bands)}/bands" in rest:
            prefix = f"other_bands/{len(other_bands)}/"
            bands = bands_from_json(json.loads(rest.pop(prefix + "bands").tobytes()))
            other_bands.append((bands, rest.pop(prefix + "sketches")))
        is_partial = bool(np.any(rest.pop("is_partial", False)))
        record = cls(**rest, other_bands=tuple(other_bands), is_partial=is_partial)
        shapes = {sketches.shape[1:] for _, sketches in other_bands} | {record.sketches.shape[1:]}
        if shapes != {(_SKETCH_SIZE,)} or record.accuracy.shape not in ((0,), (2,)):
            raise ValueError("its record of the training rows has the wrong shape")
        return record

    def contains_spectra(self, x: np.ndarray) -> np.ndarray:
        """Return a mask (rows,) of the training spectra among ``x`` (rows, bands that the model uses)."""
        return _matches_sketches(x, self.sketches)

    def contains_earlier_spectra(self, spectra: np.ndarray, bands: Bands) -> np.ndarray:
        """Return a mask (rows,) of the spectra that the model was trained on before a transfer or fine-tuning.

        ``spectra`` (rows, bands) are in any ``bands``, and are resampled to the earlier ones.
        """
        found = np.zeros(len(spectra), bool)
        for earlier, sketches in self.other_bands:
            with suppress(InputError):  # spectra that lack those bands are not the earlier ones
                x = match_bands(bands, earlier, "the table").apply(spectra)
                found |= _matches_sketches(np.nan_to_num(x, posinf=0, neginf=0), sketches)
        return found


def _matches_sketches(x: np.ndarray, sketches: np.ndarray) -> np.ndarray:
    """Return a mask (rows,) of the spectra ``x`` (rows, bands) that equal a training spectrum, up to rounding.

    The training spectra are known only by their ``sketches`` (spectra, 8), which are their random projections.
    """
    from scipy.spatial import KDTree

    known = np.unique(sketches, axis=0)
    tree = KDTree(known)
    subsample = known[:: len(known) // _MAX_SPACING_ROWS + 1]
    spacing = np.median(tree.query(subsample, 2)[0][:, 1]) if len(known) > 1 else 0.0
    # With one or two bands, new spectra fall close to old ones by chance.
    radius = (_MATCH_DISTANCE if x.shape[1] > 2 else 1e-6) * spacing + 1e-300
    return np.isfinite(tree.query(sketch_spectra(x), distance_upper_bound=radius)[0])


def sketch_spectra(x: np.ndarray) -> np.ndarray:
    """Project spectra (rows, bands) on 8 fixed random directions.

    ``RandomState`` gives the same directions in every version of NumPy.
    """
    return x @ np.random.RandomState(0).standard_normal((x.shape[1], _SKETCH_SIZE))


def _unique_assay_digests(target: str, ids: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """Return one hash for each distinct pair of id and lab value, however many scans a sample has."""
    if ids is not None:
        first = ~pd.DataFrame({"id": pd.factorize(ids)[0], "value": values}).duplicated().to_numpy()
        ids = ids[first]
        values = values[first]
    return assay_digests(target, ids, values)


def assay_digests(target: str, ids: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """Hash each row's id together with its lab value of ``target``, to recognise a sample that was scanned again.

    The result is (rows,) integers, or empty if there are no ids.
    """
    if ids is None:
        return _digests([])
    return _digests(f"{target}\0{id}\0{value:.5g}" for id, value in zip(ids, values, strict=True))


def group_digests(names: Iterable[str]) -> np.ndarray:
    """Hash each group's name to an integer, ignoring case and surrounding spaces."""
    return _digests(str(name).strip().casefold() for name in names)


def _digests(texts: Iterable[str]) -> np.ndarray:
    """Hash each text to a 64-bit integer that is the same on every machine."""
    return np.frombuffer(b"".join(blake2b(text.encode(), digest_size=8).digest() for text in texts), "<i8")
