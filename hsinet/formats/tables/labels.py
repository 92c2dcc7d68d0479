"""Clean and compare the names of samples, families, classes and columns. Names always stay text."""

import datetime
import re
import unicodedata
from collections.abc import Callable, Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hsinet.errors import InputError

_INVISIBLE = dict.fromkeys(map(ord, "\0\x1a\ufeff\u200b\u200c\u200d\u200e\u200f\u2060\xad"))
_LONGEST_PLAIN_LABEL = 127  # bytes; longer labels take the slow path
_HASH_FACTORS = np.random.default_rng(0).integers(2**64, size=32, dtype=np.uint64)  # one for each four bytes
_PADDING = re.compile(r"(?<=[^\W\d_])[ _-]+0*(?=\w)|(?<![\d.,])0+(?=\d)")
_DASHES = str.maketrans("‐‑‒–—−’‘", "------''")


def as_text(cell: object) -> str:
    """Convert a cell to the text that the user sees, with single spaces: a spreadsheet's 7.0 becomes ``7``."""
    if isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    text = "" if cell is None else str(cell)
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return " ".join(text.split())


def header_key(name: str) -> str:
    """Normalise a header for comparison, so that ``Sample Name``, ``sample_name`` and ``Sample.Name`` are equal."""
    return re.sub(r"[\s_.]+", "", as_text(name).casefold())


def label_key(label: str) -> str:
    """Normalise a name for comparison, so that ``F12`` and ``f12`` are equal.

    Names of one or two letters keep their case, because the genotypes ``Aa`` and ``AA`` differ.
    """
    if len(label) <= 2 and label.isalpha():
        return label
    if label.endswith(".0") and label[:-2].isdecimal():  # another program saved the name 7 as 7.0
        return label[:-2]
    return label.casefold() if label.isascii() else label.casefold().translate(_DASHES)


def to_labels(
    column: pd.Series, missing: Collection[str], note: Callable[[str], None] | None = None
) -> np.ndarray:
    """Convert a column to text labels (rows,), with None where a cell is empty or is one of the ``missing`` words.

    Spellings of one name, such as ``F12`` and ``f12``, all become the most common spelling. If that happens,
    ``note`` is called with a description of the changes.
    """
    codes, distinct = pd.factorize(column)
    labels = distinct_labels(distinct, missing)
    if labels is not None:
        return np.append(labels, np.array(None))[codes]
    names = [as_text(cell) for cell in distinct.tolist()]
    keys = [label_key(name) for name in names]
    if len(set(keys)) < len(keys):
        counts = np.bincount(codes[codes >= 0])
        commonest = {keys[i]: names[i] for i in np.argsort(-counts, kind="stable")[::-1]}
        respelt = sorted(
            {(name, commonest[key]) for name, key in zip(names, keys, strict=True) if name != commonest[key]}
        )
        if respelt and note:
            more = f", and {len(respelt) - 3} more" if len(respelt) > 3 else ""
            note(", ".join(f"{rare!r} is read as {common!r}" for rare, common in respelt[:3]) + more)
        names = [commonest[key] for key in keys]
    kept = [None if not name or name.lower() in missing else name for name in names]
    return np.array([*kept, None], dtype=object)[codes]


def distinct_labels(cells: pd.Series | pd.Index, missing: Collection[str]) -> np.ndarray | None:
    """Convert a column to text labels (rows,) quickly, if its cells are clean ASCII text and all differ.

    Cells that are one of the ``missing`` words become None. For any other kind of column the result is None, and the
    caller uses the slower :func:`to_labels`.
    """
    if cells.dtype != "str" or cells.hasnans or not len(cells):
        return None
    texts = _arrow_texts(cells)
    lower = pc.ascii_lower(texts)
    shortest, longest = pc.min_max(pc.binary_length(texts)).as_py().values()
    if shortest == 0 or longest > _LONGEST_PLAIN_LABEL or _may_repeat(lower, longest):
        return None
    untidy = (
        pc.invert(pc.ascii_is_printable(texts)),
        pc.starts_with(texts, " "),
        pc.ends_with(texts, " "),
        pc.match_substring(texts, "  "),
        pc.ends_with(texts, ".0"),
    )
    if any(found.true_count for found in untidy):
        return None
    labels = texts.to_numpy(zero_copy_only=False, writable=True)
    labels[np.asarray(pc.is_in(lower, pa.array(missing, lower.type)))] = None
    return labels


def _may_repeat(texts: pa.LargeStringArray, longest: int) -> bool:
    """Whether two of ``texts`` have the same hash, and so may be equal. ``longest`` is their greatest length in bytes.

    Sorting the hashes is eight times as fast as filling a hash table.
    """
    # Each text is padded to a common length and read as 32-bit integers. Its hash is their weighted sum.
    words = longest // 8 + 1
    padded = np.frombuffer(pc.ascii_rpad(texts, 8 * words).buffers()[2], np.uint32, 2 * words * len(texts))
    hashes = np.sort(np.einsum("tw,w->t", padded.reshape(len(texts), -1), _HASH_FACTORS[: 2 * words]))
    return bool((hashes[1:] == hashes[:-1]).any())


