"""Where the calls lie in a marker file: below a title, beside other columns, and in rows or in columns.

A marker file can be far wider than any other table. So the table reader's rules find the separator, the header and the
footnotes from the file's corners, and the calls are then coded a few lines at a time, without an object for each.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hsinet.breeding.relatives.kinship import lines_of
from hsinet.data.columns import DESIGN, RELATIVES, REPEATS, Role, role_of
from hsinet.errors import InputError
from hsinet.formats.numbers import CODES, MISSING, number
from hsinet.formats.tables import layout
from hsinet.formats.tables.assemble import as_slice
from hsinet.formats.tables.delimited import separator_of
from hsinet.formats.tables.labels import as_text, header_key, summary_rows
from hsinet.formats.tables.matching import match, name_codes

MOST_COPIES = 12
LETTERS = 20  # is added to a count that was read from letters, so that it differs from every number
LAYOUT = (
    "Give a table with a row for each individual and a column for each marker, or the reverse, or a VCF or HapMap "
    "file."
)
_CALLS_AT_ONCE = 2**22
_EDGE = 30  # columns at each end that may be other things than calls
_HEAD_BYTES = 2**21
_MOST_STATISTICS = 6  # columns about each marker, such as its call rate
_NO_CALL = MISSING | {
    "n", "nn", "n/n", "n:n", "./.", ".|.", "-/-", "-:-", "??", "?/?", "?:?", "nc", "nocall", "no call", "00", "0:0",
    "uncallable", "unused", "missing", "bad", "dupe", "short", "over", "ntc", "empty", "fail", "failed",
    "undetermined", "unknown", "invalid",
}  # fmt: skip
_AMBIGUOUS = {"R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT", "M": "AC"}  # IUPAC's heterozygotes
_PAIR = re.compile(r"([A-Z])[/|: ]?([A-Z])|([0-9])[/|]([0-9])")

# Headers, as header_key gives them.
_MARKER = re.compile(r"(markers?|snps?|loc(us|i)|rs|variant|probe(set)?|assay)(id|name|#)?")
_MAP = re.compile(
    r"#?chr(om(osom[ae]?)?)?|lg|linkagegroup|(physical|map)?pos(ition)?(\(?(bp|cm|mb)\)?)?|bp|\(?c\)?m"
)
_ABOUT_MARKER = re.compile(
    rf"{_MARKER.pattern}|{_MAP.pattern}|id|name|alleles?|allele[12ab]|ref|alt|counted|major|minor|maf|strand|qual"
    r"|filter|info|format|assembly#?|center|(prot|assay|panel)(lsid)?|qccode|callrate|.*missing.*"
)
_INDIVIDUAL = re.compile(r"i?id|names?|taxa|dna\\assay|subjectid|<marker>")
_ABOUT_INDIVIDUAL = re.compile(
    r"#?fid|pat|mat|phenotype|group|cluster|subpop(ulation)?|ploidy|generation|status|class|type|check"
)
_CONTROL = re.compile(r"(?i)ntc|h2o|water|blank|empty")  # wells without DNA
_OTHER_ROLES = (*RELATIVES, *REPEATS, *DESIGN, Role.SEX, Role.REMARK)
_DART = re.compile(r"AlleleID|AvgCountRef|OneRatioRef|^\*[,;\t]\*[,;\t]")
_VCF_HEADER = re.compile(r"#?CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\t")
_QUOTED = re.compile(rb'"[^"]*"')
_INNER_SEPARATOR = b"\x1f"  # stands for a separator within quotation marks


def read_call(call: str) -> tuple[float, str]:
    """A cell's number, and its alleles if it names them. The number is NaN if it is missing, and infinite if no call.

    >>> read_call("0,5"), read_call("A:G"), read_call("Uncallable"), read_call("tall")
    ((0.5, ''), (20, 'AG'), (nan, ''), (inf, ''))
    """
    if call.lower() in _NO_CALL:
        return np.nan, ""
    value = number(call)
    if value is not None:
        return value if -1.01 <= value <= MOST_COPIES or value in CODES else np.inf, ""
    if call.upper() == "H":  # heterozygous, beside A and B
        return LETTERS + 1, ""
    letters = call.upper()
    if len(letters) == 1:
        letters = _AMBIGUOUS.get(letters, letters * 2)
    letters = letters.replace("INS", "I").replace("DEL", "D")
    if pair := _PAIR.fullmatch(letters):
        return LETTERS, "".join(filter(None, pair.groups()))
    return np.inf, ""


@dataclass(frozen=True, eq=False)
class Calls:
    """Some of a file's rows: their names, and ``codes`` (rows, columns of calls) into the ``distinct`` calls."""

    names: list[str]
    codes: np.ndarray
    distinct: list[str]


