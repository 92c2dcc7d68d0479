"""One target's held-out predictions, and all that follows from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from hsinet.evaluation.metrics import classification_scores, confusion, regression_scores
from hsinet.evaluation.splits import Member


@dataclass(frozen=True, eq=False)
class HeldOut:
    """One target's held-out predictions: an entry each time a row with a value was held out. Classes are codes."""

    target: str
    classes: tuple[str, ...]
    rows: np.ndarray  # positions among the samples
    repeat: np.ndarray
    fold: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray
    guessed: np.ndarray  # the training rows' mean, or the commonest class of all entries
    probabilities: np.ndarray  # (entries, classes)

    @property
    def loss(self) -> np.ndarray:
        """Each entry's squared error or, with classes, 1 if it is wrong."""
        return (
            (self.observed != self.predicted) * 1.0 if self.classes else (self.predicted - self.observed) ** 2
        )

    @property
    def baseline(self) -> "HeldOut":
        """The same for a model that never looks at the spectra."""
        return replace(self, predicted=self.guessed)

    def confusion(self) -> np.ndarray:
        return confusion(self.observed, self.predicted, len(self.classes))

    def named_confusion(self) -> dict[str, dict[str, int]]:
        """The counts by observed class, then by predicted class."""
        rows = (dict(zip(self.classes, row, strict=True)) for row in self.confusion().tolist())
        return dict(zip(self.classes, rows, strict=True))

    def scores(self) -> dict[str, float]:
        if self.classes:
            return classification_scores(self.confusion())
        return regression_scores(self.observed, self.predicted)

    def by(self, keys: np.ndarray) -> Iterator["HeldOut"]:
        """The entries for each value of ``keys`` in turn, such as ``self.repeat``."""
        arrays = {field.name: getattr(self, field.name) for field in fields(self)[2:]}
        for key in np.unique(keys):
            chosen = np.flatnonzero(keys == key)
            yield replace(self, **{name: array[chosen] for name, array in arrays.items()})


def held_out(
    targets: Sequence[str],
    classes: tuple[str, ...],
    y: np.ndarray,
    folds: Sequence[Member],
    predictions: np.ndarray,
) -> list[HeldOut]:
    """Collect ``predictions`` (folds, rows, outputs) by target, in the order of repeat and row."""
    train = np.stack([member.train for member in folds])
    repeats, numbers = np.array([[member.repeat, member.fold] for member in folds]).T
    means = None if classes else (train @ np.nan_to_num(y)) / (train @ (1.0 * ~np.isnan(y)))
    results = []
    for column, target in enumerate(targets):
        member, rows = np.nonzero(~train & ~np.isnan(y[:, column]))
        order = np.argsort(repeats[member] * len(y) + rows, kind="stable")
        member, rows = member[order], rows[order]
        outputs = predictions[member, rows]
        if means is not None:
            observed, predicted, guessed = y[rows, column], outputs[:, column], means[member, column]
        else:
            observed, predicted = y.argmax(1)[rows], outputs.argmax(1)
            # Not each fold's own: holding out a class's groups makes another the commonest, which is then wrong
            # more often than chance, so that a coin would seem to beat the guess.
            guessed = np.full_like(observed, np.bincount(observed, minlength=1).argmax())
        place = (rows, repeats[member], numbers[member])
        results.append(
            HeldOut(target, classes, *place, observed, predicted, guessed, outputs[:, : len(classes)])
        )
    return results