def find_similar_labels(labels: np.ndarray) -> list[tuple[str, str]]:
    """Find different labels that may be the same name, and return at most two example pairs.

    One pair differs only in case. The other differs in leading zeros or punctuation, as ``F-07`` and ``F7`` do.
    """
    seen: dict[str, str] = {}
    pairs: dict[bool, tuple[str, str]] = {}
    for label in filter(None, pd.unique(labels)):
        first = seen.setdefault(_PADDING.sub("", label.casefold()), label)
        if first != label:
            pairs.setdefault(first.casefold() == label.casefold(), (first, label))
    return list(pairs.values())


_UNKNOWN = re.compile(
    r"[\W_]*(|n[./ ]?[adk]|unk|unkn|ukn|none|nil|null|missing|blank|empty|tbd|undefined|unassigned|unidentified"
    r"|(\w+[ _])?(unknown|unkown)([ _][a-z]+)?|not[ _]?(known|available|recorded)|no[ _]?(id|data|label|tag)"
    r"|unbekannt|inconnue?|desconocid[oa]|desconhecid[oa]|onbekend|okänd|未知|不明)[\W_]*|#(ref|value)!"
)
_NUMBER_CODE = re.compile(r"(?:0+|-1|-9+|9{3,})(?:\.0)?")
_PARENT = re.compile(r"(?<![a-z])(mother|mum|dam|female|father|dad|sire|male|parent)s?(?![a-z])")

_TOTAL = (
    "(?:sub-?|grand |overall )?(?:totals?|sum|means?|average|avg)|summe|(?:gesamt)?(?:ergebnis|mittelwert)|gesamt"
    "|moyenne|promedio|média|total général|total general|总计|合计|小计|汇总|平均值?"
)
_STATISTIC = r"(?:grand )?(?:min|minimum|max|maximum|median|count|sd|std|stde?v|stddev|st\. ?dev)"
_WORD = f"{_TOTAL}|{_STATISTIC}"
_SUMMARY = (
    re.compile(rf"(?P<word>{_WORD})(?P<of>)"),
    re.compile(rf"(?P<of>.+?)[ _:(-]+(?P<word>{_WORD})\)?"),
    re.compile(rf"(?P<word>{_WORD})[ _:(-]+(?:of |for )?(?P<of>.+?)\)?"),
)
_LABEL_COLUMNS = 20  # the label of a row of totals is looked for in this many first columns


def find_unknown_codes(
    names: np.ndarray, header: str, where: Callable[[int], str], note: Callable[[str], None]
) -> list[str]:
    """Return the names in a column of groups that mean "unknown", such as ``0``, ``NA`` or ``unknown``.

    A name that could be either such a code or a real group is refused, and so is a row of totals.

    Args:
        names: (rows,) the labels, or None.
        header: The column's header.
        where: Gives the file and line of a row, for messages.
        note: Is called with a sentence if a code-like name is kept as a group.
    """
    sizes = pd.Series(names).value_counts()
    lower = {name: name.casefold() for name in sizes.index.tolist()}
    codes = [name for name, text in lower.items() if _UNKNOWN.fullmatch(text) or _NUMBER_CODE.fullmatch(text)]
    others = sizes.drop(codes)

    def refusal(name: str, meaning: str, advice: str) -> InputError:
        """Build the error for a group ``name`` that may have another ``meaning``, such as a code for unknown."""
        return InputError(
            f"{where(int(np.argmax(names == name)))}: {header!r} is {name!r} in {sizes[name]:,} rows, which may "
            f"be {meaning}. If so, {advice}; if it is a real group, give it another name."
        )

    known = {"", *lower.values()}
    for name in sizes.index[sizes.index.astype("str").str.contains(_TOTAL, case=False)]:
        parts = _parse_summary_label(name)
        if parts and re.fullmatch(_TOTAL, parts[0]) and parts[1] in known:
            raise refusal(name, "totals or means of other rows", "delete those rows")
    unknown = []
    for code in codes:
        if not _resembles_other_names(code, others.index, header):
            unknown.append(code)
        # The name is taken as a real group if there are few others, or if its size is usual and few numbers are
        # skipped.
        elif len(others) < 4 or (
            others.min() / 2 <= sizes[code] <= 1.25 * others.max() and not _has_many_gaps(others.index)
        ):
            note(
                f"In {header!r}, {code!r} is read as a name like the others. If it means unknown, empty those cells."
            )
        else:
            raise refusal(code, "a code for unknown", "empty those cells")
    return unknown


def _resembles_other_names(code: str, others: pd.Index, header: str) -> bool:
    """Whether a name that may mean "unknown" looks like the ``others`` in its column, and so may be a real group.

    Examples are 0 beside 1, 2 and 3, or ``NA`` beside ``EU``. ``header`` is the column's header.
    """
    if code.isalpha():
        return len(code) <= 3 and 2 * others.str.fullmatch(f"[A-Z]{{{len(code)}}}").sum() > len(others)
    numbers = _numeric_names(others)
    if not _NUMBER_CODE.fullmatch(code) or 2 * len(numbers) <= len(others):
        return False
    if float(code) > 0:
        return bool(numbers.max() > float(code) / 2)
    if float(code) < 0:
        return bool(numbers.min() < 0)
    return bool(numbers.min() < 10) and not _PARENT.search(header.casefold())  # in pedigrees, 0 is unknown


