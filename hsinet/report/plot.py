"""Plots for reports: their common style, and their conversion to SVG.

A plot is drawn once, by matplotlib, as SVG. That picture serves the screen, print and the download. The page's script
knows only where the points are, and names the one under the pointer from the plot's data.
"""

import base64
import io
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hsinet.imaging.regions import COLOURS

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from hsinet.formats.bands import Bands

BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY = COLOURS
_WIDE = 9.2  # inches
_NARROW = 4.5  # inches
_AXES_SIZE = 260, 170  # of a narrow plot, roughly, in typographic points
_MOST_VECTOR_POINTS = 2_500  # each takes 150 bytes, so a larger cloud is a bitmap between vector axes
_BITMAP_DPI = 200
_NO_POINT = 0xFFFF  # marks a row that has no point; templates/page.js uses the same number
_NOT_IN_XML = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.sans-serif": ["DejaVu Sans", "Arial"],  # laid out with DejaVu Sans, which is the wider font
    "font.size": 10,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # TrueType, because scientific journals refuse Type 3 fonts
    "svg.fonttype": "none",  # text stays text, so the browser can draw any alphabet
    "svg.hashsalt": "hsinet",
    "text.parse_math": False,  # a family called $x$ is not a formula
}


@dataclass(frozen=True)
class Picture:
    """A plot drawn as SVG at one width, with the position of its axes."""

    svg: bytes
    box: list[float]  # of the axes: left, bottom, width and height, as shares of the picture

    @property
    def data_url(self) -> str:
        return data_url("image/svg+xml", self.svg)


@dataclass(eq=False)
class Plot:
    """A figure with its caption and its data. Draw it with :func:`draw_plot`.

    Args:
        name: A few words that name its downloaded files, such as ``"lignin observed predicted"``.
        caption: The sentence below the figure.
        data: The plotted numbers, with readable headers. The first column names the rows.
        wide: Whether the figure takes the whole width of the page.
        printed: Whether to draw the figure as PDF too, into ``pdf``.
    """

    name: str
    caption: str
    data: "pd.DataFrame"
    wide: bool = False
    printed: bool = False
    picture: Picture = field(init=False)
    narrow: Picture | None = field(init=False, default=None)  # a wide figure, laid out again for a phone
    pdf: bytes = field(init=False, default=b"")
    places: bytes = field(init=False, default=b"")  # the points' positions, from _encode_positions
    _points: np.ndarray | None = field(init=False, default=None)

    def name_points(self, x: ArrayLike, y: ArrayLike) -> None:
        """Record where each row of ``data`` is drawn, so that pointing there shows the row as a tooltip.

        ``x`` and ``y`` are (rows,), in the axes' units. A row with NaN has no tooltip. A position outside the axes is
        moved to their edge.
        """
        self._points = np.column_stack([np.asarray(x, float), np.asarray(y, float)])
        if len(self._points) != len(self.data):
            raise ValueError(f"{len(self._points)} points were given for {len(self.data)} rows.")


