"""Random forests and extremely randomised trees. They grow on the CPU, and are stored as plain tensors."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError, one_of, whole
from hsinet.evaluation.study import Samples
from hsinet.models.one_by_one import OneByOne, State, TrainingSet
from hsinet.numerics.execution import CPU, as_tensor, side_by_side
from hsinet.preprocessing.pipeline import Preprocess

_GROVE = 25  # trees grown at a time


class _Grove(NamedTuple):
    links: np.ndarray
    thresholds: np.ndarray
    values: np.ndarray
    explained: np.ndarray  # (bands,)
    votes: np.ndarray  # (rows, classes), out of bag


class Forest(OneByOne):
    """A forest: the mean of many decision trees. The defaults are those of ``model=extra_trees``.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        thresholds: ``best`` (a random forest) or ``random`` (extremely randomised trees).
        min_leaf: The fewest rows in a leaf.
        features: The share of the bands that each split tries, or ``sqrt``.
        bootstrap: Grow each tree on a resample of the groups. For classes, this gives the out-of-bag accuracy.
        class_weight: ``balanced`` gives every class the same total weight.
        joint: One forest for all numeric targets, each in units of its standard deviation.

    Example:
        >>> Forest(thresholds="best", features="sqrt", bootstrap=True).trees
        500
    """

    importance: Tensor  # (members, fits, bands)
    out_of_bag: Tensor  # (members, 1, 1)

    def __init__(
        self,
        preprocess: Preprocess | None = None,
        thresholds: str = "random",
        trees: int = 500,
        min_leaf: int = 3,
        features: float | str = 0.6,
        bootstrap: bool = False,
        class_weight: str | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(preprocess)
        self.search = one_of("model.thresholds", thresholds, ("best", "random")) == "best"
        self.trees = whole("model.trees", trees, most=20_000)
        self.min_leaf = whole("model.min_leaf", min_leaf)
        if features != "sqrt" and not (type(features) in (int, float) and 0 < float(features) <= 1):
            raise InputError(
                f"model.features must be sqrt, or a share above 0 and up to 1, not {features!r}."
            )
        self.features = features
        self.bootstrap = one_of("model.bootstrap", bootstrap, (True, False))
        self.balanced = one_of("model.class_weight", class_weight, (None, "balanced")) is not None
        self.joint = one_of("model.joint", joint, (True, False))

    def learn(self, train: TrainingSet) -> State:
        x, y = _single(train.x), train.y.cpu().numpy()
        weight, mean, std = np.ones(len(x)), np.zeros(1), np.ones(1)
        if not self.task.classes:
            mean, std = y.mean(0), np.where(np.ptp(y, axis=0) > 0, y.std(0), 1)
        elif self.balanced:
            weight = 1 / (y @ y.sum(0))
        scaled, ranks = np.ascontiguousarray((y - mean) / std), self._ranks(x)

        def grove(first: int) -> _Grove:
            random = np.random.default_rng([train.seed, first])
            draws = self._draws(train.groups, min(_GROVE, self.trees - first), random)
            return self._grove(x, ranks, scaled, weight * draws, random)

        links, cuts, values, explained, votes = zip(
            *side_by_side(grove, range(0, self.trees, _GROVE), CPU), strict=True
        )
        importance = np.sum(explained, 0).clip(0)
        state = {
            "links": _joined(links),
            "thresholds": _joined(cuts),
            "values": _joined(values) * std + mean,
        }
        state["importance"] = importance / (importance.sum() or 1)
        if self.bootstrap and self.task.classes:
            tally = np.sum(votes, 0)
            right = (tally.argmax(1) == y.argmax(1))[tally.any(1)]
            state["out_of_bag"] = np.array([right.mean() if len(right) else np.nan])
        return {name: as_tensor(array, train.x.device) for name, array in state.items()}

    def answer(self, state: State, x: Tensor) -> Tensor:
        from hsinet.solvers.trees import add_votes  # numba loads only once a forest is used

        links, cuts, values = (state[name].cpu().numpy() for name in ("links", "thresholds", "values"))

        def vote(piece: np.ndarray) -> np.ndarray:
            votes = np.zeros((len(piece), values.shape[2]))
            add_votes(piece, links, cuts, values, np.ones((len(links), len(piece)), bool), votes)
            return votes / len(links)

        pieces = np.split(_single(x), range(1024, len(x), 1024))
        return as_tensor(np.concatenate(side_by_side(vote, pieces, CPU)), x.device)

    def diagnostics(self) -> dict[str, np.ndarray]:
        """Each band's share of the variance that the splits explain; for classes, the out-of-bag accuracy."""
        members = torch.arange(len(self.place), device=self.place.device)[:, None]
        shown = {"importance": self.importance[members, self.place[..., 0]]}
        if self.bootstrap and self.task.classes:
            shown["out_of_bag_accuracy"] = self.out_of_bag.flatten()
        return {name: tensor.cpu().numpy() for name, tensor in shown.items()}

    def member_bytes(self, samples: Samples) -> int:
        outputs = samples.task.outputs
        forests = 1 if self.joint or samples.task.classes else outputs
        return 2 * self.trees * (len(samples.x) // self.min_leaf + 1) * (24 * forests + 8 * outputs)

    def _draws(self, groups: np.ndarray, trees: int, random: np.random.Generator) -> np.ndarray:
        """How often each tree draws each row, (trees, rows). Drawing whole groups keeps out-of-bag rows unseen."""
        if not self.bootstrap:
            return np.ones((trees, len(groups)))
        count = groups.max() + 1
        drawn = random.integers(count, size=(trees, count)) + count * np.arange(trees)[:, None]
        return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(trees, count).take(groups, 1)

    def _ranks(self, x: np.ndarray) -> np.ndarray:
        ranks = np.empty((x.shape[1] if self.search else 0, len(x)), np.uint32)
        if self.search:
            np.put_along_axis(
                ranks, np.ascontiguousarray(x.T).argsort(1), np.arange(len(x), dtype=np.uint32), 1
            )
        return ranks

    def _grove(
        self,
        x: np.ndarray,
        ranks: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        random: np.random.Generator,
    ) -> _Grove:
        from hsinet.solvers.trees import add_votes, grow

        (count, rows), bands = weights.shape, x.shape[1]
        tried = math.isqrt(bands) if self.features == "sqrt" else max(1, int(float(self.features) * bands))
        room, seeds = max(1, rows // self.min_leaf), random.integers(2**64, size=(count,), dtype=np.uint64)
        links, cuts = np.zeros((count, 2 * room, 2), np.int32), np.zeros((count, 2 * room), np.float32)
        values, explained, votes = np.zeros((count, room, y.shape[1])), np.zeros(bands + 1), np.zeros(y.shape)
        leaves = grow(x, ranks, y, weights, seeds, tried, self.min_leaf, links, cuts, values, explained)
        if self.bootstrap and self.task.classes:
            add_votes(x, links, cuts, values, weights == 0, votes)
        return _Grove(
            links[:, : 2 * leaves], cuts[:, : 2 * leaves], values[:, :leaves], explained[:-1], votes
        )


def _single(x: Tensor) -> np.ndarray:
    return x.detach().to("cpu", torch.float32).contiguous().numpy()


def _joined(groves: tuple[np.ndarray, ...]) -> np.ndarray:
    """Stack (trees, nodes, ...) arrays, padded with zeros to the largest tree."""
    most = max(grove.shape[1] for grove in groves)
    joined = np.zeros((sum(map(len, groves)), most, *groves[0].shape[2:]), groves[0].dtype)
    for number, grove in enumerate(groves):
        joined[number * _GROVE : (number + 1) * _GROVE, : grove.shape[1]] = grove
    return joined
