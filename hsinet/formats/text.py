"""Decode the bytes of text files, and sort names in natural order."""

import codecs
import re
from collections.abc import Mapping
from contextlib import suppress

from hsinet.errors import InputError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_MICRO = re.compile(r"\\x(?:b5|a6\\xcc|83\\xca|a5\\xec)(?=[ms])")  # µ in Windows' code pages
_CELL = re.compile(rb'[^,;\t"\r\n]*')


def decode(raw: bytes, source: str, encoding: str | None = None) -> str:
    """Decode a table's bytes, by their byte-order mark, or else as ``encoding``, or else as UTF-8.

    The encoding is never guessed: a table has too few words for that, and a wrong guess turns Peña into Peńa.
    ``source`` names the file in error messages.
    """
    try:
        stated = _choose_encoding(raw, encoding)
        return raw.decode(stated)
    except UnicodeDecodeError as error:
        if b"\0\0\0\0" in raw[:4096]:
            raise InputError(
                f"{source} is not text, a workbook or a Parquet file. Export it as CSV."
            ) from None
        if encoding and (name := _first_utf8_cell(raw)):
            raise InputError(
                f"{source} is not {encoding} but UTF-8 text, with {name!r}. Leave out --encoding."
            ) from None
        name = _cell_at(error.object, error.start).decode("cp1252", "replace")
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"{source} is not {stated.removesuffix('-sig')} text: read as Western European, line {line} has {name!r}. "
            'Save it as "CSV UTF-8". Or name its encoding: --encoding cp1252 if that word is right, or else one such '
            "as cp1250 (Central European), cp1251 (Cyrillic), gbk (Chinese) or cp932 (Japanese)."
        ) from None


def _first_utf8_cell(raw: bytes) -> str:
    """Return the first non-ASCII cell of text that is valid UTF-8 without a byte-order mark; otherwise ""."""
    if raw.isascii() or raw.startswith(tuple(_BYTE_ORDER_MARKS)):
        return ""
    try:
        raw.decode()
    except UnicodeDecodeError:
        return ""
    return _cell_at(raw, len(raw) - len(raw.lstrip(bytes(range(128))))).decode(errors="ignore")


def assign_encodings(texts: Mapping[str, bytes], encoding: str) -> dict[str, str | None]:
    """Decide which of a command's text files ``--encoding`` applies to. Returns ``encoding`` or None (UTF-8) by name.

    ``texts`` are the files' bytes by name. The encoding normally applies to all of them. But if some files are valid
    UTF-8 and others are not, the valid files are read as UTF-8. A file that is valid in both encodings is then refused,
    since it is ambiguous: the bytes of 杉 in GBK are ɼ in UTF-8.
    """
    utf8_examples = {source: _first_utf8_cell(raw) for source, raw in texts.items()}
    utf8_examples = {source: name for source, name in utf8_examples.items() if name}
    not_utf8 = [
        source
        for source, raw in texts.items()
        if source not in utf8_examples and not raw.isascii() and not raw.startswith(tuple(_BYTE_ORDER_MARKS))
    ]
    if not not_utf8:
        return dict.fromkeys(texts, encoding)
    for source, name in utf8_examples.items():
        with suppress(UnicodeDecodeError):
            if texts[source].decode(encoding) != texts[source].decode():
                raise InputError(
                    f"{not_utf8[0]} needs --encoding {encoding}, but {source} is valid in two encodings: it has "
                    f"{name!r} as UTF-8, and {name.encode().decode(encoding, 'replace')!r} as {encoding}. Save "
                    f'{source} as "CSV UTF-8" in a spreadsheet program, which marks the encoding in the file.'
                )
    return {source: None if source in utf8_examples else encoding for source in texts}


def instrument_lines(raw: bytes, encoding: str | None = None) -> list[str]:
    r"""Decode an instrument's text file into lines, without ever raising an error for a byte.

    The keys and numbers in such a file are ASCII. A byte that cannot be decoded becomes an escape such as ``\xc9``,
    so different names stay different.
    """
    return _MICRO.sub(
        "µ", raw.decode(_choose_encoding(raw, encoding), errors="backslashreplace")
    ).splitlines()


def natural_key(name: object) -> list[str]:
    """Return a sort key that compares the numbers within names by value, so that ``F2`` comes before ``F10``."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(name))]


def check_encoding(name: str) -> None:
    """Refuse an ``--encoding`` that Python does not know as a text encoding."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise InputError(f"--encoding {name} is not known. Name one such as cp1252, gbk or utf-16.") from None


def _choose_encoding(raw: bytes, encoding: str | None = None) -> str:
    """Return the encoding that the byte-order mark of ``raw`` states, or else ``encoding``, or else UTF-8."""
    return next(
        (name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)), encoding or "utf-8"
    )


def _cell_at(raw: bytes, place: int) -> bytes:
    """Return the table cell around the byte at the offset ``place``, up to 20 bytes on each side."""
    before, after = raw[max(0, place - 20) : place], raw[place : place + 20]
    return _CELL.findall(before[::-1])[0][::-1] + _CELL.findall(after)[0]
