"""Random forests and extremely randomised trees. numba grows them on the CPU, and they are stored as plain tensors.

Splits maximise the weighted variance that they explain, summed over the outputs. On one-hot classes that is
Gini's criterion. Breiman (2001), Machine Learning 45: 5-32, takes each candidate band's best threshold; Geurts,
Ernst and Wehenkel (2006), Machine Learning 63: 3-42, draw it at random.

A tree is three arrays. ``links`` (nodes, 2) holds a node's band and its left child, with the right child next to
it; for a leaf it holds -1 and a row of ``values`` (leaves, outputs). Rows at or under ``thresholds`` go left.

In the functions that find a node's split, ``rows`` are the node's rows of ``x``. In their order, ``weight`` holds
each row's share of the node's weight, and ``centred`` (rows, outputs) that share times its deviation from the node's
mean. The last arguments are scratch space.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from numba.cpython.unsafe import numbers
from torch import Tensor

from hsinet.errors import InputError, one_of, whole
from hsinet.evaluation.study import Samples
from hsinet.idle import IdleRule, Use
from hsinet.numerics.execution import CPU, as_tensor, side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.model import OneByOneModel, State, TrainingSet

_GROVE = 25  # trees grown at a time
Array = np.ndarray


class _Grove(NamedTuple):
    links: np.ndarray
    thresholds: np.ndarray
    values: np.ndarray
    explained: np.ndarray  # (bands,)
    votes: np.ndarray  # (rows, classes), out of bag


class ForestModel(OneByOneModel):
    """A forest of decision trees. :class:`hsinet.models.Forest` describes the arguments."""

    importance: Tensor  # (members, fits, bands)
    out_of_bag: Tensor  # (members, 1, 1)
    idle_rules = (
        *OneByOneModel.idle_rules,
        IdleRule(
            "preprocess.scale preprocess=center",
            lambda use: True,
            "on trees, which do not depend on a band's scale.",
        ),
    )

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

    @classmethod
    def uses_inner_folds(cls, use: Use) -> bool:
        return False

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


trailing_zeros: Any = numbers.trailing_zeros  # one processor instruction


def compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """numba's decorator, with its cache wherever there is a folder to write that to."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = njit(nogil=True, **options)(function)
        with suppress(RuntimeError):  # the install and the home folder are both read-only
            dispatcher.enable_caching()
        return dispatcher

    return decorate


compiled = compiler(fastmath=True, error_model="numpy")


@compiled
def _uniform(state: Array) -> float:
    """The next number in [0, 1) of Knuth's 64-bit linear congruential generator, from its high bits."""
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return np.int64(state[0] >> np.uint64(33)) * 2.0**-31


@compiled
def draw(bands: Array, start: int, count: int, state: Array) -> Array:
    """Shuffle the next ``count`` bands into place and return them."""
    rest = bands[start:]
    for at in range(min(count, len(rest))):
        other = np.uint32(at + _uniform(state) * (len(rest) - at))
        rest[at], rest[other] = rest[other], rest[at]
    return rest[:count]


@compiled
def random_cut(
    x: Array,
    rows: Array,
    bands: Array,
    centred: Array,
    weight: Array,
    least: int,
    state: Array,
    gathered: Array,
    lanes: Array,
) -> tuple[int, np.float32, bool]:
    """The best of one random threshold per band: its band (or -1), its value, and whether any band varies.

    Every inner loop runs along the bands, without a branch, so that it fills the processor's vector lanes.
    """
    width, outputs = len(bands), centred.shape[1]
    low, high, cut, goes, size, share, sums = (
        lanes[0],
        lanes[1],
        lanes[2],
        lanes[3],
        lanes[4],
        lanes[5],
        lanes[6:],
    )
    lanes.fill(0)
    for at in range(len(rows)):
        spectrum, kept = x[rows[at]], gathered[at]
        for lane in range(width):
            kept[lane] = spectrum[bands[lane]]
    for lane in range(width):
        low[lane] = high[lane] = gathered[0, lane]
    for at in range(len(rows)):
        for lane in range(width):
            low[lane], high[lane] = min(low[lane], gathered[at, lane]), max(high[lane], gathered[at, lane])
    varied = False
    for lane in range(width):
        drawn = np.float32(low[lane] + _uniform(state) * (high[lane] - low[lane]))
        cut[lane] = drawn if drawn < high[lane] else low[lane]
        varied |= low[lane] < high[lane]
    for at in range(len(rows)):
        amount = np.float32(weight[at])
        for lane in range(width):
            goes[lane] = np.float32(gathered[at, lane] <= cut[lane])
            size[lane] += goes[lane]
            share[lane] += goes[lane] * amount
        for output in range(outputs):
            amount = np.float32(centred[at, output])
            for lane in range(width):
                sums[output, lane] += goes[lane] * amount
    gain = goes
    gain.fill(0)
    for output in range(outputs):
        for lane in range(width):
            gain[lane] += sums[output, lane] * sums[output, lane]
    best, most = -1, np.float32(-1)
    for lane in range(width):
        allowed = (size[lane] >= least) & (size[lane] <= len(rows) - least)
        explained = gain[lane] / max(share[lane] * (np.float32(1) - share[lane]), np.float32(1e-12))
        if allowed & (explained > most):
            best, most = lane, explained
    return (int(bands[best]) if best >= 0 else -1), cut[best], varied


