"""The rows of a regular text table, parsed by Arrow on all cores."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from hsinet.formats.tables import limits
from hsinet.formats.tables.headers import Columns
from hsinet.formats.tables.numbers import MISSING
from hsinet.formats.tables.origin import Origin

_SLAB_BYTES = 2**25  # parsed at a time: Arrow takes several times as much beside the result
_GAPS = sorted({*MISSING, *map(str.upper, MISSING), "NaN"})


def count_lines(data: bytes, start: int = 0) -> int:
    codes, end = np.frombuffer(data, np.uint8), ord("\n" if b"\n" in data else "\r")
    ends = sum(np.count_nonzero(codes[i : i + 2**18] == end) for i in range(start, len(data), 2**18))
    return int(ends) + (data[-1] not in b"\r\n")


def parse_rows(
    data: bytes, start: int, separator: str, columns: Columns, origin: Origin
) -> tuple[list[pd.Series], np.ndarray, np.ndarray] | None:
    """Facts, spectra and line offsets of the filled rows from byte ``start`` on; None if any is irregular."""
    if data.find(b'"', start) >= 0 and data.find(f'{separator} "'.encode(), start) >= 0:
        return None  # Arrow would keep quotation marks that follow a space
    names = list(map(str, range(len(columns.facts) + len(columns.spectrum))))
    bands = [names[i] for i in columns.spectrum.tolist()]
    limits.check_shape(origin.source, lines := count_lines(data, start), len(names))
    options = (
        pyarrow.csv.ReadOptions(column_names=names, block_size=max(2**21, 2048 * len(names))),
        pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.large_string()) | dict.fromkeys(bands, pa.float64()),
            null_values=_GAPS,
            decimal_point=origin.decimal or ".",
            check_utf8=False,
        ),
    )
    spectra, texts, row = np.empty((lines, len(bands))), [], 0
    while start < len(data):
        end = data.find(b"\n", start + _SLAB_BYTES) + 1 or len(data)
        try:
            slab = pyarrow.csv.read_csv(pa.py_buffer(data)[start:end], *options)
        except pa.ArrowInvalid:
            return None
        cut_in_a_cell = (
            end < len(data) and data.find(b'"', start, end) >= 0 and data.count(b'"', start, end) % 2
        )
        if cut_in_a_cell or row + len(slab) > lines:
            return None
        _fill(spectra[row:], slab.select(bands))
        texts.append(slab.select(list(map(int, columns.facts))))
        start, row = end, row + len(slab)
        del slab
    if row != lines:  # a cell holds a line break, or a quotation mark is open
        return None
    facts = [column.to_pandas().str.lstrip(" ") for column in pa.concat_tables(texts).columns]
    if len(texts) > 1:
        texts.clear()
        pa.default_memory_pool().release_unused()
    filled = ~np.asarray(np.isnan(spectra[:, :1]).all(axis=1))
    for cells in facts:
        if not filled.all():
            filled |= (cells.str.strip() != "").to_numpy()
    if not filled.all():
        filled[~filled] = ~np.isnan(spectra[~filled]).all(axis=1)
        facts, spectra = [cells[filled] for cells in facts], spectra[filled]
    return [cells.mask(cells == "") for cells in facts], spectra, np.flatnonzero(filled)


def _fill(spectra: np.ndarray, bands: pa.Table) -> None:
    row = 0
    for batch in bands.to_batches() if bands.num_columns else ():
        spectra[row : row + len(batch)] = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
        row += len(batch)
