"""The result of ``blup``, and its files."""

from pathlib import Path
from typing import TYPE_CHECKING

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.formats.tables import write_table

if TYPE_CHECKING:
    from hsinet.report.page import Page

_TABLES = (
    "components", "variances", "blups", "individuals", "sites", "site_agreement", "concordance", "tissue_contrasts",
    "band_heritability",
)  # fmt: skip


class BlupResult(TrialAnalysis):
    """What ``blup`` returns. Each of its tables is the file of the same name in the run folder."""

    def write_tables(self, folder: Path) -> None:
        for name in _TABLES:
            if len(table := getattr(self, name)):
                write_table(table, folder / f"{name}.csv")

    def page(self) -> "Page":
        from hsinet.report.trials.blup import blup_page

        return blup_page(self)

    def __repr__(self) -> str:
        return self.components.to_string(index=False)

    def _repr_html_(self) -> str:
        return self.page().frame()
