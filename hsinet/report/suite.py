"""The report of a suite (a benchmark over several tables and seeds), as a page and as files for a paper."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from hsinet.evaluation.comparison import SIGNIFICANCE_LEVEL, RankComparison
from hsinet.formats.tables import write_table
from hsinet.report.leaderboard import is_underfitted
from hsinet.report.page import Mark, Page, PageTable, Section, Verdict, format_value, join_names
from hsinet.report.plot import BLUE, GREY, ORANGE, Plot, draw_plot, legend_above, shorten_names
from hsinet.report.training import UNDERFITTED

NO_SKILL = ("within noise", "no better")  # in the column vs_guess
_MARKERS = "osD^vP<X>"
_MOST_NAMED = 8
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
    "†": r"$\dagger$",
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
_MARKS = {"better": " ▼", "worse": " ▲"}
_NONE = "–"


@dataclass(eq=False)
class SuiteReport:
    """The report of a suite (a benchmark over several tables and seeds): its text, figures, page and files."""

    tables: "SuiteTables"
    across: RankComparison

    def answer(self) -> list[str]:
        """The opening paragraphs: which model is best over all tables, and then the other findings."""
        return [
            self._overall_verdict(),
            *self._reference_sentences(),
            *self._no_skill_sentences(),
            *self._underfit_sentences(),
            *self._published_sentences(),
        ]

    def _overall_verdict(self) -> Verdict:
        """Which model to use, from the mean ranks over all tables and the Friedman and Nemenyi tests."""
        across = self.across
        ranks = across.mean_ranks.sort_values(kind="stable")
        if self._has_no_skill.all():
            return Verdict(Mark.NO, "There is no winner: no model clearly beats a guess.")
        if len(ranks) < 2:
            who = f"Only {ranks.index[0]}" if len(ranks) else "No model"
            return Verdict(Mark.LIMITED, f"{who} has a score for every target, so the models are not ranked.")
        if across.tables == 1:
            return self._verdict_on_one_table(list(ranks.index[ranks == ranks.iloc[0]]))
        best = f"The best mean rank is {ranks.iloc[0]:.2f}: {join_names(list(ranks.index[ranks == ranks.iloc[0]]))}."
        test = f"Friedman's p = {across.p:.2g}"
        behind = list(ranks.index[ranks - ranks.iloc[0] > across.critical_difference])
        if across.p > SIGNIFICANCE_LEVEL or not behind:
            decision = f"Over {across.tables} tables, no model is clearly best: the mean ranks are too close."
            return Verdict(Mark.LIMITED, decision, best, f"{test}.")
        tied = [name for name in ranks.index[1:] if name not in behind]
        others = f", or {join_names(tied)} within noise of it" if tied else ": it is clearly best"
        decision = f"Over {across.tables} tables, use {ranks.index[0]}{others}."
        return Verdict(Mark.YES, decision, best, f"Clearly behind: {join_names(behind)} ({test}).")

    def _verdict_on_one_table(self, first: list[str]) -> Verdict:
        """Which model to use if the benchmark has only one table. Paired tests against the reference model decide.

        ``first`` names the models that share the best rank.
        """
        board, reference = self.tables.board, self.tables.reference
        if len(first) > 1:
            return Verdict(
                Mark.LIMITED, f"No model is clearly best: {join_names(first)} share the first place."
            )
        if first == [reference]:
            rivals = board[board["model"] != reference].groupby("model")["vs_reference"]
            is_clear = all("worse" in set(tests) and "better" not in set(tests) for _, tests in rivals)
            rival = "every other model"
        else:
            tests = set(board.loc[board["model"] == first[0], "vs_reference"])
            is_clear = "better" in tests and "worse" not in tests
            rival = reference or "the others"
        targets = list(board["target"].unique())
        standing = "least error" if len(targets) == 1 else "best mean rank"
        lead = f"{first[0]} has the {standing} for {join_names(targets, most=4)}"
        if is_clear:
            return Verdict(Mark.YES, f"{lead}, and is clearly better than {rival}.")
        return Verdict(Mark.LIMITED, f"{lead}, but is not shown to be better than {rival}.")

    def _reference_sentences(self) -> list[str]:
        """A sentence for each model, on how many targets it is clearly better or worse than the reference model."""
        board, reference = self.tables.board, self.tables.reference
        sentences = []
        for model, tests in board[board["vs_reference"] != ""].groupby("model", sort=False)["vs_reference"]:
            outcomes = tests.value_counts()
            counts = [
                f"clearly {word} on {outcomes[word]}" for word in ("better", "worse") if word in outcomes
            ]
            if not counts:
                sentences.append(f"{model} is not shown to differ from {reference}.")
            elif len(tests) == 1:
                sentences.append(f"{model} is clearly {tests.iloc[0]} than {reference}.")
            else:
                sentences.append(
                    f"Against {reference}, {model} is {join_names(counts)} of {len(tests)} targets."
                )
        return sentences

    @cached_property
    def _has_no_skill(self) -> pd.Series:
        """For each table and target, True if no model clearly beats predicting the mean or the most common class."""
        board = self.tables.board
        return board["vs_guess"].isin(NO_SKILL).groupby([board["table"], board["target"]], sort=False).all()

    def _no_skill_sentences(self) -> list[str]:
        """A sentence that names the targets that no model predicts, unless that is all of them or none."""
        unpredicted = self._has_no_skill
        if unpredicted.all() or not unpredicted.any():
            return []
        names = [" ".join(task) for task in unpredicted.index[unpredicted]]
        return [f"No model clearly beats a guess on {join_names(names, most=_MOST_NAMED)}."]

    def _underfit_sentences(self) -> list[str]:
        """A sentence for each network that is underfitted on some targets, with the number of those targets."""
        board = self.tables.board
        counts = is_underfitted(board).groupby(board["model"], sort=False).agg(["sum", "size"])
        return [
            f"{model} is underfitted on {count} of {total}, so its rank says little about its architecture."
            for model, count, total in counts.itertuples()
            if count
        ]

    def _published_sentences(self) -> list[str]:
        """A sentence on whether the models reach the scores from the literature, if the user gave any."""
        board = self.tables.board.dropna(subset="ratio_to_published")
        best = board.groupby(["table", "target"], sort=False)["ratio_to_published"].min()
        if best.empty:
            return []
        behind = [" ".join(task) for task in best.index[best > 1]]
        if not behind:
            return ["Each published figure is reached by at least one model."]
        names = join_names(behind) if len(behind) <= _MOST_NAMED else f"{len(behind)} of {len(best)} targets"
        return [f"Every model is behind the published figure on {names}."]

    @cached_property
    def figures(self) -> dict[str, Plot]:
        """The report's plots, by the name of the table that each one illustrates: ``ratios`` and ``ranks``."""
        figures = {"ratios": self._ratios_plot()} if "ratios" in self.tables.by_name else {}
        return figures | (
            {"ranks": self._ranks_plot()} if np.isfinite(self.across.critical_difference) else {}
        )

    def _ratios_plot(self) -> Plot:
        """A plot of each model's error divided by the reference model's, with a row for each table and target."""
        tables = self.tables
        board = tables.board[(tables.board["ratio"] > 0) & (tables.board["model"] != tables.reference)]
        tasks = board.groupby(["table", "target"], sort=False)
        models = list(board["model"].unique())
        bars = ", with one SD over the seeds" if tables.seeds > 1 else ""
        number_of_model = board["model"].map(models.index)
        # The models of one row are spread over 70% of the row's height.
        places = tasks.ngroup() + 0.7 * ((number_of_model.astype(float) + 0.5) / max(len(models), 1) - 0.5)
        spread = (board["sd"] * board["ratio"] / board["error"]).rename("SD")
        plot = Plot(
            "ratios figure",
            f"Each model's error divided by that of {tables.reference}{bars}. Left of the line is better.",
            board[["model", "table", "target", "ratio"]].join(spread),
            wide=True,
            printed=True,
        )
        plot.name_points(board["ratio"], places)
        with draw_plot(plot, 1.6 + len(tasks) * (0.2 + 0.05 * len(models))) as axes:
            for number, model in enumerate(models):
                rows = board["model"] == model
                style = {
                    "fmt": _MARKERS[number % len(_MARKERS)],
                    "markersize": 3,
                    "linewidth": 1,
                    "capsize": 3,
                }
                errors = spread[rows].fillna(0) if tables.seeds > 1 else None
                axes.errorbar(board["ratio"][rows], places[rows], xerr=errors, **style)  # type: ignore[arg-type]
            for row in range(0, len(tasks), 2):
                axes.axhspan(row - 0.5, row + 0.5, color=GREY, alpha=0.1, lw=0)
            axes.axvline(1, color=GREY, lw=1)
            axes.set_xscale("log")
            names = board.drop_duplicates(["table", "target"])
            parts = zip(shorten_names(names["table"], 16), shorten_names(names["target"], 14), strict=True)
            axes.set_yticks(range(len(tasks)), [f"{table}: {target}" for table, target in parts])
            axes.set(xlabel=f"error / error of {tables.reference}", ylim=(len(tasks) - 0.5, -0.5))
            if models:
                legend_above(axes, axes.containers, shorten_names(models, 18))
        return plot

    def _ranks_plot(self) -> Plot:
        """A plot of the models' mean ranks, with bars as long as Nemenyi's critical difference."""
        ranks = self.across.mean_ranks.sort_values(kind="stable")
        difference = self.across.critical_difference
        plot = Plot(
            "ranks figure",
            f"Mean ranks over {self.across.tables} tables (Friedman's p = {self.across.p:.2g}). Each bar is as long as "
            f"Nemenyi's critical difference, {format_value(difference)}: models whose bars do not overlap differ "
            "clearly.",
            ranks.rename_axis("model").reset_index(name="mean rank"),
            printed=True,
        )
        with draw_plot(plot, 1.0 + 0.3 * len(ranks)) as axes:
            places = np.arange(len(ranks))
            colours = np.where(ranks - ranks.iloc[0] > difference, ORANGE, BLUE)
            axes.hlines(places, ranks - difference / 2, ranks + difference / 2, colors=list(colours))
            axes.scatter(ranks, places, c=colours)
            plot.name_points(ranks, places)
            axes.set_yticks(places, shorten_names(ranks.index, 24))
            axes.set(xlabel="mean rank (1 is best)", ylim=(len(ranks) - 0.5, -0.5), xticks=places + 1)
        return plot

    def page(self, notes: list[str]) -> Page:
        """The HTML report, with a section for each table of results, such as the scores and the ranks."""
        sections = []
        for name, table in self.tables.by_name.items():
            figures = [self.figures[name]] if name in self.figures else []
            shown = PageTable(table.cells, name, latex=table.latex(name))
            sections.append(Section(table.heading, [table.caption, shown, *table.notes, *figures]))
        paper = (
            "The run's folder paper/ has each table as CSV and LaTeX, and each figure as PDF. all.tex shows them "
            "together, and tables.md has the tables in Markdown."
        )
        sections.append(Section("For a paper", [paper]))
        return Page(f"A comparison of {join_names(self.tables.models)}", self.answer(), sections, notes)

    def write_paper(self, folder: Path) -> None:
        """Write the files for a paper: tables as CSV, LaTeX and Markdown, figures as PDF, and ``all.tex``."""
        tables = self.tables.by_name
        for name, table in tables.items():
            write_table(table.cells, folder / f"{name}.csv")
        texts = {f"{name}.tex": table.latex(name) for name, table in tables.items()}
        texts["all.tex"] = latex_document(tables, {name: plot.caption for name, plot in self.figures.items()})
        texts["tables.md"] = "\n".join(table.markdown() for table in tables.values())
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
        for name, plot in self.figures.items():
            (folder / f"{name}.pdf").write_bytes(plot.pdf)


