"""The terms of a trial's model as the user names them (:class:`Terms`), and their columns (:class:`Factors`)."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.data.columns import (
    Role,
    columns_with_role,
    header_words,
    is_ambiguous_header,
    parse_field_positions,
)
from hsinet.data.copies import combination_codes
from hsinet.data.samples import fill_labels_by_id
from hsinet.errors import InputError, check_choice
from hsinet.formats.numbers import CODES, MISSING
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import normalise_conditions
from hsinet.formats.tables.labels import to_labels
from hsinet.formats.tables.matching import name_codes
from hsinet.formats.tables.read import Source

MAX_TERMS = 20  # far more than any real design has
_REPEATABLE_FLAGS = ("block", "fixed", "covariate", "random", "ignore", "parent")
_NUMERIC_FLAGS = ("covariate", "row", "column")  # the flags whose columns are read as numbers
# What breeders write for an unknown parent, or for open pollination, in lower case.
_UNKNOWN_PARENTS = MISSING | {
    *(str(code) for code in CODES if code < 0),
    "*", "-1", "unknown", "unk", "none", "missing", "op", "o.p.", "open",
    "open pollinated", "open-pollinated", "wind", "polymix", "pmx", "polycross", "mix", "mixed",
    "pollen mix", "bulk", "unknown father", "unknown sire",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Terms:
    """The columns and files that the user named for a trial's mixed model. Most fields are the flag of the same name.

    Design columns are factors, and ``a:b`` is the interaction of two columns.
    """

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
    # "shared" if tree 7 is also the relative 7, or female 7 is also male 7; "separate" if not
    numbering: str | None = None
    ignore: tuple[str, ...] = ()  # columns that look like part of the design, and stay out
    plots: bool = True  # whether to fit group×block
    encoding: str | None = None  # of the files of relatives
    row: str | None = None  # positions in the field
    column: str | None = None
    rows_and_columns: bool = True  # whether a field comes with random rows and columns
    parent: tuple[str, ...] = ()  # the two parents, where the rows are plots of crosses
    from_sire: bool = False  # whether the two parents were named with --group and --sire
    check: tuple[str, ...] = ()  # conditions, as COL=VALUE, for the rows of check varieties
    candidates: tuple[str, ...] = ()  # conditions for the rows that may be selected

    def __post_init__(self) -> None:
        """Refuse flags that are invalid or that contradict each other."""
        check_choice("plots", self.plots, (True, False))
        check_choice("rows_and_columns", self.rows_and_columns, (True, False))
        if len(self.parent) not in (0, 2) or len(set(self.parent)) == 1:
            raise InputError(
                "Give --parent twice, with the two different columns that name a cross's parents. For example: "
                "--parent female --parent male."
            )
        if self.parent and self.sire:
            raise InputError(
                "--parent is for plots of crosses, and --sire for single trees. Give one or the other."
            )
        for source in self.sources:
            if not isinstance(source, Source):
                raise InputError(
                    f"{self.relatives_from} must be a path or a DataFrame, not {type(source).__name__}. For an array, "
                    "use pd.DataFrame(values, index=names)."
                )
        if len(self.sources) > 1 or (self.sire and self.sources and self.pedigree is None):
            raise InputError(
                "Several sources of relationships were given, and a model takes only one. Use --markers, or "
                "--kinship, or --pedigree (which may go with --sire)."
            )
        if self.numbering is not None:
            check_choice("--numbering", self.numbering, ("shared", "separate"))
            if not (self.related or self.parent):
                raise InputError(
                    "--numbering has an effect only with --sire, --parent, --pedigree, --markers or --kinship. "
                    "Leave it out."
                )
        if len(self.block + self.fixed + self.covariate + self.random) > MAX_TERMS:
            raise InputError(
                f"--block, --fixed, --covariate and --random name more than {MAX_TERMS} columns together, which is the "
                "limit. Name fewer."
            )

    @classmethod
    def from_flags(
        cls, group: str | None, block: str | Sequence[str] | None = None, **others: Any
    ) -> "Terms":
        """Build the terms from a command's arguments, where a repeatable flag may be a name, a list of names or None.

        >>> Terms.from_flags("family", "rep", random=["rep:row"]).block
        ('rep',)
        """
        others["block"] = block
        for flag in _REPEATABLE_FLAGS:
            given = others.get(flag)
            others[flag] = (given,) if isinstance(given, str) else tuple(() if given is None else given)
        for flag in ("check", "candidates"):
            others[flag] = tuple(normalise_conditions(f"--{flag}", others.get(flag)))
        if group is None and not others["parent"]:
            raise InputError(
                "Name the families, clones or lines with --group, or both parents with --parent. For example: "
                "--group family, or --parent female --parent male."
            )
        if group is None or group in others["parent"]:
            group = ":".join(others["parent"])
        return cls(group, **others)

    def as_crosses(self) -> "Terms":
        """A copy of the terms that treats the rows as plots of crosses, whose parents are ``group`` and ``sire``."""
        parents = self.group, str(self.sire)
        return replace(self, group=":".join(parents), parent=parents, sire=None, from_sire=True)

    @property
    def related(self) -> bool:
        """Whether the user gave relationships: a column of fathers, a pedigree, markers or a kinship matrix."""
        return bool(self.sire or self.sources)

    @property
    def relatives_from(self) -> str:
        """The name of the flag that gives the relationships: "markers", "kinship", or else "pedigree"."""
        if self.markers is not None:
            return "markers"
        return "pedigree" if self.kinship is None else "kinship"

    @property
    def places(self) -> tuple[str, ...]:
        """The columns of the site and of the blocks, from the largest unit to the smallest."""
        return (self.site, *self.block) if self.site else self.block

    @property
    def sources(self) -> list[Source]:
        """The pedigree, marker and kinship files or DataFrames that were given."""
        return [source for source in (self.pedigree, self.markers, self.kinship) if source is not None]

    @property
    def flags(self) -> dict[str, Any]:
        """The flags that the user gave, as plain values by name, to be saved with the run's results."""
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


