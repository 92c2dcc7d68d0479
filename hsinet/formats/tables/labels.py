"""Names of samples, families, classes and columns. They stay text."""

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
_LONGEST_PLAIN_LABEL = 127  # bytes
_HASH_FACTORS = np.random.default_rng(0).integers(2**64, size=32, dtype=np.uint64)  # one for each four bytes
_PADDING = re.compile(r"(?<=[^\W\d_])[ _-]+0*(?=\w)|(?<![\d.,])0+(?=\d)")
_DASHES = str.maketrans("‐‑‒–—−’‘", "------''")


def as_text(cell: object) -> str:
    """A cell as the user sees it, with tidy spaces: a spreadsheet's 7.0 is ``7``."""
    if isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    text = "" if cell is None else str(cell)
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return " ".join(text.split())


def header_key(name: str) -> str:
    """What ``Sample Name``, ``sample_name`` and R's ``Sample.Name`` have in common."""
    return re.sub(r"[\s_.]+", "", as_text(name).casefold())


def label_key(label: str) -> str:
    """What ``F12`` and ``f12`` have in common. Case tells ``Aa`` from ``AA``, as it does for genotypes."""
    if len(label) <= 2 and label.isalpha():
        return label
    if label.endswith(".0") and label[:-2].isdecimal():  # a program took the names for numbers
        return label[:-2]
    return label.casefold() if label.isascii() else label.casefold().translate(_DASHES)


def to_labels(column: pd.Series, missing: Collection[str], note: Callable[[str], None]) -> np.ndarray:
    """Text, or None where the cell is empty or one of ``missing``. Near-twins get their usual spelling."""
    codes, distinct = pd.factorize(column)
    if (labels := distinct_labels(distinct, missing)) is not None:
        return np.append(labels, np.array(None))[codes]
    names = [as_text(cell) for cell in distinct.tolist()]
    keys = [label_key(name) for name in names]
    if len(set(keys)) < len(keys):
        counts = np.bincount(codes[codes >= 0])
        usual = {keys[i]: names[i] for i in np.argsort(-counts, kind="stable")[::-1]}
        twins = sorted(
            {(name, usual[key]) for name, key in zip(names, keys, strict=True) if name != usual[key]}
        )
        if twins:
            more = f", and {len(twins) - 3} more" if len(twins) > 3 else ""
            note(", ".join(f"{rare!r} is read as {common!r}" for rare, common in twins[:3]) + more)
        names = [usual[key] for key in keys]
    kept = [None if not name or name.lower() in missing else name for name in names]
    return np.array([*kept, None], dtype=object)[codes]


def distinct_labels(cells: pd.Series | pd.Index, missing: Collection[str]) -> np.ndarray | None:
    """A fast :func:`to_labels` for the usual case: tidy ASCII text, of which no two cells are alike. Else None."""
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
    """Whether two texts have the same hash. Sorting hashes is eight times as fast as filling a hash table."""
    words = longest // 8 + 1
    padded = np.frombuffer(pc.ascii_rpad(texts, 8 * words).buffers()[2], np.uint32, 2 * words * len(texts))
    hashes = np.sort(np.einsum("tw,w->t", padded.reshape(len(texts), -1), _HASH_FACTORS[: 2 * words]))
    return bool((hashes[1:] == hashes[:-1]).any())


def lookalikes(labels: np.ndarray) -> list[tuple[str, str]]:
    """A pair that differs only in case, and one that differs in zeros or marks (``F-07``, ``F7``), if any."""
    seen: dict[str, str] = {}
    pairs: dict[bool, tuple[str, str]] = {}
    for label in filter(None, pd.unique(labels)):
        if (first := seen.setdefault(_PADDING.sub("", label.casefold()), label)) != label:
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
_LABEL_COLUMNS = 20  # a total's label lies within the first of these


def unknown_codes(
    names: np.ndarray, header: str, where: Callable[[int], str], note: Callable[[str], None]
) -> list[str]:
    """The names in a column of families that stand for "unknown". One that may be either is refused."""
    sizes = pd.Series(names).value_counts()
    lower = {name: name.casefold() for name in sizes.index.tolist()}
    codes = [name for name, text in lower.items() if _UNKNOWN.fullmatch(text) or _NUMBER_CODE.fullmatch(text)]
    others = sizes.drop(codes)

    def refusal(name: str, doubt: str, cure: str) -> InputError:
        return InputError(
            f"{where(int(np.argmax(names == name)))}: {header!r} is {name!r} in {sizes[name]:,} rows, which may "
            f"be {doubt}. If so, {cure}; if it is a real group, give it another name."
        )

    known = {"", *lower.values()}
    for name in sizes.index[sizes.index.astype("str").str.contains(_TOTAL, case=False)]:
        if (parts := _label_parts(name)) and re.fullmatch(_TOTAL, parts[0]) and parts[1] in known:
            raise refusal(name, "totals or means of other rows", "delete those rows")
    unknown = []
    for code in codes:
        if not _in_series(code, others.index, header):
            unknown.append(code)
        elif len(others) < 4 or (
            others.min() / 2 <= sizes[code] <= 1.25 * others.max() and not _many_gaps(others.index)
        ):
            note(f"In {header!r}, {code!r} is a name like the others. Empty the cells that are unknown.")
        else:
            raise refusal(code, "a code for unknown", "empty those cells")
    return unknown