@dataclass(frozen=True, eq=False)
class PaperTable:
    """A formatted table for a paper, with its caption and notes. Its first ``labels`` columns name its rows."""

    heading: str
    caption: str
    cells: pd.DataFrame
    labels: int
    bold: Collection[tuple[int, int]] = ()  # (row, column)
    notes: Sequence[str] = ()

    def latex(self, label: str) -> str:
        """The table as a LaTeX ``table`` environment, which ``\\ref{tab:LABEL}`` can refer to."""
        header, *rows = (" & ".join(row) + r" \\" for row in self._escaped_rows(latex_text, r"\textbf{%s}"))
        columns = "l" * self.labels + "r" * (self.cells.shape[1] - self.labels)
        notes = "".join(
            rf"\par\smallskip{{\footnotesize\raggedright {latex_text(note)}\par}}" for note in self.notes
        )
        return _TABLE % (latex_text(self.caption), label, columns, header, "\n".join(rows), notes)

    def markdown(self) -> str:
        """The table as a Markdown section, with its heading, caption and notes."""
        header, *rows = (
            "| " + " | ".join(row) + " |" for row in self._escaped_rows(_markdown_text, "**%s**")
        )
        table = "\n".join([header, "|---" * self.cells.shape[1] + "|", *rows])
        parts = [f"## {self.heading}", _markdown_text(self.caption), table, *map(_markdown_text, self.notes)]
        return "\n\n".join(parts) + "\n"

    def _escaped_rows(self, escaped: Callable[[str], str], bold: str) -> list[list[str]]:
        """The header and the rows as escaped text. ``bold`` is the format for bold cells, such as ``**%s**``."""
        rows = [list(map(escaped, row)) for row in [self.cells.columns, *self.cells.to_numpy()]]
        for row, column in self.bold:
            rows[row + 1][column] = bold % rows[row + 1][column]
        return rows


