"""From named columns to a Table: the steps that every kind of file shares."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hsinet.formats.tables import limits
from hsinet.formats.tables.families import summary_rows
from hsinet.formats.tables.headers import Columns, sort_columns
from hsinet.formats.tables.labels import as_text
from hsinet.formats.tables.numbers import to_numbers
from hsinet.formats.tables.origin import Origin
from hsinet.formats.tables.table import Table


def from_frame(frame: pd.DataFrame, origin: Origin, unit: str = "") -> Table:
    """``unit`` is that of the band headers, where something else in the file states it."""
    limits.check_shape(origin.source, *frame.shape)
    headers = [as_text(header) for header in frame.columns.tolist()]
    columns = sort_columns(headers, origin.source, unit, numbered=True)
    block = frame.iloc[:, _as_slice(columns.spectrum)]
    if all(pd.api.types.is_numeric_dtype(kind) for kind in set(block.dtypes.tolist())):
        spectra = np.array(block.to_numpy(dtype=float), order="C")
    else:
        count = block.shape[1]

        def where(cell: int) -> str:
            return f"{origin.where(cell // count)}: band {headers[columns.spectrum[cell % count]]}"

        cells = pd.Series(block.to_numpy(dtype=object).ravel()).infer_objects()
        spectra = to_numbers(cells, origin, where).reshape(block.shape)
    return assemble(headers, columns, [frame.iloc[:, i] for i in columns.facts], spectra, origin)


def assemble(
    headers: Sequence[str], columns: Columns, facts: Sequence[pd.Series], spectra: np.ndarray, origin: Origin
) -> Table:
    """Name the facts, and drop the columns that hold nothing and the rows that sum up others."""
    limits.check(
        origin.source, max(map(len, headers), default=0), limits.HEADER_LETTERS, "letters in a header"
    )
    named: dict[str, pd.Series] = {}
    disputes = {}
    for position, cells in zip(columns.facts, facts, strict=True):
        name = headers[position] or f"column {position + 1}"
        cells = cells.reset_index(drop=True).infer_objects()
        if name in named and not named[name].equals(cells):
            cause = f"{origin.source} has two different columns named {name!r}. Rename one."
            disputes[name] = np.full(len(cells), cause, dtype=object)
        elif headers[position] or cells.notna().any():
            named[name] = cells
    rows = np.arange(len(spectra))
    frame = pd.DataFrame(named, index=pd.RangeIndex(len(rows)), copy=False)
    table = Table(frame, spectra, columns.bands, rows, origin, list(columns.notes), disputes=disputes)
    return table.without_totals(summary_rows(frame, spectra))


def _as_slice(positions: np.ndarray) -> slice | np.ndarray:
    """A slice costs pandas no copy."""
    adjacent = len(positions) and (np.diff(positions) == 1).all()
    return slice(positions[0], positions[-1] + 1) if adjacent else positions
