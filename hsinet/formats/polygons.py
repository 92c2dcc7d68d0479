"""The polygons of plots, from GeoJSON, a shapefile or a GeoPackage.

No file may send GDAL to another path or address. So GeoJSON is read as plain JSON, and pyogrio, which takes no
driver's name, is given only files that start as a shapefile or a GeoPackage does and that link to no other file.
"""

import json
import re
import shutil
import sqlite3
import struct
import tempfile
import warnings
import zipfile
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hsinet.errors import InputError, some
from hsinet.formats.cubes.gdal import checked_crs, refuse_linked_system
from hsinet.formats.text import decode

MOST_PLOTS = 60_000
MOST_BYTES = 2**28
_SHAPEFILE_PARTS = (".shp", ".shx", ".dbf", ".prj", ".cpg")
_SHAPEFILE = struct.pack(">i", 9994)
_POLYGON = 3  # WKB's codes
_COLLECTIONS = (6, 7)

Polygon = list[np.ndarray]  # the outline and then each hole, as (corners, 2) x and y


@dataclass
class Polygons:
    """The plots of one file."""

    shapes: list[list[Polygon]]  # each plot's parts
    facts: list[dict[str, Any]]  # each plot's fields
    crs: Any  # rasterio's; None if the file states none
    ids: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_polygons(file: Path, id_field: str | None = None, layer: str | None = None) -> Polygons:
    """The polygons of a file, each with its id.

    Args:
        id_field: The field of the ids, or several that are joined by ``:``. By default it is ``id``.
        layer: Which to read, where a GeoPackage or a zip has several layers of polygons.
    """
    import rasterio

    if not file.is_file():
        raise InputError(f"There is no file of plots {file}.")
    if file.stat().st_size > MOST_BYTES:
        raise InputError(
            f"{file} holds over {MOST_BYTES // 2**20} MiB. Save the plots alone, as their own file."
        )
    try:
        # GDAL would print its errors too, and pyogrio warns of what it drops, such as heights.
        with rasterio.Env(), warnings.catch_warnings(action="ignore"):
            read = _read(file, layer)
    except (InputError, PermissionError):
        raise
    except Exception as error:  # GDAL, JSON and zip each have their own kinds
        raise InputError(f"{file} cannot be read as polygons ({error}). Export it again.") from error
    kept = [number for number, shape in enumerate(read.shapes) if shape]
    if not 0 < len(kept) <= MOST_PLOTS:
        raise InputError(
            f"{file} has {len(kept):,} polygons, and 1 to {MOST_PLOTS:,} are needed. Points and lines are no plots."
        )
    plots = Polygons(
        [read.shapes[number] for number in kept], [read.facts[number] for number in kept], read.crs
    )
    if others := len(read.shapes) - len(kept):
        plots.notes.append(f"Features of {file.name} that are no polygons are left out: {others:,}.")
    _name_plots(plots, id_field, file)
    return plots


def _read(file: Path, layer: str | None) -> Polygons:
    suffix = file.suffix.lower()
    if layer is not None and suffix not in (".gpkg", ".zip"):
        raise InputError(f"roi.layer has no effect on {file}, which has one layer. Leave it out.")
    if suffix in (".geojson", ".json"):
        return _geojson(file)
    if suffix not in (".shp", ".zip", ".gpkg"):
        raise InputError(
            f"{file} is not a .geojson, .shp, .gpkg or a zipped shapefile. Export the plots as one."
        )
    # pyogrio is given a copy, as it takes some signs in a path for those of an address.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "plots")
        if suffix == ".zip":
            _unpack_shapefile(file, layer, copy)
        else:
            for part in [file, *files_beside_polygons(file)]:
                shutil.copyfile(part, copy.with_suffix(part.suffix.lower()))
        return (
            _geopackage(copy.with_suffix(suffix), layer, file)
            if suffix == ".gpkg"
            else _shapefile(copy, file)
        )


def files_beside_polygons(file: Path) -> list[Path]:
    """A shapefile's other parts, or the edits to a GeoPackage that is still open. Other kinds of file have none."""
    suffixes = {".shp": _SHAPEFILE_PARTS[1:], ".gpkg": [".gpkg-wal"]}.get(file.suffix.lower(), [])
    spelt = (file.with_suffix(suffix.upper() if file.suffix.isupper() else suffix) for suffix in suffixes)
    return list(filter(Path.is_file, spelt))


