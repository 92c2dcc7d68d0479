"""Open files safely with GDAL, and read and write a cube's georeference.

Some formats, and some files that lie beside a picture, can make GDAL open other paths or network addresses. So each
file is opened with one named driver, and GDAL looks beside it only to read metadata. A coordinate system can name a
grid file of datum shifts, which PROJ looks for while the picture is being opened. So its text is checked first.
"""

import html
import logging
import os
import re
import struct
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.cube import Georeference, Header
from hsinet.formats.cubes.envi import GEOREFERENCE_FIELDS, parse_envi, write_envi

_FORMATS = {"GTiff": "a TIFF picture", "PNG": "a picture", "ENVI": "an ENVI cube"}
_DAMAGE = re.compile(r"(?i)IO error|can ?not read|failed to read|seek error")
# How WKT 2, WKT 1 and PROJ strings name a grid file. The grid "null" is built into PROJ.
_GRID_WITH_PATH = re.compile(r"(?is)\A(?>.*?(PARAMETERFILE|PROJ4_GRIDS|(grids?|init|file|model)\s*=)).*[/\\]")
_GRID_BY_NAME = re.compile(
    r"""(?i)(PARAMETERFILE\W++[^"]*+|PROJ4_GRIDS|grids\s*=)[\s",]*+(?!@?null(?![\w.,]))"""
)
_MISSING_GRID = re.compile(r"proj=\w*gridshift|could not find required grid")  # in PROJ's errors
_GEO_ASCII_TAG = 34737  # the TIFF tag that holds a coordinate system's text
_GRID_ADVICE = "Export it again from a GIS, in a coordinate system that has an EPSG code."


@contextmanager
def open_raster(file: Path, driver: str = "GTiff", *, metadata: bool = False, page: int = 0) -> Iterator[Any]:
    """Open a raster file with rasterio and yield the dataset. Any error in the block is reported as a damaged file.

    Args:
        file: A local file.
        driver: The only GDAL driver that may open it.
        metadata: Also read the georeference, and an ``.aux.xml`` or a world file beside it. Do not ask such a
            dataset for masks or overviews, which GDAL would open with any driver.
        page: The byte offset of a TIFF's page, or 0 for the first page.
    """
    import rasterio

    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    if metadata:
        sidecar = file.with_name(f"{file.name}.aux.xml")
        for definition in _systems_in_sidecar(sidecar):
            refuse_external_grid(definition, sidecar)
        if driver == "GTiff":
            refuse_external_grid(_system_in_tiff(file), file)
    name = f"GTIFF_DIR:off:{page}:{file.absolute()}" if page else file.absolute()
    options = {"GEOREF_SOURCES": "NONE"} if driver == "GTiff" and not metadata else {}
    with (
        report_read_errors(file, "rasterio._env", _FORMATS[driver]),
        rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE" if metadata else "EMPTY_DIR", GTIFF_DIRECT_IO=True),
        rasterio.open(name, driver=driver, **options) as dataset,
    ):
        if "OVERVIEW_FILE" in {key.upper() for key in dataset.tags(ns="OVERVIEWS")}:
            raise InputError(
                f"{file} names another file as its overviews (reduced copies). Export it again without overviews."
            )
        yield dataset


def _systems_in_sidecar(sidecar: Path) -> list[str]:
    """Return the text of each coordinate system in an ``.aux.xml`` file; none if the file does not exist."""
    if not sidecar.is_file():
        return []
    xml = re.sub(
        r"(?is)<!\[CDATA\[(.*?)(?:\]\]>|\Z)", lambda raw: html.escape(raw[1]), sidecar.read_text("latin-1")
    )
    xml = re.sub(r"(?s)<!--.*?(?:-->|\Z)", "", xml)
    return [html.unescape(element) for element in re.findall(r"(?i)<(?:SRS|WKT|GCPList)\b[^<]*", xml)]


def _system_in_tiff(file: Path) -> str:
    """Return the text (WKT) of a custom coordinate system in a GeoTIFF's first page, or "" if it has none.

    A custom system is one without an EPSG code. The tag is read without GDAL, so that it can be checked before GDAL
    uses it. A damaged file also gives "", and is refused when GDAL opens it.
    """
    with file.open("rb") as handle, suppress(struct.error, OSError, ValueError):
        start = handle.read(16)
        order = ">" if start.startswith(b"MM") else "<"
        is_bigtiff = b"+" in start[2:4]
        offset_format = struct.Struct(order + ("Q" if is_bigtiff else "I"))
        count_format = struct.Struct(order + ("Q" if is_bigtiff else "H"))
        entry_format = struct.Struct(order + ("H2xQQ" if is_bigtiff else "H2xII"))
        handle.seek(offset_format.unpack_from(start, offset_format.size)[0])
        (entries,) = count_format.unpack(handle.read(count_format.size))
        for _ in range(min(entries, 2**16)):
            tag, length, offset = entry_format.unpack(handle.read(entry_format.size))
            if tag == _GEO_ASCII_TAG:
                handle.seek(offset)
                return handle.read(min(length, 2**20)).decode("latin-1").partition("ESRI PE String")[2]
    return ""


