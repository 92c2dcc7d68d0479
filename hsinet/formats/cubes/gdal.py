"""The one way to open a file with GDAL, and a cube's place on the earth.

Some formats, and some files that lie beside a picture, can send GDAL to other paths or addresses. So each file is
opened with one named driver, and GDAL looks beside it only to read metadata.
"""

import html
import logging
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.cube import Header, Place
from hsinet.formats.cubes.envi import PLACE_FIELDS, parse_envi, write_envi

_FORMATS = {"GTiff": "a TIFF picture", "PNG": "a picture", "ENVI": "an ENVI cube"}
_DAMAGE = re.compile(r"(?i)IO error|can ?not read|failed to read|seek error")
_GRID_WITH_PATH = re.compile(r"(?is)(PARAMETERFILE|PROJ4_GRIDS|(grids?|init|file|model)\s*=).*[/\\]")


@contextmanager
def opened(file: Path, driver: str = "GTiff", *, metadata: bool = False, page: int = 0) -> Iterator[Any]:
    """A rasterio dataset. Whatever goes wrong inside the block is reported as a fault of the file.

    Args:
        metadata: Also read the georeference, and an ``.aux.xml`` or a world file beside it. Do not ask such a
            dataset for masks or overviews, which GDAL would open with any driver.
        page: The offset of a TIFF's page, if another than the first is wanted.
    """
    import rasterio

    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    beside = file.with_name(f"{file.name}.aux.xml")
    if metadata and beside.is_file():
        for system in re.findall(r"(?i)<SRS\b[^<]*", beside.read_text("latin-1")):
            refuse_linked_system(html.unescape(system), beside)
    name = f"GTIFF_DIR:off:{page}:{file.absolute()}" if page else file.absolute()
    options = {"GEOREF_SOURCES": "NONE"} if driver == "GTiff" and not metadata else {}
    with (
        refusing_damage(file, "rasterio._env", _FORMATS[driver]),
        rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE" if metadata else "EMPTY_DIR", GTIFF_DIRECT_IO=True),
        rasterio.open(name, driver=driver, **options) as dataset,
    ):
        if "OVERVIEW_FILE" in {key.upper() for key in dataset.tags(ns="OVERVIEWS")}:
            raise InputError(f"{file} names another file as its overviews. Export it again without them.")
        yield dataset


@contextmanager
def refusing_damage(file: Path, logger_name: str, kind: str) -> Iterator[None]:
    """Refuse a file that a library cannot read, or of which it logs that it skips a part: that may be the gains."""
    damage = []
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        if record.thread == thread and (
            record.levelno >= logging.ERROR or _DAMAGE.search(record.getMessage())
        ):
            damage.append(record.getMessage())
        return record.thread != thread

    logger = logging.getLogger(logger_name)
    logger.addFilter(is_of_another_thread)
    try:
        yield
        if damage:
            raise ValueError(damage[0])
    except (InputError, PermissionError):
        raise
    except Exception as error:  # the libraries and their codecs raise all kinds
        cause = error.__cause__ or error
        raise InputError(f"{file} cannot be read as {kind} ({cause}). Copy it again.") from error
    finally:
        logger.removeFilter(is_of_another_thread)


def refuse_linked_system(definition: str, file: Path) -> None:
    """Refuse the text of a coordinate system that gives the path of a correction grid, which PROJ would open."""
    if _GRID_WITH_PATH.search(definition):
        raise InputError(
            f"The coordinate system of {file} names another file. Export it again in a system with an EPSG code."
        )


def checked_crs(crs: Any, file: Path) -> Any:
    """A file's coordinate system, or None if it is no system of the earth."""
    if not (crs and (crs.is_projected or crs.is_geographic)):
        return None
    refuse_linked_system(crs.to_wkt(version="WKT2_2019"), file)
    return crs


def dataset_place(dataset: Any, file: Path) -> Place | None:
    """The georeference of a rasterio dataset, if it has one. ``file`` is named in errors."""
    transform = dataset.transform
    if transform.is_degenerate or (transform.is_identity and not dataset.crs):
        return None
    return Place(transform, checked_crs(dataset.crs, file))


def place_of(header: Header) -> Place | None:
    """Where a cube lies: by a GeoTIFF's tags, or else by ENVI's ``map info``."""
    if header.place or "map info" not in header.fields:
        return header.place
    refuse_linked_system(str(header.fields.get("coordinate system string", "")), header.file)
    # GDAL is given a tidy header of one pixel, since it reads fewer makers' headers than we do.
    with tempfile.TemporaryDirectory() as folder:
        pixel = Path(folder, "pixel.hdr")
        write_envi(pixel, np.zeros((1, 1, 1), np.float32), np.ones(1), envi_place_fields(header))
        with opened(pixel.with_suffix(".img"), "ENVI", metadata=True) as dataset:
            return dataset_place(dataset, header.file)


def envi_place_fields(header: Header) -> dict[str, Any]:
    """The fields of an ENVI header that put another cube where this one lies."""
    described = header
    if header.place:
        import rasterio

        with tempfile.TemporaryDirectory() as folder:
            pixel = Path(folder, "pixel.hdr")
            layout = {"width": 1, "height": 1, "count": 1, "dtype": "float32", **header.place._asdict()}
            with rasterio.open(pixel.with_suffix(".img"), "w", driver="ENVI", **layout):
                pass
            described = parse_envi(pixel.read_text("utf-8", "replace"), pixel)
    return {key: value for key, value in described.fields.items() if key in PLACE_FIELDS}


def write_geotiff(file: Path, values: np.ndarray, names: list[str], place: Place) -> None:
    """Write (lines, samples, layers) floats, which are NaN where there is no value."""
    import rasterio

    lines, samples, layers = values.shape
    layout = {"height": lines, "width": samples, "count": layers, "dtype": values.dtype.name}
    with rasterio.open(file, "w", driver="GTiff", nodata=np.nan, **layout, **place._asdict()) as dataset:
        dataset.descriptions = names
        step = max(1, 2**22 // (samples * layers))
        for top in range(0, lines, step):
            piece = values[top : top + step]
            dataset.write(piece.transpose(2, 0, 1), window=((top, top + len(piece)), (0, samples)))
