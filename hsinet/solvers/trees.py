"""Random forests and extremely randomised trees. numba grows them on the CPU, and they are stored as plain tensors.

Splits maximise the weighted variance that they explain, summed over the outputs. On one-hot classes that is
Gini's criterion. Breiman (2001), Machine Learning 45: 5-32, takes each candidate band's best threshold; Geurts,
Ernst and Wehenkel (2006), Machine Learning 63: 3-42, draw it at random.

A tree is three arrays. ``links`` (nodes, 2) holds each node's band and the number of its left child; the right child
has the next number. For a leaf it holds -1 and a row number of ``values`` (leaves, outputs). A spectrum goes left if
its value is at most the node's entry in ``thresholds``.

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

from hsinet.errors import InputError, check_choice, check_integer
from hsinet.evaluation.study import Samples
from hsinet.idle import ConfigContext, IdleRule
from hsinet.numerics.execution import CPU, as_tensor, parallel_map
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.model import OneByOneModel, State, TrainingSet

_TREES_PER_BATCH = 25  # how many trees one thread grows at a time
Array = np.ndarray


class _TreeBatch(NamedTuple):
    """Several trees that were grown together. The module's docstring describes the first three arrays."""

    links: np.ndarray
    thresholds: np.ndarray
    values: np.ndarray
    explained: np.ndarray  # (bands,) the sum of squares that each band's splits explain
    votes: np.ndarray  # (rows, classes) the summed predictions of the trees that did not train on each row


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
        self.search = check_choice("model.thresholds", thresholds, ("best", "random")) == "best"
        self.trees = check_integer("model.trees", trees, most=20_000)
        self.min_leaf = check_integer("model.min_leaf", min_leaf)
        if features != "sqrt" and not (type(features) in (int, float) and 0 < float(features) <= 1):
            raise InputError(
                f"model.features must be sqrt, or a share above 0 and up to 1, not {features!r}."
            )
        self.features = features
        self.bootstrap = check_choice("model.bootstrap", bootstrap, (True, False))
        self.balanced = check_choice("model.class_weight", class_weight, (None, "balanced")) is not None
        self.joint = check_choice("model.joint", joint, (True, False))

    @classmethod
    def uses_inner_folds(cls, use: ConfigContext) -> bool:
        return False

    def learn(self, train: TrainingSet) -> State:
        """Grow the forest on the CPU's cores. Return its trees, band importances and any out-of-bag accuracy."""
        x = _to_float32_array(train.x)
        y = train.y.cpu().numpy()
        row_weights = np.ones(len(x))
        mean = np.zeros(1)
        std = np.ones(1)
        if not self.task.classes:
            mean = y.mean(0)
            std = np.where(np.ptp(y, axis=0) > 0, y.std(0), 1)
        elif self.balanced:
            row_weights = 1 / (y @ y.sum(0))
        scaled = np.ascontiguousarray((y - mean) / std)
        ranks = self._rank_rows(x)

        def grow_from(first_tree: int) -> _TreeBatch:
            random = np.random.default_rng([train.seed, first_tree])
            draws = self._draw_rows(train.groups, min(_TREES_PER_BATCH, self.trees - first_tree), random)
            return self._grow_batch(x, ranks, scaled, row_weights * draws, random)

        batches = parallel_map(grow_from, range(0, self.trees, _TREES_PER_BATCH), CPU)
        importance = np.sum([batch.explained for batch in batches], 0).clip(0)
        state = {
            "links": _concatenate_trees([batch.links for batch in batches]),
            "thresholds": _concatenate_trees([batch.thresholds for batch in batches]),
            "values": _concatenate_trees([batch.values for batch in batches]) * std + mean,
            "importance": importance / (importance.sum() or 1),
        }
        if self.bootstrap and self.task.classes:
            votes = np.sum([batch.votes for batch in batches], 0)
            is_correct = (votes.argmax(1) == y.argmax(1))[votes.any(1)]
            state["out_of_bag"] = np.array([is_correct.mean() if len(is_correct) else np.nan])
        return {name: as_tensor(array, train.x.device) for name, array in state.items()}

    def answer(self, state: State, x: Tensor) -> Tensor:
        """Return the mean prediction (rows, outputs) of all trees for preprocessed spectra. It runs on the CPU."""
        links, thresholds, values = (state[name].cpu().numpy() for name in ("links", "thresholds", "values"))

        def predict_chunk(chunk: np.ndarray) -> np.ndarray:
            votes = np.zeros((len(chunk), values.shape[2]))
            add_votes(chunk, links, thresholds, values, np.ones((len(links), len(chunk)), bool), votes)
            return votes / len(links)

        chunks = np.split(_to_float32_array(x), range(1024, len(x), 1024))
        return as_tensor(np.concatenate(parallel_map(predict_chunk, chunks, CPU)), x.device)

    def diagnostics(self) -> dict[str, np.ndarray]:
        """Return each band's importance (its share of the explained variance) and any out-of-bag accuracy."""
        members = torch.arange(len(self.place), device=self.place.device)[:, None]
        shown = {"importance": self.importance[members, self.place[..., 0]]}
        if self.bootstrap and self.task.classes:
            shown["out_of_bag_accuracy"] = self.out_of_bag.flatten()
        return {name: tensor.cpu().numpy() for name, tensor in shown.items()}

    def member_bytes(self, samples: Samples) -> int:
        """Estimate the bytes of memory for one training set's trees, if every leaf is as small as it may be."""
        outputs = samples.task.outputs
        forests = 1 if self.joint or samples.task.classes else outputs
        return 2 * self.trees * (len(samples.x) // self.min_leaf + 1) * (24 * forests + 8 * outputs)

    def _draw_rows(self, groups: np.ndarray, trees: int, random: np.random.Generator) -> np.ndarray:
        """Return how often each tree uses each row (trees, rows): once, or as a bootstrap sample of whole groups.

        Drawing whole groups keeps the relatives of an out-of-bag row out of the tree's training rows too.
        """
        if not self.bootstrap:
            return np.ones((trees, len(groups)))
        count = groups.max() + 1
        drawn = random.integers(count, size=(trees, count)) + count * np.arange(trees)[:, None]
        return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(trees, count).take(groups, 1)

    def _rank_rows(self, x: np.ndarray) -> np.ndarray:
        """Return each row's rank within each band (bands, rows), or an empty array if thresholds are random."""
        ranks = np.empty((x.shape[1] if self.search else 0, len(x)), np.uint32)
        if self.search:
            order = np.ascontiguousarray(x.T).argsort(1)
            np.put_along_axis(ranks, order, np.arange(len(x), dtype=np.uint32), 1)
        return ranks

    def _grow_batch(
        self,
        x: np.ndarray,
        ranks: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        random: np.random.Generator,
    ) -> _TreeBatch:
        """Grow one tree for each row of ``weights`` (trees, rows), and trim the arrays to the largest tree.

        ``ranks`` (bands, rows) has each row's rank within each band of ``x``. If it is empty, thresholds are random.
        """
        trees, rows = weights.shape
        bands = x.shape[1]
        candidates = (
            math.isqrt(bands) if self.features == "sqrt" else max(1, int(float(self.features) * bands))
        )
        max_leaves = max(1, rows // self.min_leaf)
        seeds = random.integers(2**64, size=(trees,), dtype=np.uint64)
        links = np.zeros((trees, 2 * max_leaves, 2), np.int32)
        thresholds = np.zeros((trees, 2 * max_leaves), np.float32)
        values = np.zeros((trees, max_leaves, y.shape[1]))
        explained = np.zeros(bands + 1)  # the last entry receives what belongs to band -1: leaves and roots
        votes = np.zeros(y.shape)
        leaves = grow_trees(
            x, ranks, y, weights, seeds, candidates, self.min_leaf, links, thresholds, values, explained
        )
        if self.bootstrap and self.task.classes:
            add_votes(x, links, thresholds, values, weights == 0, votes)
        return _TreeBatch(
            links[:, : 2 * leaves], thresholds[:, : 2 * leaves], values[:, :leaves], explained[:-1], votes
        )


def _to_float32_array(x: Tensor) -> np.ndarray:
    return x.detach().to("cpu", torch.float32).contiguous().numpy()


def _concatenate_trees(batches: list[np.ndarray]) -> np.ndarray:
    """Join the arrays (trees, nodes, ...) of several batches of trees, padded with zeros to the largest tree."""
    max_nodes = max(batch.shape[1] for batch in batches)
    joined = np.zeros((sum(map(len, batches)), max_nodes, *batches[0].shape[2:]), batches[0].dtype)
    for number, batch in enumerate(batches):
        joined[number * _TREES_PER_BATCH : (number + 1) * _TREES_PER_BATCH, : batch.shape[1]] = batch
    return joined


trailing_zeros: Any = numbers.trailing_zeros  # one processor instruction


def compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a function with numba, and caches the result if a folder is writable."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = njit(nogil=True, **options)(function)
        with suppress(RuntimeError):  # the install and the home folder are both read-only
            dispatcher.enable_caching()
        return dispatcher

    return decorate


compiled = compiler(fastmath=True, error_model="numpy")


@compiled
def _uniform(state: Array) -> float:
    """Return a random number in [0, 1), and advance ``state[0]``: Knuth's 64-bit linear congruential generator."""
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return np.int64(state[0] >> np.uint64(33)) * 2.0**-31


@compiled
def _draw_bands(bands: Array, start: int, count: int, state: Array) -> Array:
    """Draw up to ``count`` random bands from ``bands[start:]`` without replacement, by shuffling in place."""
    rest = bands[start:]
    for at in range(min(count, len(rest))):
        other = np.uint32(at + _uniform(state) * (len(rest) - at))
        rest[at], rest[other] = rest[other], rest[at]
    return rest[:count]


@compiled
def _random_split(
    x: Array,
    rows: Array,
    bands: Array,
    centred: Array,
    weight: Array,
    min_leaf: int,
    state: Array,
    gathered: Array,
    lanes: Array,
) -> tuple[int, np.float32, bool]:
    """Find a node's best split among one random threshold for each candidate band, as extra trees do.

    Every inner loop runs along the bands without a branch, so that the processor can use vector instructions.

    Args:
        x: (all rows, all bands).
        rows: The row numbers in the node.
        bands: The candidate bands.
        centred: For each of ``rows`` and each output, ``weight`` times the deviation from the node's mean.
        weight: For each of ``rows``, its fraction of the node's total weight.
        min_leaf: The fewest rows that each side must have.
        state: The state of the random generator.
        gathered, lanes: Arrays for temporary values, which are overwritten.

    Returns:
        The band (-1 if no split is allowed), the threshold, and whether any candidate band varies in the node.
    """
    width = len(bands)
    outputs = centred.shape[1]
    # Each of these has one value for each candidate band.
    low = lanes[0]
    high = lanes[1]
    threshold = lanes[2]
    goes_left = lanes[3]
    left_rows = lanes[4]
    left_weight = lanes[5]
    left_sums = lanes[6:]
    lanes.fill(0)
    for at in range(len(rows)):
        spectrum = x[rows[at]]
        kept = gathered[at]
        for lane in range(width):
            kept[lane] = spectrum[bands[lane]]
    for lane in range(width):
        low[lane] = high[lane] = gathered[0, lane]
    for at in range(len(rows)):
        for lane in range(width):
            value = gathered[at, lane]
            low[lane] = min(low[lane], value)
            high[lane] = max(high[lane], value)
    varies = False
    for lane in range(width):
        drawn = np.float32(low[lane] + _uniform(state) * (high[lane] - low[lane]))
        threshold[lane] = drawn if drawn < high[lane] else low[lane]
        varies |= low[lane] < high[lane]
    for at in range(len(rows)):
        amount = np.float32(weight[at])
        for lane in range(width):
            goes_left[lane] = np.float32(gathered[at, lane] <= threshold[lane])
            left_rows[lane] += goes_left[lane]
            left_weight[lane] += goes_left[lane] * amount
        for output in range(outputs):
            amount = np.float32(centred[at, output])
            for lane in range(width):
                left_sums[output, lane] += goes_left[lane] * amount
    gain = goes_left  # its memory is free again
    gain.fill(0)
    for output in range(outputs):
        for lane in range(width):
            gain[lane] += left_sums[output, lane] * left_sums[output, lane]
    best = -1
    best_gain = np.float32(-1)
    for lane in range(width):
        allowed = (left_rows[lane] >= min_leaf) & (left_rows[lane] <= len(rows) - min_leaf)
        explained = gain[lane] / max(
            left_weight[lane] * (np.float32(1) - left_weight[lane]), np.float32(1e-12)
        )
        if allowed & (explained > best_gain):
            best = lane
            best_gain = explained
    return (int(bands[best]) if best >= 0 else -1), threshold[best], varies


@compiled
def _best_split(
    x: Array,
    ranks: Array,
    rows: Array,
    bands: Array,
    centred: Array,
    weight: Array,
    min_leaf: int,
    marks: Array,
    slots: Array,
) -> tuple[int, np.float32, bool]:
    """Find a node's best split among all thresholds of the candidate bands, as a random forest does.

    Args:
        x: (all rows, all bands).
        ranks: (all bands, all rows) each row's rank within each band.
        rows: The row numbers in the node.
        bands: The candidate bands.
        centred: For each of ``rows`` and each output, ``weight`` times the deviation from the node's mean.
        weight: For each of ``rows``, its fraction of the node's total weight.
        min_leaf: The fewest rows that each side must have.
        marks, slots: Arrays for temporary values, used in sorting.

    Returns:
        The band (-1 if no split is allowed), the threshold, and whether any candidate band varies in the node.
    """
    best_band = -1
    threshold = np.float32(0)
    best_gain = -1.0
    varies = False
    order = slots[1]
    left_sums = np.empty(centred.shape[1])
    for band in bands:
        _sort_by_rank(ranks[band], rows, marks, slots[0], order)
        varies = varies or x[rows[order[0]], band] < x[rows[order[len(rows) - 1]], band]
        left_weight = 0.0
        left_sums.fill(0)
        for place in range(len(rows) - min_leaf):
            at = order[place]
            gain = 0.0
            left_weight += weight[at]
            for output in range(len(left_sums)):
                left_sums[output] += centred[at, output]
                gain += left_sums[output] * left_sums[output]
            if gain > best_gain * left_weight * (1 - left_weight) and place + 1 >= min_leaf:
                below, above = x[rows[at], band], x[rows[order[place + 1]], band]
                if below < above:
                    middle = np.float32(below / 2 + above / 2)
                    best_band = int(band)
                    threshold = middle if middle < above else below
                    best_gain = gain / (left_weight * (1 - left_weight))
    return best_band, threshold, varies


@compiled
def _sort_by_rank(ranks: Array, rows: Array, marks: Array, owners: Array, order: Array) -> None:
    """Write into ``order`` the positions in ``rows`` by ascending rank, in linear time.

    One bit is set for each rank, and the bits are then read in order and cleared. ``marks`` holds the bits, followed by
    one more bit for each 64-bit word that is in use. It is all zeros before and after. ``owners`` is overwritten with
    temporary values.
    """
    one = np.uint64(1)
    first = len(ranks) // 64 + 1  # where the bits for the words in use begin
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
                order[place] = owners[(word << np.uint64(6)) + trailing_zeros(bits)]
                place += one
                bits &= bits - one  # clears the lowest bit
            used &= used - one


@compiled
def grow_trees(
    x: Array,
    ranks: Array,
    y: Array,
    weights: Array,
    seeds: Array,
    candidates: int,
    min_leaf: int,
    links: Array,
    thresholds: Array,
    values: Array,
    explained: Array,
) -> int:
    """Grow one tree per seed into ``links``, ``thresholds`` and ``values``. Return the largest number of leaves.

    Args:
        x: (rows, bands) float32.
        ranks: (bands, rows), each row's rank within each band. If it is empty, thresholds are drawn at random.
        y: (rows, outputs), on one scale.
        weights: (trees, rows); a row with weight zero is left out.
        candidates: How many bands each split tries.
        min_leaf: The fewest rows in a leaf.
        explained: (bands + 1,), to which each split adds the sum of squares that its band explains.
    """
    count, outputs = y.shape
    pending = np.empty((count + 1, 4), np.int64)  # node, its rows' start and stop, its parent's band
    mean = np.empty(outputs)
    centred = np.empty((count, outputs))
    weight = np.empty(count)
    gathered = np.empty((0 if len(ranks) else count, candidates), np.float32)
    lanes = np.empty((outputs + 6, candidates), np.float32)
    marks = np.zeros(count // 64 + count // 4096 + 2, np.uint64)
    slots = np.empty((2, count), np.uint32)
    max_leaves = 1
    for tree in range(len(seeds)):
        state = seeds[tree : tree + 1].copy()
        bands = np.arange(x.shape[1]).astype(np.uint32)
        order = np.flatnonzero(weights[tree]).astype(np.uint32)
        _set_pending(pending[0], 0, 0, len(order), -1)
        waiting = nodes = 1
        leaves = 0
        while waiting:
            waiting -= 1
            node, start, stop, parent_band = pending[waiting]
            rows = order[start:stop]
            targets_differ, squares = _centre_targets(y, weights[tree], rows, mean, centred, weight)
            band = -1
            threshold = np.float32(0)
            tried = 0
            search_done = not targets_differ or len(rows) < 2 * min_leaf  # such a node is a leaf
            # More bands are drawn only if all so far were constant.
            while not search_done and tried < len(bands):
                drawn = _draw_bands(bands, tried, candidates, state)
                if len(ranks):
                    band, threshold, search_done = _best_split(
                        x, ranks, rows, drawn, centred, weight, min_leaf, marks, slots
                    )
                else:
                    band, threshold, search_done = _random_split(
                        x, rows, drawn, centred, weight, min_leaf, state, gathered, lanes
                    )
                tried += candidates
            links[tree, node, 0] = band
            thresholds[tree, node] = threshold
            # A split explains the children's sums of squares minus that of the node itself.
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
                left += x[row, band] <= threshold
            links[tree, node, 1] = nodes
            _set_pending(pending[waiting], nodes, start, start + left, band)
            _set_pending(pending[waiting + 1], nodes + 1, start + left, stop, band)
            waiting += 2
            nodes += 2
        max_leaves = max(max_leaves, leaves)
    return max_leaves


@compiler(boundscheck=True)  # the links may come from a damaged or untrusted file
def add_votes(x: Array, links: Array, thresholds: Array, values: Array, voters: Array, votes: Array) -> None:
    """Add each tree's prediction for each row of ``x`` to ``votes`` (rows, outputs), in place.

    A tree is used for a row only where ``voters`` (trees, rows) is True. ``links`` (trees, nodes, 2) has each node's
    band and first child or, for a leaf, -1 and its position in ``values``, the leaves' predictions.
    """
    for tree in range(len(links)):
        link = links[tree]
        threshold = thresholds[tree]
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
def _set_pending(entry: Array, node: int, start: int, stop: int, band: int) -> None:
    """Fill one entry of the list of nodes that are still to be split. ``band`` is that of the node's parent."""
    entry[0], entry[1], entry[2], entry[3] = node, start, stop, band


@compiled
def _centre_targets(
    y: Array, weights: Array, rows: Array, mean: Array, centred: Array, weight: Array
) -> tuple[bool, float]:
    """Compute a node's weighted target statistics, into the output arrays ``mean``, ``centred`` and ``weight``.

    ``weight`` gets each row's fraction of the node's weight, and ``centred`` that fraction times the row's deviation
    from the weighted ``mean``.

    Returns:
        Whether the rows' targets differ, and the node's total weight times its squared mean.
    """
    total = squares = 0.0
    targets_differ = False
    for row in rows:
        total += weights[row]
    for at in range(len(rows)):
        weight[at] = weights[rows[at]] / total
    for output in range(len(mean)):
        average = 0.0
        for at in range(len(rows)):
            average += weight[at] * y[rows[at], output]
            targets_differ |= y[rows[at], output] != y[rows[0], output]
        mean[output] = average
        squares += total * average * average
        for at in range(len(rows)):
            centred[at, output] = weight[at] * (y[rows[at], output] - average)
    return targets_differ, squares
