"""The terms of a trial's model as the user names them, and their columns as codes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.data.copies import crossed
from hsinet.data.samples import shared_by_id
from hsinet.errors import InputError, one_of
from hsinet.formats.numbers import CODES, MISSING
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import to_labels
from hsinet.formats.tables.read import Source

MOST_TERMS = 20
_REPEATABLE = ("block", "fixed", "covariate", "random", "ignore")
_UNKNOWN_PARENTS = MISSING | {
    *(str(code) for code in CODES if code < 0),
    "*", "-1", "unknown", "unk", "none", "missing", "op", "o.p.", "open",
    "open pollinated", "open-pollinated", "wind", "polymix", "pmx", "polycross", "mix", "mixed",
    "pollen mix", "bulk", "unknown father", "unknown sire",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Terms:
    """The columns and files that make a trial's model. Design columns are factors, and ``a:b`` is an interaction."""

    group: str  # families, clones or lines; with ``sire``, the dams
    block: tuple[str, ...] = ()  # fixed; each is nested in the site and in those before it
    site: str | None = None  # fixed, with a random group×site
    fixed: tuple[str, ...] = ()
    covariate: tuple[str, ...] = ()
    random: tuple[str, ...] = ()
    population: str | None = None  # random; it counts in a family's rank, and not in h²
    subject: str | None = None  # the individual that is measured repeatedly; random
    sire: str | None = None
    pedigree: Source | None = None
    markers: Source | None = None
    kinship: Source | None = None
    numbering: str | None = None  # shared, if tree 7 is also the relative 7; or separate
    ignore: tuple[str, ...] = ()  # columns that look like part of the design, and stay out
    plots: bool = True  # whether to fit group×block
    encoding: str | None = None  # of the files of relatives

    def __post_init__(self) -> None:
        one_of("plots", self.plots, (True, False))
        for source in self.sources:
            if not isinstance(source, Source):
                raise InputError(
                    f"{self.relatives_from} is a path or a DataFrame, not {type(source).__name__}. For an array, use "
                    "pd.DataFrame(values, index=names)."
                )
        if len(self.sources) > 1 or (self.sire and self.sources and self.pedigree is None):
            raise InputError(
                "Relatives come from --markers, from --kinship, or from --sire and --pedigree. Give one or the other."
            )
        if self.numbering is not None:
            one_of("--numbering", self.numbering, ("shared", "separate"))
            if not self.related:
                raise InputError("--numbering has no effect without relatives. Leave it out.")
        if len(self.block + self.fixed + self.covariate + self.random) > MOST_TERMS:
            raise InputError(
                f"A model has at most {MOST_TERMS} of --block, --fixed, --covariate and --random."
            )

    @classmethod
    def of(cls, group: str, block: str | Sequence[str] | None = None, **others: Any) -> "Terms":
        """From a command's arguments, where a repeatable one is a name, a list or None.

        >>> Terms.of("family", "rep", random=["rep:row"]).block
        ('rep',)
        """
        others["block"] = block
        for flag in _REPEATABLE:
            given = others.get(flag)
            others[flag] = (given,) if isinstance(given, str) else tuple(() if given is None else given)
        return cls(group, **others)

    @property
    def related(self) -> bool:
        return bool(self.sire or self.sources)

    @property
    def relatives_from(self) -> str:
        """Where relationships come from: ``markers``, ``kinship``, or else the ``pedigree``."""
        if self.markers is not None:
            return "markers"
        return "pedigree" if self.kinship is None else "kinship"

    @property
    def places(self) -> tuple[str, ...]:
        """The site and the blocks, from the widest down."""
        return (self.site, *self.block) if self.site else self.block

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.pedigree, self.markers, self.kinship) if source is not None]

    @property
    def flags(self) -> dict[str, Any]:
        """The flags that were given, for a run's record."""
        flags: dict[str, Any] = {"block": None}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Path | pd.DataFrame):
                value = str(value) if isinstance(value, Path) else "a DataFrame"
            if isinstance(value, tuple):
                value = value[0] if len(value) == 1 else list(value)
            if value and field.name not in ("plots", "encoding"):
                flags[field.name] = value
        return flags


