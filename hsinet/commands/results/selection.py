"""The result of ``select``, and its files."""

from dataclasses import dataclass, replace

from hsinet.commands.results.blup import BlupResult
from hsinet.commands.results.run_folder import RunFolder
from hsinet.formats.stored.scan_method import ScanMethod
from hsinet.formats.tables import write_table
from hsinet.report.page import Page
from hsinet.report.trials.select import selection_page
from hsinet.report.trials.select_answer import answer
from hsinet.selection.findings import Findings
from hsinet.selection.model import SelectionModel

_TABLES = (
    "ranking", "family_ranking", "gain", "genetic_signal", "sources", "predictions", "folds", "fold_targets", "gates",
    "sensitivity", "cross_block", "ablation",
)  # fmt: skip


@dataclass(repr=False)
class Selection(Findings):
    """What ``select`` returns. Each of its tables is the file of the same name in the run folder."""

    lab: BlupResult
    scan_method: ScanMethod | None = None  # how the table was extracted

    @property
    def model(self) -> SelectionModel:
        return replace(super().model, scan_method=self.scan_method)

    def __repr__(self) -> str:
        return "\n\n".join(self.answer())

    def _repr_html_(self) -> str:
        return self.page().frame()

    def answer(self) -> list[str]:
        """Whom to keep, how sure that is and what it gains, in plain words."""
        return answer(self)

    def page(self) -> Page:
        return selection_page(self)

    def write(self, run: RunFolder) -> None:
        self.lab.write_tables(run.path)
        for name in _TABLES:
            if len(table := getattr(self, name)):
                write_table(table, run.path / f"{name}.csv")
        run.write_json("metrics.json", self.metrics)
        if self.study:
            self.model.saved().write(run.path / "model")
        self.page().write(run.path / "report.html")