def _numeric_names(names: pd.Index) -> np.ndarray:
    """Return the names that are plain numbers, as floats."""
    return names[names.str.fullmatch(r"-?[0-9]+(\.[0-9]+)?")].to_numpy(dtype=float)


def _has_many_gaps(names: pd.Index) -> bool:
    """Whether groups that are named by numbers start below 10, but skip over a quarter of the numbers.

    They are then not simply numbered 1, 2, 3, and so on. The result is False if the numbers go beyond 666.
    """
    numbers = _numeric_names(names)
    return bool(len(numbers) and numbers.min() < 10 and len(numbers) < 0.75 * numbers.max() < 500)


def summary_rows(facts: pd.DataFrame, spectra: np.ndarray) -> np.ndarray:
    """Return a mask (rows,) of the rows that summarise other rows, such as ``F12 Average`` or ``Grand Total``.

    Such a word is not enough: "average" can be a class, and "Glycine max" is a species. One of these must be true too:
    the label contains the name of other rows; it is a bare word such as "Total" among numbered names; or its row lacks
    a value that all ordinary rows have. ``facts`` are the table's non-spectral columns, and ``spectra`` is (rows,
    bands).
    """
    facts = facts.iloc[:, :_LABEL_COLUMNS]
    texts = {name: cells.astype("str") for name, cells in facts.items() if cells.dtype.kind == "O"}
    labels = {
        (name, label): parts
        for name, cells in texts.items()
        if _may_contain(cells, _WORD)
        for label in cells[cells.str.contains(_WORD, case=False)].unique()
        if (parts := _parse_summary_label(label))
    }
    found = np.zeros(len(facts), dtype=bool)
    if not labels:
        return found
    rows_by_label = {name: cells.groupby(cells).indices for name, cells in texts.items()}
    is_ordinary = ~found
    for name, label in labels:
        is_ordinary[rows_by_label[name][label]] = False
    if not is_ordinary.any():
        return found
    filled = np.column_stack([facts.notna(), ~np.isnan(spectra).all(axis=1)])
    gaps = ~filled[:, filled[is_ordinary].all(axis=0)]
    values = {
        name: {as_text(cell).casefold() for cell in cells[is_ordinary].dropna().unique()}
        for name, cells in facts.items()
    }
    has_digit = re.compile("[0-9]").search
    numbered = {  # whether over 90% of a column's values have a digit
        name: sum(map(bool, map(has_digit, cells))) > 0.9 * len(cells) > 0 for name, cells in values.items()
    }
    is_mostly_filled = dict(zip(facts, filled[is_ordinary].mean(axis=0) > 0.5, strict=False))
    any_total = any(re.fullmatch(_TOTAL, word) for word, _ in labels.values())  # SD alone may be a place
    for (name, label), (word, subject) in labels.items():
        rows = rows_by_label[name][label]
        is_total = bool(re.fullmatch(_TOTAL, word))
        if not is_mostly_filled[name] and filled[rows, : list(facts).index(name)].any():
            continue  # the word is in a column of remarks
        # Sum_1 may be a summer sample.
        may_name_other_column = is_total and word != "sum" and not subject.isdecimal()
        names_others = subject in values[name] or (
            may_name_other_column and any(subject in cells for cells in values.values())
        )
        stands_out = is_total and not subject and (numbered[name] or word.startswith(("grand", "sub")))
        lacks_a_value = gaps[rows].all(axis=0).any() and (len(rows) == 1 or (any_total and not subject))
        found[rows] |= bool(subject and names_others) or stands_out or lacks_a_value
    return found


def _may_contain(cells: pd.Series, pattern: str) -> bool:
    """Whether any cell may match ``pattern``, ignoring case. One search of the joined cells is faster than many."""
    texts = _arrow_texts(cells.dropna())
    joined = pc.binary_join(
        pa.LargeListArray.from_arrays([0, len(texts)], texts), pa.scalar("\n", texts.type)
    )
    return pc.match_substring_regex(joined, pattern, ignore_case=True)[0].as_py()


def _arrow_texts(cells: pd.Series | pd.Index) -> pa.LargeStringArray:
    """Convert a column of text to one contiguous Arrow array."""
    texts = pa.array(cells, pa.large_string())
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def _parse_summary_label(label: str) -> tuple[str, str] | None:
    """Split a summary label into its statistic and its subject: ``F12 Average`` gives ("average", "f12"); else None."""
    text = as_text(label[:100]).casefold().rstrip(":. ")
    parts = next(filter(None, (pattern.fullmatch(text) for pattern in _SUMMARY)), None)
    return (parts["word"], parts["of"]) if parts else None
