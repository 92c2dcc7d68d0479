"""What a model remembers of its training rows, so that they cannot pass for new ones."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from hashlib import blake2b

import numpy as np
import pandas as pd

from hsinet.evaluation.held_out import HeldOut
from hsinet.models.data.samples import Samples

_SKETCH, _MOST_PROBES = 8, 500
_SAME = 0.03  # of the usual step between neighbouring training spectra; enough for rounding in a saved file


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """Sketches of the training spectra, digests of the assays and groups, and a classifier's held-out accuracy."""

    sketches: np.ndarray  # (spectra, 8) random projections
    assays: np.ndarray  # (assays,) see assay_digests
    accuracy: np.ndarray  # (2,) the share that was right, and of how many rows; empty for numbers
    groups: np.ndarray = field(default_factory=lambda: group_digests([]))  # (groups,)

    @classmethod
    def of(
        cls, samples: Samples, used: np.ndarray, ids: np.ndarray | None, held: HeldOut
    ) -> "TrainingRecord":
        """From a task's samples, the bands that its model uses, the rows' ids, and a target's held-out predictions."""
        known, columns = samples.known, samples.y.T if samples.labels is None else [samples.labels]
        digests = [
            _distinct_digests(target, None if ids is None else ids[known], values[known])
            for target, values in zip(samples.task.targets, columns, strict=True)
        ]
        accuracy = [1 - held.loss.mean(), len(np.unique(held.rows))] if held.classes else []
        groups = group_digests([] if samples.group_names is None else sorted(set(samples.group_names[known])))
        sketches = sketch(samples.known_spectra(used))
        return cls(sketches, np.concatenate(digests), np.array(accuracy, float), groups)

    def after(self, earlier: "TrainingRecord", same_bands: bool) -> "TrainingRecord":
        """With what an earlier model, from which this one started, had learnt from."""
        names = ["assays", "groups", *["sketches"] * same_bands]
        both = {name: np.concatenate([getattr(self, name), getattr(earlier, name)]) for name in names}
        return replace(self, **both)

    def arrays(self) -> dict[str, np.ndarray]:
        return asdict(self)

    @classmethod
    def restored(cls, arrays: Mapping[str, np.ndarray]) -> "TrainingRecord | None":
        """None for a model that was saved without a record. Raises ValueError if the arrays are not one."""
        if not arrays:
            return None
        record = cls(**arrays)
        if record.sketches.shape[1:] != (_SKETCH,) or record.accuracy.shape not in ((0,), (2,)):
            raise ValueError("its record of the training rows has the wrong shape")
        return record

    def holds(self, x: np.ndarray) -> np.ndarray:
        """(rows,) which spectra, in the bands that the model uses, are training spectra."""
        from scipy.spatial import KDTree

        known = np.unique(self.sketches, axis=0)
        tree, probes = KDTree(known), known[:: len(known) // _MOST_PROBES + 1]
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
        ids, values = ids[first], values[first]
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
