"""Find the split of one tree node, compiled by numba.

``rows`` are the node's rows of ``x``. In their order, ``weight`` holds each row's share of the node's weight and
``centred`` (rows, outputs) that share times its deviation from the node's mean. The last arguments are scratch space.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import njit
from numba.cpython.unsafe import numbers

Array = np.ndarray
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
