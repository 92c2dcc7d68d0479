"""What a model remembers of its training rows, so that they cannot pass for new ones."""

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
from hsinet.formats.stored.saved_model import describe_bands, described_bands
from hsinet.inference.input_check import match_bands

if TYPE_CHECKING:
    from hsinet.evaluation.held_out import HeldOut

_SKETCH = 8
_MOST_PROBES = 500
_SAME = 0.03  # of the usual step between neighbouring training spectra; enough for rounding in a saved file


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """Sketches of the training spectra, digests of the assays and groups, and a classifier's held-out accuracy."""

    sketches: np.ndarray  # (spectra, 8) random projections of the bands that the model uses
    assays: np.ndarray  # (assays,) see assay_digests
    accuracy: np.ndarray  # (2,) the share that was right, and of how many rows; empty for numbers
    groups: np.ndarray = field(default_factory=lambda: group_digests([]))  # (groups,)
    # The sketches of spectra on other bands, which it learnt from before it was transferred or fine-tuned.
    other_bands: tuple[tuple[Bands, np.ndarray], ...] = ()
    is_partial: bool = False  # its training spectra are unknown: 0.1 trained it, or 0.2 transferred it

    @classmethod
    def of(
        cls, samples: Samples, used: np.ndarray, ids: np.ndarray | None, held: "HeldOut | None"
    ) -> "TrainingRecord":
        """From a task's samples, the bands that its model uses, the rows' ids, and a target's held-out predictions."""
        known = samples.known
        columns = samples.y.T if samples.labels is None else [samples.labels]
        digests = [
            _distinct_digests(target, None if ids is None else ids[known], values[known])
            for target, values in zip(samples.task.targets, columns, strict=True)
        ]
        accuracy = [np.nan, 0] if samples.task.classes else []
        if held and held.classes:
            accuracy = [1 - held.loss.mean(), len(np.unique(held.rows))]
        groups = group_digests([] if samples.group_names is None else sorted(set(samples.group_names[known])))
        sketches = sketch(samples.known_spectra(used))
        return cls(sketches, np.concatenate(digests), np.array(accuracy, float), groups)

    @classmethod
    def of_assays(cls, assays: np.ndarray) -> "TrainingRecord":
        """The partial record of a model that was saved without one."""
        return cls(np.empty((0, _SKETCH)), assays, np.array([np.nan, 0]), is_partial=True)

    def after(self, earlier: "TrainingRecord", used: Bands, earlier_used: Bands) -> "TrainingRecord":
        """This record with an earlier model's. ``used`` and ``earlier_used`` are the bands that the two models use."""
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
        """What :meth:`restored` takes."""
        arrays = {name: getattr(self, name) for name in ("sketches", "assays", "accuracy", "groups")}
        for number, (bands, sketches) in enumerate(self.other_bands):
            described = json.dumps(describe_bands(bands)).encode()
            arrays[f"other_bands/{number}/bands"] = np.frombuffer(described, np.uint8)
            arrays[f"other_bands/{number}/sketches"] = sketches
        return arrays | {"is_partial": np.array([self.is_partial])}

    @classmethod
    def restored(cls, arrays: Mapping[str, np.ndarray]) -> "TrainingRecord | None":
        """None for a model that was saved without a record. Raises ValueError if the arrays are not one."""
        if not arrays:
            return None
        rest = dict(arrays)
        other_bands: list[tuple[Bands, np.ndarray]] = []
        while (prefix := f"other_bands/{len(other_bands)}/") + "bands" in rest:
            bands = described_bands(json.loads(rest.pop(prefix + "bands").tobytes()))
            other_bands.append((bands, rest.pop(prefix + "sketches")))
        is_partial = bool(np.any(rest.pop("is_partial", False)))
        record = cls(**rest, other_bands=tuple(other_bands), is_partial=is_partial)
        shapes = {sketches.shape[1:] for _, sketches in other_bands} | {record.sketches.shape[1:]}
        if shapes != {(_SKETCH,)} or record.accuracy.shape not in ((0,), (2,)):
            raise ValueError("its record of the training rows has the wrong shape")
        return record

    def holds(self, x: np.ndarray) -> np.ndarray:
        """(rows,) which spectra, in the bands that the model uses, are training spectra."""
        return _is_among(x, self.sketches)

    def holds_on_other_bands(self, spectra: np.ndarray, bands: Bands) -> np.ndarray:
        """(rows,) which spectra (rows, ``bands``) the model learnt from before it was moved to its present bands."""
        found = np.zeros(len(spectra), bool)
        for earlier, sketches in self.other_bands:
            with suppress(InputError):  # spectra that lack those bands are not the earlier ones
                x = match_bands(bands, earlier, "the table").apply(spectra)
                found |= _is_among(np.nan_to_num(x, posinf=0, neginf=0), sketches)
        return found


def _is_among(x: np.ndarray, sketches: np.ndarray) -> np.ndarray:
    """(rows,) which spectra (rows, bands) have one of these sketches."""
    from scipy.spatial import KDTree

    known = np.unique(sketches, axis=0)
    tree = KDTree(known)
    probes = known[:: len(known) // _MOST_PROBES + 1]
    step = np.median(tree.query(probes, 2)[0][:, 1]) if len(known) > 1 else 0.0
    # With one or two bands, new spectra fall close to old ones by chance.
    reach = (_SAME if x.shape[1] > 2 else 1e-6) * step + 1e-300
    return np.isfinite(tree.query(sketch(x), distance_upper_bound=reach)[0])


def sketch(x: np.ndarray) -> np.ndarray:
    """Spectra (rows, bands) in a few numbers each. RandomState's stream is the same in every NumPy."""
    return x @ np.random.RandomState(0).standard_normal((x.shape[1], _SKETCH))


def _distinct_digests(target: str, ids: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """Each once, however many scans or pixels a sample has."""
    if ids is not None:
        first = ~pd.DataFrame({"id": pd.factorize(ids)[0], "value": values}).duplicated().to_numpy()
        ids = ids[first]
        values = values[first]
    return assay_digests(target, ids, values)


def assay_digests(target: str, ids: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """(rows,) a number for each id with its lab value, by which a rescanned sample is known. Empty without ids."""
    texts = (
        [] if ids is None else [f"{target}\0{id}\0{value:.5g}" for id, value in zip(ids, values, strict=True)]
    )
    return _digests(texts)


def group_digests(names: Iterable[str]) -> np.ndarray:
    """A number for each group's name, whatever its case."""
    return _digests(str(name).strip().casefold() for name in names)


def _digests(texts: Iterable[str]) -> np.ndarray:
    return np.frombuffer(b"".join(blake2b(text.encode(), digest_size=8).digest() for text in texts), "<i8")