@dataclass(frozen=True, eq=False)
class MarkerFile:
    """A file or DataFrame whose layout is known, and whose calls are still to be read."""

    source: str
    markers_in_rows: bool
    columns: list[str]  # the headers of the columns of calls
    most_rows: int
    rows: Iterator[Calls]
    others: list[str]  # the headers of the columns that are left out, other than that of the names
    left_out: list[str]  # the names of the rows that are left out; complete once the rows are read


@dataclass(frozen=True, eq=False)
class _Columns:
    """Which column names the rows, and which hold calls."""

    markers_in_rows: bool
    name: int
    calls: np.ndarray
    others: list[str]


def open_markers(content: pd.DataFrame | bytes, source: str, known: Sequence[str]) -> MarkerFile:
    """Find the layout of a DataFrame or of UTF-8 text. ``known`` are the names in the trial."""
    return _open_text(content, source, known) if isinstance(content, bytes) else _open_frame(content, known)


# Which columns are what


def _edges(width: int) -> list[int]:
    return sorted({*range(width)[:_EDGE], *range(width)[-_EDGE:]})


def _sort_columns(
    header: list[str], head: list[Sequence[object]], first_column: Sequence[str], known: Sequence[str]
) -> _Columns:
    """Sort the columns by their headers and by their cells in the first rows, the ``head``."""
    # Fractions are passed over first, as they can be very many.
    words = {cell for cell in set(head[-1]) if isinstance(cell, str) and "." not in cell[:3]}
    words = {cell for cell in words if np.isinf(read_call(cell.strip())[0])}
    named = [place for place, cell in enumerate(head[-1][: len(header)]) if cell in words][:_EDGE]
    cells = {place: [as_text(row[place]) for row in head] for place in sorted({*_edges(len(header)), *named})}
    keys = {place: header_key(header[place]) for place in cells}
    kinds = {place: _kind_of(column) for place, column in cells.items()}
    name = max(cells, key=lambda place: _fitness_as_names(header[place], cells[place], kinds[place], known))

    markers_in_rows = _has_names_in_header(header, cells[name] if name else first_column, known)
    if markers_in_rows is None:
        is_mapped = sum(bool(_MAP.fullmatch(key)) for key in keys.values()) > 1
        markers_in_rows = is_mapped or bool(_MARKER.fullmatch(keys[0]) or _MARKER.fullmatch(keys[name]))

    usual = pd.Series([kind for kind in kinds.values() if kind != "empty"] or ["text"]).mode()[0]
    is_call = np.array([not text.endswith("_HET") for text in header])  # PLINK's --recode AD
    for place, kind in kinds.items():
        role = None if re.search("[0-9]", header[place]) else role_of(header[place])
        if markers_in_rows:
            is_headed = role is Role.REMARK or any(
                words.fullmatch(keys[place]) for words in (_ABOUT_MARKER, _CONTROL)
            )
            is_other = is_headed or _misfits(header[place], kind, list(kinds.values()), usual)
            is_other = is_other and not _count_known([header[place]], known)
        else:
            is_other = role in _OTHER_ROLES or bool(_ABOUT_INDIVIDUAL.fullmatch(keys[place]))
            is_other = is_other or (kind == "text" and usual != "text")
        is_call[place] &= bool(header[place]) and not is_other
    if markers_in_rows:
        name = next((place for place in cells if _MARKER.fullmatch(keys[place])), int(is_call.argmin()))
    else:
        is_call[name] = False
    others = [header[place] for place in np.flatnonzero(~is_call) if place != name and header[place]]
    return _Columns(markers_in_rows, name, np.flatnonzero(is_call), others)


