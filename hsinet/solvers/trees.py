"""Grow and apply decision trees, compiled by numba.

Splits maximise the weighted variance that they explain, summed over the outputs. On one-hot classes that is
Gini's criterion. Breiman (2001), Machine Learning 45: 5-32, takes each candidate band's best threshold; Geurts,
Ernst and Wehenkel (2006), Machine Learning 63: 3-42, draw it at random.

A tree is three arrays. ``links`` (nodes, 2) holds a node's band and its left child, with the right child next to
it; for a leaf it holds -1 and a row of ``values`` (leaves, outputs). Rows at or under ``thresholds`` go left.

numba notices only changes to this file: after editing ``tree_cuts``, touch this one to have it compiled again.
"""

import numpy as np

from hsinet.solvers.tree_cuts import Array, best_cut, compiled, compiler, draw, random_cut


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