def encode_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encode text ``labels`` as integers. Returns the codes (−1 for None) and the distinct names that they index.

    The names are in natural order: F2 comes before F10.
    """

    def natural_order(name: str) -> tuple[list[str], str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)], name

    names = np.array(sorted(pd.unique(labels[pd.notna(labels)]), key=natural_order), dtype=object)
    return pd.Index(names).get_indexer(labels), names


def is_nested_in(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether each level of the factor ``inner`` occurs with only one level of the factor ``outer``."""
    return bool(combination_codes(inner, outer).max(initial=0) == combination_codes(inner).max(initial=0))


def factor_headers(table: Table, factor: str) -> list[str]:
    """The table's headers for a factor that the user named: one for ``a``, and two for the interaction ``a:b``."""
    parts = [factor] if table.find(factor) else factor.split(":")
    return [table.column(part) for part in parts]


def group_labels(table: Table, group: str) -> np.ndarray:
    """The name of each row's group, or None, from the column ``group``.

    ``group`` may be an interaction, such as ``population:family``, where family names repeat between populations.
    """
    parts = [table.groups(name) for name in factor_headers(table, group)]
    return parts[0] if len(parts) == 1 else _join_labels(parts)


def parents_by_row(table: Table, terms: Terms) -> np.ndarray:
    """(rows, 2) the names of the two parents of each row's cross; None where unknown.

    A parent gets one spelling in both columns, and "self" as the second parent is replaced by the first.
    """
    columns = [table.column(name) for name in terms.parent]
    names = [parent_names(table, column, None) for column in columns]
    is_self = pd.Series(names[1], dtype=str).str.fullmatch("(?i)self(ed)?")
    if _are_numbered_separately(table, terms, *names):
        names = [
            np.where(pd.isna(parents), parents, f"{column} " + parents.astype(str).astype(object))
            for column, parents in zip(columns, names, strict=True)
        ]
    names[1] = np.where(is_self, names[0], names[1])
    return np.column_stack(unify_spellings(*names))


def unify_spellings(*columns: np.ndarray) -> list[np.ndarray]:
    """Copies of the ``columns`` of names, in which each name is spelt everywhere as where it first appears.

    Names are matched as ``--join`` matches ids, so ``007`` and ``7`` are one name. None stays None.
    """
    codes = name_codes(*columns)
    all_codes = np.concatenate(codes)
    first = np.unique(all_codes[all_codes >= 0], return_index=True)[1]
    spellings = np.append(np.concatenate(columns)[all_codes >= 0][first], np.array(None))
    return [spellings[column] for column in codes]


