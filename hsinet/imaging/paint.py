"""Colours in a painted label image: which ones the user chose, and their names.

A *paint* is a colour that the user chose. A soft brush, or resizing, adds many mixtures of the paints. A mixed pixel
is recognised because its colour lies between the colours of its two neighbours.
"""

import colorsys
from collections import Counter

import numpy as np

_SAME_PAINT = 32  # of 255: colours that are closer than this count as one paint
# Of 255: a pixel between neighbours that differ by more is mixed, even if it equals a paint.
_MAX_PURE_GRADIENT = 8
_MIN_SOLID_SHARE = 0.25  # of a paint's pixels, at least, have the same colour on all sides
_MAX_PAINTS = 24  # the search for the paints of thin strokes stops here
# The upper end of each colour's range of hues, in degrees.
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


def pack_colours(colours: np.ndarray) -> np.ndarray:
    """Pack (..., 3) values of red, green and blue into (...) integers 0xRRGGBB."""
    red, green, blue = np.moveaxis(colours, -1, 0)
    return (red.astype(np.uint32) << 8 | green) << 8 | blue


def colour_names(numbers: list[int]) -> list[str]:
    """An everyday name for each colour 0xRRGGBB. Colours that would share a name get their hex code appended.

    >>> colour_names([0xED1C24, 0x22B14C, 0x00FF00])
    ['red', 'green_22b14c', 'green_00ff00']
    """
    names = [_colour_name(number) for number in numbers]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name}_{n:06x}" for name, n in zip(names, numbers, strict=True)]


def _colour_name(number: int) -> str:
    """The everyday name of the colour 0xRRGGBB, such as ``red`` or ``brown``."""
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


def remove_soft_edges(colours: np.ndarray, background: int) -> np.ndarray | None:
    """Replace the blended colours in a painted (lines, samples, 3) mask by the colours that the user chose.

    A blended pixel gets the nearest chosen colour if it is connected to an area of that colour, and otherwise the
    colour ``background``.

    Returns:
        (lines, samples) colours as 0xRRGGBB, or None if the mask has no soft edges.
    """
    numbers = pack_colours(colours)
    palette, counts = np.unique(numbers, return_counts=True)
    if len(palette) < 3 or colours.max() < 2 * _SAME_PAINT:  # low values are label numbers, not colours
        return None
    colour_index = np.searchsorted(palette, numbers)
    gradients = _mixture_gradients(colours, numbers)
    # A colour is a mixture if at least half of its pixels lie between their neighbours' colours. The edges are
    # soft if at least a quarter of all colours are mixtures.
    is_mixture = 2 * np.bincount(colour_index[gradients >= 0], minlength=len(palette)) >= counts
    if 4 * is_mixture.sum() < len(palette):
        return None
    from scipy import ndimage

    # A solid colour fills areas. The paints (the colours that the user chose) are sought among those first.
    is_inner = ndimage.minimum_filter(numbers, 3) == ndimage.maximum_filter(numbers, 3)
    is_solid = np.bincount(colour_index[is_inner], minlength=len(palette)) >= _MIN_SOLID_SHARE * counts
    commonest = np.argsort(-counts, kind="stable")
    paints = _find_paints([background, *palette[commonest[is_solid[commonest]]]], palette[commonest[:5000]])
    distances = _colour_distances(palette, paints)
    nearest = distances.argmin(axis=1)[colour_index]
    is_pure = (distances.min(axis=1) < 2 * _SAME_PAINT)[colour_index] & (gradients <= _MAX_PURE_GRADIENT)
    painted = np.full_like(numbers, background)
    for number, paint in enumerate(paints[1:], 1):
        under = nearest == number
        painted[ndimage.binary_propagation(under & is_pure, np.ones((3, 3)), under)] = paint
    return painted


def _mixture_gradients(colours: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Find the pixels that blend the colours of two opposite neighbours, and measure how much those neighbours differ.

    ``colours`` is (lines, samples, 3), and ``numbers`` has the same colours as 0xRRGGBB. The result is (lines,
    samples), out of 255: the larger of the differences across and down. It is −1 for a pixel that is no blend.
    """
    gradients = np.full(numbers.shape, -1, np.int16)
    for step_down, step_across in ((0, 1), (1, 0)):
        line = numbers.T if step_down else numbers
        differs_from_both = (line[:, 1:-1] != line[:, :-2]) & (line[:, 1:-1] != line[:, 2:])
        first, second = np.nonzero(differs_from_both)
        down, across = (second + 1, first) if step_down else (first, second + 1)
        here = colours[down, across].astype(int)
        before = colours[down - step_down, across - step_across] - here
        after = colours[down + step_down, across + step_across] - here
        gradient = np.where((before * after <= 0).all(axis=1), np.abs(after - before).max(axis=1), -1)
        gradients[down, across] = np.maximum(gradients[down, across], gradient)
    return gradients


def _find_paints(solid: list[int], palette: np.ndarray) -> np.ndarray:
    """The colours (0xRRGGBB) that the user chose for a painted mask.

    They are the distinct ``solid`` colours, which fill areas. Then any colour of ``palette`` is added that is no
    mixture of those found so far, since thin strokes fill no area.
    """
    from scipy.optimize import nnls

    paints = solid[:1]
    for colour in solid:
        if np.abs(_unpack_colours(paints) - _unpack_colours([colour])).max(axis=1).min() > _SAME_PAINT:
            paints.append(colour)
    while len(paints) < _MAX_PAINTS:
        # The last row makes the shares of a mixture add up to 1.
        mixing = np.vstack([_unpack_colours(paints).T, np.full(len(paints), 1e4)])
        residuals = np.array([nnls(mixing, np.append(colour, 1e4))[1] for colour in _unpack_colours(palette)])
        # Resizing can make the pixels beside an edge a little more intense than their paint. They are no new paint.
        residuals[_colour_distances(palette, paints).min(axis=1) < 2 * _SAME_PAINT] = 0
        if residuals.max() <= _SAME_PAINT:
            break
        paints.append(palette[residuals.argmax()])
        palette = palette[residuals > _SAME_PAINT]
    return np.array(paints)


def _colour_distances(palette: np.ndarray, paints: np.ndarray | list[int]) -> np.ndarray:
    """The Euclidean distance in RGB of each colour of ``palette`` (rows) from each of ``paints`` (columns).

    Both list colours as 0xRRGGBB.
    """
    return np.linalg.norm(_unpack_colours(palette)[:, None] - _unpack_colours(paints), axis=2)


def _unpack_colours(numbers: np.ndarray | list[int]) -> np.ndarray:
    """Unpack integers 0xRRGGBB into (colours, 3) floats for red, green and blue."""
    return ((np.asarray(numbers, np.int64)[:, None] >> np.array([16, 8, 0])) & 255).astype(float)