def _in_series(code: str, others: pd.Index, header: str) -> bool:
    """Whether the code is made like the other names: 0 beside 1, 2, 3, or ``NA`` beside ``EU`` and ``SA``."""
    if code.isalpha():
        return len(code) <= 3 and 2 * others.str.fullmatch(f"[A-Z]{{{len(code)}}}").sum() > len(others)
    numbers = _numbers(others)
    if not _NUMBER_CODE.fullmatch(code) or 2 * len(numbers) <= len(others):
        return False
    if float(code) > 0:
        return bool(numbers.max() > float(code) / 2)
    if float(code) < 0:
        return bool(numbers.min() < 0)
    return bool(numbers.min() < 10) and not _PARENT.search(header.casefold())  # pedigrees keep 0 for unknown


def _numbers(names: pd.Index) -> np.ndarray:
    return names[names.str.fullmatch(r"-?[0-9]+(\.[0-9]+)?")].to_numpy(dtype=float)


def _many_gaps(names: pd.Index) -> bool:
    """Whether numbers that start near zero are codes rather than a count."""
    numbers = _numbers(names)
    return bool(len(numbers) and numbers.min() < 10 and len(numbers) < 0.75 * numbers.max() < 500)


def summary_rows(facts: pd.DataFrame, spectra: np.ndarray) -> np.ndarray:
    """(rows,) whether a row sums up others, as ``F12 Average`` or ``Grand Total`` does.

    A word is not enough, as "average" can be a class and "Glycine max" is a species. The label must also name
    other rows, stand alone among numbered names, or come with a gap where all other rows have a value.
    """
    facts = facts.iloc[:, :_LABEL_COLUMNS]
    texts = {name: cells.astype("str") for name, cells in facts.items() if cells.dtype.kind == "O"}
    labels = {
        (name, label): parts
        for name, cells in texts.items()
        if _may_contain(cells, _WORD)
        for label in cells[cells.str.contains(_WORD, case=False)].unique()
        if (parts := _label_parts(label))
    }
    found = np.zeros(len(facts), dtype=bool)
    if not labels:
        return found
    places = {name: cells.groupby(cells).indices for name, cells in texts.items()}
    plain = ~found
    for name, label in labels:
        plain[places[name][label]] = False
    if not plain.any():
        return found
    filled = np.column_stack([facts.notna(), ~np.isnan(spectra).all(axis=1)])
    gaps = ~filled[:, filled[plain].all(axis=0)]
    values = {
        name: {as_text(cell).casefold() for cell in cells[plain].dropna().unique()}
        for name, cells in facts.items()
    }
    numbered = {
        name: sum(map(bool, map(re.compile("[0-9]").search, cells))) > 0.9 * len(cells) > 0
        for name, cells in values.items()
    }
    full = dict(zip(facts, filled[plain].mean(axis=0) > 0.5, strict=False))
    any_total = any(re.fullmatch(_TOTAL, word) for word, _ in labels.values())  # SD alone may be a place
    for (name, label), (word, of) in labels.items():
        rows, total = places[name][label], bool(re.fullmatch(_TOTAL, word))
        if not full[name] and filled[rows, : list(facts).index(name)].any():
            continue  # a remark
        elsewhere = total and word != "sum" and not of.isdecimal()  # Sum_1 may be a summer sample
        names_others = of in values[name] or (elsewhere and any(of in cells for cells in values.values()))
        stands_out = total and not of and (numbered[name] or word.startswith(("grand", "sub")))
        lacking = gaps[rows].all(axis=0).any() and (len(rows) == 1 or (any_total and not of))
        found[rows] |= bool(of and names_others) or stands_out or lacking
    return found


def _may_contain(cells: pd.Series, pattern: str) -> bool:
    """Whether the cells, joined into one text, hold the pattern. One search is faster than one for each cell."""
    texts = _arrow_texts(cells.dropna())
    joined = pc.binary_join(
        pa.LargeListArray.from_arrays([0, len(texts)], texts), pa.scalar("\n", texts.type)
    )
    return pc.match_substring_regex(joined, pattern, ignore_case=True)[0].as_py()


def _arrow_texts(cells: pd.Series | pd.Index) -> pa.LargeStringArray:
    texts = pa.array(cells, pa.large_string())
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def _label_parts(label: str) -> tuple[str, str] | None:
    """``F12 Average`` as ("average", "f12")."""
    text = as_text(label[:100]).casefold().rstrip(":. ")
    parts = next(filter(None, (pattern.fullmatch(text) for pattern in _SUMMARY)), None)
    return (parts["word"], parts["of"]) if parts else None
