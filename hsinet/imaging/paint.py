"""A painted label image: which colours the user meant, and their names.

A brush with a soft edge, or resizing, leaves many mixtures of the colours that were chosen. Such a mixture lies
between its neighbours, both in the picture and in its values.
"""

import colorsys
from collections import Counter

import numpy as np

_SAME_PAINT = 32  # of 255: colours of a soft painting that are closer than this are one
_SLOPE = 8  # of 255: a colour between neighbours that differ by more is a mixture, even if it equals a paint
_LEAST_SOLID = 0.25  # the share of a colour's pixels that have it on all sides, if it was chosen
_MOST_PAINTS = 24  # that are found from thin strokes
_HUES = {
    15: "red",
    45: "orange",
    70: "yellow",
    165: "green",
    190: "cyan",
    260: "blue",
    290: "purple",
    335: "magenta",
}


def colour_numbers(colours: np.ndarray) -> np.ndarray:
    """(..., 3) red, green and blue as the numbers 0xRRGGBB."""
    red, green, blue = np.moveaxis(colours, -1, 0)
    return (red.astype(np.uint32) << 8 | green) << 8 | blue


def colour_names(numbers: list[int]) -> list[str]:
    """A plain name for each colour 0xRRGGBB, followed by its code where two would share one.

    >>> colour_names([0xED1C24, 0x22B14C, 0x00FF00])
    ['red', 'green_22b14c', 'green_00ff00']
    """
    names = [_colour_name(number) for number in numbers]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name}_{n:06x}" for name, n in zip(names, numbers, strict=True)]


def _colour_name(number: int) -> str:
    hue, saturation, value = colorsys.rgb_to_hsv(*(channel / 255 for channel in number.to_bytes(3)))
    if value < 0.1:
        return "black"
    if saturation < 0.15:
        return "white" if value > 0.85 else "grey"
    name = next((name for end, name in _HUES.items() if 360 * hue < end), "red")
    if name in ("red", "magenta") and saturation < 0.5 and value > 0.8:
        return "pink"
    if name in ("red", "orange") and 10 < 360 * hue < 45 and value < 0.75:
        return "brown"
    return "purple" if name == "magenta" and value < 0.75 else name


def harden(colours: np.ndarray, background: int) -> np.ndarray | None:
    """The (lines, samples) paint 0xRRGGBB of each pixel of a soft (lines, samples, 3) painting; None if it is hard.

    A mixed pixel gets the nearest paint if it touches an area of it, and else the ``background`` colour.
    """
    numbers = colour_numbers(colours)
    palette, counts = np.unique(numbers, return_counts=True)
    if len(palette) < 3 or colours.max() < 2 * _SAME_PAINT:  # low numbers are labels, and no brush strokes
        return None
    entries = np.searchsorted(palette, numbers)
    slopes = _slopes(colours, numbers)
    is_mixture = 2 * np.bincount(entries[slopes >= 0], minlength=len(palette)) >= counts
    if 4 * is_mixture.sum() < len(palette):
        return None
    from scipy import ndimage

    is_inner = ndimage.minimum_filter(numbers, 3) == ndimage.maximum_filter(numbers, 3)
    is_solid = np.bincount(entries[is_inner], minlength=len(palette)) >= _LEAST_SOLID * counts
    commonest = np.argsort(-counts, kind="stable")
    paints = _paints([background, *palette[commonest[is_solid[commonest]]]], palette[commonest[:5000]])
    distances = _distances(palette, paints)
    nearest = distances.argmin(axis=1)[entries]
    is_pure = (distances.min(axis=1) < 2 * _SAME_PAINT)[entries] & (slopes <= _SLOPE)
    hard = np.full_like(numbers, background)
    for number, paint in enumerate(paints[1:], 1):
        under = nearest == number
        hard[ndimage.binary_propagation(under & is_pure, np.ones((3, 3)), under)] = paint
    return hard


def _slopes(colours: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """(lines, samples) how much a pixel's two neighbours differ, across or down; −1 unless it lies between them."""
    slopes = np.full(numbers.shape, -1, np.int16)
    for step_down, step_across in ((0, 1), (1, 0)):
        line = numbers.T if step_down else numbers
        found = np.nonzero((line[:, 1:-1] != line[:, :-2]) & (line[:, 1:-1] != line[:, 2:]))
        down, across = (found[1] + 1, found[0]) if step_down else (found[0], found[1] + 1)
        here = colours[down, across].astype(int)
        before = colours[down - step_down, across - step_across] - here
        after = colours[down + step_down, across + step_across] - here
        slope = np.where((before * after <= 0).all(axis=1), np.abs(after - before).max(axis=1), -1)
        slopes[down, across] = np.maximum(slopes[down, across], slope)
    return slopes


def _paints(solid: list[int], palette: np.ndarray) -> np.ndarray:
    """The distinct solid colours, and then those of thin strokes, which no mixture of the others gives."""
    from scipy.optimize import nnls

    paints = solid[:1]
    for colour in solid:
        if np.abs(_channels(paints) - _channels([colour])).max(axis=1).min() > _SAME_PAINT:
            paints.append(colour)
    while len(paints) < _MOST_PAINTS:
        # The last row makes the shares of a mixture add up to 1.
        mixing = np.vstack([_channels(paints).T, np.full(len(paints), 1e4)])
        misfits = np.array([nnls(mixing, np.append(colour, 1e4))[1] for colour in _channels(palette)])
        # Resizing overshoots a paint a little beside its edges.
        misfits[_distances(palette, paints).min(axis=1) < 2 * _SAME_PAINT] = 0
        if misfits.max() <= _SAME_PAINT:
            break
        paints.append(palette[misfits.argmax()])
        palette = palette[misfits > _SAME_PAINT]
    return np.array(paints)


def _distances(palette: np.ndarray, paints: np.ndarray | list[int]) -> np.ndarray:
    """(colours, paints) distances in red, green and blue."""
    return np.linalg.norm(_channels(palette)[:, None] - _channels(paints), axis=2)


def _channels(numbers: np.ndarray | list[int]) -> np.ndarray:
    """(colours, 3) red, green and blue as floats."""
    return ((np.asarray(numbers, np.int64)[:, None] >> np.array([16, 8, 0])) & 255).astype(float)
