"""Whether a disc has heartwood, has none, or leaves that to a person."""

from typing import Literal

import numpy as np

from hsinet.imaging.discs.heartwood import Heartwood

Verdict = Literal["heartwood", "none", "unsure"]

_FAINT = 0.6  # of the least contrast: enough for a boundary that has every other mark of heartwood
_STRICT = 1.5  # of the least contrast: needed on a piece of a disc, or round a small core
_DARK_CORE = 0.2  # in log brightness, of the inner wood against the outer


def verdict(
    found: Heartwood, cut: np.ndarray, darkening: float, colour: bool, min_contrast: float
) -> Verdict:
    """Judge the likeliest boundary.

    Args:
        found: That boundary.
        cut: Which rays end on a sawn face or on the frame.
        darkening: How much darker the inner wood is than the outer, in log brightness.
        colour: Whether the image has only a photograph's bands, in which heartwood is the darker tissue.
        min_contrast: The contrast that suffices on a whole disc.
    """
    whole = cut.mean() < 0.25
    if found.contrast >= min_contrast * (1 if whole and found.depth > 0.25 else _STRICT):
        return "heartwood"
    hinted = found.contrast >= _FAINT * min_contrast and (found.darker or not colour)
    if whole and hinted and colour and found.depth > 0.6 and found.support >= 0.85:
        return "heartwood"
    # With no boundary in view the wood may as well be all heartwood, its sapwood cut or weathered away.
    return "none" if whole and not hinted and darkening < _DARK_CORE else "unsure"