@dataclass(eq=False)
class SuiteTables:
    """Builds the formatted tables of results for a suite (a benchmark over several tables and seeds).

    Args:
        board: The table of ``leaderboard.csv``.
        ranks: The table of ``ranks.csv``.
        models: The models' names, in the user's order.
        reference: The model that the ratios refer to, if any.
        seeds: The number of seeds.
    """

    board: pd.DataFrame
    ranks: pd.DataFrame
    models: Sequence[str]
    reference: str | None
    seeds: int

    @cached_property
    def by_name(self) -> dict[str, PaperTable]:
        """The formatted tables by name, without those that would be empty."""
        tables = {"scores": self._scores()}
        if self.board["ratio"].notna().any() and len(self.models) > 1:
            tables["ratios"] = self._ratios()
        if self.board["published"].notna().any():
            tables["published"] = self._published()
        return tables | {"ranks": self._ranks(), "inputs": self._inputs()}

    @property
    def _daggers(self) -> pd.Series:
        """For each row of the leaderboard, " †" if its network is underfitted, or else an empty text."""
        return is_underfitted(self.board).map({True: " †", False: ""})

    @property
    def _dagger_note(self) -> list[str]:
        """The footnote that explains †, if any network is underfitted."""
        return [f"† Underfitted. {UNDERFITTED}"] if is_underfitted(self.board).any() else []

    def _scores(self) -> PaperTable:
        """The table of each model's held-out score for each target."""
        cells, bold = self._cells_by_model(
            self.board, self.board.apply(_format_score, axis=1) + self._daggers
        )
        over = f": mean ± SD over {self.seeds} seeds" if self.seeds > 1 else ", with one seed"
        caption = f"Held-out RMSE, or accuracy in %{over}."
        return PaperTable("Scores", caption, cells, 2, bold, self._dagger_note)

    def _ratios(self) -> PaperTable:
        """The table of each model's error divided by the reference model's, with marks for clear differences."""
        text = (
            self.board["ratio"].map(_format_ratio)
            + self.board["vs_reference"].map(_MARKS).fillna("")
            + self._daggers
        )
        cells, bold = self._cells_by_model(self.board, text)
        caption = (
            f"Each model's RMSE, or share of wrong classes, divided by that of {self.reference}. ▼ is clearly better "
            f"and ▲ clearly worse, by a paired test on the held-out groups (q ≤ {SIGNIFICANCE_LEVEL})."
        )
        return PaperTable(
            f"Against {self.reference}",
            caption,
            self._with_geometric_mean(cells, "ratio"),
            2,
            bold,
            self._dagger_note,
        )

    def _published(self) -> PaperTable:
        """The table of the models' scores beside published ones. A score that reaches the published one is bold."""
        rows = self.board[self.board["published"].notna()]
        tasks = rows.drop_duplicates(["table", "target"])
        citations = list(rows["citation"].unique())
        figures = [
            f"{100 * task['published']:g}%" if task["metric"] == "accuracy" else f"{task['published']:g}"
            for _, task in tasks.iterrows()
        ]
        text = (
            rows.apply(_format_score, axis=1, with_sd=False)
            + " ("
            + rows["ratio_to_published"].map(_format_ratio)
            + ")"
        )
        cells, _ = self._cells_by_model(rows, text)
        cited = [
            f"{figure} [{citations.index(source) + 1}]"
            for figure, source in zip(figures, tasks["citation"], strict=True)
        ]
        cells.insert(2, "published", cited, allow_duplicates=True)
        reached = self._pivot(rows, rows["ratio_to_published"]).to_numpy() <= 1
        # Three columns stand before the models': the table, the target and the published score.
        bold = [(row, column + 3) for row, column in np.argwhere(reached)]
        caption = "Scores beside published ones, with the ratio of the errors in brackets. Above 1 is worse."
        notes = [f"[{number}] {citation}" for number, citation in enumerate(citations, 1)]
        return PaperTable(
            "Against published figures",
            caption,
            self._with_geometric_mean(cells, "ratio_to_published"),
            2,
            bold,
            notes,
        )

    def _ranks(self) -> PaperTable:
        """The table of each model's mean rank, mean error ratio and test against the reference model."""
        columns = {
            "mean rank": self.ranks["mean_rank"].map(_format_ratio),
            f"RMSE over {self.reference}'s": self.ranks["ratio"].map(_format_ratio),
            f"q against {self.reference}": self.ranks["q_vs_reference"]
            .map(format_value)
            .replace("undefined", _NONE),
        }
        cells = pd.DataFrame(
            {"model": self.ranks["model"]} | {k: v for k, v in columns.items() if (v != _NONE).any()}
        )
        caption = (
            "All tables have the same weight in the mean rank. The RMSE ratio is a geometric mean. With several "
            "tables, q is the p value of Wilcoxon's signed-rank test, adjusted for the number of models."
        )
        return PaperTable("Ranks", caption, cells, 1)

    def _inputs(self) -> PaperTable:
        """The table of the preprocessing that each model used for each target, as codes that a note explains."""
        # Remove the numbers of folds, such as " (3 of 5)", and keep the names.
        used = self.board["inputs"].str.replace(r" \(\d+ of \d+\)", "", regex=True).str.split("; ")
        codes = {name: f"T{number}" for number, name in enumerate(used.explode().unique(), 1)}
        cells, _ = self._cells_by_model(
            self.board, used.map(lambda names: ", ".join(codes[name] for name in names))
        )
        caption = "The preprocessing that each model used. The one that most of its folds chose comes first."
        key = "; ".join(f"{code}: {name}" for name, code in codes.items())
        return PaperTable("Inputs", caption, cells, len(cells.columns), notes=[f"{key}."])

    def _pivot(self, rows: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
        """Arrange one value per leaderboard row as a table: a row for each target, and a column for each model."""
        tasks = pd.MultiIndex.from_frame(rows[["table", "target"]].drop_duplicates())
        wide = rows.assign(value=values).pivot(index=["table", "target"], columns="model", values="value")
        return wide.reindex(index=tasks, columns=self.models)

    def _cells_by_model(
        self, rows: pd.DataFrame, text: pd.Series
    ) -> tuple[pd.DataFrame, list[tuple[int, int]]]:
        """Arrange one text per leaderboard row as a table with a column for each model.

        Returns the table, and the (row, column) of the cell with the least error in each row.
        """
        errors = self._pivot(rows, rows["error"])
        best = errors.eq(errors.min(axis=1), axis=0).to_numpy() & (len(self.models) > 1)
        cells = self._pivot(rows, text).astype(object).fillna(_NONE).reset_index(allow_duplicates=True)
        return cells.rename_axis(columns=None), [(row, column + 2) for row, column in np.argwhere(best)]

    def _with_geometric_mean(self, cells: pd.DataFrame, column: str) -> pd.DataFrame:
        """Add a last row to ``cells``, in place, with each model's geometric mean ratio. Returns ``cells``.

        The means are read from the column ``column`` of ``self.ranks``. A table with only one row is left as it is.
        """
        means = self.ranks.set_index("model")[column].reindex(self.models)
        if len(cells) > 1 and means.notna().any():
            blanks = [""] * (len(cells.columns) - len(means) - 2)
            cells.loc[len(cells)] = [
                "Geometric mean",
                "of numeric targets",
                *blanks,
                *means.map(_format_ratio),
            ]
        return cells


def latex_document(tables: Iterable[str], captions: Mapping[str, str]) -> str:
    """A LaTeX document that includes the named tables, and then the figures that ``captions`` names."""
    parts = [rf"\input{{{name}.tex}}" for name in tables]
    return _DOCUMENT % "\n".join(
        parts + [_FIGURE % (name, latex_text(text)) for name, text in captions.items()]
    )


def latex_text(text: str) -> str:
    r"""Escape text for LaTeX, so that it prints as written.

    >>> print(latex_text("δ¹³C_leaf (%)"))
    $\delta$$^{1}$$^{3}$C\_leaf (\%)
    """
    return "".join(
        _LATEX.get(letter, letter) for letter in unicodedata.normalize("NFC", " ".join(text.split()))
    )


def _markdown_text(text: str) -> str:
    """Escape text for one cell or paragraph of Markdown."""
    return re.sub(r"[\\`*|<$&~]|(?<=\])\(|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _format_ratio(value: float) -> str:
    """A ratio with two decimals, or a dash for NaN."""
    return _NONE if np.isnan(value) else f"{value:.2f}"


def _format_score(row: pd.Series, with_sd: bool = True) -> str:
    """A leaderboard row's score as text, with ± its SD. An RMSE has three digits, and an accuracy is in %."""
    scale, unit = (100, "%") if row["metric"] == "accuracy" else (1, "")
    score = scale * row["score"]
    sd = scale * row["sd"]
    decimals = 1 if unit else max(0, 2 - int(np.floor(np.log10(score or 1))))
    spread = f" ± {sd:.{decimals}f}" if with_sd and not np.isnan(sd) else ""
    return f"{score:.{decimals}f}{spread}{unit}"
