"""TIFF and GeoTIFF, through tifffile: the pages, or the samples of each pixel, are the bands of a cube."""

import logging
import math
import re
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.cube import MOST_BANDS, Cube, Header, PackedCube
from hsinet.formats.cubes.envi import Fields, header_from, layout_fields

TIFF_SUFFIXES = (".tif", ".tiff")
_SMALL, _RATIO = 2**25, 1000  # any file may unpack to so many bytes, or to so many times its size
_MOST_SEGMENT_BYTES = 2**29  # a strip or a tile is unpacked whole
_PIECE_BYTES = 2**24
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2  # values of the tag PhotometricInterpretation
_GEOTAGS = (33550, 33922, 34264, 34735, 34736, 34737)  # scale, tie points, matrix and the three of geokeys
_GDAL_METADATA, _GDAL_NODATA, _PAGE_NAME = 42112, 42113, 285
_NAMED_BAND = re.compile(r"([0-9]+(?:\.[0-9]+)?)[ _]*(nm|nanomet|[uµμ]m|micro)", re.IGNORECASE)


class _Layout(NamedTuple):
    pages: list[Any]  # those of full size, without previews and masks
    depth: int  # in pages: a large ImageJ stack describes only its first
    offset: int | None  # where the values start, if they lie unpacked in one run
    mask: Any  # the page that is 0 where a pixel is no data, or None
    alpha: list[int]  # the samples that are 0 there


def is_tiff_cube(file: Path) -> bool:
    """Whether a file is a TIFF that holds something else than one grey or colour picture."""
    if file.suffix.lower() not in TIFF_SUFFIXES:
        return False
    try:
        state = file.stat()
        return not _is_picture(file, (state.st_mtime_ns, state.st_ctime_ns, state.st_size))
    except (InputError, OSError):  # said when it is read
        return False


def unseen_by_pillow(file: Path) -> int | None:
    """The white of a picture of which Pillow would lose something: 16-bit colour, or pixels of no data."""
    with _reading(file) as (_, layout):
        page = layout.pages[0]
        plain = page.photometric in (_BLACK_IS_ZERO, _RGB)
        deep = page.bitspersample > 8 and page.samplesperpixel > 1
        holed = layout.mask is not None or "GDAL_NODATA" in page.tags
        return 2**page.bitspersample - 1 if plain and page.dtype.kind == "u" and (deep or holed) else None


@lru_cache(maxsize=4096)
def _is_picture(file: Path, changed: object) -> bool:
    with _reading(file) as (_, layout):
        page = layout.pages[0]
        grey = page.photometric in (_BLACK_IS_ZERO, _WHITE_IS_ZERO)
        colours = page.samplesperpixel - len(layout.alpha)
        bands = colours > 1 if grey else colours > 3 and page.photometric == _RGB
        measured = page.dtype.kind == "f" or (page.dtype.kind == "i" and colours > 1)
        return not (layout.depth > 1 or bands or measured)


def open_tiff(file: Path, stated: Fields | None = None) -> Cube:
    """The file as a cube. ``stated`` are the fields of an ENVI header beside it, which count before its tags."""
    with _reading(file, strict=True) as (tiff, layout):
        page = layout.pages[0]
        if layout.depth > 1 and page.samplesperpixel > 1:
            raise InputError(f"{file} holds {layout.depth} pictures of several colours. Save one to a file.")
        shape = page.imagelength, page.imagewidth, layout.depth * page.samplesperpixel - len(layout.alpha)
        holed = bool(layout.alpha) or layout.mask is not None
        plain = not holed and page.dtype.name not in ("int8", "float16", "bool")
        mapped = plain and layout.offset is not None
        dtype = page.dtype.newbyteorder(tiff.byteorder if mapped else "=") if plain else np.dtype(np.float32)
        fields = {**_band_fields(tiff, layout.pages, shape[2]), **_place_fields(page), **(stated or {})}
        fields |= layout_fields(shape, dtype, "bip" if page.shaped[-1] > 1 else "bsq")
        fields |= {"header offset": str(layout.offset if mapped else 0), "file type": "TIFF"}
        header = replace(header_from(fields, file), geotags=_geotags(page))
        if page.dtype.kind == "u" and not header.ceiling and page.bitspersample < 8 * dtype.itemsize:
            header = replace(header, ceiling=2**page.bitspersample - 1)
        if mapped:
            if file.stat().st_size < header.file_size:
                raise ValueError("it ends before its last band does")
            return PackedCube(header, file, partial(header.mapped, file))
        _check_unpacked(file, header.file_size, math.prod(page.chunks) * page.dtype.itemsize)
    unpacked = cache(partial(_unpacked, file, header))
    return PackedCube(header, file, lambda: header.mapped(unpacked()))


