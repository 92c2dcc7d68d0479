"""Read TIFF and GeoTIFF files as cubes, through rasterio.

GDAL sees the pages of a TIFF as separate pictures. For a stack with one band on each page, tifffile lists the pages
and their names.
"""

import html
import itertools
import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.band_names import wavelength_from_name
from hsinet.formats.cubes.cube import (
    MAX_BANDS,
    Cube,
    Georeference,
    Header,
    PackedCube,
    Window,
    split_into_windows,
)
from hsinet.formats.cubes.envi import Fields, header_from_fields, layout_fields
from hsinet.formats.cubes.gdal import dataset_georeference, open_raster, report_read_errors

TIFF_SUFFIXES = (".tif", ".tiff")
# A small file that unpacks to a huge one could fill the disk.
_ALWAYS_ALLOWED_BYTES = 2**25  # any file may unpack to this size
_MAX_COMPRESSION_RATIO = 1000  # or to this many times its own size
_MAX_BLOCK_BYTES = 2**29  # of a strip or a tile, which is unpacked in memory
_OPAQUE = (1, 255, 65535)  # the values of a visible pixel in an alpha band
_RGB = ["red", "green", "blue"]
_ALPHA_NAME = re.compile(r"(?i)alpha|mask|transparency")


@dataclass
class _Stack:
    """The pages of a TIFF that stores one band on each page."""

    pages: list[int]  # their byte offsets; a large ImageJ stack lists only its first page
    count: int
    start: int | None  # the byte offset of the values, if they are uncompressed and contiguous
    names: list[str]


@dataclass
class _Tiff:
    """A TIFF's layout and metadata, which are known before its pixels are read."""

    file: Path
    size: tuple[int, int]  # lines and samples
    dtype: np.dtype  # with the file's byte order
    bits: int
    block: tuple[int, int]  # the lines and samples of a strip or a tile
    interleave: str
    colours: list[str]  # GDAL's word for each band except the alpha bands, such as "red", "gray" or "palette"
    alpha: list[int]  # the bands that are 0 where a pixel has no data, counted from 1
    has_mask: bool  # whether the file itself holds a no-data mask
    mask_file: Path | None
    nodata: float | None
    place: Georeference | None
    start: int | None  # the byte offset of the values, if they are uncompressed and contiguous
    is_plain: bool  # whether Pillow can read the file without losing anything
    stack: _Stack | None
    band_axis: str | None  # as in `Header`
    fields: dict[str, Any] = field(default_factory=dict)  # the bands' metadata, as ENVI header fields

    @property
    def is_picture(self) -> bool:
        """Whether the file is an ordinary grey or colour picture, and not a spectral cube."""
        if self.band_axis or self.dtype.kind == "f" or "wavelength" in self.fields:
            return False
        names = [name.lower() for name in self.fields.get("band names", [])]
        has_spectral_names = any(map(wavelength_from_name, names)) and names != _RGB
        return len(self.colours) == 1 or (
            self.colours == _RGB and self.dtype.kind == "u" and not has_spectral_names
        )

    @property
    def has_nodata_pixels(self) -> bool:
        """Whether the file can mark whole pixels as having no data, by an alpha band, a mask or a no-data colour."""
        has_nodata_colour = self.is_picture and len(self.colours) == 3 and self.nodata is not None
        return bool(self.alpha or self.has_mask or self.mask_file or has_nodata_colour)


def is_tiff_cube(file: Path) -> bool:
    """Whether a file is a TIFF that holds a spectral cube, and not an ordinary grey or colour picture."""
    try:
        return file.suffix.lower() in TIFF_SUFFIXES and not _read_tiff(file).is_picture
    except (InputError, OSError):  # the fault is reported when the file is read
        return False


def is_plain_picture(file: Path) -> bool:
    """Whether Pillow can read a TIFF picture without losing bit depth, no-data pixels or a georeference."""
    return _read_tiff(file).is_plain


