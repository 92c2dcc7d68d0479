"""Which of a table's other columns may sort its samples into batches, such as dates, sites, blocks or labs."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import to_labels
from hsinet.formats.tables.numbers import NO_NAME, mostly_numbers

_DATES = "date|datetime|timestamp|time|day|doy|das|dap|datum|fecha|jour|日期"
_DESIGN = (
    f"{_DATES}|week|month|year|yr|season|timepoint|harvest|cut|flight|campaign|session|site|location|loc|field|farm"
    "|env|environment|trial|experiment|study|block|blk|bloc|bloque|bloco|rep|replicate|row|col|column|range|bench"
    "|tray|plate|batch|lot|run|lab|laboratory|operator|instrument|device|spectrometer|scanner|treatment|trt"
    "|jahr|monat|standort|año|ano|mes|sitio|année|mois|年份|月份|地点|区组|批次"
)
_TRAITS = (
    "heading|flowering|anthesis|silking|maturity|budburst|budset|emergence|senescence|to|per"
    "|grade|class|category|quality|score|rating|rank|status|severity|count|colou?r"
)
_PIXEL_PLACES = ("pixel_line", "pixel_sample")  # which extract writes with pixels=
_FILLER = r"id|no|nr|num|number|code|name|\d+"
_TIME_OF_DAY = r"(?<=\d)[ T]\d{1,2}:\d\d.*"


@dataclass(frozen=True, eq=False)
class DesignColumn:
    """A column whose values repeat, and which is not known to be a trait."""

    name: str
    levels: np.ndarray  # (rows,) codes; empty cells make one level
    by_name: bool  # its header or its dates say that it belongs to the design


def design_columns(table: Table, targets: Collection[str]) -> list[DesignColumn]:
    """The columns that are named like a part of the design, hold dates or words, or number batches of like size."""
    facts = {name: cells for name, cells in plain_columns(table).items() if name not in _PIXEL_PLACES}
    numbers = {name: _numbers(cells) for name, cells in facts.items() if mostly_numbers(cells)}
    found = {name: _design_column(name, cells, numbers.get(name)) for name, cells in facts.items()}
    measured = [values for name, values in numbers.items() if not found[name] and np.nansum(values % 1) > 0]
    return [
        column
        for column in filter(None, found.values())
        if column.name not in targets
        and (column.by_name or not any(cut_from(column.levels, values) for values in measured))
    ]


def plain_columns(table: Table) -> dict[str, pd.Series]:
    """The columns beside the bands, but for those of lists or records, which a Parquet file may have."""
    return {
        name: table.facts[name]
        for name in table.facts
        if table.facts[name].dtype != object or table.facts[name].map(pd.api.types.is_hashable).all()
    }


def cut_from(levels: np.ndarray, values: np.ndarray) -> bool:
    """Whether the levels are adjoining ranges of these values, as grades are. Batches overlap, or lie apart.

    >>> cut_from(np.array([0, 0, 1, 1]), np.array([1.0, 2.0, 2.1, 4.0]))
    True
    """
    ranges = pd.Series(values).groupby(levels).agg(["min", "max"]).dropna().sort_values(["min", "max"])
    low, high = ranges.to_numpy().T
    gaps = low[1:] - high[:-1]
    return len(ranges) > 1 and bool((gaps >= 0).all() and gaps.mean() < 0.4 * (high - low).mean())


def _numbers(cells: pd.Series) -> np.ndarray:
    """NaN for any cell that is no number: a column that is not a target may hold anything."""
    if not pd.api.types.is_numeric_dtype(cells):
        cells = pd.to_numeric(cells.astype(str).str.replace(",", "."), errors="coerce")
    values = cells.to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def _design_column(name: str, cells: pd.Series, numbers: np.ndarray | None) -> DesignColumn | None:
    spaced = re.sub(r"[(\[].*?[)\]]|(?<=[a-z])(?=[A-Z0-9])", " ", name).casefold()
    words = [word for word in re.findall(r"[^\W_]+", spaced) if not re.fullmatch(_FILLER, word)] or [""]
    if any(re.fullmatch(_TRAITS, word) for word in words):
        return None
    head = words[0] if "of" in words else words[-1]  # "date of scan", "scan date"
    by_name = bool(re.fullmatch(f"(?:{_DESIGN})s?(?:{_FILLER})?|.*date", head))
    if numbers is None:
        labels = pd.Series(to_labels(cells, NO_NAME, lambda _: None)).str.replace(
            _TIME_OF_DAY, "", regex=True
        )
        by_name |= labels.dropna().str.fullmatch(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{2,4}").mean() > 0.5
    else:
        labels = pd.Series(numbers)
        if (
            re.fullmatch(f"{_DATES}|.*date", head) and labels.min() > 1
        ):  # a spreadsheet's days and their hours
            labels = labels // (86_400 if 1e9 < labels.min() < 1e10 else 1)
        sizes, whole = labels.value_counts(), not (labels % 1 > 0).any()
        by_name |= whole and labels.dropna().between(19_900_101, 20_991_231).all()
        # Other numbers are as a rule traits. A score has rare marks, where batches are of like size.
        like_sizes = sizes.min() >= max(3, 0.6 * sizes.max())
        if not (by_name and whole) and not (like_sizes and (by_name or whole)):
            return None
    levels, distinct = pd.factorize(labels, use_na_sentinel=False)
    return DesignColumn(name, levels, bool(by_name)) if 1 < len(distinct) <= len(levels) / 2 else None