def _has_names_in_header(header: list[str], row_names: Sequence[str], known: Sequence[str]) -> bool | None:
    """Whether the trial's names head the columns, and do not name the rows. None if they do both, or neither."""
    in_header = _count_known(header, known)
    in_rows = _count_known(row_names, known)
    if in_header and not in_rows and len(row_names):
        # The trial's 7 may be the row X7, or the column 7. Most markers' numbers are then not the trial's.
        in_rows = match(np.array(known, object), np.array(row_names, object)).count
        return in_header > 2 * in_rows or in_header / len(header) > in_rows / len(row_names)
    if in_header > 2 * in_rows and 2 * in_rows <= len(row_names):
        return True
    return False if in_rows > 2 * in_header else None


def _kind_of(cells: list[str]) -> str:
    """What most of a column's cells are: counts, fractions, letters, large numbers or text; or else empty."""
    if len(cells) > 4 and cells[:5] in (list("01234"), list("12345")) and len(set(cells)) == len(cells):
        return "large numbers"  # the rows' numbers
    kinds = []
    for cell in cells:
        value = read_call(cell)[0]
        if np.isinf(value):
            kinds.append("text" if number(cell) is None else "large numbers")
        elif not np.isnan(value) and value not in CODES:
            kinds.append("letters" if value >= LETTERS else "fractions" if value % 1 else "counts")
    return max(sorted(set(kinds)), key=kinds.count, default="empty")


def _misfits(header: str, kind: str, kinds: list[str], usual: str) -> bool:
    """Whether a column of this kind is no individual's calls, among columns of these ``kinds``."""
    if kind == "fractions" and usual == "counts":
        # Imputed calls are a mix of both. A statistic, such as PIC, has a header without a digit.
        is_statistic = not re.search("[0-9]", header) and kinds.count(kind) <= _MOST_STATISTICS
        return kinds.count(kind) <= 2 or is_statistic
    return kind not in (usual, "empty") and (kind, usual) != ("counts", "fractions")


def _fitness_as_names(header: str, cells: list[str], kind: str, known: Sequence[str]) -> tuple[bool, ...]:
    """The evidence that a column names the rows, the strongest first."""
    is_headed = bool(_INDIVIDUAL.fullmatch(header_key(header)))
    role = role_of(header)
    are_distinct = len(set(cells)) == len(cells)
    are_whole = all(map(str.isdecimal, cells))
    may_be_names = (
        are_distinct and role is not Role.REMARK and (kind == "text" or (are_whole and len(cells) > 3))
    )
    numbers_rows = are_whole and header_key(header) in ("", "no", "nr", "#", "index", "row", "x", "unnamed:0")
    return (
        is_headed or may_be_names or (are_distinct and role in (Role.GENOTYPE, *REPEATS)),
        not (numbers_rows and may_be_names),
        kind == "text" and _count_known(cells, known) > 0,
        is_headed,
        are_distinct and role in (Role.GENOTYPE, *REPEATS),
        _count_known(cells, known) > len(cells) / 2,
    )


def _count_known(names: Sequence[str], known: Sequence[str]) -> int:
    if not len(known) or not len(names):
        return 0
    ours, theirs = name_codes(np.array(known, object), np.array(names, object))
    return len(np.intersect1d(ours[ours >= 0], theirs))