@contextmanager
def report_read_errors(file: Path, logger_name: str, kind: str) -> Iterator[None]:
    """Turn a library's errors in the block, raised or only logged, into an InputError about ``file``.

    A logged error means that the library skipped a part of the file, which may hold the bands' gains.
    ``logger_name`` is the library's logger, and ``kind`` says what the file should be, as in "a TIFF picture".
    """
    damage = []
    thread = threading.get_ident()

    def record_damage(record: logging.LogRecord) -> bool:
        """Append this thread's logged errors to ``damage``. As a logging filter, it hides all this thread's logs."""
        if record.thread != thread:
            return True
        if record.levelno >= logging.ERROR or _DAMAGE.search(record.getMessage()):
            damage.append(record.getMessage())
        return False

    logger = logging.getLogger(logger_name)
    logger.addFilter(record_damage)
    try:
        yield
        if damage:
            raise ValueError(damage[0])
    except (InputError, PermissionError):
        raise
    except Exception as error:  # the libraries and their codecs raise all kinds
        cause = error.__cause__ or error
        if _MISSING_GRID.search(str(cause)):
            raise InputError(
                f"The coordinate system of {file} needs a grid file of datum shifts that is not installed. "
                f"{_GRID_ADVICE}"
            ) from error
        raise InputError(f"{file} cannot be read as {kind} ({cause}). Copy or export it again.") from error
    finally:
        logger.removeFilter(record_damage)


def refuse_external_grid(definition: str, file: Path) -> None:
    """Refuse the text of a coordinate system that would make PROJ open a path or download a grid file.

    PROJ is GDAL's library for coordinates, and a grid file gives the shifts between two geodetic datums. ``file`` is
    where the ``definition`` came from. A grid that is named without a path is allowed while PROJ is offline, as it is
    by default: PROJ then looks only among its installed grids.
    """
    if _GRID_WITH_PATH.search(definition):
        raise InputError(
            f"The coordinate system of {file} names another file by its path, and hsinet does not open such files. "
            f"{_GRID_ADVICE}"
        )
    may_download = os.environ.get("PROJ_NETWORK", "").upper() in ("ON", "YES", "TRUE")
    if may_download and _GRID_BY_NAME.search(definition):
        raise InputError(
            f"The coordinate system of {file} names a grid file of datum shifts, which would be downloaded because "
            "the environment variable PROJ_NETWORK is on. Set PROJ_NETWORK=OFF. Or export the file again in a "
            "coordinate system that has an EPSG code."
        )


def validate_crs(crs: Any, file: Path) -> Any:
    """Return the coordinate system ``crs`` of ``file``, or None unless it is projected or geographic.

    A system that would make GDAL open or download another file (a grid of datum shifts) is refused.
    """
    if not (crs and (crs.is_projected or crs.is_geographic)):
        return None
    refuse_external_grid(crs.to_wkt(version="WKT2_2019"), file)
    return crs


def dataset_georeference(dataset: Any, file: Path) -> Georeference | None:
    """Return the georeference of a rasterio dataset, or None if it has none. ``file`` is named in errors."""
    transform = dataset.transform
    if transform.is_degenerate or (transform.is_identity and not dataset.crs):
        return None
    return Georeference(transform, validate_crs(dataset.crs, file))


def cube_georeference(header: Header) -> Georeference | None:
    """Return a cube's georeference, from a GeoTIFF's tags or else from ENVI's ``map info``; None if it has none."""
    if header.place or "map info" not in header.fields:
        return header.place
    refuse_external_grid(str(header.fields.get("coordinate system string", "")), header.file)
    # GDAL reads fewer makers' headers than hsinet does, so it is given a clean header for a cube of one pixel.
    with tempfile.TemporaryDirectory() as folder:
        pixel = Path(folder, "pixel.hdr")
        write_envi(pixel, np.zeros((1, 1, 1), np.float32), np.ones(1), envi_georeference_fields(header))
        with open_raster(pixel.with_suffix(".img"), "ENVI", metadata=True) as dataset:
            return dataset_georeference(dataset, header.file)


def envi_georeference_fields(header: Header) -> dict[str, Any]:
    """Return the ENVI header fields, such as ``map info``, that give another cube this cube's georeference."""
    described = header
    if header.place:
        import rasterio

        with tempfile.TemporaryDirectory() as folder:
            pixel = Path(folder, "pixel.hdr")
            # GDAL converts the georeference to ENVI's form when it writes a cube of one pixel.
            layout = {"width": 1, "height": 1, "count": 1, "dtype": "float32", **header.place._asdict()}
            with rasterio.open(pixel.with_suffix(".img"), "w", driver="ENVI", **layout):
                pass
            described = parse_envi(pixel.read_text("utf-8", "replace"), pixel)
    return {key: value for key, value in described.fields.items() if key in GEOREFERENCE_FIELDS}


def write_geotiff(file: Path, values: np.ndarray, names: list[str], place: Georeference) -> None:
    """Write ``values`` (lines, samples, layers) as a GeoTIFF with one of ``names`` for each layer.

    NaN is declared as the no-data value, and ``place`` is the georeference.
    """
    import rasterio

    lines, samples, layers = values.shape
    layout = {"height": lines, "width": samples, "count": layers, "dtype": values.dtype.name}
    with rasterio.open(file, "w", driver="GTiff", nodata=np.nan, **layout, **place._asdict()) as dataset:
        dataset.descriptions = names
        step = max(1, 2**22 // (samples * layers))
        for top in range(0, lines, step):
            piece = values[top : top + step]
            dataset.write(piece.transpose(2, 0, 1), window=((top, top + len(piece)), (0, samples)))
