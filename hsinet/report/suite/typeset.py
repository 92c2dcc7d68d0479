"""Tables for a paper, as LaTeX and Markdown. Whatever a cell holds stays text."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

_LATEX = {letter: "\\" + letter for letter in "&%$#_{}"} | {letter: f"{{{letter}}}" for letter in "[]*"}
_LATEX |= {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "−": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "▼": r"$\downarrow$",
    "▲": r"$\uparrow$",
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_LATEX |= {
    letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστφχψω", _GREEK.split(), strict=True)
}
_LATEX |= {"Δ": r"$\Delta$", "Σ": r"$\Sigma$", "Φ": r"$\Phi$", "Ψ": r"$\Psi$", "Ω": r"$\Omega$"}
_LATEX |= {letter: f"$^{{{sign}}}$" for letter, sign in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-", strict=True)}
_LATEX |= {letter: f"$_{digit}$" for digit, letter in enumerate("₀₁₂₃₄₅₆₇₈₉")}

_TABLE = r"""%% Needs \usepackage{booktabs,graphicx}
\begin{table}[htbp]
\centering
\caption{%s}
\label{tab:%s}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
\begin{tabular}{%s}
\toprule
%s
\midrule
%s
\bottomrule
\end{tabular}}
%s
\end{table}
"""
_DOCUMENT = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}
%s
\end{document}
"""
_FIGURE = r"\begin{figure}[htbp]\centering\includegraphics[scale=0.7]{%s.pdf}\caption{%s}\end{figure}"


@dataclass(frozen=True, eq=False)
class PaperTable:
    """A table of text whose first ``labels`` columns name its rows."""

    heading: str
    caption: str
    cells: pd.DataFrame
    labels: int
    bold: Collection[tuple[int, int]] = ()  # (row, column)
    notes: Sequence[str] = ()

    def latex(self, label: str) -> str:
        header, *rows = (" & ".join(row) + r" \\" for row in self._rows(latex_text, r"\textbf{%s}"))
        columns = "l" * self.labels + "r" * (self.cells.shape[1] - self.labels)
        notes = "".join(
            rf"\par\smallskip{{\footnotesize\raggedright {latex_text(note)}\par}}" for note in self.notes
        )
        return _TABLE % (latex_text(self.caption), label, columns, header, "\n".join(rows), notes)

    def markdown(self) -> str:
        header, *rows = ("| " + " | ".join(row) + " |" for row in self._rows(_markdown_text, "**%s**"))
        table = "\n".join([header, "|---" * self.cells.shape[1] + "|", *rows])
        parts = [f"## {self.heading}", _markdown_text(self.caption), table, *map(_markdown_text, self.notes)]
        return "\n\n".join(parts) + "\n"

    def _rows(self, escaped: Callable[[str], str], bold: str) -> list[list[str]]:
        rows = [list(map(escaped, row)) for row in [self.cells.columns, *self.cells.to_numpy()]]
        for row, column in self.bold:
            rows[row + 1][column] = bold % rows[row + 1][column]
        return rows


def latex_document(tables: Iterable[str], captions: Mapping[str, str]) -> str:
    """A document that shows the ``.tex`` files of these tables, and the figures that have these captions."""
    parts = [rf"\input{{{name}.tex}}" for name in tables]
    return _DOCUMENT % "\n".join(
        parts + [_FIGURE % (name, latex_text(text)) for name, text in captions.items()]
    )


def latex_text(text: str) -> str:
    r"""Text that LaTeX prints as it is.

    >>> print(latex_text("δ¹³C_leaf (%)"))
    $\delta$$^{1}$$^{3}$C\_leaf (\%)
    """
    return "".join(
        _LATEX.get(letter, letter) for letter in unicodedata.normalize("NFC", " ".join(text.split()))
    )


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*|<$&~]|(?<=\])\(|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
