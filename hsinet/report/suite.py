"""A suite's answer, figures and page, and the folder of files for a paper."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from hsinet.evaluation.comparison import LEVEL, AcrossTables
from hsinet.formats.tables import write_table
from hsinet.report.page import Page, Section, cell, listed
from hsinet.report.plot import BLUE, GREY, ORANGE, Plot, drawing
from hsinet.report.suite_tables import SuiteTables, latex_document

_MARKERS = "osD^vP<X>"
_MOST_NAMED = 8


@dataclass(eq=False)
class SuiteReport:
    """All that is shown of a suite."""

    tables: SuiteTables
    across: AcrossTables

    def answer(self) -> list[str]:
        return [*self._standing(), *self._against_reference(), *self._against_published()]

    def _standing(self) -> list[str]:
        ranks, across = self.across.mean_ranks.sort_values(kind="stable"), self.across
        if len(ranks) < 2:
            return []
        first = listed(list(ranks.index[ranks == ranks.iloc[0]]))
        if across.tables == 1:
            return [f"The least error over the targets: {first}."]
        lead = f"Over {across.tables} tables, the best mean rank is {ranks.iloc[0]:.2f}: {first}."
        if across.p > LEVEL:
            return [f"{lead} The ranks are within noise of each other (Friedman's p = {across.p:.2g})."]
        behind = list(ranks.index[ranks - ranks.iloc[0] > across.critical_difference])
        return [
            f"{lead} The models differ (Friedman's p = {across.p:.2g}). Clearly behind: {listed(behind) or 'none'}."
        ]

    def _against_reference(self) -> list[str]:
        board, reference = self.tables.board, self.tables.reference
        return [
            f"{model} is clearly better than {reference} on {(rows == 'better').sum()} and clearly worse on "
            f"{(rows == 'worse').sum()} of {len(rows)} target{'s' * (len(rows) > 1)}."
            for model, rows in board[board["vs_reference"] != ""].groupby("model", sort=False)["vs_reference"]
        ]

    def _against_published(self) -> list[str]:
        board = self.tables.board.dropna(subset="ratio_to_published")
        if not len(best := board.groupby(["table", "target"], sort=False)["ratio_to_published"].min()):
            return []
        if not (behind := [" ".join(task) for task in best.index[best > 1]]):
            return ["Each published figure is reached by at least one model."]
        names = listed(behind) if len(behind) <= _MOST_NAMED else f"{len(behind)} of {len(best)} targets"
        return [f"Every model is behind the published figure on {names}."]

    @cached_property
    def figures(self) -> dict[str, Plot]:
        """By the name of the table that each shows."""
        figures = {"ratios": self._ratios()} if "ratios" in self.tables.by_name else {}
        return figures | ({"ranks": self._ranks()} if np.isfinite(self.across.critical_difference) else {})

    def _ratios(self) -> Plot:
        from matplotlib.ticker import LogLocator, NullFormatter

        tables = self.tables
        board = tables.board[(tables.board["ratio"] > 0) & (tables.board["model"] != tables.reference)]
        tasks, models = board.groupby(["table", "target"], sort=False), list(board["model"].unique())
        bars = ", with one SD over the seeds" if tables.seeds > 1 else ""
        plot = Plot(
            f"Each model's error over that of {tables.reference}{bars}. Left of the line is better.",
            wide=True,
            printed=True,
        )
        with drawing(plot, 1.6 + len(tasks) * (0.2 + 0.05 * len(models))) as axes:
            for number, model in enumerate(models):
                rows = board[board["model"] == model]
                places = tasks.ngroup()[rows.index] + 0.7 * ((number + 0.5) / len(models) - 0.5)
                spread = (rows["sd"] * rows["ratio"] / rows["error"]).fillna(0)
                axes.errorbar(
                    rows["ratio"], places, xerr=spread, fmt=_MARKERS[number % len(_MARKERS)], ms=4, lw=1
                )
            for row in range(0, len(tasks), 2):
                axes.axhspan(row - 0.5, row + 0.5, color=GREY, alpha=0.1, lw=0)
            axes.axvline(1, color=GREY, lw=1)
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            steps = (1, 2, 5) if high > 6 * low else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 7, 8, 9)
            axes.xaxis.set(
                major_locator=LogLocator(subs=steps), major_formatter="{x:g}", minor_formatter=NullFormatter()
            )
            names = board.drop_duplicates(["table", "target"])
            axes.set_yticks(range(len(tasks)), names["table"].str[:22] + ": " + names["target"].str[:18])
            axes.set(xlabel=f"error over that of {tables.reference}", ylim=(len(tasks) - 0.5, -0.5))
            if models:
                axes.legend(axes.containers, models, loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
        return plot

    def _ranks(self) -> Plot:
        ranks, difference = self.across.mean_ranks.sort_values(kind="stable"), self.across.critical_difference
        plot = Plot(
            f"Mean ranks over {self.across.tables} tables (Friedman's p = {self.across.p:.2g}). Each bar is as long as "
            f"Nemenyi's critical difference, {cell(difference)}: models whose bars do not overlap differ clearly.",
            printed=True,
        )
        with drawing(plot, 1.0 + 0.3 * len(ranks)) as axes:
            places, colours = (
                np.arange(len(ranks)),
                np.where(ranks - ranks.iloc[0] > difference, ORANGE, BLUE),
            )
            axes.hlines(places, ranks - difference / 2, ranks + difference / 2, colors=list(colours))
            axes.scatter(ranks, places, c=colours)
            axes.set_yticks(places, [name[:24] for name in ranks.index])
            axes.set(xlabel="mean rank (1 is best)", ylim=(len(ranks) - 0.5, -0.5), xticks=places + 1)
        return plot

    def page(self, notes: list[str]) -> Page:
        sections = [
            Section(
                table.heading,
                [table.caption, table.cells, *table.notes]
                + ([self.figures[name]] if name in self.figures else []),
            )
            for name, table in self.tables.by_name.items()
        ]
        return Page(f"A comparison of {listed(self.tables.models)}", self.answer(), sections, notes)

    def write_paper(self, folder: Path) -> None:
        """Each table as CSV and LaTeX, each figure as PDF, and all tables in one document and in Markdown."""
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
