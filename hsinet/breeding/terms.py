"""The terms of a trial's model as the user names them, and their columns as codes."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.data.columns import Role, columns_with_role, header_words, is_ambiguous, positions_in
from hsinet.data.copies import crossed
from hsinet.data.samples import shared_by_id
from hsinet.errors import InputError, one_of
from hsinet.formats.numbers import CODES, MISSING
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import spelt
from hsinet.formats.tables.labels import to_labels
from hsinet.formats.tables.matching import name_codes
from hsinet.formats.tables.read import Source

MOST_TERMS = 20
_REPEATABLE = ("block", "fixed", "covariate", "random", "ignore", "parent")
_NUMBERS = ("covariate", "row", "column")  # the flags whose columns are read as numbers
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
    numbering: str | None = (
        None  # shared, if tree 7 is also the relative 7, or female 7 also male 7; or separate
    )
    ignore: tuple[str, ...] = ()  # columns that look like part of the design, and stay out
    plots: bool = True  # whether to fit group×block
    encoding: str | None = None  # of the files of relatives
    row: str | None = None  # positions in the field
    column: str | None = None
    rows_and_columns: bool = True  # whether a field comes with random rows and columns
    parent: tuple[str, ...] = ()  # the two parents, where the rows are plots of crosses
    from_sire: bool = False  # whether those were named as ``group`` and ``sire``
    check: tuple[str, ...] = ()  # COL=VALUE
    candidates: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        one_of("plots", self.plots, (True, False))
        one_of("rows_and_columns", self.rows_and_columns, (True, False))
        if len(self.parent) not in (0, 2) or len(set(self.parent)) == 1:
            raise InputError("Give --parent twice, with the columns of a cross's two parents.")
        if self.parent and self.sire:
            raise InputError(
                "--parent is for plots of crosses, and --sire for single trees. Give one or the other."
            )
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
            if not (self.related or self.parent):
                raise InputError("--numbering has no effect without relatives or --parent. Leave it out.")
        if len(self.block + self.fixed + self.covariate + self.random) > MOST_TERMS:
            raise InputError(
                f"A model has at most {MOST_TERMS} of --block, --fixed, --covariate and --random."
            )

    @classmethod
    def of(cls, group: str | None, block: str | Sequence[str] | None = None, **others: Any) -> "Terms":
        """From a command's arguments, where a repeatable one is a name, a list or None.

        >>> Terms.of("family", "rep", random=["rep:row"]).block
        ('rep',)
        """
        others["block"] = block
        for flag in _REPEATABLE:
            given = others.get(flag)
            others[flag] = (given,) if isinstance(given, str) else tuple(() if given is None else given)
        for flag in ("check", "candidates"):
            others[flag] = tuple(spelt(f"--{flag}", others.get(flag)))
        if group is None and not others["parent"]:
            raise InputError(
                "Name the families, clones or lines with --group, or both parents with --parent."
            )
        if group is None or group in others["parent"]:
            group = ":".join(others["parent"])
        return cls(group, **others)

    def as_crosses(self) -> "Terms":
        """The terms for rows that are plots of crosses between the ``group`` and the ``sire``."""
        parents = self.group, str(self.sire)
        return replace(self, group=":".join(parents), parent=parents, sire=None, from_sire=True)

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
            if value and field.name not in ("plots", "encoding", "rows_and_columns", "from_sire"):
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


def parents_of_rows(table: Table, terms: Terms) -> np.ndarray:
    """(rows, 2) the parents of each row's cross, None where unknown. A name is spelt alike in both columns."""
    columns = [table.column(name) for name in terms.parent]
    names = [parent_names(table, column, None) for column in columns]
    is_self = pd.Series(names[1], dtype=str).str.fullmatch("(?i)self(ed)?")
    if _are_numbered_separately(table, terms, *names):
        names = [
            np.where(pd.isna(own), own, f"{column} " + own.astype(str).astype(object))
            for column, own in zip(columns, names, strict=True)
        ]
    names[1] = np.where(is_self, names[0], names[1])
    codes = np.concatenate(name_codes(*names))
    first = np.unique(codes[codes >= 0], return_index=True)[1]
    spellings = np.append(np.concatenate(names)[codes >= 0][first], np.array(None))
    return spellings[codes].reshape(2, -1).T