def _geojson(file: Path) -> Polygons:
    from rasterio.crs import CRS

    content = json.loads(decode(file.read_bytes(), str(file)))
    if isinstance(content, list):
        content = {"features": content}
    features = content.get("features", [content])
    shapes = [_geojson_polygons(feature.get("geometry", feature)) for feature in features]
    facts = []
    for feature in features:
        fields = {name: _plain(value) for name, value in (feature.get("properties") or {}).items()}
        if "id" in feature and "id" not in map(str.lower, fields):
            fields["id"] = _plain(feature["id"])
        facts.append(fields)
    if stated := content.get("crs"):
        name = json.dumps(stated)
        # The first code counts: a second one is that of the heights.
        if code := re.search(r"(?i)(EPSG|ESRI)\W.*?([0-9]{4,6})", name):
            return Polygons(shapes, facts, CRS.from_authority(code[1].upper(), code[2]))
        if "CRS84" not in name:
            return Polygons(shapes, facts, None)
    # The standard says degrees, but programs also write other coordinates and name no system.
    are_degrees = all((np.abs(part[0]) <= [360, 90]).all() for shape in shapes for part in shape)
    return Polygons(shapes, facts, CRS.from_epsg(4326) if are_degrees else None)


def _geojson_polygons(geometry: dict[str, Any] | None) -> list[Polygon]:
    geometry = geometry or {}
    if geometry.get("type") == "GeometryCollection":
        return [polygon for part in geometry["geometries"] for polygon in _geojson_polygons(part)]
    if geometry.get("type") not in ("Polygon", "MultiPolygon"):
        return []
    parts = geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]
    return [[_ring([corner[:2] for corner in ring]) for ring in part] for part in parts if part]


def _ring(corners: Any) -> np.ndarray:
    ring = np.array(corners, float)
    if ring.ndim != 2 or ring.shape[0] < 3 or ring.shape[1] != 2 or not np.isfinite(ring).all():
        raise ValueError("a polygon lacks corners")
    return ring if (ring[0] == ring[-1]).all() and len(ring) > 3 else np.vstack([ring, ring[:1]])


def _shapefile(copy: Path, file: Path) -> Polygons:
    with copy.with_suffix(".shp").open("rb") as handle:
        if handle.read(4) != _SHAPEFILE:
            raise ValueError("it does not start as a shapefile does")
    for suffix in (".shx", ".dbf"):
        if not copy.with_suffix(suffix).exists():
            raise InputError(f"{file} lacks its {suffix} file. A shapefile needs all the files of its name.")
    if copy.with_suffix(".prj").exists():
        refuse_linked_system(copy.with_suffix(".prj").read_text("latin-1"), file)
    return _layer(str(copy.with_suffix(".shp")), None, file)


def _unpack_shapefile(file: Path, layer: str | None, copy: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not Path(member.filename).name.startswith(".")]
        stems = [member.filename[:-4] for member in members if member.filename.lower().endswith(".shp")]
        name = _chosen_layer([Path(stem).name for stem in stems], layer, file)
        stem = next(stem for stem in stems if Path(stem).name == name)
        for member in members:
            suffix = member.filename[-4:].lower()
            if member.filename[:-4] == stem and suffix in _SHAPEFILE_PARTS:
                if member.file_size > MOST_BYTES:
                    raise ValueError(f"it unpacks to over {MOST_BYTES // 2**20} MiB")
                copy.with_suffix(suffix).write_bytes(archive.read(member))


def _geopackage(copy: Path, layer: str | None, file: Path) -> Polygons:
    import pyogrio

    with copy.open("rb") as handle:
        start = handle.read(72)
    if not start.startswith(b"SQLite format 3\0") or start[68:70] != b"GP":
        raise ValueError("it does not start as a GeoPackage does")
    _refuse_links(copy, file)
    layers = pyogrio.list_layers(copy)
    names = [name for name, kind in layers if kind and not re.search("Point|Line", kind)]
    return _layer(str(copy), _chosen_layer(names, layer, file), file)


def _refuse_links(copy: Path, file: Path) -> None:
    """Refuse a GeoPackage that names another file. GDAL's virtual tables do, and plain SQLite lacks their kinds."""
    with closing(sqlite3.connect(copy)) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE CAST(type AS TEXT) LIKE 'table'")
        for (name,) in tables.fetchall():
            try:
                database.execute("SELECT * FROM pragma_table_info(?)", [name])
            except sqlite3.OperationalError as error:
                if str(error) != "no such module: rtree":  # the spatial index
                    raise InputError(
                        f"{file} has a table {name!r} that links to another file. Export the plots alone."
                    ) from error
        for system in database.execute("SELECT * FROM gpkg_spatial_ref_sys"):
            for cell in system:
                refuse_linked_system(str(cell), file)


