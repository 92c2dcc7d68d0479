"""Read Excel and OpenDocument workbooks, through calamine."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from hsinet.errors import InputError, first_few, suggest_choice
from hsinet.formats.numbers import is_number
from hsinet.formats.tables import limits
from hsinet.formats.tables.labels import as_text, header_key
from hsinet.formats.tables.layout import NoDataError, table_from_rows
from hsinet.formats.tables.numbers import Origin
from hsinet.formats.tables.table import Table

WORKBOOK_SIGNATURES = (
    b"PK\x03\x04",
    b"\xd0\xcf\x11\xe0",
)  # the first bytes of a zip (.xlsx, .ods) and of an .xls file
_TOTAL_FORMULA = re.compile(
    rb'<c r="([A-Z]+)([0-9]+)"[^>]*><f[^>]*>(?:SUBTOTAL\([0-9]+, ?|AVERAGE\(|SUM\()\$?\1\$?[0-9]+:\$?\1\$?[0-9]+\)<'
)


def read_sheet(path: Path, name: str | None) -> Table:
    """Read one sheet of a workbook as a Table.

    It is the sheet ``name``, or else the only sheet with spectra, or else the only one with a column of numbers.
    If several sheets qualify, the workbook is refused.
    """
    tables = read_sheets(path, name)
    found = {name: table for name, table in tables.items() if len(table.bands)}
    found = found or {name: table for name, table in tables.items() if _holds_data(table)} or tables
    if len(found) > 1:
        raise InputError(
            f"{path} has data on the sheets {first_few(found)}. Choose one, as in --sheet {next(iter(found))!r}."
        )
    ((chosen, table),) = found.items()
    others = [name for name in tables if name != chosen]
    if others:
        table.notes.append(
            f"The other sheets ({first_few(others)}) are not part of this table. To read one instead, use --sheet."
        )
    return table


def read_sheets(path: Path, name: str | None = None) -> dict[str, Table]:
    """Read the sheet ``name``, or by default every visible sheet that holds a table. Returns the tables by title."""
    tables = {}
    for title, rows, totals in _iter_sheets(path, name):
        with suppress(NoDataError):
            origin = Origin(f"{path} (sheet {title!r})", "row", np.arange(len(rows)) + 1)
            table = table_from_rows(rows, origin)
            is_total = np.isin(table.origin.places, totals) & (table.origin.unit == "row")
            # Rows with a formula for a total or a mean are left out, unless most rows have one.
            tables[title] = table.without_totals(is_total) if is_total.mean() <= 0.5 else table
    if not tables:
        on_sheet = f" on the sheet {name!r}" if name else ""
        raise InputError(
            f"{path} has no rows of data below a header{on_sheet}. Check that it is the right file."
        )
    return tables


def largest_sheet_as_text(path: Path) -> bytes:
    """Return the visible sheet with the most cells, as tab-separated UTF-8 text."""
    sheets = (rows for _, rows, _ in _iter_sheets(path, None))
    rows = max(sheets, key=lambda rows: sum(map(len, rows)), default=[])
    return "".join("\t".join(map(as_text, row)) + "\n" for row in rows).encode()


def _iter_sheets(path: Path, name: str | None) -> Iterator[tuple[str, list[list], list[int]]]:
    """For each sheet to be read, yield its title, its cells, and which rows have a formula for a total or a mean.

    The sheet ``name`` is read, or every visible sheet if ``name`` is None. A damaged or oversized file is refused.
    """
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with ExitStack() as files:
            archive = files.enter_context(zipfile.ZipFile(path)) if zipfile.is_zipfile(path) else None
            if archive:
                limits.check_workbook(path, archive)
            book = files.enter_context(CalamineWorkbook.from_filelike(files.enter_context(path.open("rb"))))
            sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            if name is None:
                titles = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
            else:
                titles = [sheet.name for sheet in sheets if sheet.name == name]
                titles = titles or [
                    sheet.name for sheet in sheets if header_key(sheet.name) == header_key(name)
                ]
                if not titles:
                    raise InputError(
                        f"{path} has no sheet {name!r}. {suggest_choice(name, book.sheet_names)}"
                    )
            for title in titles:
                yield (
                    title,
                    _read_sheet_cells(path, book, title),
                    _total_formula_rows(path, archive, title) if archive else [],
                )
    except (
        CalamineError,
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        ElementTree.ParseError,
    ) as error:
        if path.suffix.lower() == ".zip":
            raise InputError(f"{path} is a zip archive. Unpack it, and name the table inside.") from None
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it again, without a password."
        ) from None


def _read_sheet_cells(path: Path, book: Any, title: str) -> list[list]:
    """Return a sheet's cells as a list of rows. Vertically merged cells all get the value, except in ``.ods`` files."""
    reads_merged_cells = path.suffix.lower() != ".ods"
    sheet = book.get_sheet_by_name(title, load_merged_cells=reads_merged_cells)
    if sheet.end:  # the size of an .xls sheet is known only after it is loaded
        limits.check_sheet(path, sheet.end[0] + 1, sheet.end[1] + 1)
    rows: list[list] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in (reads_merged_cells and sheet.merged_cell_ranges) or ():
        if left == right and top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows


def _total_formula_rows(path: Path, archive: zipfile.ZipFile, title: str) -> list[int]:
    """Return the numbers of an ``.xlsx`` sheet's rows in which a formula sums or averages the cells of its column."""
    names = set(archive.namelist())
    if not {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"} <= names:
        return []
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).findall(".//{*}sheet")
    links = {
        value
        for sheet in sheets
        if sheet.get("name") == title
        for key, value in sheet.items()
        if key.endswith("}id")
    }
    rows = []
    for link in ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels")):
        name = "xl/" + link.get("Target", "").removeprefix("/").removeprefix("xl/")
        if link.get("Id") in links and name in names:
            with archive.open(name) as part:
                for xml in limits.iter_row_chunks(path, part):
                    rows += [int(row) for _, row in _TOTAL_FORMULA.findall(xml)] if b"</f>" in xml else []
    return rows


def _holds_data(table: Table) -> bool:
    """Whether a sheet looks like data, and not like notes: it has several columns, and numbers in one of them."""
    numbers = (sum(map(is_number, cells.dropna().head(100))) for _, cells in table.facts.items())
    # Over a tenth of a column's first 100 cells, and at least two, must be numbers.
    return table.facts.shape[1] > 1 and any(count > max(1, min(len(table), 100) // 10) for count in numbers)
