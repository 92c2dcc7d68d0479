"""One self-contained HTML page: the decision first, then sections of text, tables and plots."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, cached_property
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
import pandas as pd

from hsinet.formats.tables.write import csv_bytes
from hsinet.report.plot import Plot, data_url

if TYPE_CHECKING:
    from jinja2 import Environment

DETAILED_TARGETS = 12  # a report has paragraphs and plots for so many targets
_ROWS_AT_ONCE = 200  # of a table; the script holds the others, and shows them on request
_ROWS_WITHOUT_SEARCH = 12
_MOST_CELLS = 250_000  # of a download with more than its table shows: about 5 MB of the page


class Mark(Enum):
    """How a decision came out. The value is its sign, on the page and in the terminal."""

    YES = "✓"  # act on it
    LIMITED = "!"  # act on it with care, or the data cannot tell
    NO = "✗"  # do not


class Verdict(str):
    """A paragraph of an answer that opens with a decision.

    It is text like the other paragraphs. The page shows its mark, and its first sentence in bold.

    >>> Verdict(Mark.YES, "Keep F1 and F2.", "The gain is 4%.")
    'Keep F1 and F2. The gain is 4%.'
    """

    mark: Mark
    decision: str
    reasons: str

    def __new__(cls, mark: Mark, decision: str, *reasons: str) -> Self:
        verdict = super().__new__(cls, " ".join(filter(None, [decision, *reasons])))
        verdict.mark = mark
        verdict.decision = decision
        verdict.reasons = " ".join(filter(None, reasons))
        return verdict

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.mark, self.decision, self.reasons


def with_marks(answer: Sequence[str], encoding: str = "utf-8") -> list[str]:
    """An answer's paragraphs as a terminal shows them. One whose ``encoding`` lacks the signs gets words."""
    signs = {mark: mark.value if "utf" in encoding.lower() else f"[{mark.name.lower()}]" for mark in Mark}
    return [f"{signs[text.mark]} {text}" if isinstance(text, Verdict) else text for text in answer]


@dataclass(eq=False)
class PageTable:
    """A table that a reader can sort, search and download. A plain DataFrame in a section becomes one.

    Args:
        frame: All its rows, with headers for a reader. The first column names the rows, and stays in view.
        name: A few words that name the downloaded file; by default the section's heading.
        formats: By header, how to word a column's values, in place of :func:`cell`. The download keeps the values.
        filters: The headers of columns that get a list to choose from, such as the site.
        highlighted: (rows,) which rows stand out, such as those that are kept.
        download: What to download in place of ``frame``, such as the run folder's table, unless it is huge.
        latex: The table's source for LaTeX, if that is to be offered too.
    """

    frame: pd.DataFrame
    name: str = ""
    formats: Mapping[str, Callable[[Any], str]] = field(default_factory=dict)
    filters: Sequence[str] = ()
    highlighted: np.ndarray | pd.Series | None = None
    download: pd.DataFrame | None = None
    latex: str = ""

    @cached_property
    def rows(self) -> list[tuple[str, ...]]:
        """The cells as text."""
        columns = [
            map(self.formats.get(header, cell), values.tolist()) for header, values in self.frame.items()
        ]
        return list(zip(*columns, strict=True))

    @property
    def highlighted_rows(self) -> list[int]:
        return [] if self.highlighted is None else np.flatnonzero(self.highlighted).tolist()

    @property
    def is_download_too_large(self) -> bool:
        return self.download is not None and self.download.size > max(_MOST_CELLS, self.frame.size)

    @property
    def csv_url(self) -> str:
        as_shown = self.download is None or self.is_download_too_large
        return data_url("text/csv", csv_bytes(self.frame if as_shown else self.download))


Part: TypeAlias = str | pd.DataFrame | PageTable | Plot


@dataclass
class Section:
    """A heading over paragraphs (``str``), tables and plots. All text is escaped."""

    heading: str
    parts: Sequence[Part]


@dataclass
class Page:
    """A report, which renders as one HTML file that needs no other."""

    title: str
    answer: Sequence[str]  # paragraphs in plain words; the first is a Verdict
    sections: Sequence[Section]
    notes: Sequence[str] = field(default_factory=list)  # what was read and what was left out

    def html(self) -> str:
        script = files("hsinet.report").joinpath("templates/page.js").read_text(encoding="utf-8")
        return render(
            "page.html",
            page=self,
            script=script,
            script_hash=_base64(hashlib.sha256(script.encode()).digest()),
            file_name=_FileNames(),
            rows_at_once=_ROWS_AT_ONCE,
            rows_without_search=_ROWS_WITHOUT_SEARCH,
        )

    def frame(self) -> str:
        """The page for a notebook, in a frame that keeps its style and its script to itself."""
        style = "width:100%;height:44rem;border:1px solid #d5dade;box-sizing:border-box;resize:vertical"
        sandbox = "allow-scripts allow-downloads"
        return f'<iframe sandbox="{sandbox}" srcdoc="{escape(self.html())}" style="{style}"></iframe>'

    def write(self, file: Path) -> None:
        file.write_text(self.html(), encoding="utf-8")


class HasPage:
    """A command's result that a notebook shows as its report."""

    def page(self) -> Page:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return self.page().frame()


class _FileNames:
    """Makes words into the name of a downloaded file, which no other file of the page has."""

    def __init__(self) -> None:
        self.taken: Counter[str] = Counter()

    def __call__(self, words: str) -> str:
        stem = "-".join(re.findall(r"\w+", words.lower()))[:60] or "table"
        self.taken[stem] += 1
        return stem if self.taken[stem] == 1 else f"{stem}-{self.taken[stem]}"


def render(template: str, **values: object) -> str:
    """A file of ``templates/``, filled in. All text is escaped."""
    return _templates().get_template(template).render(values)


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    pages = Environment(loader=PackageLoader("hsinet.report"), autoescape=True, undefined=StrictUndefined)
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    pages.filters["as_table"] = lambda part: PageTable(part) if isinstance(part, pd.DataFrame) else part
    pages.filters["base64"] = _base64
    pages.filters["plot_csv_url"] = _plot_csv_url
    pages.tests["plot"] = lambda part: isinstance(part, Plot)
    pages.tests["verdict"] = lambda text: isinstance(text, Verdict)
    return pages


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _plot_csv_url(plot: Plot) -> str:
    """A plot's data with about seven digits, which is more than it can show and half the size of all."""
    data = plot.data.copy()
    for place in np.flatnonzero(data.dtypes == np.float64):
        data.isetitem(int(place), data.iloc[:, place].astype(np.float32))
    return data_url("text/csv", csv_bytes(data))


def listed(names: Sequence[str], most: int | None = None) -> str:
    """``a, b and c``; or, of more than ``most``, ``a, b and 7 more``."""
    if most and len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)


def cell(value: object) -> str:
    """A value as a reader wants it: three significant digits, whole thousands, and words for the rest."""
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if pd.isna(value):
        return "undefined"
    if isinstance(value, float):
        return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value + 0.0:#.3g}"
    return str(value)


def p_value(p: float) -> str:
    return "undefined" if pd.isna(p) else "< 0.001" if p < 0.001 else f"{p:.3f}"
