"""The column that holds relatives or repeats together, where the user named none."""

import re
import shlex

import numpy as np
import pandas as pd

from hsinet.errors import InputError, some
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import to_labels
from hsinet.formats.tables.numbers import MISSING

# What a header may say, the kind that is preferred first. Each kind is as a rule made of those after it.
_RELATIVES = (
    "family|families|fam|familia|família|famille|familie|famiglia|familj|家系|progeny|progenie|progênie|cross|seedlot|halfsib|fullsib|sibship"
    "|mother|mothertree|dam|female|femaleparent|seedparent|maternal|maternalparent|maternalline|parenttree|母本"
    "|plustree|mum|mutter|mutterbaum|madre|mãe|matriz|mère|sib|hsfam|fsfam",
    "parent|father|fathertree|sire|male|maleparent|pollenparent|paternal|pedigree",
    "genotype|geno|gen|genotipo|genótipo|génotype|基因型|accession|acc|germplasm|clone|clon|klon|无性系|ortet|genet"
    "|line|linie|品系|gid|inbred|ril|hybrid|entry|strain|variety|varieties|variedad|variété|sorte|品种|cultivar|cv|landrace",
    "provenance|prov|population|pop|ecotype|seedsource|herkunft|procedencia|procedência|种源",
)
_REPEATS = (
    "plot",
    "tree|plant|seedling|ramet|individual|subject|animal|baum|arbol|árbol|árvore|arbre|单株",
    "sample|specimen",
)
_FILLER = r"id|ids|identifier|no|nr|num|number|code|name|label|of|\d+|号|编号"
_MEASURES = {"per", "n", "to", "in", "by", "within", "is", "mean", "total", "count", "scan", "image", "pixel"}
_PIXELS_SCAN = "pixel_scan"  # which extract writes with pixels=
_LEAST_GROUPS = 3  # one to hold out, and two on which a model can choose its settings


def kind_of(header: str) -> int | None:
    """The place of the kind of group that a header names, or None.

    >>> [kind_of(name) for name in ("Family ID", "fam_no", "motherTree", "TreeNo", "tree_height", "baseline")]
    [0, 0, 0, 5, None, None]
    """
    spaced = re.sub(r"[(\[].*?[)\]]|(?<=[a-z])(?=[A-Z][a-zA-Z])", " ", header).casefold()
    words = [word for word in re.findall(r"[^\W_]+", spaced) if not re.fullmatch(_FILLER, word)]
    if _MEASURES.intersection(words):
        return None
    for ending in ("".join(words[start:]) for start in range(len(words))):  # "half-sib family" is a family
        for kind, names in enumerate((*_RELATIVES, *_REPEATS)):
            if re.fullmatch(f"(?:id)?(?:{names})s?(?:{_FILLER})?", ending):
                return kind
    return None


def relatives_column(table: Table) -> str | None:
    """The column that is named like the widest kind of relatives, and has several groups of several rows."""
    kinds = {
        name: kind for name in table.facts if (kind := kind_of(name)) is not None and kind < len(_RELATIVES)
    }
    for name in sorted(kinds, key=kinds.__getitem__):
        cells = table.facts[name]
        if 1 < cells.nunique() < cells.count() and not _is_measurement(cells):
            return name
    return None