@compiled
def best_cut(
    x: Array,
    ranks: Array,
    rows: Array,
    bands: Array,
    centred: Array,
    weight: Array,
    least: int,
    marks: Array,
    slots: Array,
) -> tuple[int, np.float32, bool]:
    """As :func:`random_cut`, but trying every gap between two neighbouring values."""
    best, cut, most, varied = -1, np.float32(0), -1.0, False
    rising, sums = slots[1], np.empty(centred.shape[1])
    for band in bands:
        _sort(ranks[band], rows, marks, slots[0], rising)
        varied = varied or x[rows[rising[0]], band] < x[rows[rising[len(rows) - 1]], band]
        share = 0.0
        sums.fill(0)
        for place in range(len(rows) - least):
            at, gain = rising[place], 0.0
            share += weight[at]
            for output in range(len(sums)):
                sums[output] += centred[at, output]
                gain += sums[output] * sums[output]
            if gain > most * share * (1 - share) and place + 1 >= least:
                below, above = x[rows[at], band], x[rows[rising[place + 1]], band]
                if below < above:
                    middle = np.float32(below / 2 + above / 2)
                    best, cut, most = (
                        int(band),
                        middle if middle < above else below,
                        gain / (share * (1 - share)),
                    )
    return best, cut, varied


@compiled
def _sort(ranks: Array, rows: Array, marks: Array, owners: Array, rising: Array) -> None:
    """Order a node's rows in linear time: set one bit per rank, then read the bits off and clear them.

    ``marks`` holds the bits, and after them one more bit for each word that is in use.
    """
    one, first = np.uint64(1), len(ranks) // 64 + 1
    for at in range(len(rows)):
        rank = np.uint64(ranks[rows[at]])
        owners[rank] = at
        word = rank >> np.uint64(6)
        marks[word] |= one << (rank & np.uint64(63))
        marks[np.uint64(first) + (word >> np.uint64(6))] |= one << (word & np.uint64(63))
    place = np.uint64(0)
    for page in range(first, len(marks)):
        used, marks[page] = marks[page], 0
        while used:
            word = np.uint64(64 * (page - first)) + trailing_zeros(used)
            bits, marks[word] = marks[word], 0
            while bits:
                rising[place] = owners[(word << np.uint64(6)) + trailing_zeros(bits)]
                place, bits = place + one, bits & (bits - one)
            used &= used - one


