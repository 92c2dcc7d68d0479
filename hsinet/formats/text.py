"""Bytes into text, and the order of names."""

import codecs
import re
from collections.abc import Mapping
from contextlib import suppress

from hsinet.errors import InputError

_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_MICRO = re.compile(r"\\x(?:b5|a6\\xcc|83\\xca|a5\\xec)(?=[ms])")  # µ in Windows' code pages
_CELL = re.compile(rb'[^,;\t"\r\n]*')


def decode(raw: bytes, source: str, encoding: str | None = None) -> str:
    """The text of a table. A byte-order mark states its encoding; without one it is ``encoding``, or UTF-8.

    Nothing is guessed: a table has too few words for that, and a wrong guess turns Peña into Peńa.
    """
    try:
        return raw.decode(stated := _stated(raw, encoding))
    except UnicodeDecodeError as error:
        if b"\0\0\0\0" in raw[:4096]:
            raise InputError(
                f"{source} is not text, a workbook or a Parquet file. Export it as CSV."
            ) from None
        if encoding and (name := utf8_name(raw)):
            raise InputError(
                f"{source} is not {encoding} but UTF-8 text, with {name!r}. Leave out --encoding."
            ) from None
        name = _cell_at(error.object, error.start).decode("cp1252", "replace")
        shown = f"line {error.object[: error.start].count(10) + 1} has {name!r}"
        raise InputError(
            f"{source} is not {stated.removesuffix('-sig')} text: read as Western European, {shown}. Save it as "
            '"CSV UTF-8", or name its encoding: --encoding cp1252 if that name is right, or else such as '
            "cp1250 (Central European), cp1251 (Cyrillic), gbk (Chinese) or cp932 (Japanese)."
        ) from None


def utf8_name(raw: bytes) -> str:
    """The first cell that is not ASCII, if the text is valid UTF-8 and has no byte-order mark to state that."""
    if raw.isascii() or raw.startswith(tuple(_MARKS)):
        return ""
    try:
        raw.decode()
    except UnicodeDecodeError:
        return ""
    return _cell_at(raw, len(raw) - len(raw.lstrip(bytes(range(128))))).decode(errors="ignore")


def encodings(texts: Mapping[str, bytes], encoding: str) -> dict[str, str | None]:
    """The encoding of each of one command's files, by name, under ``--encoding``.

    The flag holds for all of them. But where only some need it, one that is valid UTF-8 is read so if it cannot
    be read otherwise, and refused if it can: 杉 in GBK is also ɼ in UTF-8.
    """
    unicode = {source: name for source, raw in texts.items() if (name := utf8_name(raw))}
    needy = [
        source
        for source, raw in texts.items()
        if source not in unicode and not raw.isascii() and not raw.startswith(tuple(_MARKS))
    ]
    for source, name in unicode.items() if needy else ():
        with suppress(UnicodeDecodeError):
            if texts[source].decode(encoding) != texts[source].decode():
                raise InputError(
                    f"{needy[0]} needs --encoding {encoding}, but {source} reads both ways: it has {name!r} as UTF-8, "
                    f"and {name.encode().decode(encoding, 'replace')!r} as {encoding}. Save it as "
                    '"CSV UTF-8" in a spreadsheet, whose byte-order mark leaves no doubt.'
                )
    return {source: None if needy and source in unicode else encoding for source in texts}


def instrument_lines(raw: bytes, encoding: str | None = None) -> list[str]:
    r"""The lines of an instrument's file, in the encoding that :func:`decode` takes.

    Its keys and numbers are ASCII, so no byte is refused. One of another encoding is spelt out, as in ``\xc9\xbc``,
    which keeps different names apart.
    """
    return _MICRO.sub("µ", raw.decode(_stated(raw, encoding), errors="backslashreplace")).splitlines()


def natural_key(name: object) -> list[str]:
    """A key that sorts ``F2`` before ``F10``."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(name))]


def check_encoding(name: str) -> None:
    """Refuse a name that Python knows as no text encoding."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise InputError(f"--encoding {name} is not known. Name one such as cp1252, gbk or utf-16.") from None


def _stated(raw: bytes, encoding: str | None = None) -> str:
    return next((name for mark, name in _MARKS.items() if raw.startswith(mark)), encoding or "utf-8")


def _cell_at(raw: bytes, place: int) -> bytes:
    """The cell that holds this byte."""
    before, after = raw[max(0, place - 20) : place], raw[place : place + 20]
    return _CELL.findall(before[::-1])[0][::-1] + _CELL.findall(after)[0]