def open_tiff(file: Path, stated: Fields | None = None) -> Cube:
    """Open a TIFF as a cube. ``stated`` are the fields of an ENVI header beside it, which override its tags.

    Uncompressed, contiguous values are memory-mapped. Others are decompressed only when they are read.
    """
    tiff = _read_tiff(file)
    bands = tiff.stack.count if tiff.stack else len(tiff.colours)
    # The values become float32 if they need NaN for no-data pixels, or are int8, which ENVI does not have.
    keeps_type = not tiff.has_nodata_pixels and tiff.dtype.name != "int8"
    start = tiff.start if keeps_type else None
    unpacked_dtype = np.dtype(tiff.dtype.name if keeps_type else np.float32)
    dtype = unpacked_dtype if start is None else tiff.dtype  # a mapped file keeps its byte order
    fields = {**tiff.fields, **(stated or {}), **layout_fields((*tiff.size, bands), dtype, tiff.interleave)}
    header = header_from_fields(fields | {"header offset": str(start or 0), "file type": "TIFF"}, file)
    header = replace(header, place=tiff.place, band_axis=tiff.band_axis)
    if tiff.alpha and not tiff.is_picture:
        note = f"Band {tiff.alpha[-1]} only marks which pixels have data, so it is left out of the spectra."
        header = replace(header, notes=(*header.notes, note))
    if tiff.is_picture and bands == 3 and not stated:
        header = replace(header, white=2**tiff.bits - 1, ignore=None)
    elif tiff.dtype.kind == "u" and not header.ceiling and tiff.bits < 8 * dtype.itemsize:
        header = replace(header, ceiling=2**tiff.bits - 1)

    if start is not None:
        if file.stat().st_size < header.file_size:
            raise InputError(
                f"{file} cannot be read: it ends before its last band is complete. Copy it again."
            )
        return PackedCube(header, file, partial(header.mapped, file))
    if math.prod(tiff.block) * (bands if tiff.interleave == "bip" else 1) * tiff.bits > 8 * _MAX_BLOCK_BYTES:
        raise InputError(
            f"{file} has a strip (a block of lines stored together) of over {_MAX_BLOCK_BYTES // 2**20} MiB, "
            "which is hsinet's limit. Save it in tiles, or without compression."
        )
    header = replace(header, block=tiff.block)
    unpacked = cache(partial(_unpack, tiff, header))
    read_window = None if tiff.stack else partial(_read_window, tiff, dtype)
    return PackedCube(header, file, lambda: header.mapped(unpacked()), read_window)


def files_beside_tiff(file: Path) -> list[Path]:
    """Return a TIFF's existing sidecar files: its ``.aux.xml``, mask and world file. Other formats have none."""
    if file.suffix.lower() not in TIFF_SUFFIXES:
        return []
    names = [f"{file.name}.aux.xml", f"{file.name}.msk", f"{file.stem}.tfw"]
    return list(filter(Path.exists, map(file.with_name, names)))


def _read_tiff(file: Path) -> _Tiff:
    """Return a TIFF's layout and metadata, from a cache while neither it nor its sidecar files have changed."""
    states = (part.stat() for part in [file, *files_beside_tiff(file)])
    return _read_tiff_cached(
        file, tuple((state.st_mtime_ns, state.st_ctime_ns, state.st_size) for state in states)
    )


@lru_cache(maxsize=4096)
def _read_tiff_cached(file: Path, changed: object) -> _Tiff:
    """Read a TIFF's layout and metadata. ``changed`` (the files' times and sizes) is only a cache key."""
    with open_raster(file, metadata=True) as dataset:
        if dataset.count > MAX_BANDS or not re.match("u?int|float", dataset.dtypes[0]):
            raise InputError(
                f"{file} must hold whole or real numbers, in at most {MAX_BANDS:,} bands. Export it again as "
                "integers or floats."
            )
        colours = [colour.name for colour in dataset.colorinterp]
        place = dataset_georeference(dataset, file)
        nodata = dataset.nodata
        alpha = _alpha_bands(dataset, colours, is_photograph=place is None and dataset.dtypes[0] == "uint8")
        kept = [band for band in dataset.indexes if band not in alpha]
        stack = _read_stack(file) if dataset.count == 1 or dataset.subdatasets else None
        fields = _band_fields(dataset, kept, stack)
    with file.open("rb") as handle:
        byte_order = ">" if handle.read(2) == b"MM" else "<"
    with open_raster(file) as dataset:
        dtype = np.dtype(dataset.dtypes[0]).newbyteorder(byte_order)
        bits = int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8 * dtype.itemsize))
        is_inverted = "MINISWHITE" in dataset.tags(ns="IMAGE_STRUCTURE")
        is_bip = dataset.count > 1 and dataset.interleaving.name == "pixel"
        has_mask = [flag.name for flag in dataset.mask_flag_enums[0]] == ["per_dataset"]
        mask_file = file.with_name(f"{file.name}.msk")
        has_mask_file = mask_file.is_file() and not has_mask
        is_more_than_colours = place or has_mask or has_mask_file or nodata is not None or bits > 8
        is_marked = all(colours[band - 1] == "alpha" for band in alpha)
        start = stack.start if stack else _data_offset(dataset, is_bip)
        # tifffile stores an array with three or four lines as colour planes, and any other array as pages.
        is_array = stack or (colours[0] == "red" and not is_bip and bits > 8)
        band_axis = _band_axis(dataset) if is_array else None
        if stack and not band_axis:
            band_axis = "first"
        return _Tiff(
            file=file,
            size=dataset.shape,
            dtype=dtype,
            bits=bits,
            block=dataset.block_shapes[0],
            interleave="bip" if is_bip else "bsq",
            colours=[colours[band - 1] for band in kept],
            alpha=alpha,
            has_mask=has_mask,
            mask_file=mask_file if has_mask_file else None,
            nodata=nodata,
            place=place,
            start=start if bits == 8 * dtype.itemsize else None,
            is_plain=is_inverted or (colours[0] != "gray" and is_marked and not is_more_than_colours),
            stack=stack,
            band_axis=band_axis,
            fields=fields,
        )