@compiled
def grow(
    x: Array,
    ranks: Array,
    y: Array,
    weights: Array,
    seeds: Array,
    candidates: int,
    least: int,
    links: Array,
    thresholds: Array,
    values: Array,
    explained: Array,
) -> int:
    """Grow one tree per seed into ``links``, ``thresholds`` and ``values``. Returns the most leaves of any.

    Args:
        x: (rows, bands) float32.
        ranks: (bands, rows), each row's place in its band's order; or empty, for random thresholds.
        y: (rows, outputs), on one scale.
        weights: (trees, rows); a row with weight zero is left out.
        candidates: How many bands each split tries.
        least: The fewest rows in a leaf.
        explained: (bands + 1,), to which each split adds the sum of squares that its band explains.
    """
    count, outputs = y.shape
    pending = np.empty((count + 1, 4), np.int64)  # node, its rows' start and stop, its parent's band
    mean, centred, weight = np.empty(outputs), np.empty((count, outputs)), np.empty(count)
    gathered = np.empty((0 if len(ranks) else count, candidates), np.float32)
    lanes = np.empty((outputs + 6, candidates), np.float32)
    marks, slots = np.zeros(count // 64 + count // 4096 + 2, np.uint64), np.empty((2, count), np.uint32)
    most = 1
    for tree in range(len(seeds)):
        state, bands = seeds[tree : tree + 1].copy(), np.arange(x.shape[1]).astype(np.uint32)
        order = np.flatnonzero(weights[tree]).astype(np.uint32)
        _push(pending[0], 0, 0, len(order), -1)
        waiting, nodes, leaves = 1, 1, 0
        while waiting:
            waiting -= 1
            node, start, stop, parent_band = pending[waiting]
            rows = order[start:stop]
            mixed, squares = _centre(y, weights[tree], rows, mean, centred, weight)
            band, cut, tried = -1, np.float32(0), 0
            varied = not mixed or len(rows) < 2 * least
            while not varied and tried < len(bands):  # more bands are drawn only if all so far were constant
                drawn = draw(bands, tried, candidates, state)
                if len(ranks):
                    band, cut, varied = best_cut(x, ranks, rows, drawn, centred, weight, least, marks, slots)
                else:
                    band, cut, varied = random_cut(
                        x, rows, drawn, centred, weight, least, state, gathered, lanes
                    )
                tried += candidates
            links[tree, node, 0], thresholds[tree, node] = band, cut
            explained[parent_band] += squares
            explained[band] -= squares
            if band < 0:
                links[tree, node, 1] = leaves
                for output in range(outputs):
                    values[tree, leaves, output] = mean[output]
                leaves += 1
                continue
            left = 0
            for at in range(len(rows)):
                row = rows[at]
                rows[at], rows[left] = rows[left], row
                left += x[row, band] <= cut
            links[tree, node, 1] = nodes
            _push(pending[waiting], nodes, start, start + left, band)
            _push(pending[waiting + 1], nodes + 1, start + left, stop, band)
            waiting, nodes = waiting + 2, nodes + 2
        most = max(most, leaves)
    return most


@compiler(boundscheck=True)  # the links may come from a stranger's file
def add_votes(x: Array, links: Array, thresholds: Array, values: Array, voters: Array, votes: Array) -> None:
    """Add to ``votes`` (rows, outputs) the leaf of each tree that ``voters`` (trees, rows) allows."""
    for tree in range(len(links)):
        link, threshold = links[tree], thresholds[tree]
        for row in range(len(x)):
            if voters[tree, row]:
                node = np.uint32(0)
                while link[node, 0] >= 0:
                    if link[node, 1] <= node:
                        raise ValueError("a tree's links run backwards")
                    node = np.uint32(link[node, 1] + (x[row, np.uint32(link[node, 0])] > threshold[node]))
                for output in range(votes.shape[1]):
                    votes[row, output] += values[tree, link[node, 1], output]


@compiled
def _push(entry: Array, node: int, start: int, stop: int, band: int) -> None:
    entry[0], entry[1], entry[2], entry[3] = node, start, stop, band


@compiled
def _centre(
    y: Array, weights: Array, rows: Array, mean: Array, centred: Array, weight: Array
) -> tuple[bool, float]:
    """Fill in a node's mean, its rows' shares of its weight and their weighted deviations.

    Returns whether the rows differ, and the node's weight times its squared mean.
    """
    total, squares, mixed = 0.0, 0.0, False
    for row in rows:
        total += weights[row]
    for at in range(len(rows)):
        weight[at] = weights[rows[at]] / total
    for output in range(len(mean)):
        average = 0.0
        for at in range(len(rows)):
            average += weight[at] * y[rows[at], output]
            mixed |= y[rows[at], output] != y[rows[0], output]
        mean[output], squares = average, squares + total * average * average
        for at in range(len(rows)):
            centred[at, output] = weight[at] * (y[rows[at], output] - average)
    return mixed, squares