def _are_numbered_separately(table: Table, terms: Terms, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the two columns of parents each have their own numbering, so that female 1 and male 1 are two parents.

    Lines and testers are often both numbered from 1. A cross 1 × 1 is the sign of that, unless both columns hold the
    same numbers, as in a diallel with selfs. If the data do not decide, an ``InputError`` asks the user. A guess is
    reported in a note of ``table``.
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
    if has_tester_column(terms):
        table.note(
            f"{female!r} and {male!r} are treated as two different parents. If they are the same parent, add "
            "--numbering shared."
        )
        return True
    flags = shlex.join(word for name in terms.parent for word in ("--parent", name))
    separate = f"use {flags} --numbering separate"
    if set(numbers["first"]) == set(numbers["second"]):
        table.note(
            f"{female!r} and {male!r} are treated as the same parent. If they are different parents, {separate}."
        )
        return False
    raise InputError(
        f"{table.source}: are {female!r} and {male!r} one parent? If so, use {flags} --numbering shared. If each "
        f"column has its own numbers, {separate}."
    )


def has_tester_column(terms: Terms) -> bool:
    """Whether the header of either column of parents has the word "tester"."""
    return any("tester" in header_words(name) for name in terms.parent)


def pair_codes(parents: np.ndarray) -> np.ndarray:
    """(rows,) a code for each unordered pair in ``parents`` (rows, 2), so that reciprocal crosses share one code."""
    codes = pd.factorize(parents.ravel())[0].reshape(-1, 2)
    return combination_codes(codes.min(1), codes.max(1))


def groups_of_rows(table: Table, terms: Terms) -> np.ndarray:
    """The name of each row's group, or None. Crosses without a column of names are called ``PARENT1:PARENT2``.

    Reciprocal crosses get the order of the parents that appears first.
    """
    if not terms.parent or terms.group != ":".join(terms.parent):
        return group_labels(table, terms.group)
    parents = parents_by_row(table, terms)
    pair = pair_codes(parents)
    first = parents[np.unique(pair, return_index=True)[1]]
    names = [":".join(name or "?" for name in both) if any(both) else None for both in first]
    return np.array(names, dtype=object)[pair]


def parent_names(table: Table, column: str, ids: np.ndarray | None) -> np.ndarray:
    """(rows,) the parents' names in ``column``; None for an unknown parent or open pollination.

    0 also means unknown, unless one of the individuals' ``ids`` is 0 and has no parent itself. A note of ``table`` says
    when 0 is read so.
    """
    names = to_labels(
        table.cells(column), _UNKNOWN_PARENTS, lambda twins: table.note(f"In {column!r}, {twins}.")
    )
    is_zero = pd.Series(names, dtype=str).str.fullmatch(r"0+(\.0)?").to_numpy()
    zero_is_founder = ids is not None and (ids == "0").any() and pd.isna(names[ids == "0"]).all()
    if is_zero.any() and not zero_is_founder:
        table.note(f"In {column!r}, 0 is read as an unknown parent ({is_zero.sum():,} rows).")
        names[is_zero] = None
    return names


def has_columns(table: Table, factor: str) -> bool:
    """Whether ``table`` has the column ``factor``, or all the columns of an interaction ``a:b``."""
    return bool(table.find(factor) or all(map(table.find, factor.split(":"))))


@dataclass(frozen=True)
class Factors:
    """The values of a trial's design columns, row by row, under the table's own headers.

    A factor's values are text, or None where unknown.
    """

    group: str  # the header of the groups
    # (rows,) by header, including the group's; an interaction is under ``a:b``
    columns: dict[str, np.ndarray]
    named: dict[str, list[str]]  # the headers for each flag; ``place`` is the smallest block within its site
    used: frozenset[str]  # every header that has a role in the model
    # (rows,) covariates and positions, NaN where unknown. Positions that are not ``used`` were detected by header.
    numbers: dict[str, np.ndarray]

    @classmethod
    def from_table(cls, table: Table, terms: Terms, traits: Sequence[str] = ()) -> "Factors":
        """Read the design columns that ``terms`` names. A column that is named by two flags raises an ``InputError``.

        Without --row and --column, field positions are detected by their headers, among columns other than ``traits``.
        """
        group_parts = factor_headers(table, terms.group)
        used = set(group_parts)
        group = ":".join(group_parts)
        columns = {group: fill_labels_by_id(table, groups_of_rows(table, terms))}

        def read(flag: str, parts: list[str]) -> str:
            """Add the factor with the headers ``parts`` to ``columns``, and return its name there."""
            used.update(parts)
            name = ":".join(parts)
            if name not in columns:
                if len(parts) > 1:
                    columns[name] = _join_labels([columns[read(flag, [part])] for part in parts])
                elif flag == "sire":
                    columns[name] = parent_names(table, name, table.ids)
                else:
                    columns[name] = table.groups(name) if flag == "population" else table.labels(name)
                    if flag in ("site", "block", "population"):
                        columns[name] = fill_labels_by_id(table, columns[name])
            return name

        named = {"parent": [table.column(name) for name in terms.parent]}
        if terms.parent:
            columns |= zip(named["parent"], parents_by_row(table, terms).T, strict=True)
            used.update(named["parent"])
        for flag in ("sire", "population", "site", "block", "fixed", "random", "subject"):
            named[flag] = []
            for name in _as_tuple(getattr(terms, flag)):
                parts = [table.column(name)] if flag == "sire" else factor_headers(table, name)
                named[flag].append(read(flag, parts))
        roles = [name for names in named.values() for name in names]
        # With relatives, the group may also be a --random factor, which fits its non-additive genetic value.
        roles += [] if terms.related and group in named["random"] else [group]
        refuse_two_roles(roles)

        # A column may be both a random factor and a covariate or a position, as the rows of a field may.
        named |= {flag: list(map(table.column, _as_tuple(getattr(terms, flag)))) for flag in _NUMERIC_FLAGS}
        refuse_two_roles([*named["covariate"], *(name for name in roles if name not in named["random"])])
        refuse_two_roles([*named["row"], *named["column"], group])
        numbers = {name: table.numbers(name) for name in named["covariate"]}
        numbers |= {
            name: _read_positions(table, flag, name) for flag in _NUMERIC_FLAGS[1:] for name in named[flag]
        }
        used.update(numbers)
        if not (terms.row or terms.column):
            taken = {*used, *traits, *(table.find(name) for name in terms.ignore)}
            for flag, (name, positions) in _detect_positions(table, taken).items():
                named[flag] = [name]
                numbers[name] = positions
        places = [part for name in terms.places for part in factor_headers(table, name)]
        named["place"] = [read("block", list(dict.fromkeys(places)))] if places else []
        return cls(group, columns, named, frozenset(used), numbers)

    def __getitem__(self, rows: np.ndarray) -> "Factors":
        """The design columns of the given ``rows`` only."""
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(
            self, columns=columns, numbers={name: values[rows] for name, values in self.numbers.items()}
        )

    def single_column(self, flag: str) -> np.ndarray | None:
        """The values (rows,) of the column for a flag that takes one column, such as "sire"; None if not given."""
        return next(iter(self.columns_for(flag).values()), None)

    def columns_for(self, *flags: str) -> dict[str, np.ndarray]:
        """The values (rows,) of every column that these flags name, by header."""
        return {
            name: (self.numbers if flag in _NUMERIC_FLAGS else self.columns)[name]
            for flag in flags
            for name in self.named[flag]
        }


def _as_tuple(given: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """A flag's value as a tuple of names, which is empty for None."""
    return (given,) if isinstance(given, str) else given or ()


def _read_positions(table: Table, flag: str, name: str) -> np.ndarray:
    """(rows,) the field positions in the column ``name`` as numbers, from cells such as 7, R7 or G.

    Raises an ``InputError``, which names the ``flag``, if the cells are not positions.
    """
    positions = table.numbers(name) if table.is_numeric(name) else parse_field_positions(table.cells(name))
    if positions is None or np.isnan(positions).all():
        raise InputError(
            f"--{flag} {name} must hold positions in the field, such as 7, R7 or G. Replace its values with numbers "
            "that follow the order in the field."
        )
    return positions


def _detect_positions(table: Table, taken: set[str | None]) -> dict[str, tuple[str, np.ndarray]]:
    """Find the columns of field rows and field columns by their headers, among the headers that are not ``taken``.

    Returns the header and the positions under "row" and "column", or an empty dict unless both are found.
    """
    detected = {}
    for flag, role in (("row", Role.ROW), ("column", Role.COLUMN)):
        names = sorted(columns_with_role(table, role), key=is_ambiguous_header)  # "row" before "kernel rows"
        positions = parse_field_positions(table.facts[names[0]]) if names and names[0] not in taken else None
        if positions is None:
            return {}
        detected[flag] = names[0], positions
    return detected


def refuse_two_roles(named: list[str]) -> None:
    """Raise an ``InputError`` if a header occurs twice in ``named``, the headers that the user's flags name."""
    repeated = [name for name in named if named.count(name) > 1]
    if repeated:
        raise InputError(
            f"The column {repeated[0]!r} is named for two roles. Give each flag a different column."
        )


def _join_labels(parts: list[np.ndarray]) -> np.ndarray:
    """Join several columns of labels row by row, as ``C1:R2`` from ``C1`` and ``R2``. None where any label is None."""
    codes = combination_codes(*parts)
    combinations = zip(*(part[np.unique(codes, return_index=True)[1]] for part in parts), strict=True)
    names = [None if pd.isna(list(values)).any() else ":".join(values) for values in combinations]
    return np.array(names, dtype=object)[codes]
