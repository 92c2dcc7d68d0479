"""A report as one self-contained HTML page: the decision first, then sections of text, tables and plots."""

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

DETAILED_TARGETS = 12  # the number of targets that get their own paragraphs and plots in a report
_ROWS_AT_ONCE = 200  # the rows that a table shows at first; a button shows more
_ROWS_WITHOUT_SEARCH = 12  # a longer table gets a search box
_MOST_CELLS = 250_000  # cells in a table's download; this many add about 5 MB to the page


class Mark(Enum):
    """The symbol that stands before a decision, on the page and in the terminal."""

    YES = "✓"  # the result can be used
    LIMITED = "!"  # use the result with care, or the data are not enough to decide
    NO = "✗"  # do not use the result


class Verdict(str):
    """A paragraph that states a decision, followed by the reasons for it.

    A verdict is a ``str``, like the other paragraphs of a report. The page shows its mark, and the decision in bold.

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
        """The arguments from which pickle and ``copy`` rebuild the verdict."""
        return self.mark, self.decision, self.reasons


def terminal_paragraphs(answer: Sequence[str], encoding: str = "utf-8") -> list[str]:
    """The paragraphs of a report's conclusions, for the terminal. Each decision gets its symbol: ✓, ! or ✗.

    If the terminal's ``encoding`` is not Unicode, the symbol is written as a word, such as ``[yes]``.
    """
    signs = {mark: mark.value if "utf" in encoding.lower() else f"[{mark.name.lower()}]" for mark in Mark}
    return [f"{signs[text.mark]} {text}" if isinstance(text, Verdict) else text for text in answer]


@dataclass(eq=False)
class PageTable:
    """A table that a reader can sort, search and download. A plain DataFrame in a section becomes one.

    Args:
        frame: All rows, with readable headers. The first column names the rows, and stays in view while scrolling.
        name: A few words that name the downloaded file; by default the section's heading.
        formats: For some headers, a function that formats the column's values. The default is :func:`format_value`.
            The download has the unformatted values.
        filters: The headers of columns that get a drop-down filter, such as the site.
        highlighted: (rows,) True for the rows to highlight, such as the families that are kept.
        download: A fuller table to download instead of ``frame``. It is not used if it has too many cells.
        latex: The table as LaTeX source, to offer as a second download.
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
        """The formatted cells, as one tuple of texts for each row."""
        columns = [
            map(self.formats.get(header, format_value), values.tolist())
            for header, values in self.frame.items()
        ]
        return list(zip(*columns, strict=True))

    @property
    def highlighted_rows(self) -> list[int]:
        """The positions of the highlighted rows."""
        return [] if self.highlighted is None else np.flatnonzero(self.highlighted).tolist()

    @property
    def is_download_too_large(self) -> bool:
        """Whether ``download`` has too many cells to be embedded in the page."""
        return self.download is not None and self.download.size > max(_MOST_CELLS, self.frame.size)

    @property
    def csv_url(self) -> str:
        """The table's download, as a data URL of a CSV file."""
        as_shown = self.download is None or self.is_download_too_large
        return data_url("text/csv", csv_bytes(self.frame if as_shown else self.download))


Part: TypeAlias = str | pd.DataFrame | PageTable | Plot


@dataclass
class Section:
    """One section of a report: a heading, then paragraphs (``str``), tables and plots. All text is escaped."""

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
        """The whole report as HTML, with its script, plots and downloads embedded."""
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
        """The report as an HTML ``iframe`` for a notebook. The frame isolates the report's style and script."""
        style = "width:100%;height:44rem;border:1px solid #d5dade;box-sizing:border-box;resize:vertical"
        sandbox = "allow-scripts allow-downloads"
        return f'<iframe sandbox="{sandbox}" srcdoc="{escape(self.html())}" style="{style}"></iframe>'

    def write(self, file: Path) -> None:
        file.write_text(self.html(), encoding="utf-8")


class HasPage:
    """Base class of a command's result that has a report. A notebook displays the result as that report."""

    def page(self) -> Page:
        """Return the result's report."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return self.page().frame()


class _FileNames:
    """Makes a unique file name for each download of one page, from a few words such as a plot's name."""

    def __init__(self) -> None:
        self.taken: Counter[str] = Counter()

    def __call__(self, words: str) -> str:
        stem = "-".join(re.findall(r"\w+", words.lower()))[:60] or "table"
        self.taken[stem] += 1
        return stem if self.taken[stem] == 1 else f"{stem}-{self.taken[stem]}"


def render(template: str, **values: object) -> str:
    """Fill in a Jinja template from ``templates/`` with the given values. All text is escaped."""
    return _templates().get_template(template).render(values)


@cache
def _templates() -> "Environment":
    """The Jinja environment, with the filters and tests that the templates use."""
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
    """A plot's data as a data URL of a CSV file. Numbers keep about seven digits, which halves the size."""
    data = plot.data.copy()
    for place in np.flatnonzero(data.dtypes == np.float64):
        data.isetitem(int(place), data.iloc[:, place].astype(np.float32))
    return data_url("text/csv", csv_bytes(data))


def join_names(names: Sequence[str], most: int | None = None) -> str:
    """Join names as in a sentence: ``a, b and c``. With more than ``most`` names: ``a, b and 7 more``."""
    if most and len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def format_value(value: object) -> str:
    """Format a value for a table or a sentence.

    A float gets three significant digits, or no decimals from 100 up. A boolean becomes yes or no, and NaN undefined.
    """
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if pd.isna(value):
        return "undefined"
    if isinstance(value, float):
        return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value + 0.0:#.3g}"
    return str(value)


def format_p_value(p: float) -> str:
    """Format a p value with three decimals, or as ``< 0.001``."""
    if pd.isna(p):
        return "undefined"
    return "< 0.001" if p < 0.001 else f"{p:.3f}"
