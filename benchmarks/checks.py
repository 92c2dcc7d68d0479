"""Whether two contenders did the same work: they reach the same answer, or a like error."""

from dataclasses import dataclass

import numpy as np


class Mismatch(Exception):
    """The two sides of a row disagree, so their times cannot be compared."""


@dataclass(frozen=True)
class Same:
    """Every number of the two answers agrees ``within`` so much, in the answer's own unit."""

    within: float

    def __call__(self, ours: object, theirs: object) -> str:
        ours, theirs = _alike_in_shape(ours, theirs)
        gap = np.abs(ours - theirs).max()
        if not gap <= self.within:
            raise Mismatch(f"the answers differ by {gap:.2g}, over {self.within:g}")
        return f"same within {gap:.0e}"


@dataclass(frozen=True)
class LikeError:
    """For sides with their own folds or seeds: neither's mean error is over ``ratio`` times the other's.

    An answer is the absolute held-out errors, (rows,) or (rows, models). A sampled peer has NaN in the rows that
    it did not predict, and those count for neither side.
    """

    ratio: float

    def __call__(self, ours: object, theirs: object) -> str:
        ours, theirs = (errors.reshape(len(errors), -1) for errors in _alike_in_shape(ours, theirs))
        predicted = ~np.isnan(theirs).all(1)
        if not predicted.any():
            raise Mismatch("the peer predicted no row")
        ours, theirs = ours[predicted].mean(0), theirs[predicted].mean(0)
        found = ", ".join(f"error {a:.3g} against {b:.3g}" for a, b in zip(ours, theirs, strict=True))
        if not (np.maximum(ours, theirs) <= self.ratio * np.minimum(ours, theirs)).all():
            raise Mismatch(f"{found}, over {self.ratio:g} times apart")
        return found


def _alike_in_shape(ours: object, theirs: object) -> tuple[np.ndarray, np.ndarray]:
    if ours is None or theirs is None:
        raise Mismatch("a side gave no answer")
    ours, theirs = np.array(ours, float, ndmin=1), np.array(theirs, float, ndmin=1)
    if ours.shape != theirs.shape or not ours.size:
        raise Mismatch(f"the answers have the shapes {ours.shape} and {theirs.shape}")
    return ours, theirs