def _alpha_bands(dataset: Any, colours: list[str], is_photograph: bool) -> list[int]:
    """Return the numbers, counted from 1, of the alpha bands, which only mark the pixels that have data.

    Many programs do not label such a band as alpha, and others label any fourth band so, even an infrared one. So the
    last band's name and values are examined too. If ``is_photograph`` (8 bits and no georeference), a last band that
    ``colours`` labels as alpha needs no check of its values.
    """
    last = dataset.count
    marked = [band for band, colour in enumerate(colours, 1) if colour == "alpha" and 1 < band < last]
    name = dataset.descriptions[-1] or ""
    if last == 1 or wavelength_from_name(name) or _wavelength_tag(dataset, last):
        return marked
    if _ALPHA_NAME.fullmatch(name) or (colours[-1] == "alpha" and is_photograph):
        return [*marked, last]
    if math.prod(dataset.block_shapes[0]) * last > _MAX_BLOCK_BYTES:
        return marked
    seen = []
    for values in _sample_windows(dataset, last):
        if np.isin(values, (0, *_OPAQUE)).mean() < 0.5:  # as in most files, which need no further look
            return marked
        seen.append(values.ravel())
    values = np.concatenate(seen)
    peak = values.max()
    # An alpha band is mostly 0 (no data) or its opaque value: 1, 255 or 65535.
    is_binary = peak in _OPAQUE and np.mean(values[values != 0] == peak) > 0.5
    if colours[-1] == "alpha":
        return [*marked, last] if is_binary or peak == 0 else marked
    return [*marked, last] if is_binary and (peak > 1 or not values.all()) else marked


def _sample_windows(dataset: Any, band: int) -> Iterator[np.ndarray]:
    """Yield the values of 15 small windows spread over one band, the middle one first.

    The no-data value is replaced by 0, unless it is the value of a visible pixel in an alpha band.
    """
    for down, across in itertools.product((0.5, 0, 1, 0.25, 0.75), (0.5, 0, 1)):
        top = int(down * max(0, dataset.height - 2))
        left = int(across * max(0, dataset.width - 256))
        values = np.nan_to_num(dataset.read(band, window=((top, top + 2), (left, left + 256))))
        yield values if dataset.nodata in _OPAQUE else np.where(values == dataset.nodata, 0, values)


def _band_fields(dataset: Any, bands: list[int], stack: _Stack | None) -> dict[str, Any]:
    """Collect the wavelengths, names, gains, offsets and no-data value of ``bands``, as ENVI header fields."""
    fields: dict[str, Any] = {
        "data gain values": [str(gain) for gain in np.take(dataset.scales, np.subtract(bands, 1))],
        "data offset values": [str(offset) for offset in np.take(dataset.offsets, np.subtract(bands, 1))],
    }
    if dataset.nodata is not None:
        fields["data ignore value"] = str(dataset.nodata)
    array = _tifffile_metadata(dataset)
    array_tags = {key: str(value).replace("'", "") for key, value in array.items()}
    file_tags = _normalise_keys(array_tags | dataset.tags() | dataset.tags(ns="ENVI"))
    if scale := file_tags.get("reflectancescalefactor"):
        fields["reflectance scale factor"] = scale

    count = stack.count if stack else len(bands)
    descriptions = dataset.descriptions
    colours = [colour.name for colour in dataset.colorinterp]
    # GDAL and tifffile call the first three bands red, green and blue by default. So colours count as names only if
    # the last band has one too.
    are_colours_meant = wavelength_from_name(colours[bands[-1] - 1]) and not array
    # Band names may be stored in any of these places. The first list that gives a wavelength is used.
    for names in (
        stack.names if stack else [],
        [descriptions[band - 1] or "" for band in bands],
        [file_tags.get(f"band{band}", "") for band in bands],
        _split_list(file_tags.get("bandnames", "")),
        _ome_channels(dataset),
        [colours[band - 1] for band in bands] if are_colours_meant else [],
    ):
        if len(names) == count and any(names):
            fields["band names"] = names
            if any(map(wavelength_from_name, names)):
                break

    stated = [_wavelength_tag(dataset, band) for band in bands]
    listed = (
        stated
        if all(stated)
        else _split_list(file_tags.get("wavelength") or file_tags.get("wavelengths", ""))
    )
    if len(listed) == count:
        unit = (file_tags | _normalise_keys(dataset.tags(bands[0]))).get("wavelengthunits", "unknown")
        if any(re.search("[a-df-z]", text) for text in listed):  # each has its unit
            return fields | {"band names": listed}
        fields |= {"wavelength": listed, "wavelength units": unit}
    return fields