def coded(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes (−1 for None) into the names, which are sorted as people count: F2 before F10."""

    def order(name: str) -> tuple[list[str], str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)], name

    names = np.array(sorted(pd.unique(labels[pd.notna(labels)]), key=order), dtype=object)
    return pd.Index(names).get_indexer(labels), names


def nests(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether each value of ``inner`` goes with one value of ``outer``."""
    return bool(crossed(inner, outer).max(initial=0) == crossed(inner).max(initial=0))


def headers(table: Table, factor: str) -> list[str]:
    """The columns of ``a`` or ``a:b``."""
    parts = [factor] if table.find(factor) else factor.split(":")
    return [table.column(part) for part in parts]


def group_labels(table: Table, group: str) -> np.ndarray:
    """Each row's group, or None. With ``population:family`` a family's name need only be unique in its population."""
    parts = [table.groups(name) for name in headers(table, group)]
    return parts[0] if len(parts) == 1 else _joined(parts)


def parent_names(table: Table, column: str, ids: np.ndarray | None) -> np.ndarray:
    """(rows,) parents, None where unknown or open-pollinated. That includes 0, unless it is a founder's id."""
    names = to_labels(
        table.cells(column), _UNKNOWN_PARENTS, lambda twins: table.note(f"In {column!r}, {twins}.")
    )
    zero = pd.Series(names, dtype=str).str.fullmatch(r"0+(\.0)?").to_numpy()
    founder = ids is not None and (ids == "0").any() and pd.isna(names[ids == "0"]).all()
    if zero.any() and not founder:
        table.note(f"In {column!r}, 0 stands for an unknown parent ({zero.sum():,} rows).")
        names[zero] = None
    return names


def has_columns(table: Table, factor: str) -> bool:
    """Whether ``table`` has the columns of ``a`` or ``a:b``."""
    return bool(table.find(factor) or all(map(table.find, factor.split(":"))))


@dataclass(frozen=True)
class Factors:
    """The design's columns, row by row. Factors are text, or None where unknown, and go by their real headers."""

    group: str
    columns: dict[str, np.ndarray]  # the group's too, and an interaction's under its name, ``a:b``
    named: dict[str, list[str]]  # by flag; ``place`` is the finest block within its site
    used: frozenset[str]  # every header that has a role

    @classmethod
    def of(cls, table: Table, terms: Terms) -> "Factors":
        used = set(parts := headers(table, terms.group))
        group = ":".join(parts)
        columns = {group: shared_by_id(table, group_labels(table, terms.group))}

        def read(flag: str, parts: list[str]) -> str:
            used.update(parts)
            if (name := ":".join(parts)) not in columns:
                if len(parts) > 1:
                    columns[name] = _joined([columns[read(flag, [part])] for part in parts])
                elif flag == "sire":
                    columns[name] = parent_names(table, name, table.ids)
                else:
                    reader = {"covariate": table.numbers, "population": table.groups}
                    columns[name] = reader.get(flag, table.labels)(name)
                    if flag in ("site", "block", "population"):
                        columns[name] = shared_by_id(table, columns[name])
            return name

        named: dict[str, list[str]] = {}
        for flag in ("covariate", "sire", "population", "site", "block", "fixed", "random", "subject"):
            named[flag] = []
            given = getattr(terms, flag) or ()
            given = [given] if isinstance(given, str) else given
            single = flag in ("covariate", "sire")
            for parts in ([table.column(name)] if single else headers(table, name) for name in given):
                refuse_two_roles([*dict.fromkeys(parts), *named["covariate"]])
                named[flag].append(read(flag, parts))
        roles = [name for names in named.values() for name in names]
        # Beside relatives, --random GROUP takes up what the groups differ by that is not additive.
        roles += [] if terms.related and group in named["random"] else [group]
        refuse_two_roles(roles)
        places = [part for name in terms.places for part in headers(table, name)]
        named["place"] = [read("block", list(dict.fromkeys(places)))] if places else []
        return cls(group, columns, named, frozenset(used))

    def __getitem__(self, rows: np.ndarray) -> "Factors":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Factors(self.group, columns, self.named, self.used)

    def only(self, flag: str) -> np.ndarray | None:
        """The column of a flag that is given at most once."""
        return self.columns[self.named[flag][0]] if self.named[flag] else None

    def of_flags(self, *flags: str) -> dict[str, np.ndarray]:
        return {name: self.columns[name] for flag in flags for name in self.named[flag]}


def refuse_two_roles(named: list[str]) -> None:
    """Refuse a header that stands twice among those that the flags name."""
    if twice := [name for name in named if named.count(name) > 1]:
        raise InputError(f"{twice[0]!r} is named for two roles. Give each flag a column of its own.")


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """``C1:R2`` from ``C1`` and ``R2``; None if either is."""
    codes = crossed(*parts)
    combinations = zip(*(part[np.unique(codes, return_index=True)[1]] for part in parts), strict=True)
    names = [None if pd.isna(list(values)).any() else ":".join(values) for values in combinations]
    return np.array(names, dtype=object)[codes]
