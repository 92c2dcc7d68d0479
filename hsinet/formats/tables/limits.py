"""The largest table that is read. docs/tables.md states these."""

from pathlib import Path

from hsinet.errors import InputError

BYTES = 4 * 2**30  # of a file, once unpacked
RATIO = 200  # a file unpacks to at most so many times its size
SMALL = 2**25  # bytes, to which any file may unpack
SMALL_SHEETS = 4_000_000  # cells, which any workbook may span
ROWS = 10_000_000
COLUMNS = 100_000
CELLS = 500_000_000
WORKBOOK_CELLS = 50_000_000
HEADER_LETTERS = 1_000


def check(source: str, count: int, most: int, what: str) -> None:
    if count > most:
        raise InputError(
            f"{source} has over {most:,} {what}, which is hsinet's limit. Keep only what you need."
        )


def most_unpacked(path: Path) -> int:
    return min(BYTES, max(SMALL, RATIO * path.stat().st_size))


def check_unpacked(path: Path, size: int) -> None:
    check(str(path), size, BYTES, "bytes once unpacked")
    if size > most_unpacked(path):
        raise InputError(
            f"{path} unpacks to over {RATIO} times its size, which is hsinet's limit: measurements do not repeat "
            "so much. If it is a real table, save it as plain CSV."
        )


def check_shape(source: str, rows: int, columns: int) -> None:
    check(source, rows, ROWS, "rows")
    check(source, columns, COLUMNS, "columns")
    check(source, rows * columns, CELLS, "cells")
