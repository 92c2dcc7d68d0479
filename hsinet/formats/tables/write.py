"""Write a table as CSV, TSV, Parquet or Excel. The file appears complete or not at all."""

import csv
import gzip
import io
import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from hsinet.errors import InputError
from hsinet.formats.atomic import atomic_write

_FORMULA = r"'*\s*[=+\-@]"
_NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"


def escape_formulas(texts: pd.Series) -> pd.Series:
    """Put an apostrophe before each text that a spreadsheet would run as a formula, such as ``=1+1``."""
    # A quick test: no formula starts with a letter or a digit.
    if texts.str.slice(0, 1).dropna().drop_duplicates().str.fullmatch(r"\w?").all():
        return texts
    return texts.mask(texts.str.match(_FORMULA) & ~texts.str.fullmatch(_NUMBER), "'" + texts)


def unescape_formulas(texts: pd.Series) -> pd.Series:
    """Remove the apostrophes that :func:`escape_formulas` put before texts that look like spreadsheet formulas."""
    if not texts.str.startswith("'").any():
        return texts
    return texts.mask(texts.str.match("'" + _FORMULA), texts.str.slice(1))


SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".parquet", ".xlsx")
_CELLS_AT_ONCE = 500_000  # that one thread formats at a time
_EXCEL_MAX_ROWS = 1_048_575  # below the header
_EXCEL_MAX_COLUMNS = 16_384


def check_suffix(path: Path | str) -> str:
    """Return the suffix of an output table, or refuse a format that ``write_table`` cannot write.

    Call this before long work, so that a wrong name is reported early.
    """
    for suffix in SUFFIXES:
        if Path(path).name.lower().endswith(suffix):
            return suffix
    raise InputError(
        f"{path} should end in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}, which sets the format. "
        "Choose another name."
    )


def write_table(frame: pd.DataFrame, path: Path | str) -> None:
    """Write ``frame`` without its index, in the format that the suffix names. Floats keep every digit.

    Args:
        frame: The table.
        path: The file, which appears complete or not at all.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = Path(folder, "lab.csv")
        ...     write_table(pd.DataFrame({"lignin": [27.5]}), file)
        ...     pd.read_csv(file)["lignin"].tolist()
        [27.5]
    """
    suffix = check_suffix(path)
    if suffix == ".xlsx" and (len(frame) > _EXCEL_MAX_ROWS or frame.shape[1] > _EXCEL_MAX_COLUMNS):
        raise InputError(
            f"{len(frame):,} × {frame.shape[1]:,} cells do not fit a sheet of {Path(path).name}. Choose a name that "
            "ends in .csv instead."
        )
    table = _to_arrow(frame, escape=suffix not in (".parquet", ".xlsx"))
    with atomic_write(path) as temporary:
        if suffix == ".parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(table, temporary, use_dictionary=False)
        elif suffix == ".xlsx":
            _write_workbook(table, temporary)
        else:
            with temporary.open("wb") as file:
                _write_text(table, file, "," if ".csv" in suffix else "\t", suffix.endswith(".gz"))


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """Return a DataFrame as the bytes that :func:`write_table` would write to a ``.csv`` file."""
    file = io.BytesIO()
    _write_text(_to_arrow(frame, escape=True), file, ",", compress=False)
    return file.getvalue()


def _to_arrow(frame: pd.DataFrame, escape: bool) -> pa.Table:
    """Convert a DataFrame to an Arrow table. ``escape`` escapes texts that a spreadsheet would run as formulas."""
    headers = pd.Series(list(map(str, frame.columns)), dtype=str)
    floats = np.flatnonzero([kind == np.float64 for kind in frame.dtypes.tolist()])
    block = np.ascontiguousarray(frame.iloc[:, floats].to_numpy(dtype=float).T)
    arrays = {int(i): pa.array(values, from_pandas=True) for i, values in zip(floats, block, strict=True)}
    for i in set(range(len(headers))) - set(arrays):
        column = frame.iloc[:, i].infer_objects()
        if not pd.api.types.is_numeric_dtype(column):
            column = escape_formulas(column.astype(str)) if escape else column.astype(str)
        arrays[i] = pa.array(column, from_pandas=True)
    return pa.table(
        [arrays[i] for i in range(len(headers))],
        names=(escape_formulas(headers) if escape else headers).tolist(),
    )


def _write_text(table: pa.Table, file: BinaryIO, separator: str, compress: bool) -> None:
    """Write an Arrow table to ``file`` as delimited text, using several threads. ``compress`` adds gzip."""

    def encode_block(text: bytes) -> bytes:
        """Compress a block of text if ``compress`` is true. Blocks of gzip can be concatenated into one file."""
        return gzip.compress(text, compresslevel=1, mtime=0) if compress else text

    def render(start: int) -> bytes:
        """Format the block of rows from ``start`` as text. Cells are quoted only if the block needs it."""
        sink = io.BytesIO()
        try:
            write(table.slice(start, rows), sink, "none")
        except pa.ArrowInvalid:  # some text needs quotes
            sink = io.BytesIO()
            write(table.slice(start, rows), sink, "needed")
        return encode_block(sink.getvalue())

    def write(part: pa.Table, sink: io.BytesIO, quoting: str) -> None:
        """Write the rows ``part`` to ``sink`` without a header, in Arrow's quoting style ``quoting``."""
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=quoting)
        pyarrow.csv.write_csv(part, sink, options)

    rows = max(1, _CELLS_AT_ONCE // max(1, table.num_columns))
    header = io.StringIO()
    csv.writer(header, delimiter=separator).writerow(table.column_names)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        file.write(encode_block(header.getvalue().removesuffix("\r\n").encode() + b"\n"))
        file.writelines(threads.map(render, range(0, len(table), rows)))


class _AllDigits(float):
    """A float that is written in full.

    XlsxWriter formats numbers to 16 digits, one short of what a float needs.
    """

    def __format__(self, _: str) -> str:
        return repr(float(self))


def _write_workbook(table: pa.Table, path: Path) -> None:
    """Write an Arrow table as an ``.xlsx`` file with one sheet and a frozen header row."""
    import xlsxwriter

    options = {"constant_memory": True, "nan_inf_to_errors": True}
    # The workbook is built in memory, because after a failed write XlsxWriter leaves its archive open, which prints
    # a warning when it is garbage-collected.
    packed = io.BytesIO()
    book = xlsxwriter.Workbook(packed, options)
    try:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        body = zip(*(column.to_pylist() for column in table.columns), strict=True)
        for i, row in enumerate([table.column_names, *body]):
            for j, cell in enumerate(row):
                if isinstance(cell, str):
                    sheet.write_string(i, j, cell)
                elif cell is not None:
                    sheet.write(i, j, _AllDigits(cell) if isinstance(cell, float) else cell)
        book.close()
    except xlsxwriter.exceptions.FileCreateError as error:  # no room for its temporary files
        traceback.clear_frames(error.args[0].__traceback__)  # releases the unfinished archive
        raise error.args[0] from None
    path.write_bytes(packed.getbuffer())
