"""The result of ``blup``, and its files."""

from pathlib import Path
from typing import TYPE_CHECKING

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.formats.tables import write_table

if TYPE_CHECKING:
    from hsinet.report.page import Page


class BlupResult(TrialAnalysis):
    """What ``blup`` returns. Each of its tables is the file of the same name in the run folder."""

    def write_tables(self, folder: Path) -> None:
        for name in ("components", "blups", "concordance", "tissue_contrasts", "band_heritability"):
            if len(table := getattr(self, name)):
                write_table(table, folder / f"{name}.csv")

    def page(self) -> "Page":
        from hsinet.report.blup import blup_page

        checks = self.concordance, self.tissue_contrasts, self.band_heritability
        return blup_page(self.components, self.blups, *checks, self.notes)

    def __repr__(self) -> str:
        return self.components.to_string(index=False)

    def _repr_html_(self) -> str:
        return self.page().frame()
