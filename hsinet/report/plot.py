"""The look that every plot shares, and its way into a page."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hsinet.imaging.regions import COLOURS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY = COLOURS
_WIDE, _NARROW = 9.2, 4.5  # inches
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "svg.fonttype": "none",  # text stays text, for the browser to set
    "svg.hashsalt": "hsinet",
    "text.parse_math": False,  # a family called $x$ is not a formula
}


@dataclass
class Plot:
    """A drawn figure with its caption. Make one with :func:`drawing`."""

    caption: str
    wide: bool = False
    png: bytes = b""
    printed: bool = False  # whether to draw ``pdf`` too
    pdf: bytes = b""
    narrow: bytes = b""  # a wide figure, laid out again for a phone
    svg: bytes = b""  # shown instead, if the figure has letters that only the reader's own fonts hold

    @property
    def data_url(self) -> str:
        return data_url("image/svg+xml", self.svg) if self.svg else data_url("image/png", self.png)

    @property
    def narrow_url(self) -> str:
        return data_url("image/svg+xml" if self.svg else "image/png", self.narrow)


def data_url(media_type: str, content: bytes) -> str:
    """An address that holds a file's content, so that a page needs no other file."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@contextmanager
def drawing(plot: Plot, height: float = 3.4) -> Iterator["Axes"]:
    """Yield axes in the house style; on leaving, ``plot`` holds the picture. ``height`` is in inches."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(figsize=(_WIDE if plot.wide else _NARROW, height), dpi=130, layout="tight")
        yield figure.add_subplot()
        plot.png = _picture(figure, "png")
        if plot.printed:
            figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
            plot.pdf = pdf.getvalue()
        if not _covers(_house_font(), "".join(text.get_text() for text in figure.findobj(Text))):
            for axes in figure.axes:
                for points in axes.collections:
                    points.set_rasterized(True)
            plot.svg = _picture(figure, "svg")
        if plot.wide:
            warnings.filterwarnings("ignore", "Tight layout not applied")
            figure.set_figwidth(_NARROW)
            plot.narrow = _picture(figure, "svg" if plot.svg else "png", bbox_inches="tight")


def _picture(figure: "Figure", kind: str, **options: Any) -> bytes:
    """The figure as ``png`` or ``svg``, without a date or a version in it."""
    if kind == "png":
        options |= {"metadata": {"Software": None}, "pil_kwargs": {"compress_level": 3}}
    else:
        options |= {"metadata": {"Date": None, "Creator": None}}
    figure.savefig(picture := io.BytesIO(), format=kind, **options)
    return picture.getvalue()


def shortened(name: str, most: int = 32) -> str:
    """A name that leaves room for the plot beside it."""
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def font_for(text: str) -> str | None:
    """The file of a font that has all these letters: the house font, or one of this machine's, if there is any."""
    from matplotlib.font_manager import findSystemFonts

    if _covers(_house_font(), text):
        return _house_font()
    plain_first = sorted(findSystemFonts(), key=lambda file: ("Bold" in file, "Sans" not in file, file))
    return next((file for file in plain_first if _covers(file, text)), None)


def _house_font() -> str:
    import matplotlib

    return str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


def _covers(font: str, text: str) -> bool:
    from matplotlib.ft2font import FT2Font

    if text.isascii():
        return True
    try:
        face = FT2Font(font)
    except (OSError, RuntimeError):
        return False
    return face.scalable and all(
        face.get_char_index(ord(letter)) for letter in set(text) if letter.isprintable()
    )
