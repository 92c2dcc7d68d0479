"""Bytes into text."""

import codecs
import re
from contextlib import suppress

from hsinet.errors import InputError

_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_CELL = re.compile(rb'[^,;\t"\r\n]*')


def decode(raw: bytes, source: str, encoding: str | None = None) -> str:
    """The text of a table. A byte-order mark states its encoding; ``encoding`` is for what is not UTF-8.

    Nothing is guessed: a table has too few words for that, and a wrong guess turns Peña into Peńa.
    """
    if encoding and not raw.isascii():  # bytes that are all ASCII may yet be UTF-16
        with suppress(UnicodeDecodeError):
            return raw.decode("utf-8-sig")
    try:
        return raw.decode(stated := _stated(raw, encoding))
    except UnicodeDecodeError as error:
        shown = f"line {error.object[: error.start].count(10) + 1} has {_name_at(error)!r}"
        raise InputError(
            f"{source} is not {stated.removesuffix('-sig')} text: read as Western European, {shown}. Save it as "
            '"CSV UTF-8", or name its encoding: --encoding cp1252 if that name is right, or else such as '
            "cp1250 (Central European), cp1251 (Cyrillic), gbk (Chinese) or cp932 (Japanese)."
        ) from None


def instrument_lines(raw: bytes) -> list[str]:
    """The lines of an instrument's file. Its keys and numbers are ASCII, so a foreign letter may be lost."""
    return raw.decode(_stated(raw), errors="replace").splitlines()


def check_encoding(name: str) -> None:
    """Refuse a name that Python knows as no text encoding."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise InputError(f"--encoding {name} is not known. Name one such as cp1252, gbk or utf-16.") from None


def _stated(raw: bytes, encoding: str | None = None) -> str:
    return next((name for mark, name in _MARKS.items() if raw.startswith(mark)), encoding or "utf-8")


def _name_at(error: UnicodeDecodeError) -> str:
    """The cell that holds the first unreadable byte."""
    before = error.object[max(0, error.start - 20) : error.start]
    after = error.object[error.start : error.start + 20]
    return (_CELL.findall(before[::-1])[0][::-1] + _CELL.findall(after)[0]).decode("cp1252", "replace")