def _are_numbered_separately(table: Table, terms: Terms, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether a number means one parent in the ``first`` column (rows,) of parents, and another in the ``second``.

    Lines and testers are often both numbered from 1. The sign of that is a cross 1 × 1, unless both columns hold the
    same numbers, as in a diallel with selfs.
    """
    if terms.sources:
        return False
    if terms.numbering:
        return terms.numbering == "separate"
    numbers = pd.DataFrame({"first": first, "second": second}).dropna().drop_duplicates()
    numbers = numbers.apply(pd.to_numeric, errors="coerce").dropna()
    selfs = numbers["first"][numbers["first"] == numbers["second"]]
    if not len(selfs):
        return False
    female, male = (f"{name} {selfs.iloc[0]:.0f}" for name in terms.parent)
    if names_testers(terms):
        table.note(
            f"{female!r} and {male!r} are taken for two parents. If they are one, add --numbering shared."
        )
        return True
    flags = shlex.join(word for name in terms.parent for word in ("--parent", name))
    separate = f"use {flags} --numbering separate"
    if set(numbers["first"]) == set(numbers["second"]):
        table.note(f"{female!r} and {male!r} are taken for one parent. If they are two, {separate}.")
        return False
    raise InputError(
        f"{table.source}: are {female!r} and {male!r} one parent? If so, use {flags} --numbering shared. If each "
        f"column has its own numbers, {separate}."
    )


def names_testers(terms: Terms) -> bool:
    """Whether a column of parents is called a tester."""
    return any("tester" in header_words(name) for name in terms.parent)


def pair_codes(parents: np.ndarray) -> np.ndarray:
    """(rows,) codes for the ``parents`` (rows, 2) in either order, so that reciprocal crosses have the same."""
    codes = pd.factorize(parents.ravel())[0].reshape(-1, 2)
    return crossed(codes.min(1), codes.max(1))


def groups_of_rows(table: Table, terms: Terms) -> np.ndarray:
    """Each row's group, or None. A cross that has no name is called by its parents, as it first appears."""
    if not terms.parent or terms.group != ":".join(terms.parent):
        return group_labels(table, terms.group)
    parents = parents_of_rows(table, terms)
    pair = pair_codes(parents)
    first = parents[np.unique(pair, return_index=True)[1]]
    names = [":".join(name or "?" for name in both) if any(both) else None for both in first]
    return np.array(names, dtype=object)[pair]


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
    # Covariates and positions, NaN where unknown. Positions that are not ``used`` were found by their headers.
    numbers: dict[str, np.ndarray]

    @classmethod
    def of(cls, table: Table, terms: Terms, traits: Sequence[str] = ()) -> "Factors":
        used = set(parts := headers(table, terms.group))
        group = ":".join(parts)
        columns = {group: shared_by_id(table, groups_of_rows(table, terms))}

        def read(flag: str, parts: list[str]) -> str:
            used.update(parts)
            if (name := ":".join(parts)) not in columns:
                if len(parts) > 1:
                    columns[name] = _joined([columns[read(flag, [part])] for part in parts])
                elif flag == "sire":
                    columns[name] = parent_names(table, name, table.ids)
                else:
                    columns[name] = table.groups(name) if flag == "population" else table.labels(name)
                    if flag in ("site", "block", "population"):
                        columns[name] = shared_by_id(table, columns[name])
            return name

        named = {"parent": [table.column(name) for name in terms.parent]}
        if terms.parent:
            columns |= zip(named["parent"], parents_of_rows(table, terms).T, strict=True)
            used.update(named["parent"])
        for flag in ("sire", "population", "site", "block", "fixed", "random", "subject"):
            named[flag] = []
            for name in _as_tuple(getattr(terms, flag)):
                parts = [table.column(name)] if flag == "sire" else headers(table, name)
                named[flag].append(read(flag, parts))
        roles = [name for names in named.values() for name in names]
        # Beside relatives, --random GROUP takes up what the groups differ by that is not additive.
        roles += [] if terms.related and group in named["random"] else [group]
        refuse_two_roles(roles)

        # A slope or a position may be that of a random factor, as of the rows of a field.
        named |= {flag: list(map(table.column, _as_tuple(getattr(terms, flag)))) for flag in _NUMBERS}
        refuse_two_roles([*named["covariate"], *(name for name in roles if name not in named["random"])])
        refuse_two_roles([*named["row"], *named["column"], group])
        numbers = {name: table.numbers(name) for name in named["covariate"]}
        numbers |= {name: _positions(table, flag, name) for flag in _NUMBERS[1:] for name in named[flag]}
        used.update(numbers)
        if not (terms.row or terms.column):
            taken = {*used, *traits, *(table.find(name) for name in terms.ignore)}
            for flag, (name, positions) in _guessed_positions(table, taken).items():
                named[flag] = [name]
                numbers[name] = positions
        places = [part for name in terms.places for part in headers(table, name)]
        named["place"] = [read("block", list(dict.fromkeys(places)))] if places else []
        return cls(group, columns, named, frozenset(used), numbers)

    def __getitem__(self, rows: np.ndarray) -> "Factors":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(
            self, columns=columns, numbers={name: values[rows] for name, values in self.numbers.items()}
        )

    def only(self, flag: str) -> np.ndarray | None:
        """The column of a flag that is given at most once."""
        return next(iter(self.of_flags(flag).values()), None)

    def of_flags(self, *flags: str) -> dict[str, np.ndarray]:
        return {
            name: (self.numbers if flag in _NUMBERS else self.columns)[name]
            for flag in flags
            for name in self.named[flag]
        }


def _as_tuple(given: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else given or ()


def _positions(table: Table, flag: str, name: str) -> np.ndarray:
    positions = table.numbers(name) if table.is_numeric(name) else positions_in(table.cells(name))
    if positions is None or np.isnan(positions).all():
        raise InputError(
            f"--{flag} {name} must hold positions in the field, such as 7, R7 or G. Number them in order."
        )
    return positions


def _guessed_positions(table: Table, taken: set[str | None]) -> dict[str, tuple[str, np.ndarray]]:
    """By flag, the header and the positions of the field's rows and of its columns. Nothing, unless both are there."""
    found = {}
    for flag, role in (("row", Role.ROW), ("column", Role.COLUMN)):
        names = sorted(columns_with_role(table, role), key=is_ambiguous)  # "row" before "kernel rows"
        positions = positions_in(table.facts[names[0]]) if names and names[0] not in taken else None
        if positions is None:
            return {}
        found[flag] = names[0], positions
    return found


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
