"""Excel and OpenDocument workbooks, through calamine."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from hsinet.errors import InputError, some, suggest
from hsinet.formats.numbers import is_number
from hsinet.formats.tables import limits
from hsinet.formats.tables.labels import as_text, header_key
from hsinet.formats.tables.layout import NoDataError, from_rows
from hsinet.formats.tables.numbers import Origin
from hsinet.formats.tables.table import Table

MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_TOTAL_FORMULA = re.compile(
    rb'<c r="([A-Z]+)([0-9]+)"[^>]*><f[^>]*>(?:SUBTOTAL\([0-9]+, ?|AVERAGE\(|SUM\()\$?\1\$?[0-9]+:\$?\1\$?[0-9]+\)<'
)


def read_sheet(path: Path, name: str | None) -> Table:
    """The named sheet, or else the only one with spectra, or else the only one with a column of numbers."""
    tables = read_sheets(path, name)
    found = {name: table for name, table in tables.items() if len(table.bands)}
    found = found or {name: table for name, table in tables.items() if _holds_data(table)} or tables
    if len(found) > 1:
        raise InputError(f"{path} has data on the sheets {some(found)}. Choose one with --sheet.")
    ((chosen, table),) = found.items()
    if others := [name for name in tables if name != chosen]:
        table.notes.append(f"The other sheets ({some(others)}) are not part of this table.")
    return table


def read_sheets(path: Path, name: str | None = None) -> dict[str, Table]:
    """The named sheet, or every visible one that holds a table."""
    tables = {}
    for title, rows, totals in _sheets(path, name):
        with suppress(NoDataError):
            origin = Origin(f"{path} (sheet {title!r})", "row", np.arange(len(rows)) + 1)
            table = from_rows(rows, origin)
            summing = np.isin(table.origin.places, totals) & (table.origin.unit == "row")
            tables[title] = table.without_totals(summing) if summing.mean() <= 0.5 else table
    if not tables:
        raise InputError(
            f"{path} has no rows of data below a header{f' on the sheet {name!r}' if name else ''}."
        )
    return tables


def largest_sheet_as_text(path: Path) -> bytes:
    """The cells of the visible sheet that has the most, as tab-separated UTF-8."""
    sheets = (rows for _, rows, _ in _sheets(path, None))
    rows = max(sheets, key=lambda rows: sum(map(len, rows)), default=[])
    return "".join("\t".join(map(as_text, row)) + "\n" for row in rows).encode()


def _sheets(path: Path, name: str | None) -> Iterator[tuple[str, list[list], list[int]]]:
    """Each sheet's title, its cells, and the numbers of the rows with a total's formula."""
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
                    raise InputError(f"{path} has no sheet {name!r}. {suggest(name, book.sheet_names)}")
            for title in titles:
                yield title, _cells(path, book, title), _totals(path, archive, title) if archive else []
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


def _cells(path: Path, book: Any, title: str) -> list[list]:
    """Cells merged down a column each get the value that the user sees there. calamine cannot tell in ODS."""
    merged = path.suffix.lower() != ".ods"
    sheet = book.get_sheet_by_name(title, load_merged_cells=merged)
    if sheet.end:  # the binary formats show their size only now
        limits.check_sheet(path, sheet.end[0] + 1, sheet.end[1] + 1)
    rows: list[list] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in (merged and sheet.merged_cell_ranges) or ():
        if left == right and top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows


def _totals(path: Path, archive: zipfile.ZipFile, title: str) -> list[int]:
    """The rows of an ``.xlsx`` sheet in which a formula sums up other rows of its own column."""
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
                for xml in limits.whole_rows(path, part):
                    rows += [int(row) for _, row in _TOTAL_FORMULA.findall(xml)] if b"</f>" in xml else []
    return rows


def _holds_data(table: Table) -> bool:
    numbers = (sum(map(is_number, cells.dropna().head(100))) for _, cells in table.facts.items())
    return table.facts.shape[1] > 1 and any(count > max(1, min(len(table), 100) // 10) for count in numbers)
