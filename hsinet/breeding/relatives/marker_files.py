"""Finds the layout of a marker file: its header, its columns of names and of calls, and whether markers are rows.

A marker file can be far wider than any other table. So the separator, the header and the footnotes are found from the
file's corners, by the table reader's rules. The calls are then encoded a few lines at a time, without a Python object
for each.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hsinet.breeding.relatives.kinship import nonempty_lines, split_cells
from hsinet.data.columns import DESIGN, RELATIVES, REPEATS, Role, role_of_header
from hsinet.errors import InputError
from hsinet.formats.numbers import CODES, MISSING, parse_number
from hsinet.formats.tables import layout
from hsinet.formats.tables.assemble import as_slice
from hsinet.formats.tables.delimited import guess_separator
from hsinet.formats.tables.labels import as_text, header_key, summary_rows
from hsinet.formats.tables.matching import match_ids, name_codes

MAX_PLOIDY = 12  # the highest allele count that is a call
LETTER_OFFSET = 20  # is added to a count that was read from letters, so that it differs from every number
LAYOUT_ADVICE = (
    "Give a table with a row for each individual and a column for each marker, or the reverse, or a VCF or HapMap "
    "file."
)
_CALLS_PER_CHUNK = 2**22  # bounds the memory while reading
_EDGE_COLUMNS = 30  # so many columns at each end are examined, since they may hold other things than calls
_HEAD_BYTES = 2**21  # about so much of the file's start is examined to find the layout
_MAX_STATISTICS = 6  # columns of fractions that may describe each marker, such as its call rate
# What genotyping programs write for a missing call, in lower case.
_NO_CALL = MISSING | {
    "n", "nn", "n/n", "n:n", "./.", ".|.", "-/-", "-:-", "??", "?/?", "?:?", "nc", "nocall", "no call", "00", "0:0",
    "uncallable", "unused", "missing", "bad", "dupe", "short", "over", "ntc", "empty", "fail", "failed",
    "undetermined", "unknown", "invalid",
}  # fmt: skip
_AMBIGUOUS = {"R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT", "M": "AC"}  # IUPAC's heterozygotes
_PAIR = re.compile(r"([A-Z])[/|: ]?([A-Z])|([0-9])[/|]([0-9])")

# Patterns of headers, in the normalised form that ``header_key`` gives.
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
    """Parse one cell of a marker file. Returns a number, and the call's two alleles if it is written in letters.

    The number is the allele count, or ``LETTER_OFFSET`` for letters. It is NaN for a missing call, and infinite for a
    cell that is not a call.

    >>> read_call("0,5"), read_call("A:G"), read_call("Uncallable"), read_call("tall")
    ((0.5, ''), (20, 'AG'), (nan, ''), (inf, ''))
    """
    if call.lower() in _NO_CALL:
        return np.nan, ""
    value = parse_number(call)
    if value is not None:
        # Counts may start at −1, as in the coding −1/0/1. ``CODES`` are numbers for a missing value, such as −9.
        return value if -1.01 <= value <= MAX_PLOIDY or value in CODES else np.inf, ""
    if call.upper() == "H":  # heterozygous, beside A and B
        return LETTER_OFFSET + 1, ""
    letters = call.upper()
    if len(letters) == 1:
        letters = _AMBIGUOUS.get(letters, letters * 2)
    letters = letters.replace("INS", "I").replace("DEL", "D")
    pair = _PAIR.fullmatch(letters)
    if pair:
        return LETTER_OFFSET, "".join(filter(None, pair.groups()))
    return np.inf, ""


@dataclass(frozen=True, eq=False)
class Calls:
    """The marker calls of a chunk of a file's rows, with the rows' names.

    ``codes`` (rows, call columns) are positions in ``distinct``, the list of the different calls.
    """

    names: list[str]
    codes: np.ndarray
    distinct: list[str]


@dataclass(frozen=True, eq=False)
class MarkerFile:
    """A file or DataFrame whose layout is known, and whose calls are still to be read."""

    source: str
    markers_in_rows: bool
    columns: list[str]  # the headers of the columns of calls
    max_rows: int  # an upper bound on the number of rows
    rows: Iterator[Calls]
    others: list[str]  # the headers of the columns that are left out, other than that of the names
    left_out: list[str]  # the names of the rows that are left out; complete once the rows are read


@dataclass(frozen=True, eq=False)
class _ColumnRoles:
    """Which column of a marker table names the rows, which columns hold calls, and the other columns' headers."""

    markers_in_rows: bool
    name: int
    calls: np.ndarray
    others: list[str]