def data_url(media_type: str, content: bytes) -> str:
    """A ``data:`` URL that embeds a file's content, so that a page needs no other file."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@contextmanager
def draw_plot(plot: Plot, height: float = 3.4) -> Iterator["Axes"]:
    """A context manager that gives matplotlib axes to draw on, and stores the finished picture in ``plot``.

    ``height`` is in inches.
    """
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        warnings.filterwarnings("ignore", "Tight layout not applied")
        figure = Figure(figsize=(_WIDE if plot.wide else _NARROW, height), dpi=72)
        axes = figure.add_subplot()
        yield axes
        _use_plain_log_ticks(axes)
        _move_label_below_axis_factor(axes)
        _rasterize_large_scatters(axes)
        plot.picture = _picture(figure, axes)
        if plot._points is not None:
            plot.places = _encode_positions(axes, plot._points)
        if plot.printed:
            pdf = io.BytesIO()
            figure.savefig(pdf, format="pdf", dpi=_BITMAP_DPI, metadata={"CreationDate": None})
            plot.pdf = pdf.getvalue()
        if plot.wide:
            figure.set_figwidth(_NARROW)
            plot.narrow = _picture(figure, axes)


def spectrum_plot(name: str, caption: str, bands: "Bands", values: np.ndarray, label: str) -> Plot:
    """Plot one value per band against wavelength, with a line for each tissue and gaps where bands are left out.

    ``values`` is (bands,), and ``label`` names the y axis.
    """
    import pandas as pd

    data = pd.DataFrame({"wavelength": bands.wavelengths, label: values})
    if len(bands.tissues) > 1:
        data["tissue"] = [tissue for tissue, part in bands.tissues.items() for _ in bands.wavelengths[part]]
    plot = Plot(name, caption, data)
    plot.name_points(bands.wavelengths, values)
    with draw_plot(plot) as axes:
        for tissue, part in bands.tissues.items():
            nm = bands.wavelengths[part]
            broken = (np.insert(series, bands[part].holes, np.nan) for series in (nm, values[part]))
            axes.plot(*broken, "o-" if len(nm) < 30 else "-", linewidth=1, label=tissue)
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.set(xlabel="wavelength (nm)", ylabel=textwrap.fill(label, 32, max_lines=2))
        if len(bands.tissues) > 1:
            legend_above(axes)
    return plot


def legend_above(axes: "Axes", *entries: Any, columns: int = 2) -> None:
    """Put the legend above the axes, where it covers no data.

    ``entries`` are the handles and the labels. They are needed only if the plotted lines have no labels.
    """
    axes.legend(
        *entries, loc="lower right", bbox_to_anchor=(1, 1), ncols=columns, borderaxespad=0, handletextpad=0.3,
        columnspacing=1,
    )  # fmt: skip


def label_points(axes: "Axes", points: np.ndarray, labels: dict[int, str]) -> None:
    """Write labels beside some points of a scatter plot, each on the side where it covers the fewest other points.

    A label is left out if, on every side, it would cover another label or a labelled point.

    Args:
        axes: The axes on which the points are drawn.
        points: (rows, 2) the x and y of all points, in the axes' units.
        labels: The text for each row that is to be labelled.
    """
    axes.autoscale_view()
    positions = (axes.transScale + axes.transLimits).transform(points) * _AXES_SIZE
    sides = np.array([(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1)])
    background = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0.3}
    style = {"textcoords": "offset points", "ha": "center", "va": "center", "fontsize": 8, "bbox": background}
    occupied = positions[list(labels)]
    for row, text in labels.items():
        position = positions[row]
        half_size = np.array([2.5 * len(text) + 3, 7])  # of the label, plus a point's radius
        free_offsets = [
            offset
            for offset in (half_size + 0.5) * sides
            if not _count_in_box(occupied, position + offset, half_size)
            and (position + offset)[0] + half_size[0] < _AXES_SIZE[0] + 10
        ]
        if free_offsets:
            near = positions[np.abs(positions[:, 0] - position[0]) < 3 * half_size[0]][:_MOST_VECTOR_POINTS]
            offset = min(free_offsets, key=lambda offset: _count_in_box(near, position + offset, half_size))
            axes.annotate(text, points[row], offset, **style).set_in_layout(False)  # type: ignore[arg-type]
            occupied = np.vstack([occupied, position + offset])


def _count_in_box(points: np.ndarray, centre: np.ndarray, half_size: np.ndarray) -> int:
    """The number of ``points`` (rows, 2) inside the rectangle with this centre and these half side lengths."""
    return int((np.abs(points - centre) < half_size).all(1).sum())


def _use_plain_log_ticks(axes: "Axes") -> None:
    """Label a log axis with plain numbers, such as 0.1 and 10. Matplotlib's default labels are TeX formulas."""
    from matplotlib.ticker import LogFormatter, LogLocator, NullLocator

    for axis in (axes.xaxis, axes.yaxis):
        if isinstance(axis.get_major_formatter(), LogFormatter):
            low, high = sorted(axis.get_view_interval())
            # The wider the range, the fewer ticks between two powers of ten.
            if high > 300 * low:
                steps = [1]
            elif high > 6 * low:
                steps = [1, 2, 5]
            else:
                steps = list(range(1, 10))
            axis.set(
                major_locator=LogLocator(subs=steps), major_formatter="{x:g}", minor_locator=NullLocator()
            )