def write_geotiff(file: Path, values: np.ndarray, names: list[str], tags: tuple[Any, ...]) -> None:
    """Write (lines, samples, layers) floats, NaN where there is none, at the place that ``tags`` state."""
    import tifffile

    described = Element("GDALMetadata")
    for band, name in enumerate(names):
        SubElement(described, "Item", name="DESCRIPTION", sample=str(band), role="description").text = name
    extra: list[Any] = [
        *tags,
        (_GDAL_METADATA, "s", 0, tostring(described).decode()),
        (_GDAL_NODATA, "s", 0, "nan"),
    ]
    tifffile.imwrite(
        file,
        (np.ascontiguousarray(line).tobytes() for line in values),
        shape=values.shape if len(names) > 1 else values.shape[:2],
        dtype=values.dtype,
        photometric="minisblack",
        planarconfig="contig" if len(names) > 1 else None,
        rowsperstrip=1,
        bigtiff=values.nbytes > 2**32 - 2**28,
        metadata=None,
        extratags=extra,
    )


@contextmanager
def _reading(file: Path, strict: bool = False) -> Iterator[tuple[Any, _Layout]]:
    """tifffile logs a damaged tag and goes on without it. It may have held the gains, so ``strict`` refuses."""
    import tifffile

    damage, thread, logger = [], threading.get_ident(), logging.getLogger("tifffile")

    def of_another_thread(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.ERROR:
            damage.append(record.getMessage())
        return record.thread != thread

    logger.addFilter(of_another_thread)
    try:
        with tifffile.TiffFile(file) as tiff:
            layout = _layout(tiff, file)
            if strict and damage:
                raise ValueError(damage[0])
            yield tiff, layout
    except (InputError, PermissionError):
        raise
    except Exception as error:  # tifffile and its codecs raise all kinds for a damaged file
        raise InputError(f"{file} cannot be read as a TIFF picture ({error}). Copy it again.") from error
    finally:
        logger.removeFilter(of_another_thread)


def _layout(tiff: Any, file: Path) -> _Layout:
    if len(tiff.pages) > 2 * MOST_BANDS:
        raise InputError(f"{file} has {len(tiff.pages):,} pages, and the limit is {MOST_BANDS:,} bands.")
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if any(tiff.filehandle.read(tiff.tiff.offsetsize)):  # tifffile would give the pages before the damage
        raise ValueError(f"it breaks off after page {len(tiff.pages)}")
    every = [page.aspage() for page in tiff.pages]
    first = next(page for page in every if not page.is_reduced)
    full = [page for page in every if page.shaped[2:4] == first.shaped[2:4]]
    pages = [page for page in full if not page.is_mask]
    if first.imagedepth > 1 or any(
        (page.shaped, page.dtype) != (first.shaped, first.dtype) for page in pages
    ):
        raise InputError(f"{file} holds pictures of different kinds, or a volume. Save one band to a page.")
    stack = tiff.imagej_metadata or {}
    if sum(stack.get(axis, 1) > 1 for axis in ("channels", "slices", "frames")) > 1:
        raise InputError(f"{file} is a stack over more than one axis. Save one cube to a file.")
    count = stack.get("images", 1) if len(pages) == 1 else len(pages)
    offset = first.dataoffsets[0]
    if not all(
        page.is_final and page.dataoffsets[0] == offset + i * first.nbytes for i, page in enumerate(pages)
    ):
        offset, count = None, len(pages)
    extras = enumerate(first.extrasamples, first.samplesperpixel - len(first.extrasamples))
    alpha = [sample for sample, use in extras if use in (1, 2)]
    return _Layout(pages, count, offset, next((page for page in full if page.is_mask), None), alpha)


def _check_unpacked(file: Path, size: int, segment: int) -> None:
    if size > max(_SMALL, _RATIO * file.stat().st_size) or segment > _MOST_SEGMENT_BYTES:
        raise InputError(
            f"{file} unpacks to over {_RATIO:,} times its size, or has a strip of over "
            f"{_MOST_SEGMENT_BYTES // 2**20} MiB, which are hsinet's limits. Save it without compression."
        )


def _unpacked(file: Path, header: Header) -> IO[bytes]:
    """A nameless temporary file with the values as ``header`` lays them out, NaN where they are transparent."""
    if shutil.disk_usage(folder := tempfile.gettempdir()).free < 2 * header.file_size:
        raise InputError(
            f"{folder} has no room to unpack {file}. Free some, or name another folder in TMPDIR."
        )
    target = tempfile.TemporaryFile()  # noqa: SIM115  (it lasts as long as the cube)
    cube = header.mapped(target, "w+")
    with _reading(file) as (_, layout):
        hidden = np.zeros(header.shape[:2], bool)
        kept = [sample for sample in range(layout.pages[0].samplesperpixel) if sample not in layout.alpha]
        for number, page in enumerate(layout.pages):
            for place, first, values in _segments(page):
                for sample, plane in enumerate(values.transpose(2, 0, 1), first):
                    if sample in layout.alpha:
                        hidden[place] |= plane == 0
                    elif header.interleave == "bsq":
                        cube[place][..., number + kept.index(sample)] = plane
                if header.interleave == "bip":
                    cube[place] = values[..., kept]
        for place, _, values in _segments(layout.mask) if layout.mask is not None else ():
            hidden[place] |= values[..., 0] == 0
    if hidden.any():
        cube[hidden] = np.nan
    return target


def _segments(page: Any) -> Iterator[tuple[tuple[slice, slice], int, np.ndarray]]:
    """Each strip or tile: its place, its first sample, and its (lines, samples, samples of a pixel) values."""
    for values, (sample, _, top, left, _), shape in page.segments(maxworkers=1, buffersize=_PIECE_BYTES):
        if values is None:  # GDAL leaves out a tile that is all no-data
            values = np.full(shape, page.nodata, page.dtype)
        values = values[0, : page.imagelength - top, : page.imagewidth - left]
        yield (slice(top, top + len(values)), slice(left, left + values.shape[1])), sample, values


def _band_fields(tiff: Any, pages: Sequence[Any], bands: int) -> dict[str, Any]:
    """Wavelengths, gains, offsets and the no-data value, from GDAL's metadata or the names of the bands."""
    tags, items = pages[0].tags, defaultdict(dict)  # type: ignore[var-annotated]
    for item in ElementTree.fromstring(tags.valueof(_GDAL_METADATA, "<none/>")):
        items[item.get("name", "").lower()][item.get("sample")] = (item.text or "").strip()

    def by_band(name: str, default: str = "") -> list[str]:
        return [items[name].get(str(band), default) for band in range(min(bands, 100_000))]

    fields: dict[str, Any] = {}
    if _GDAL_NODATA in tags:
        fields["data ignore value"] = tags.valueof(_GDAL_NODATA).replace(",", ".")
    if items["scale"] or items["offset"]:
        fields |= {"data gain values": by_band("scale", "1"), "data offset values": by_band("offset", "0")}
    if all(listed := by_band("wavelength")):
        unit = next(iter(items["wavelength_units"].values()), "unknown")
        return fields | {"wavelength": listed, "wavelength units": unit}
    if all(listed := by_band("central_wavelength_um")):
        return fields | {"wavelength": listed, "wavelength units": "um"}
    for names in (
        by_band("description"),
        (tiff.imagej_metadata or {}).get("Labels", []),
        [page.tags.valueof(_PAGE_NAME, page.description) for page in pages],
    ):
        if len(nm := _named_wavelengths(names)) == bands == len(set(nm)):
            return fields | {"wavelength": list(map(str, nm)), "wavelength units": "nm"}
    return fields


def _named_wavelengths(names: Sequence[str]) -> list[float]:
    """The nm in names such as ``Red (668 nm)``, ``0.668 Micrometers`` or a bare ``668``."""
    nm = []
    for name in (str(name)[:200] for name in names):
        if found := _NAMED_BAND.search(name):
            nm.append(float(found[1]) * (1 if found[2][0] in "nN" else 1000))
        elif re.fullmatch(r"[0-9]{3,4}(\.[0-9]+)?", name) and float(name) >= 180:
            nm.append(float(name))
    return nm


def _geotags(page: Any) -> tuple[tuple[Any, ...], ...]:
    """The tags of the georeference, as tifffile takes them for writing."""
    found = (page.tags[code] for code in _GEOTAGS if code in page.tags)
    return tuple((tag.code, int(tag.dtype), tag.count, tag.value) for tag in found)


def _place_fields(page: Any) -> dict[str, Any]:
    """ENVI's ``map info`` for an upright image. It can name UTM and degrees on WGS 84; others are arbitrary."""
    scale, ties, matrix, keys = (page.tags.valueof(code, ()) for code in _GEOTAGS[:4])
    if len(matrix) == 16 and not (matrix[1] or matrix[4]):
        scale, ties = (matrix[0], -matrix[5]), (0, 0, 0, matrix[3], matrix[7], 0)
    if len(scale) < 2 or len(ties) != 6:
        return {}
    stated = dict(zip(keys[4::4], keys[7::4], strict=False))
    corner = 1.5 if stated.get(1025) == 2 else 1  # the tie point may be a pixel's centre
    grid = [ties[0] + corner, ties[1] + corner, ties[3], ties[4], *scale[:2]]
    hemisphere, zone = divmod(stated.get(3072, 0), 100)
    if hemisphere in (326, 327) and 1 <= zone <= 60:
        info = ["UTM", *grid, zone, "North" if hemisphere == 326 else "South", "WGS-84", "units=Meters"]
    elif stated.get(2048) == 4326 and 3072 not in stated:
        info = ["Geographic Lat/Lon", *grid, "WGS-84", "units=Degrees"]
    else:
        info = ["Arbitrary", *grid]
    return {"map info": list(map(str, info))}
