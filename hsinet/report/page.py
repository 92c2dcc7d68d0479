"""One self-contained HTML page: the answer first, then sections of text, tables and plots."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

import pandas as pd

from hsinet.report.plot import Plot, data_url

DETAILED_TARGETS = 12  # a report has paragraphs and plots for so many targets


@dataclass
class Download:
    """A link that saves a CSV file, which is held in the page itself."""

    text: str
    file_name: str
    content: bytes

    @property
    def data_url(self) -> str:
        return data_url("text/csv", self.content)


@dataclass
class Section:
    """A heading over paragraphs (``str``), tables, plots and downloads. All text is escaped."""

    heading: str
    parts: Sequence[str | pd.DataFrame | Plot | Download]


@dataclass
class Page:
    """A report, which renders as one HTML file that needs no other."""

    title: str
    answer: Sequence[str]  # paragraphs in plain words
    sections: Sequence[Section]
    notes: Sequence[str] = field(default_factory=list)  # what was read and what was left out

    def html(self) -> str:
        return render("page.html", page=self)

    def frame(self) -> str:
        """The page for a notebook, in a frame that keeps its style to itself."""
        style = "width:100%;height:44rem;border:1px solid #d5dade;box-sizing:border-box;resize:vertical"
        return f'<iframe sandbox="allow-downloads" srcdoc="{escape(self.html())}" style="{style}"></iframe>'

    def write(self, file: Path) -> None:
        file.write_text(self.html(), encoding="utf-8")


class HasPage:
    """A command's result that a notebook shows as its report."""

    def page(self) -> Page:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return self.page().frame()


def render(template: str, **values: object) -> str:
    """A file of ``templates/``, filled in. All text is escaped."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    pages = Environment(loader=PackageLoader("hsinet.report"), autoescape=True, undefined=StrictUndefined)
    pages.filters["cell"] = cell
    pages.tests["table"] = lambda part: isinstance(part, pd.DataFrame)
    pages.tests["download"] = lambda part: isinstance(part, Download)
    return pages.get_template(template).render(values)


def listed(names: Sequence[str]) -> str:
    """``a, b and c``."""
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