def _move_label_below_axis_factor(axes: "Axes") -> None:
    """Move the x label below the axis's scale factor, such as 1e9, so that a long label does not overlap it."""
    formatter = axes.xaxis.get_major_formatter()
    formatter.set_locs(list(axes.xaxis.get_majorticklocs()))
    if formatter.get_offset():
        axes.xaxis.labelpad = 15


def _rasterize_large_scatters(axes: "Axes") -> None:
    """Draw very large sets of points as a bitmap, which keeps the SVG small. The axes stay vector graphics."""
    for line in axes.lines:
        if line.get_marker() != "None" and np.size(line.get_xdata()) > _MOST_VECTOR_POINTS:
            line.set_rasterized(True)
    for marks in axes.collections:
        if max(len(marks.get_paths()), len(np.asarray(marks.get_offsets()))) > _MOST_VECTOR_POINTS:
            marks.set_rasterized(True)


def _picture(figure: "Figure", axes: "Axes") -> Picture:
    """Lay the figure out for its current width and render it as SVG, without a date or a version."""
    figure.tight_layout()
    figure.set_layout_engine(None)  # otherwise savefig draws the figure twice
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=_BITMAP_DPI, metadata={"Date": None, "Creator": None})
    box = [round(float(share), 4) for share in axes.get_position().bounds]
    return Picture(_NOT_IN_XML.sub(b" ", svg.getvalue()), box)


def _encode_positions(axes: "Axes", points: np.ndarray) -> bytes:
    """Encode each point's relative x and y within the axes as two little-endian 16-bit numbers, for page.js."""
    shares = (axes.transScale + axes.transLimits).transform(points).clip(0, 1)
    places = np.round(shares * (_NO_POINT - 1))
    places[np.isnan(points).any(1)] = _NO_POINT
    return np.nan_to_num(places, nan=_NO_POINT).astype("<u2").tobytes()


def shorten_name(name: str, most: int = 32) -> str:
    """Shorten a long name to ``most`` letters, with … in the middle. A name with wide letters gets half as many."""
    if any(unicodedata.east_asian_width(letter) == "W" for letter in name):
        most = max(4, most // 2)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def shorten_names(names: Iterable[str], most: int) -> list[str]:
    """Shorten names for an axis. If two would then be equal, drop the prefix and suffix that all names share.

    >>> shorten_names(["North-2027-a1-heartwood", "North-2027-b2-heartwood"], 12)
    ['…a1…', '…b2…']
    """
    names = list(names)
    short = [shorten_name(name, most) for name in names]
    if len(set(short)) == len(set(names)):
        return short
    start = _common_prefix_length(names)
    end = _common_prefix_length([name[start:][::-1] for name in names])
    return [
        "…" * (start > 0) + shorten_name(name[start : len(name) - end], most) + "…" * (end > 0)
        for name in names
    ]


def _common_prefix_length(names: list[str]) -> int:
    """The length of the prefix that all the names share."""
    return len(list(takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))))


def font_for(text: str) -> str | None:
    """The file of a font that can draw this text: the default font, or else an installed one. None if none can."""
    from matplotlib.font_manager import findSystemFonts

    if _has_glyphs(_default_font(), text):
        return _default_font()
    plain_first = sorted(findSystemFonts(), key=lambda file: ("Bold" in file, "Sans" not in file, file))
    return next((file for file in plain_first if _has_glyphs(file, text)), None)


def _default_font() -> str:
    """The file of DejaVu Sans, which comes with matplotlib."""
    import matplotlib

    return str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


def _has_glyphs(font: str, text: str) -> bool:
    """Whether a font file is scalable and has every printable letter of the text."""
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