def open_markers(content: pd.DataFrame | bytes, source: str, known: Sequence[str]) -> MarkerFile:
    """Find the layout of a marker table, which is a DataFrame or UTF-8 text. The calls are read later, in chunks.

    ``source`` names the file in messages. ``known`` are the names in the trial, which help to find the individuals.
    """
    return _open_text(content, source, known) if isinstance(content, bytes) else _open_frame(content, known)


# Which columns are what


def _edge_positions(width: int) -> list[int]:
    """The positions of the first and the last ``_EDGE_COLUMNS`` columns of a table with ``width`` columns."""
    return sorted({*range(width)[:_EDGE_COLUMNS], *range(width)[-_EDGE_COLUMNS:]})


def _classify_columns(
    header: list[str], head: list[Sequence[object]], first_column: Sequence[str], known: Sequence[str]
) -> _ColumnRoles:
    """Decide whether a marker table's rows are markers or individuals, which column names them, and which hold calls.

    Args:
        header: The columns' headers.
        head: The first rows below the header.
        first_column: All cells of the first column.
        known: The names in the trial.
    """
    cells = {
        column: [as_text(row[column]) for row in head]
        for column in _columns_to_examine(len(header), head[-1])
    }
    keys = {column: header_key(header[column]) for column in cells}
    kinds = {column: _kind_of_cells(cells[column]) for column in cells}
    name = max(
        cells,
        key=lambda column: _evidence_for_name_column(header[column], cells[column], kinds[column], known),
    )

    markers_in_rows = _has_names_in_header(header, cells[name] if name else first_column, known)
    if markers_in_rows is None:
        has_map_columns = sum(bool(_MAP.fullmatch(key)) for key in keys.values()) > 1
        markers_in_rows = has_map_columns or bool(_MARKER.fullmatch(keys[0]) or _MARKER.fullmatch(keys[name]))

    usual = pd.Series([kind for kind in kinds.values() if kind != "empty"] or ["text"]).mode()[0]
    is_call = np.array([not text.endswith("_HET") for text in header])  # PLINK's --recode AD
    for column, kind in kinds.items():
        role = None if re.search("[0-9]", header[column]) else role_of_header(header[column])
        if markers_in_rows:
            has_other_header = role is Role.REMARK or any(
                pattern.fullmatch(keys[column]) for pattern in (_ABOUT_MARKER, _CONTROL)
            )
            is_other = has_other_header or _differs_from_calls(
                header[column], kind, list(kinds.values()), usual
            )
            is_other = is_other and not _count_known([header[column]], known)
        else:
            is_other = role in _OTHER_ROLES or bool(_ABOUT_INDIVIDUAL.fullmatch(keys[column]))
            is_other = is_other or (kind == "text" and usual != "text")
        is_call[column] &= bool(header[column]) and not is_other
    if markers_in_rows:
        name = next((column for column in cells if _MARKER.fullmatch(keys[column])), int(is_call.argmin()))
    else:
        is_call[name] = False
    others = [header[column] for column in np.flatnonzero(~is_call) if column != name and header[column]]
    return _ColumnRoles(markers_in_rows, name, np.flatnonzero(is_call), others)


def _columns_to_examine(width: int, row: Sequence[object]) -> list[int]:
    """The positions of the columns that may not hold calls: those near either end, and those with text in ``row``."""
    # Fractions are skipped before they are parsed, since there can be very many distinct ones.
    texts = {cell for cell in set(row) if isinstance(cell, str) and "." not in cell[:3]}
    non_calls = {cell for cell in texts if np.isinf(read_call(cell.strip())[0])}
    with_text = [column for column, cell in enumerate(row[:width]) if cell in non_calls][:_EDGE_COLUMNS]
    return sorted({*_edge_positions(width), *with_text})


def _has_names_in_header(header: list[str], row_names: Sequence[str], known: Sequence[str]) -> bool | None:
    """Whether the trial's ``known`` names are in a marker table's ``header`` (True), or in its ``row_names`` (False).

    Returns None if they are in both or in neither.
    """
    in_header = _count_known(header, known)
    in_rows = _count_known(row_names, known)
    if in_header and not in_rows and len(row_names):
        # The trial's name 7 may mean the row X7, while the column 7 is a marker's number. So match the rows again,
        # allowing for a prefix, and compare the two sides.
        in_rows = match_ids(np.array(known, object), np.array(row_names, object)).count
        return in_header > 2 * in_rows or in_header / len(header) > in_rows / len(row_names)
    if in_header > 2 * in_rows and 2 * in_rows <= len(row_names):
        return True
    return False if in_rows > 2 * in_header else None