def _wavelength_tag(dataset: Any, band: int) -> str:
    """Return the text of a band's wavelength from its metadata, or "" if there is none."""
    tags = _normalise_keys(dataset.tags(band, "IMAGERY") | dataset.tags(band))
    for key in ("wavelength", "centralwavelength", "centerwavelength"):
        if key in tags:
            return tags[key]
        for unit in ("nm", "um"):
            if key + unit in tags:
                return f"{tags[key + unit]} {unit}"
    return ""


def _normalise_keys(tags: Mapping[str, str]) -> dict[str, str]:
    """Return metadata with each key in lower case and without spaces or punctuation."""
    return {re.sub(r"[\W_]", "", key).lower(): value for key, value in tags.items()}


def _split_list(listed: str) -> list[str]:
    """Split a list that is written as ``{a, b}``, ``[a, b]`` or ``a b`` into its items."""
    inner = listed.strip("{}[]() \n")
    return [item.strip() for item in inner.split("," if "," in inner else None) if item.strip()]


def _data_offset(dataset: Any, is_bip: bool) -> int | None:
    """Return the byte offset of a TIFF's values if they can be memory-mapped, and otherwise None.

    They must be uncompressed and contiguous. ``is_bip`` says that a pixel's bands are stored together.
    """
    lines, samples = dataset.block_shapes[0]
    structure = dataset.tags(ns="IMAGE_STRUCTURE")
    if samples != dataset.width or "COMPRESSION" in structure or "SOURCE_COLOR_SPACE" in structure:
        return None
    line_bytes = samples * np.dtype(dataset.dtypes[0]).itemsize * (dataset.count if is_bip else 1)
    start = int(dataset.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", bidx=1) or 0)
    for band in [1] if is_bip else dataset.indexes:
        for strip, top in enumerate(range(0, dataset.height, lines)):
            offset = dataset.get_tag_item(f"BLOCK_OFFSET_0_{strip}", "TIFF", bidx=band)
            if offset != str(start + ((band - 1) * dataset.height + top) * line_bytes):
                return None
    return start


def _tifffile_metadata(dataset: Any) -> dict[str, Any]:
    """Return the shape and metadata that tifffile stores with an array; empty for a TIFF from another program."""
    description = dataset.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")
    return json.loads(description) if description.startswith('{"shape"') else {}


def _ome_channels(dataset: Any) -> list[str]:
    """Return the channel names in the description of an OME-TIFF, a microscopy format; empty for other TIFFs."""
    description = dataset.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")
    return [html.unescape(name) for name in re.findall(r'<Channel\b[^<>]*\sName="([^"]*)"', description)]


def _band_axis(dataset: Any) -> str | None:
    """Return which axis of an array saved by tifffile has the bands: "first", "last" or "unknown".

    Returns None for a TIFF from another program.
    """
    array = _tifffile_metadata(dataset)
    if not array:
        return None
    axes = str(array.get("axes", "")).upper()
    if len(array["shape"]) < 3 or axes.endswith("YX"):
        return "first"
    return "last" if axes.startswith("YX") else "unknown"


def _read_stack(file: Path) -> _Stack | None:
    """List the pages of a TIFF that has one band on each page. Returns None for a single picture with previews.

    A damaged file is refused, and so are pages that cannot be the bands of one cube.
    """
    import tifffile

    with report_read_errors(file, "tifffile", "a TIFF picture"), tifffile.TiffFile(file) as tiff:
        if len(tiff.pages) > 2 * MAX_BANDS:
            raise InputError(
                f"{file} has {len(tiff.pages):,} pages, but the limit is {MAX_BANDS:,} bands. Save one cube per file."
            )
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        # Both libraries would silently return only the pages before the damage.
        if any(tiff.filehandle.read(tiff.tiff.offsetsize)):
            raise ValueError(f"the file stops after page {len(tiff.pages)}")
        first, *others = (page.aspage() for page in tiff.pages)
        pages = [
            first,
            *(page for page in others if page.shaped[2:4] == first.shaped[2:4] and not page.is_mask),
        ]
        imagej = tiff.imagej_metadata or {}
        is_one_run = all(
            page.is_final and page.dataoffsets[0] == first.dataoffsets[0] + number * first.nbytes
            for number, page in enumerate(pages)
        )
        count = imagej.get("images", 1) if is_one_run and len(pages) == 1 else len(pages)
        if count == 1:
            return None
        if any((page.shape, page.dtype) != (first.shape, first.dtype) or page.ndim > 2 for page in pages):
            raise InputError(
                f"{file} holds {count} pictures that are in colour or differ in number type, so they are not the "
                "bands of one cube. Save each picture in a file of its own."
            )
        if sum(imagej.get(axis, 1) > 1 for axis in ("channels", "slices", "frames")) > 1:
            raise InputError(
                f"{file} is a stack over more than one axis, such as bands and time. Save one cube per file."
            )
        names = imagej.get("Labels") or [page.tags.valueof("PageName", page.description) for page in pages]
        names = [str(name) for name in names] if len(names) == count and all(names) else []
        start = first.dataoffsets[0] if is_one_run else None
        return _Stack([page.offset for page in pages], count, start, names)


def _read_window(tiff: _Tiff, dtype: np.dtype, window: Window, page: int = 0) -> np.ndarray:
    """Read a rectangle of a TIFF as an array (lines, samples, bands), with NaN for transparent pixels.

    ``page`` is the byte offset of a page, or 0 for the first.
    """
    bounds = tuple((part.start, part.stop) for part in window)
    # GDAL keeps decompressed data in memory until the file is closed, so the file is opened again for each window.
    with open_raster(tiff.file, page=page) as dataset:
        kept = [band for band in dataset.indexes if band not in tiff.alpha]
        planes = dataset.read(kept, window=bounds, out_dtype=dtype)
        masks = [dataset.read(band, window=bounds) for band in tiff.alpha]
    if tiff.has_mask:
        with open_raster(tiff.file) as dataset:
            masks.append(dataset.read_masks(1, window=bounds))
    if tiff.mask_file:
        with open_raster(tiff.mask_file) as dataset:
            masks.append(dataset.read(1, window=bounds))
    if tiff.has_nodata_pixels and tiff.is_picture and tiff.nodata is not None:
        masks.append((planes != tiff.nodata).any(axis=0))
    for mask in masks:
        has_data = mask > 0
        if not has_data.all():
            np.copyto(planes, np.nan, where=~has_data)
    return planes.transpose(1, 2, 0)


def _unpack(tiff: _Tiff, header: Header) -> IO[bytes]:
    """Decompress a whole TIFF into an unnamed temporary file, laid out as ``header`` declares, and return that file.

    It is refused if it would unpack to a suspiciously large size, or if the disk has too little room.
    """
    if header.file_size > max(_ALWAYS_ALLOWED_BYTES, _MAX_COMPRESSION_RATIO * tiff.file.stat().st_size):
        raise InputError(
            f"{tiff.file} unpacks to over {_MAX_COMPRESSION_RATIO:,} times its size, which is hsinet's limit. "
            "Save it without compression."
        )
    folder = tempfile.gettempdir()
    if shutil.disk_usage(folder).free < 2 * header.file_size:
        raise InputError(
            f"The temporary folder {folder} has no room to unpack {tiff.file}. Free some disk space, or set the "
            "environment variable TMPDIR to a folder on a larger disk."
        )
    target = tempfile.TemporaryFile()  # noqa: SIM115  (it lasts as long as the cube)
    cube = header.mapped(target, "w+")
    pages = tiff.stack.pages if tiff.stack else [0]
    for page, bands in zip(pages, np.array_split(cube, len(pages), axis=2), strict=True):
        for window in split_into_windows(bands.shape, tiff.block):
            bands[window] = _read_window(tiff, header.dtype, window, page)
    return target
