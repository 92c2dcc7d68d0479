"""What the lab calls each row, for lists that send someone back to a sample."""

import re

import numpy as np
import pandas as pd

from hsinet.calibration.design_columns import plain_columns
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import as_text
from hsinet.formats.tables.numbers import mostly_numbers

_NUMBERING = re.compile(
    r"(?:sample|scan|tree|plant|plot|tag|lab)s?[ _.]*(?:id|no|nr|number|name|code|#)?\.?|.*[ _.]id",
    re.IGNORECASE,
)


def lab_names(table: Table) -> np.ndarray:
    """(rows,) each row's id, or else its cell in a column that names every row, or else its number."""
    names = pd.Series(table.ids, range(len(table)), object)
    for header, cells in plain_columns(table).items() if table.ids is None else ():
        if cells.nunique() == len(table) and (_NUMBERING.fullmatch(header) or not mostly_numbers(cells)):
            return cells.map(as_text).to_numpy(object)
    unnamed = names.isna().to_numpy()
    return names.fillna(pd.Series(table.rows[unnamed].astype(str), np.flatnonzero(unnamed))).to_numpy()