def _extra_rows(names: list[str], markers_in_rows: bool, first: int) -> np.ndarray:
    """(rows,) those that are no individual or marker, by their names. ``first`` rows came before them."""
    extra = summary_rows(pd.DataFrame({"id": pd.Series(names, dtype="str")}), np.ones((len(names), 1)))
    for row, name in enumerate([] if markers_in_rows else names):
        is_map = first + row < 3 and (not name or _MAP.fullmatch(header_key(name)))  # as in R/qtl's files
        extra[row] |= bool(is_map or _CONTROL.fullmatch(name))
    return extra


def _without_extra_rows(
    parts: Iterator[Calls], markers_in_rows: bool, left_out: list[str]
) -> Iterator[Calls]:
    """The rows without totals, a map's rows and wells without DNA, whose names join ``left_out``."""
    count = 0
    for part in parts:
        extra = _extra_rows(part.names, markers_in_rows, count)
        count += len(part.names)
        if extra.any():
            names = np.array(part.names, object)
            left_out += names[extra].tolist()
            part = Calls(names[~extra].tolist(), part.codes[~extra], part.distinct)
        if part.names:
            yield part


# DataFrames


def _open_frame(frame: pd.DataFrame, known: Sequence[str]) -> MarkerFile:
    source = "the markers' DataFrame"
    if frame.empty:
        raise InputError(f"{source} has no marker calls. {LAYOUT}")
    # The index is one more column, unless it only counts the rows from 0.
    has_index = frame.index.name is not None or not frame.index.equals(pd.RangeIndex(len(frame)))
    header = list(map(as_text, [frame.index.name] * has_index + frame.columns.tolist()))
    head = frame.iloc[: max(8, min(layout.HEAD_ROWS, _HEAD_BYTES // len(header) // 8))]
    rows = [[name] * has_index + row for name, row in zip(head.index, head.to_numpy().tolist(), strict=True)]

    def names_in(place: int) -> list[str]:
        cells = frame.index if has_index and not place else frame.iloc[:, place - has_index]
        return ["" if cell is None or cell != cell else as_text(cell) for cell in cells.tolist()]

    columns = _sort_columns(header, rows, names_in(0), known)
    names = names_in(columns.name)
    places = columns.calls[columns.calls >= has_index] - has_index

    def parts() -> Iterator[Calls]:
        at_once = max(1, _CALLS_AT_ONCE // len(header))
        for start in range(0, len(frame), at_once):
            block = frame.iloc[start : start + at_once, as_slice(places)].to_numpy()
            codes, calls = pd.factorize(block.ravel())
            yield Calls(
                names[start : start + at_once], codes.reshape(block.shape), [*map(as_text, calls), ""]
            )

    headers = [header[place + has_index] for place in places.tolist()]
    left_out: list[str] = []
    calls = _without_extra_rows(parts(), columns.markers_in_rows, left_out)
    return MarkerFile(source, columns.markers_in_rows, headers, len(frame), calls, columns.others, left_out)


# Text


def _open_text(data: bytes, source: str, known: Sequence[str]) -> MarkerFile:
    head = _head(data)
    if len(head) < 2:
        raise InputError(f"{source} has no marker calls. {LAYOUT}")
    is_vcf = data.startswith(b"##fileformat=VCF") or bool(_VCF_HEADER.match(head[0]))
    separator = "\t" if is_vcf else _separator(head)
    rows = [_cells(line, separator, source) for line in head]
    top = _header_row(rows)
    _refuse_other_formats(head[: top + 1], rows[top], source)
    header, body = [as_text(cell) for cell in rows[top]], rows[top + 1 :]
    if body and all(len(row) == len(header) + 1 for row in body[:3]) and any(row[-1] for row in body):
        header.insert(0, "")  # R's write.table gives its row names no header
    described = int(bool(body) and layout.describes_columns(body[0][:_EDGE]) and not _has_calls(body[0]))
    footer = _footer(data, separator, rows[top], source)
    body = [row + [""] * (len(header) - len(row)) for row in body[described:] if 2 * len(row) > len(header)]
    if not body:
        raise InputError(f"{source} has no marker calls. {LAYOUT}")

    def lines() -> Iterator[bytes]:
        skipped = {head[top].encode(), *footer}
        lengths = set(map(len, skipped))
        below = islice(_records(data), top + 1 + described, None)
        return (line for line in below if len(line) not in lengths or line not in skipped)

    if is_vcf:
        first = header.index("FORMAT") + 1 if "FORMAT" in header else len(header)
        columns = _Columns(True, 1, np.arange(first, len(header)), [])
    else:
        mark = separator.encode()
        starts = [line[:200].lstrip(b" ").partition(mark)[0] for line in lines()] if len(known) else []
        first_column = [start.decode(errors="ignore").strip('" ') for start in starts]
        columns = _sort_columns(header, list(body), first_column, known)
    left_out = [line[:40].decode(errors="ignore").strip(separator) for line in footer]
    parts = _parts(lines(), separator, len(header), columns, source, is_vcf)
    calls = _without_extra_rows(parts, columns.markers_in_rows, left_out)
    headers = [header[place] for place in columns.calls.tolist()]
    most_rows = max(1, data.count(b"\n") - data.endswith(b"\n") - top)
    return MarkerFile(source, columns.markers_in_rows, headers, most_rows, calls, columns.others, left_out)


def _records(data: bytes) -> Iterator[bytes]:
    """The lines that hold a cell, but for remarks after ``##``. A line break within quotation marks is a space."""
    lines = lines_of(data)
    for line in lines:
        if line.startswith(b"##"):
            continue
        if b'"' in line and line.count(b'"') % 2 and re.search(rb'(^|[,;\t])"[^"]*$', line[-2000:]):
            for rest in islice(lines, 20):
                line += b" " + rest
                if rest.count(b'"') % 2:
                    break
        yield line


def _head(data: bytes) -> list[str]:
    """The first lines: enough to hold the header and some calls, however wide they are."""
    head: list[str] = []
    long_lines = size = 0
    for line in islice(_records(data), layout.HEAD_ROWS):
        head.append(line.decode())
        size += len(line)
        long_lines += len(line) > 1000
        if size > _HEAD_BYTES and long_lines >= 12:
            break
    return head


def _separator(head: list[str]) -> str:
    """As in any table. But between spaces, the bar of a phased call and a title's comma are none."""
    separator = separator_of(head)
    counts = [np.median([line.count(mark) for line in head]) for mark in (separator, " ")]
    return " " if counts[1] >= counts[0] and (separator == "|" or not counts[0]) else separator


def _cells(line: str, separator: str, source: str) -> list[str]:
    try:
        return next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{source} is not a plain table ({error}). Save it as CSV.") from None


def _header_row(rows: list[list[str]]) -> int:
    """As in any table. But calls in letters are no header, though they may be one cell longer than it."""
    top = layout.header_row([row[:_EDGE] + row[_EDGE:][-_EDGE:] for row in rows])
    if top and _has_calls(rows[top]) and sum(map(layout.is_filled, rows[top - 1])) == len(rows[top]) - 1:
        return top - 1
    return top


def _has_calls(row: list[str]) -> bool:
    return _kind_of(row[:_EDGE]) in ("counts", "fractions", "letters")


def _refuse_other_formats(top_lines: list[str], header: list[str], source: str) -> None:
    if any(_DART.search(line[:2000]) for line in top_lines):
        raise InputError(
            f"{source} is a DArT report, which is not read: its calls are no counts of an allele. Convert it to "
            "VCF, or save a table of counts (0/1/2) with a column 'marker'."
        )
    last = header[-_EDGE:]
    if Path(source).suffix.lower() == ".ped" or (_has_calls(last) and 2 * len(set(last)) <= len(last)):
        raise InputError(
            f"{source} has no header that names the markers. Add one. If it is a PLINK .ped file, convert it with "
            "plink --recode A, and give the .raw file."
        )


def _footer(data: bytes, separator: str, header: list[str], source: str) -> list[bytes]:
    """The footnotes and statistics below the calls."""
    start = len(data)
    for _ in range(12):
        start = max(0, data.rfind(b"\n", 0, start))
    lines = list(lines_of(data[start:]))
    rows = [_cells(line[:2000].decode(errors="ignore"), separator, source)[:_EDGE] for line in lines]
    filled = [(line, row) for line, row in zip(lines, rows, strict=True) if any(map(layout.is_filled, row))]
    count = layout.footer_rows([header[:_EDGE], *(row for _, row in filled)])
    return [line for line, _ in filled[len(filled) - count :]]


def _parts(
    lines: Iterator[bytes], separator: str, width: int, columns: _Columns, source: str, is_vcf: bool
) -> Iterator[Calls]:
    """The calls, a few lines at a time. The cells before and after them are cut off, so that they can be read fast."""
    mark = separator.encode()
    before, after = int(columns.calls[0]), width - 1 - int(columns.calls[-1])
    while chunk := list(islice(lines, max(1, _CALLS_AT_ONCE // width))):
        names, texts = [], []
        for line in chunk:
            if mark == b" ":
                line = line.strip() if b"  " not in line else b" ".join(line.split())
            if line.count(mark) != width - 1:
                line = _with_width(line, mark, width, columns, source)
            names.append(_name_in(line, mark, columns.name))
            texts.append(line.split(mark, before)[-1].rsplit(mark, after)[0])
        text = mark.join(texts)
        codes, calls = _coded(re.sub(rb":[^\t]*", b"", text) if is_vcf else text, mark)
        codes = codes.reshape(len(chunk), -1)[:, as_slice(columns.calls - before)]
        yield Calls(names, codes, list(map(_count_in_vcf, calls)) if is_vcf else calls)


def _name_in(line: bytes, mark: bytes, place: int) -> str:
    cell = (
        b"".join(line.split(mark, place + 1)[place : place + 1])
        .replace(_INNER_SEPARATOR, mark)
        .decode()
        .strip()
    )
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return as_text(cell[1:-1].replace('""', '"') if is_quoted else cell)


def _with_width(line: bytes, mark: bytes, width: int, columns: _Columns, source: str) -> bytes:
    """A line with ``width`` cells. It may have separators within quotation marks, or lack cells after its calls."""
    if b'"' in line:
        line = _QUOTED.sub(lambda cell: cell[0].replace(mark, _INNER_SEPARATOR), line)
    count = line.count(mark) + 1
    if count > width and line.endswith(mark * (count - width)):
        return line[: width - count]
    if not columns.calls[-1] < count <= width:
        raise InputError(
            f"{source}: the row of {_name_in(line, mark, columns.name)[:60]!r} has {count:,} cells, and the header "
            f"{width:,}. Complete the row; write NA for a missing call."
        )
    return line + mark * (width - count)


def _coded(text: bytes, mark: bytes) -> tuple[np.ndarray, list[str]]:
    """A text's cells as codes into the distinct calls."""
    letters = np.frombuffer(text.replace(b"NA", b"?") + mark, np.uint8)
    if not len(letters) % 2 and (letters[1::2] == mark[0]).all():  # one letter a call
        seen = np.bincount(letters[::2], minlength=256) > 0
        if not seen[mark[0]]:
            return letters[::2], [chr(code) * int(used) for code, used in enumerate(seen)]
    cells = pc.split_pattern(pa.array([text], pa.large_binary()), mark).flatten().dictionary_encode()
    calls = [
        call.replace(_INNER_SEPARATOR, mark).decode().strip('" ') for call in cells.dictionary.to_pylist()
    ]
    return cells.indices.to_numpy(), calls


def _count_in_vcf(call: str) -> str:
    """How many of a call's alleles are not the reference, for any ploidy."""
    alleles = re.split("[/|]", call)
    if len(alleles) == 1:  # a haploid call, or a dosage
        return call
    return "" if "." in alleles else str(len(alleles) - alleles.count("0"))