def _kind_of_cells(cells: list[str]) -> str:
    """What most of the ``cells`` hold: "counts", "fractions", "letters", "large numbers" or "text"; or else "empty"."""
    if len(cells) > 4 and cells[:5] in (list("01234"), list("12345")) and len(set(cells)) == len(cells):
        return "large numbers"  # the rows' numbers
    kinds = []
    for cell in cells:
        value = read_call(cell)[0]
        if np.isinf(value):
            kinds.append("text" if parse_number(cell) is None else "large numbers")
        elif np.isnan(value) or value in CODES:
            continue
        elif value >= LETTER_OFFSET:
            kinds.append("letters")
        else:
            kinds.append("fractions" if value % 1 else "counts")
    return max(sorted(set(kinds)), key=kinds.count, default="empty")


def _differs_from_calls(header: str, kind: str, kinds: list[str], usual: str) -> bool:
    """Whether a column's ``kind`` of cells shows that it holds something other than one individual's calls.

    ``kinds`` are those of all examined columns, and ``usual`` is the commonest of them.
    """
    if kind == "fractions" and usual == "counts":
        # Imputed calls are a mix of both. A statistic, such as PIC, has a header without a digit.
        is_statistic = not re.search("[0-9]", header) and kinds.count(kind) <= _MAX_STATISTICS
        return kinds.count(kind) <= 2 or is_statistic
    return kind not in (usual, "empty") and (kind, usual) != ("counts", "fractions")


def _evidence_for_name_column(
    header: str, cells: list[str], kind: str, known: Sequence[str]
) -> tuple[bool, ...]:
    """Signs that a column holds a marker table's row names.

    The strongest sign is first, so that ``max`` of these tuples picks the best column. ``cells`` are its first cells,
    ``kind`` is what they hold, and ``known`` are the names in the trial.
    """
    has_id_header = bool(_INDIVIDUAL.fullmatch(header_key(header)))
    role = role_of_header(header)
    are_distinct = len(set(cells)) == len(cells)
    are_whole = all(map(str.isdecimal, cells))
    may_be_names = (
        are_distinct and role is not Role.REMARK and (kind == "text" or (are_whole and len(cells) > 3))
    )
    is_row_number = are_whole and header_key(header) in (
        "",
        "no",
        "nr",
        "#",
        "index",
        "row",
        "x",
        "unnamed:0",
    )
    return (
        has_id_header or may_be_names or (are_distinct and role in (Role.GENOTYPE, *REPEATS)),
        not (is_row_number and may_be_names),
        kind == "text" and _count_known(cells, known) > 0,
        has_id_header,
        are_distinct and role in (Role.GENOTYPE, *REPEATS),
        _count_known(cells, known) > len(cells) / 2,
    )


def _count_known(names: Sequence[str], known: Sequence[str]) -> int:
    """How many of the distinct ``names`` are among the ``known`` ones, allowing for differences of spelling."""
    if not len(known) or not len(names):
        return 0
    ours, theirs = name_codes(np.array(known, object), np.array(names, object))
    return len(np.intersect1d(ours[ours >= 0], theirs))


def _is_extra_row(names: list[str], markers_in_rows: bool, first: int) -> np.ndarray:
    """(rows,) which rows of a marker file are totals, a genetic map or wells without DNA, judging by their ``names``.

    ``first`` is the number of rows that came before these in the file. With ``markers_in_rows``, each row is a marker
    and not an individual, so only totals are looked for.
    """
    extra = summary_rows(pd.DataFrame({"id": pd.Series(names, dtype="str")}), np.ones((len(names), 1)))
    for row, name in enumerate([] if markers_in_rows else names):
        is_map = first + row < 3 and (not name or _MAP.fullmatch(header_key(name)))  # as in R/qtl's files
        extra[row] |= bool(is_map or _CONTROL.fullmatch(name))
    return extra