def find_group(table: Table, values: dict[str, np.ndarray], parts: np.ndarray | None = None) -> str | None:
    """The column to validate by, or None. The notes say which it is, and why others were passed over.

    Args:
        values: Each target's values: floats, or text for classes.
        parts: (rows,) the user's own folds, if there are any.
    """
    measured = np.any([pd.notna(column) for column in values.values()], 0)
    classes = {name: column[measured] for name, column in values.items() if column.dtype == object}
    kinds = {name: kind for name in table.facts if name not in values and (kind := kind_of(name)) is not None}
    usable: dict[str, np.ndarray] = {}
    pairs = []  # columns of two groups: too few to validate by, yet rows dealt at random would share them
    for name in sorted(kinds, key=kinds.__getitem__):
        if usable and kinds[name] > kinds[next(iter(usable))]:
            break
        labels = to_labels(table.facts[name], MISSING, lambda _: None)[measured]
        named = labels[pd.notna(labels)]
        if len(set(named)) == len(named) or _is_measurement(table.facts[name]):
            continue
        if kinds[name] >= len(_RELATIVES) and table.ids is not None:
            ids = table.ids[measured]
            if _cut(ids, labels) or (pd.notna(ids).all() and not _cut(labels, ids)):
                continue  # it numbers the scans of an id, or is the id
        if reason := _unfit(labels, classes, None if parts is None else parts[measured]):
            table.note(f"{name!r} is not used as the group: {reason}")
            if (
                parts is None
                and len(set(named)) == 2
                and all(_cut(column, labels) for column in classes.values())
            ):
                pairs.append(name)
        else:
            usable[name] = labels
    if not usable and table.find(_PIXELS_SCAN) and parts is None:
        table.note(f"The rows are pixels, so each scan is held out whole, by {_PIXELS_SCAN!r}.")
        return _scan_column(table)
    if pairs and not usable:
        raise InputError(
            f"{table.source}: {pairs[0]!r} groups relatives or repeats, but has only two values. Row by row, the "
            "scores would hold for these two alone: add --group none if that is what you want. To predict each "
            f"from the other, add --group {shlex.quote(pairs[0])} split.folds=2."
        )
    return _widest(table, usable) if usable else None


def _scan_column(table: Table) -> str:
    if table.cells(_PIXELS_SCAN).nunique() < 2:
        raise InputError(
            f"{table.source} holds the pixels of one scan, so none can be held out. Extract more scans. Or draw "
            "several regions of each class and add --group id, for scores that hold within this scan alone."
        )
    return table.column(_PIXELS_SCAN)


def _unfit(labels: np.ndarray, classes: dict[str, np.ndarray], parts: np.ndarray | None) -> str:
    """Why these groups cannot be held out, if they cannot."""
    if (count := pd.Series(labels).nunique()) < _LEAST_GROUPS:
        return f"it has only {count} {'values' if count > 1 else 'value'}. The scores say nothing of others."
    for target, column in classes.items():
        if not _cut(column, labels):
            return f"each class of {target!r} lies within one of its values."
    if parts is not None and (count := _cut(labels, parts)):
        return f"{count:,} of its values are both learnt from and held out. The scores are not those of new ones."
    return ""


def _widest(table: Table, columns: dict[str, np.ndarray]) -> str:
    """Of columns of one kind, that whose groups keep those of all the others whole."""
    for name in sorted(columns, key=lambda name: pd.isna(columns[name]).sum()):
        labels = columns[name]
        if any(_cut(other, labels) for other in columns.values()):
            continue
        if 2 * (filled := pd.notna(labels).sum()) < len(labels):
            raise InputError(
                f"{table.source}: {name!r} groups relatives or repeats, but only {filled:,} of {len(labels):,} "
                "rows have a value. Fill it in, name the column to use with --group, or add --group none."
            )
        count = len(set(labels) & set(table.groups(name)) - {None})  # without the codes for unknown
        table.note(
            f"No --group was given, so {name!r} is used: each of its {count:,} groups is "
            "held out whole. Name another column with --group, or add --group none to validate row by row."
        )
        return name
    raise InputError(
        f"{table.source}: {some(columns)} group relatives or repeats in different ways. Name the one to hold "
        "out with --group, or add --group none to validate row by row."
    )


def _cut(units: np.ndarray, parts: np.ndarray) -> int:
    """How many of the units lie in more than one part."""
    return int((pd.Series(parts).groupby(units).nunique() > 1).sum())


def _is_measurement(cells: pd.Series) -> bool:
    """Whether most cells are numbers with decimals that hardly repeat, as under a header such as ``CV``."""
    return (
        cells.nunique() > cells.count() / 2
        and cells.astype(str).str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").mean() > 0.5
    )
