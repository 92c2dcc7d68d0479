"""``hsinet inspect``: summarise a table's spectra before there is a model. It needs no torch, so it starts quickly."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from hsinet.data.columns import has_decimals
from hsinet.data.names import lab_names
from hsinet.errors import InputError, first_few
from hsinet.evaluation.inspection import UNLIKE, SpectraSummary, summarise_spectra
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.formats.text import natural_key
from hsinet.report.inspect import Grouping, group_table, inspection_answer, inspection_page
from hsinet.report.page import HasPage, Page
from hsinet.runs.call import repeatable
from hsinet.runs.folder import RunFolder, run_folder

_MAX_GROUPS = 10_000  # each group has a mean and an SD for every band, so their number is limited
_MAX_LEVELS = 12  # a column of measurements with more distinct values is cut at its quartiles


@dataclass(repr=False)
class Inspection(HasPage):
    """The result of :func:`hsinet.inspect`. Its tables are ``scores``, ``outliers``, ``spectra`` and ``loadings``."""

    table: Table
    grouping: Grouping
    overviews: list[SpectraSummary]  # one for each tissue
    folder: Path | None = None

    def __repr__(self) -> str:
        return "\n".join([*self.answer(), "", self.summary().to_string(index=False)])

    @property
    def notes(self) -> list[str]:
        """Messages about how the table was read, such as which bands were left out."""
        return self.table.notes

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row per scan: its PCA scores, its ``distance`` from the other scans, and whether it is ``odd``.

        The distance is the larger of T² and Q, each divided by its limit. An odd scan has a data error or is an
        outlier.
        """
        columns: dict[str, np.ndarray] = {}
        for overview in self.overviews:
            prefix = f"{overview.tissue}_" if len(self.overviews) > 1 else ""
            columns |= {f"{prefix}pc{number}": scores for number, scores in enumerate(overview.scores.T, 1)}
            columns[f"{prefix}distance"] = overview.distances[2]
        return self._samples.assign(**columns, odd=np.any([overview.odd for overview in self.overviews], 0))

    @cached_property
    def outliers(self) -> pd.DataFrame:
        """The odd scans, each with a ``reason``: first those with a data error, then the outliers, farthest first."""
        frames = []
        for overview in self.overviews:
            rows = np.flatnonzero(overview.odd)
            reasons = pd.array([overview.faults.get(row, UNLIKE) for row in rows.tolist()], "str")
            distances = dict(zip(("t2", "q", "distance"), overview.distances[:, rows], strict=True))
            frames.append(
                self._samples.iloc[rows].assign(tissue=overview.tissue, reason=reasons, **distances)
            )
        odd = pd.concat(frames).sort_values("distance", ascending=False, na_position="first", kind="stable")
        return self._drop_single_tissue(odd.reset_index(drop=True))

    @cached_property
    def spectra(self) -> pd.DataFrame:
        """A row per group and band: the ``mean`` and ``sd`` of the group's ``scans``.

        Faulty scans and outliers are left out.
        """
        frames = []
        for overview in self.overviews:
            bands = len(overview.bands)
            columns = {
                "group": self.grouping.names.repeat(bands),
                "tissue": overview.tissue,
                "wavelength": np.tile(overview.bands.wavelengths, len(overview.counts)),
                "scans": overview.counts.repeat(bands),
                "mean": overview.means.ravel(),
                "sd": overview.sds.ravel(),
            }
            frames.append(pd.DataFrame(columns))
        return self._drop_single_tissue(pd.concat(frames, ignore_index=True))

    @cached_property
    def loadings(self) -> pd.DataFrame:
        """The PCA loadings: a row per component and band, with the component's ``share`` of the variance."""
        frames = []
        for overview in self.overviews:
            bands, count = overview.loadings.shape
            columns = {
                "tissue": overview.tissue,
                "component": np.arange(1, count + 1).repeat(bands),
                "share": overview.shares.repeat(bands),
                "wavelength": np.tile(overview.bands.wavelengths, count),
                "loading": overview.loadings.T.ravel(),
            }
            frames.append(pd.DataFrame(columns))
        return self._drop_single_tissue(pd.concat(frames, ignore_index=True))

    def answer(self) -> list[str]:
        """Return the report's conclusions as paragraphs: whether the spectra are usable, and which scans to check."""
        return self._answer

    def summary(self) -> pd.DataFrame:
        """Return the number of scans, and of odd scans (faulty, or outliers), in each of the first 12 groups."""
        return group_table(self.overviews, self.grouping).head(_MAX_LEVELS)

    def page(self) -> Page:
        """Build the page that ``report.html`` shows."""
        return inspection_page(
            self.overviews, self.grouping, self._samples, self.outliers, self.answer(), self.notes
        )

    def write(self, folder: RunFolder) -> None:
        """Write the four tables and the report into the run folder."""
        folder.write_tables(
            {name: getattr(self, name) for name in ("scores", "outliers", "spectra", "loadings")}
        )
        self.page().write(folder.path / "report.html")

    @cached_property
    def _answer(self) -> list[str]:
        return inspection_answer(self.overviews, self.grouping, self._samples, self.outliers)

    @cached_property
    def _samples(self) -> pd.DataFrame:
        """The ``id``, ``row`` and ``group`` that identify each scan in the output tables."""
        groups = pd.array(self.grouping.names, "str").take(self.grouping.codes)
        return pd.DataFrame(
            {"id": pd.array(lab_names(self.table), "str"), "row": self.table.rows, "group": groups}
        )

    def _drop_single_tissue(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return an output table without its ``tissue`` column if the spectra have only one tissue."""
        return frame if len(self.overviews) > 1 else frame.drop(columns="tissue")


@repeatable
def inspect(
    table: Source,
    by: str | None = None,
    *,
    id: str | None = None,
    join: Source | Sequence[Source] | None = None,
    sheet: str | None = None,
    where: Conditions | None = None,
    encoding: str | None = None,
    out: Path | str | None = None,
    overwrite: bool = False,
) -> Inspection:
    """Summarise a table's spectra by group and by principal components, and list the faulty and outlying scans.

    Args:
        table: A file or a DataFrame with a row per scan and a column per band. It needs no lab values.
        by: The column whose groups are compared, such as the variety or the day of scanning.
        id, join, sheet, where, encoding: How the table is read, as for :func:`hsinet.train`.
        out: The run folder to write. With None, nothing is written.
        overwrite: Whether a finished run at ``out`` may be replaced.

    Returns:
        The inspection. ``.outliers`` lists the scans to check, ``.spectra`` has each group's mean spectrum, and
            ``.scores`` and ``.loadings`` have the PCA.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=30, tissues=()).table
        >>> table.iloc[7, 6:] = 0
        >>> inspect(table, by="family").outliers[["row", "reason"]].to_numpy().tolist()
        [[7, 'it has 0 in every band']]
    """
    given = TableInput(table, id, join, sheet, where, encoding)
    with run_folder(out, overwrite) as folder:
        scans = given.read(copy=False)
        if not len(scans.bands):
            scans.require_spectra()
        # Number the samples. Rows with the same id are scans of one sample, and a row without an id is its own sample.
        samples = np.arange(len(scans))
        if scans.ids is not None:
            codes = pd.factorize(scans.ids)[0]
            samples = np.where(codes < 0, len(scans) + samples, codes)
        grouping = _group_rows(scans, by)
        overviews = [
            summarise_spectra(tissue, scans.bands[part], scans.spectra[:, part], samples, grouping.codes)
            for tissue, part in scans.bands.tissues.items()
        ]
        overviews = [overview for overview in overviews if overview.scanned.any()]
        if not overviews:
            raise InputError(f"{scans.source}: no row has a spectrum.")
        for overview in overviews:
            if overview.dropped_bands:
                scans.note(
                    f"These bands are left out, as many scans lack them: {first_few(overview.dropped_bands)}."
                )
        inspection = Inspection(scans, grouping, overviews, Path(out) if out else None)
        if folder:
            inspection.write(folder)
            folder.record("inspect", {}, {"by": by} | given.flags, given.sources)
    return inspection


def _group_rows(table: Table, by: str | None) -> Grouping:
    """Group a table's rows by the column ``by``, with the groups in natural order and empty cells last.

    A column of measurements is cut at its quartiles. Without a column, all rows form one group.
    """
    if by is None:
        return Grouping(None, np.array(["all"], object), np.zeros(len(table), int))
    header = table.column(by)
    cells = table.cells(header)
    if table.is_numeric(header) and has_decimals(cells) and cells.nunique() > _MAX_LEVELS:
        quarters, limits = pd.qcut(table.numbers(header), 4, duplicates="drop", retbins=True, labels=False)
        codes = np.nan_to_num(quarters, nan=-1).astype(int)
        # Two digits of the narrowest quarter's width tell all the limits apart.
        decimals = max(0, 1 - int(np.floor(np.log10(np.diff(limits).min(initial=10)))))
        names = [f"{low:.{decimals}f} to {high:.{decimals}f}" for low, high in pairwise(limits)]
    else:
        codes, found = pd.factorize(table.labels(header))
        if len(found) > _MAX_GROUPS:
            raise InputError(
                f"--by {by} gives {len(found):,} groups, and the limit is {_MAX_GROUPS:,}. Give --by a column "
                "with fewer values, such as the site or the date."
            )
        order = sorted(range(len(found)), key=lambda code: natural_key(found[code]))
        # Renumber the groups in that order. The code -1 of an empty cell stays -1.
        codes = np.append(np.argsort(order), -1)[codes].astype(int)
        names = found[order].tolist()
    if (codes < 0).any():
        codes = np.where(codes < 0, len(names), codes)
        names.append("(empty)")
    return Grouping(header, np.array(names, object), codes)