def _without_extra_rows(
    parts: Iterator[Calls], markers_in_rows: bool, left_out: list[str]
) -> Iterator[Calls]:
    """Yield the chunks of calls without the rows of totals, of a genetic map and of wells without DNA.

    The names of those rows are appended to ``left_out``.
    """
    count = 0
    for part in parts:
        extra = _is_extra_row(part.names, markers_in_rows, count)
        count += len(part.names)
        if extra.any():
            names = np.array(part.names, object)
            left_out += names[extra].tolist()
            part = Calls(names[~extra].tolist(), part.codes[~extra], part.distinct)
        if part.names:
            yield part


# DataFrames


def _open_frame(frame: pd.DataFrame, known: Sequence[str]) -> MarkerFile:
    """Find the layout of a DataFrame of marker calls. ``known`` are the names in the trial."""
    source = "the markers' DataFrame"
    if frame.empty:
        raise InputError(f"{source} has no marker calls. {LAYOUT_ADVICE}")
    # The index is one more column, unless it only counts the rows from 0.
    has_index = frame.index.name is not None or not frame.index.equals(pd.RangeIndex(len(frame)))
    header = list(map(as_text, [frame.index.name] * has_index + frame.columns.tolist()))
    head = frame.iloc[: max(8, min(layout.HEAD_ROWS, _HEAD_BYTES // len(header) // 8))]
    rows = [[name] * has_index + row for name, row in zip(head.index, head.to_numpy().tolist(), strict=True)]

    def cells_as_text(column: int) -> list[str]:
        """The cells of one column as text, with "" where missing. The index, if it has names, is column 0."""
        cells = frame.index if has_index and not column else frame.iloc[:, column - has_index]
        return ["" if cell is None or cell != cell else as_text(cell) for cell in cells.tolist()]

    columns = _classify_columns(header, rows, cells_as_text(0), known)
    names = cells_as_text(columns.name)
    call_columns = columns.calls[columns.calls >= has_index] - has_index

    def read_chunks() -> Iterator[Calls]:
        """Yield the DataFrame's calls, encoded, a few rows at a time."""
        chunk_size = max(1, _CALLS_PER_CHUNK // len(header))
        for start in range(0, len(frame), chunk_size):
            block = frame.iloc[start : start + chunk_size, as_slice(call_columns)].to_numpy()
            codes, calls = pd.factorize(block.ravel())
            yield Calls(
                names[start : start + chunk_size], codes.reshape(block.shape), [*map(as_text, calls), ""]
            )

    headers = [header[column + has_index] for column in call_columns.tolist()]
    left_out: list[str] = []
    calls = _without_extra_rows(read_chunks(), columns.markers_in_rows, left_out)
    return MarkerFile(source, columns.markers_in_rows, headers, len(frame), calls, columns.others, left_out)


# Text


def _open_text(data: bytes, source: str, known: Sequence[str]) -> MarkerFile:
    """Find the layout of a marker file's UTF-8 text, which is a delimited table or a VCF.

    ``known`` are the names in the trial. A file without calls, or in an unsupported format, raises an ``InputError``.
    """
    head = _first_lines(data)
    if len(head) < 2:
        raise InputError(f"{source} has no marker calls. {LAYOUT_ADVICE}")
    is_vcf = data.startswith(b"##fileformat=VCF") or bool(_VCF_HEADER.match(head[0]))
    separator = "\t" if is_vcf else _detect_separator(head)
    rows = [split_cells(line, separator, source) for line in head]
    header_index = _header_row(rows)
    _refuse_other_formats(head[: header_index + 1], rows[header_index], source)
    header = [as_text(cell) for cell in rows[header_index]]
    body = rows[header_index + 1 :]
    if body and all(len(row) == len(header) + 1 for row in body[:3]) and any(row[-1] for row in body):
        header.insert(0, "")  # R's write.table gives its row names no header
    description_rows = int(
        bool(body) and layout.describes_columns(body[0][:_EDGE_COLUMNS]) and not _looks_like_calls(body[0])
    )
    footer = _footer_lines(data, separator, rows[header_index], source)
    body = [
        row + [""] * (len(header) - len(row)) for row in body[description_rows:] if 2 * len(row) > len(header)
    ]
    if not body:
        raise InputError(f"{source} has no marker calls. {LAYOUT_ADVICE}")

    def data_lines() -> Iterator[bytes]:
        """Yield the lines below the header, without the footer and without repeats of the header."""
        skipped = {head[header_index].encode(), *footer}
        lengths = set(map(len, skipped))
        below = islice(_logical_lines(data), header_index + 1 + description_rows, None)
        return (line for line in below if len(line) not in lengths or line not in skipped)

    if is_vcf:
        first = header.index("FORMAT") + 1 if "FORMAT" in header else len(header)
        columns = _ColumnRoles(True, 1, np.arange(first, len(header)), [])
    else:
        mark = separator.encode()
        starts = [line[:200].lstrip(b" ").partition(mark)[0] for line in data_lines()] if len(known) else []
        first_column = [start.decode(errors="ignore").strip('" ') for start in starts]
        columns = _classify_columns(header, list(body), first_column, known)
    left_out = [line[:40].decode(errors="ignore").strip(separator) for line in footer]
    parts = _read_call_chunks(data_lines(), separator, len(header), columns, source, is_vcf)
    calls = _without_extra_rows(parts, columns.markers_in_rows, left_out)
    headers = [header[column] for column in columns.calls.tolist()]
    max_rows = max(1, data.count(b"\n") - data.endswith(b"\n") - header_index)
    return MarkerFile(source, columns.markers_in_rows, headers, max_rows, calls, columns.others, left_out)


def _logical_lines(data: bytes) -> Iterator[bytes]:
    """Yield a file's non-empty lines, except remarks that begin with ``##``.

    Lines that a line break within quotation marks has split are joined by a space.
    """
    lines = nonempty_lines(data)
    for line in lines:
        if line.startswith(b"##"):
            continue
        if b'"' in line and line.count(b'"') % 2 and re.search(rb'(^|[,;\t])"[^"]*$', line[-2000:]):
            # A quoted cell is still open. Join up to 20 more lines, until it closes.
            for rest in islice(lines, 20):
                line += b" " + rest
                if rest.count(b'"') % 2:
                    break
        yield line


def _first_lines(data: bytes) -> list[str]:
    """The file's first lines, decoded: enough to hold the header and some rows of calls, however wide those are."""
    head: list[str] = []
    long_lines = 0
    size = 0
    for line in islice(_logical_lines(data), layout.HEAD_ROWS):
        head.append(line.decode())
        size += len(line)
        long_lines += len(line) > 1000
        # Stop at the size limit, but only after 12 wide lines (over 1,000 bytes), such as rows of calls.
        if size > _HEAD_BYTES and long_lines >= 12:
            break
    return head


def _detect_separator(head: list[str]) -> str:
    """The character that separates the cells in a marker file's first lines, ``head``.

    It is found as for any table. But a file that is separated by spaces may have bars in phased calls, as in ``0|1``,
    or a comma in its title, and those do not count.
    """
    separator = guess_separator(head)
    counts = [np.median([line.count(mark) for line in head]) for mark in (separator, " ")]
    return " " if counts[1] >= counts[0] and (separator == "|" or not counts[0]) else separator


def _header_row(rows: list[list[str]]) -> int:
    """The position of the header among a marker file's first ``rows``.

    It is found as for any table. But a row of calls in letters is not taken for the header, although it is text and
    may have one more cell than the real header.
    """
    top = layout.header_row([row[:_EDGE_COLUMNS] + row[_EDGE_COLUMNS:][-_EDGE_COLUMNS:] for row in rows])
    if (
        top
        and _looks_like_calls(rows[top])
        and sum(map(layout.is_filled, rows[top - 1])) == len(rows[top]) - 1
    ):
        return top - 1
    return top


def _looks_like_calls(row: list[str]) -> bool:
    """Whether most of a row's first cells are marker calls: counts, fractions or letters."""
    return _kind_of_cells(row[:_EDGE_COLUMNS]) in ("counts", "fractions", "letters")


def _refuse_other_formats(top_lines: list[str], header: list[str], source: str) -> None:
    """Raise an ``InputError``, with advice on converting it, for a DArT report or a marker file without a header."""
    if any(_DART.search(line[:2000]) for line in top_lines):
        raise InputError(
            f"{source} is a DArT report, which hsinet cannot read: its calls are not allele counts. Convert it to "
            "VCF, or save a table of counts (0/1/2) with a column 'marker'."
        )
    # A first row of calls, with many repeated values, is data and not a header.
    last = header[-_EDGE_COLUMNS:]
    if Path(source).suffix.lower() == ".ped" or (_looks_like_calls(last) and 2 * len(set(last)) <= len(last)):
        raise InputError(
            f"{source} has no header that names the markers. Add one. If it is a PLINK .ped file, convert it with "
            "plink --recode A, and give the .raw file."
        )


def _footer_lines(data: bytes, separator: str, header: list[str], source: str) -> list[bytes]:
    """The lines at the end of a marker file that hold footnotes or statistics, and not calls."""
    start = len(data)
    # Only the last 12 lines are examined.
    for _ in range(12):
        start = max(0, data.rfind(b"\n", 0, start))
    lines = list(nonempty_lines(data[start:]))
    rows = [
        split_cells(line[:2000].decode(errors="ignore"), separator, source)[:_EDGE_COLUMNS] for line in lines
    ]
    filled = [(line, row) for line, row in zip(lines, rows, strict=True) if any(map(layout.is_filled, row))]
    count = layout.footer_rows([header[:_EDGE_COLUMNS], *(row for _, row in filled)])
    return [line for line, _ in filled[len(filled) - count :]]


def _read_call_chunks(
    lines: Iterator[bytes], separator: str, width: int, columns: _ColumnRoles, source: str, is_vcf: bool
) -> Iterator[Calls]:
    """Yield the names and the encoded calls of a marker file's ``lines``, a few lines at a time.

    The cells before and after the calls are cut off, so that the calls of a whole chunk can be encoded at once.
    ``width`` is the number of cells in the header. With ``is_vcf``, only the genotype field of each cell is read, and
    it becomes an allele count.
    """
    mark = separator.encode()
    before = int(columns.calls[0])
    after = width - 1 - int(columns.calls[-1])
    lines_per_chunk = max(1, _CALLS_PER_CHUNK // width)
    while chunk := list(islice(lines, lines_per_chunk)):
        names = []
        texts = []
        for line in chunk:
            if mark == b" ":
                line = line.strip() if b"  " not in line else b" ".join(line.split())
            if line.count(mark) != width - 1:
                line = _fit_line_to_width(line, mark, width, columns, source)
            names.append(_read_name(line, mark, columns.name))
            texts.append(line.split(mark, before)[-1].rsplit(mark, after)[0])
        text = mark.join(texts)
        codes, calls = _encode_cells(re.sub(rb":[^\t]*", b"", text) if is_vcf else text, mark)
        codes = codes.reshape(len(chunk), -1)[:, as_slice(columns.calls - before)]
        yield Calls(names, codes, list(map(_vcf_allele_count, calls)) if is_vcf else calls)


def _read_name(line: bytes, mark: bytes, column: int) -> str:
    """The text of the cell at position ``column`` in a line with the separator ``mark``, without quotation marks."""
    raw = b"".join(line.split(mark, column + 1)[column : column + 1])  # empty if the line is too short
    cell = raw.replace(_INNER_SEPARATOR, mark).decode().strip()
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return as_text(cell[1:-1].replace('""', '"') if is_quoted else cell)


def _fit_line_to_width(line: bytes, mark: bytes, width: int, columns: _ColumnRoles, source: str) -> bytes:
    """Repair a line so that it has exactly ``width`` cells between the separators ``mark``.

    Separators within quotation marks are masked, and empty cells after the calls are added or removed. A line that
    lacks calls, or has extra values, raises an ``InputError``.
    """
    if b'"' in line:
        line = _QUOTED.sub(lambda cell: cell[0].replace(mark, _INNER_SEPARATOR), line)
    count = line.count(mark) + 1
    if count > width and line.endswith(mark * (count - width)):
        return line[: width - count]
    if not columns.calls[-1] < count <= width:
        raise InputError(
            f"{source}: the row of {_read_name(line, mark, columns.name)[:60]!r} has {count:,} cells, but the header "
            f"has {width:,}. Correct the row, and write NA for a missing call."
        )
    return line + mark * (width - count)


def _encode_cells(text: bytes, mark: bytes) -> tuple[np.ndarray, list[str]]:
    """Split ``text`` at the separator ``mark``.

    Returns a code for each cell, and the distinct calls that the codes index.
    """
    # A fast path where every call is one character, once NA is shortened to ?. Its byte is then its code.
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


def _vcf_allele_count(call: str) -> str:
    """Convert a VCF genotype to its count of non-reference alleles, as text: "1" for "0/1", and "" if it is missing."""
    alleles = re.split("[/|]", call)
    if len(alleles) == 1:  # a haploid call, or a dosage
        return call
    return "" if "." in alleles else str(len(alleles) - alleles.count("0"))