def _chosen_layer(names: list[str], layer: str | None, file: Path) -> str:
    if not names:
        raise InputError(f"{file} has no layer of polygons. Export the plots again.")
    if layer is None and len(names) == 1:
        return names[0]
    if str(layer) not in names:
        raise InputError(f"{file} has the layers {some(names)}. Name one, as in roi.layer={names[0]}.")
    return str(layer)


def _layer(source: str, layer: str | None, file: Path) -> Polygons:
    import pyogrio.raw
    from rasterio.crs import CRS

    about, numbers, geometries, columns = pyogrio.raw.read(
        source, layer=layer, force_2d=True, return_fids=True, datetime_as_string=True
    )
    key = pyogrio.read_info(source, layer=layer)["fid_column"] if layer else ""
    cells = dict(zip(about["fields"], columns, strict=True))
    if key and key.lower() != "fid":  # a GeoPackage's key, which has a name of the user's
        cells[key] = numbers
    facts = [{name: _plain(column[row]) for name, column in cells.items()} for row in range(len(geometries))]
    shapes = [_wkb_polygons(geometry, 0)[0] if geometry else [] for geometry in geometries]
    if not (stated := about["crs"]):
        return Polygons(shapes, facts, None)
    code = re.fullmatch("([A-Z]+):([0-9]+)", stated)
    crs = CRS.from_authority(*code.groups()) if code else CRS.from_wkt(stated)
    return Polygons(shapes, facts, None if "Undefined" in stated else checked_crs(crs, file))


def _wkb_polygons(wkb: bytes, start: int) -> tuple[list[Polygon], int]:
    """The polygons of the geometry at ``start`` of well-known binary, and where it ends."""
    order = "<" if wkb[start] else ">"
    (kind,) = struct.unpack_from(f"{order}I", wkb, start + 1)
    if kind != _POLYGON and kind not in _COLLECTIONS:
        return [], len(wkb)
    (count,) = struct.unpack_from(f"{order}I", wkb, start + 5)
    start += 9
    found: list[Any] = []
    for _ in range(count):
        if kind == _POLYGON:
            (corners,) = struct.unpack_from(f"{order}I", wkb, start)
            found.append(_ring(np.frombuffer(wkb, f"{order}f8", 2 * corners, start + 4).reshape(-1, 2)))
            start += 4 + 16 * corners
        else:
            parts, start = _wkb_polygons(wkb, start)
            found += parts
    return [found] if kind == _POLYGON and found else found, start


def _plain(value: Any) -> Any:
    """A field's value as a cell. GIS programs hold whole numbers as floats, too."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return None if np.isnan(value) else int(value) if value.is_integer() and abs(value) < 2**53 else value
    return value if isinstance(value, str | int | None) else str(value)


def _name_plots(plots: Polygons, id_field: str | None, file: Path) -> None:
    """Set the ids. A field that alone gives them is then no column of its own, unless it has another name."""
    names = list(dict.fromkeys(name for fields in plots.facts for name in fields))
    if not names and id_field is None:
        plots.ids = [str(number) for number in range(1, len(plots.facts) + 1)]
        plots.notes.append(f"The polygons of {file.name} have no fields, so they are numbered in its order.")
        return
    spelling = {name.lower(): name for name in names} | {name: name for name in names}
    wanted = [id_field] if id_field in spelling else (id_field or "id").split(":")
    unique = [
        name
        for name in names
        if len({fields.get(name) for fields in plots.facts} - {None}) == len(plots.facts)
    ]
    cure = (
        f"Name the field of the plots' ids, as in --plot-id {unique[0]}."
        if unique
        else "Name the fields that together tell the plots apart, as in --plot-id row:column."
    )
    keys = [spelling.get(name) or spelling.get(name.lower()) for name in wanted]
    if None in keys:
        raise InputError(
            f"{file} has no field {wanted[keys.index(None)]!r}. It has: {some(names, 12)}. {cure}"
        )
    for number, fields in enumerate(plots.facts, 1):
        parts = ["" if fields.get(str(key)) is None else str(fields[str(key)]).strip() for key in keys]
        if not all(parts):
            raise InputError(
                f"Polygon {number} of {file} has no {keys[parts.index('')]!r}. Fill it in. Or: {cure}"
            )
        plots.ids.append("_".join(parts))
        if [str(key).lower() for key in keys] == ["id"]:
            del fields[str(keys[0])]
    if repeated := [name for name, count in Counter(plots.ids).items() if count > 1]:
        raise InputError(
            f"{file} has several polygons with the same id: {some(repeated)}. {cure} If they are parts of one "
            "plot, merge them into one feature."
        )
