"""The look that every plot shares, and its way into a page."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hsinet.imaging.colours import COLOURS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY = COLOURS
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "legend.frameon": False,
    "text.parse_math": False,  # a family called $x$ is not a formula
}


@dataclass
class Plot:
    """A drawn figure with its caption. Make one with :func:`drawing`."""

    caption: str
    wide: bool = False
    png: bytes = b""

    @property
    def data_url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


@contextmanager
def drawing(plot: Plot, height: float = 3.4) -> Iterator["Axes"]:
    """Yield axes in the house style; on leaving, ``plot`` holds the picture. ``height`` is in inches."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(figsize=(9.2 if plot.wide else 4.5, height), dpi=130, layout="tight")
        yield figure.add_subplot()
        picture = io.BytesIO()
        figure.savefig(picture, format="png", metadata={"Software": None}, pil_kwargs={"compress_level": 3})
    plot.png = picture.getvalue()
