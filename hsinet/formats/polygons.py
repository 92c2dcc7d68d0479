"""Read the polygons of field plots from GeoJSON, a shapefile or a GeoPackage.

A file must not make GDAL open another path or a network address. So GeoJSON is read as plain JSON. pyogrio cannot be
limited to one driver, so it is given only files that start like a shapefile or a GeoPackage and link to no other file.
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

from hsinet.errors import InputError, first_few
from hsinet.formats.cubes.gdal import refuse_external_grid, validate_crs
from hsinet.formats.text import decode

MAX_PLOTS = 60_000  # their labels must fit in 16 bits
MAX_BYTES = 2**28
_SHAPEFILE_PARTS = (".shp", ".shx", ".dbf", ".prj", ".cpg")
_SHAPEFILE_MAGIC = struct.pack(">i", 9994)
# Geometry types in well-known binary (WKB).
_WKB_POLYGON = 3
_WKB_COLLECTIONS = (6, 7)

Polygon = list[np.ndarray]  # the outline and then each hole, as (corners, 2) x and y


@dataclass
class Polygons:
    """The field plots of one file: their outlines, attribute fields and coordinate system."""

    shapes: list[list[Polygon]]  # each plot's parts
    facts: list[dict[str, Any]]  # each plot's fields
    crs: Any  # rasterio's; None if the file states none
    ids: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_polygons(file: Path, id_field: str | None = None, layer: str | None = None) -> Polygons:
    """Read the plots' polygons from a file, and give each plot an id.

    Args:
        file: A ``.geojson``, ``.shp``, ``.gpkg`` or zipped shapefile.
        id_field: The field that holds the ids, or several joined by ``:``. By default it is ``id``.
        layer: The layer to read, if a GeoPackage or a zip has several layers of polygons.
    """
    import rasterio

    if not file.is_file():
        raise InputError(f"There is no file of plots {file}. Check the path after --plots.")
    if file.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{file} holds over {MAX_BYTES // 2**20} MiB, which is hsinet's limit. Export only the plots' polygons."
        )
    try:
        # GDAL would print its errors too, and pyogrio warns of what it drops, such as heights.
        with rasterio.Env(), warnings.catch_warnings(action="ignore"):
            features = _read_features(file, layer)
    except (InputError, PermissionError):
        raise
    except Exception as error:  # GDAL, JSON and zip each have their own kinds
        raise InputError(f"{file} cannot be read as polygons ({error}). Export it again.") from error
    kept = [number for number, shape in enumerate(features.shapes) if shape]
    if not 0 < len(kept) <= MAX_PLOTS:
        raise InputError(
            f"{file} has {len(kept):,} polygons, but 1 to {MAX_PLOTS:,} are needed. Draw each plot as a polygon: "
            "points and lines are not read."
        )
    plots = Polygons(
        [features.shapes[number] for number in kept],
        [features.facts[number] for number in kept],
        features.crs,
    )
    if len(kept) < len(features.shapes):
        left_out = len(features.shapes) - len(kept)
        plots.notes.append(f"Features of {file.name} that are not polygons are left out: {left_out:,}.")
    _assign_ids(plots, id_field, file)
    return plots


def _read_features(file: Path, layer: str | None) -> Polygons:
    """Read all features of a file with the reader for its suffix. A feature that is not a polygon gets no shapes."""
    suffix = file.suffix.lower()
    if layer is not None and suffix not in (".gpkg", ".zip"):
        raise InputError(f"roi.layer has no effect on {file}, which has one layer. Leave it out.")
    if suffix in (".geojson", ".json"):
        return _read_geojson(file)
    if suffix not in (".shp", ".zip", ".gpkg"):
        raise InputError(
            f"{file} is not a .geojson, .shp, .gpkg or a zipped shapefile. Export the plots in one of these formats."
        )
    # pyogrio is given a copy, because it would read some characters in a path as parts of a URL.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "plots")
        if suffix == ".zip":
            _unpack_shapefile(file, layer, copy)
        else:
            for part in [file, *files_beside_polygons(file)]:
                shutil.copyfile(part, copy.with_suffix(part.suffix.lower()))
        if suffix == ".gpkg":
            return _read_geopackage(copy.with_suffix(suffix), layer, file)
        return _read_shapefile(copy, file)


def files_beside_polygons(file: Path) -> list[Path]:
    """Return the files that belong with a file of plots: a shapefile's other parts, or a GeoPackage's unsaved edits."""
    suffixes = {".shp": _SHAPEFILE_PARTS[1:], ".gpkg": [".gpkg-wal"]}.get(file.suffix.lower(), [])
    candidates = (
        file.with_suffix(suffix.upper() if file.suffix.isupper() else suffix) for suffix in suffixes
    )
    return list(filter(Path.is_file, candidates))


def _read_geojson(file: Path) -> Polygons:
    """Read the features and the coordinate system of a GeoJSON file."""
    from rasterio.crs import CRS

    content = json.loads(decode(file.read_bytes(), str(file)))
    if isinstance(content, list):
        content = {"features": content}
    features = content.get("features", [content])
    shapes = [_geojson_polygons(feature.get("geometry", feature)) for feature in features]
    facts = []
    for feature in features:
        fields = {name: _to_cell(value) for name, value in (feature.get("properties") or {}).items()}
        if "id" in feature and "id" not in map(str.lower, fields):
            fields["id"] = _to_cell(feature["id"])
        facts.append(fields)
    if stated := content.get("crs"):
        name = json.dumps(stated)
        # The first code is the horizontal system. A second one would be that of the heights.
        if code := re.search(r"(?i)(EPSG|ESRI)\W.*?([0-9]{4,6})", name):
            return Polygons(shapes, facts, CRS.from_authority(code[1].upper(), code[2]))
        if "CRS84" not in name:
            return Polygons(shapes, facts, None)
    # The standard says degrees, but programs also write other coordinates and name no system.
    are_degrees = all((np.abs(part[0]) <= [360, 90]).all() for shape in shapes for part in shape)
    return Polygons(shapes, facts, CRS.from_epsg(4326) if are_degrees else None)


def _geojson_polygons(geometry: dict[str, Any] | None) -> list[Polygon]:
    """Return the polygons in a GeoJSON geometry; none for points and lines."""
    geometry = geometry or {}
    if geometry.get("type") == "GeometryCollection":
        return [polygon for part in geometry["geometries"] for polygon in _geojson_polygons(part)]
    if geometry.get("type") not in ("Polygon", "MultiPolygon"):
        return []
    parts = geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]
    return [[_closed_ring([corner[:2] for corner in ring]) for ring in part] for part in parts if part]


def _closed_ring(corners: Any) -> np.ndarray:
    """Check a polygon's ``corners`` and return them as a closed ring (corners, 2), whose last corner is its first."""
    ring = np.array(corners, float)
    if ring.ndim != 2 or ring.shape[0] < 3 or ring.shape[1] != 2 or not np.isfinite(ring).all():
        raise ValueError("a polygon lacks corners")
    return ring if (ring[0] == ring[-1]).all() and len(ring) > 3 else np.vstack([ring, ring[:1]])


def _read_shapefile(copy: Path, file: Path) -> Polygons:
    """Check and read the temporary ``copy`` of a shapefile. ``file`` is the original, which messages name."""
    with copy.with_suffix(".shp").open("rb") as handle:
        if handle.read(4) != _SHAPEFILE_MAGIC:
            raise ValueError("it does not start as a shapefile does")
    for suffix in (".shx", ".dbf"):
        if not copy.with_suffix(suffix).exists():
            raise InputError(
                f"{file} lacks its {suffix} file. Copy all the files of the shapefile, which share its name, into one "
                "folder."
            )
    if copy.with_suffix(".prj").exists():
        refuse_external_grid(copy.with_suffix(".prj").read_text("latin-1"), file)
    return _read_layer(str(copy.with_suffix(".shp")), None, file)


def _unpack_shapefile(file: Path, layer: str | None, copy: Path) -> None:
    """Extract the parts of one shapefile from the zip ``file``, to the path ``copy`` with each part's suffix.

    ``layer`` names the shapefile if the zip has several.
    """
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not Path(member.filename).name.startswith(".")]
        stems = [member.filename[:-4] for member in members if member.filename.lower().endswith(".shp")]
        name = _choose_layer([Path(stem).name for stem in stems], layer, file)
        stem = next(stem for stem in stems if Path(stem).name == name)
        for member in members:
            suffix = member.filename[-4:].lower()
            if member.filename[:-4] == stem and suffix in _SHAPEFILE_PARTS:
                if member.file_size > MAX_BYTES:
                    raise ValueError(f"it unpacks to over {MAX_BYTES // 2**20} MiB")
                copy.with_suffix(suffix).write_bytes(archive.read(member))


def _read_geopackage(copy: Path, layer: str | None, file: Path) -> Polygons:
    """Check the temporary ``copy`` of a GeoPackage and read one layer. Messages name the original, ``file``."""
    import pyogrio

    with copy.open("rb") as handle:
        start = handle.read(72)
    if not start.startswith(b"SQLite format 3\0") or start[68:70] != b"GP":
        raise ValueError("it does not start as a GeoPackage does")
    _refuse_links(copy, file)
    layers = pyogrio.list_layers(copy)
    names = [name for name, kind in layers if kind and not re.search("Point|Line", kind)]
    return _read_layer(str(copy), _choose_layer(names, layer, file), file)


def _refuse_links(copy: Path, file: Path) -> None:
    """Refuse a GeoPackage whose virtual tables or coordinate systems would make GDAL open another file.

    ``copy`` is the temporary copy to check, and messages name the original, ``file``. A virtual table of GDAL is
    recognised by the error that SQLite raises when it is asked for the table's columns.
    """
    with closing(sqlite3.connect(copy)) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE CAST(type AS TEXT) LIKE 'table'")
        for (name,) in tables.fetchall():
            try:
                database.execute("SELECT * FROM pragma_table_info(?)", [name])
            except sqlite3.OperationalError as error:
                if str(error) != "no such module: rtree":  # the spatial index
                    raise InputError(
                        f"{file} has a table {name!r} that links to another file. Export only the plots' layer."
                    ) from error
        for system in database.execute("SELECT * FROM gpkg_spatial_ref_sys"):
            for cell in system:
                refuse_external_grid(str(cell), file)


def _choose_layer(names: list[str], layer: str | None, file: Path) -> str:
    """Return the name of the layer to read: the user's ``layer``, or else the only one in ``names``.

    If that gives no layer, the file is refused.
    """
    if not names:
        raise InputError(f"{file} has no layer of polygons. Export the plots again, as polygons.")
    if layer is None and len(names) == 1:
        return names[0]
    if str(layer) not in names:
        raise InputError(f"{file} has the layers {first_few(names)}. Name one, as in roi.layer={names[0]}.")
    return str(layer)


def _read_layer(source: str, layer: str | None, file: Path) -> Polygons:
    """Read one layer's features and coordinate system from the path ``source`` with pyogrio. Messages name ``file``."""
    import pyogrio.raw
    from rasterio.crs import CRS

    layer_info, feature_ids, geometries, columns = pyogrio.raw.read(
        source, layer=layer, force_2d=True, return_fids=True, datetime_as_string=True
    )
    key = pyogrio.read_info(source, layer=layer)["fid_column"] if layer else ""
    cells = dict(zip(layer_info["fields"], columns, strict=True))
    if key and key.lower() != "fid":  # a GeoPackage's primary key, if the user has named it
        cells[key] = feature_ids
    facts = [
        {name: _to_cell(column[row]) for name, column in cells.items()} for row in range(len(geometries))
    ]
    shapes = [_wkb_polygons(geometry, 0)[0] if geometry else [] for geometry in geometries]
    if not (stated := layer_info["crs"]):
        return Polygons(shapes, facts, None)
    code = re.fullmatch("([A-Z]+):([0-9]+)", stated)
    crs = CRS.from_authority(*code.groups()) if code else CRS.from_wkt(stated)
    return Polygons(shapes, facts, None if "Undefined" in stated else validate_crs(crs, file))


def _wkb_polygons(wkb: bytes, start: int) -> tuple[list[Polygon], int]:
    """Parse the well-known binary (WKB) geometry at the offset ``start``. Returns its polygons and its end offset."""
    order = "<" if wkb[start] else ">"
    (kind,) = struct.unpack_from(f"{order}I", wkb, start + 1)
    if kind != _WKB_POLYGON and kind not in _WKB_COLLECTIONS:
        return [], len(wkb)
    (count,) = struct.unpack_from(f"{order}I", wkb, start + 5)
    start += 9
    found: list[Any] = []
    for _ in range(count):
        if kind == _WKB_POLYGON:
            (corners,) = struct.unpack_from(f"{order}I", wkb, start)
            found.append(
                _closed_ring(np.frombuffer(wkb, f"{order}f8", 2 * corners, start + 4).reshape(-1, 2))
            )
            start += 4 + 16 * corners
        else:
            parts, start = _wkb_polygons(wkb, start)
            found += parts
    if kind == _WKB_POLYGON and found:
        return [found], start
    return found, start


def _to_cell(value: Any) -> Any:
    """Convert a field's value to text, an int, a float or None. A float such as 7.0 becomes 7."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        if np.isnan(value):
            return None
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    return value if isinstance(value, str | int | None) else str(value)


def _assign_ids(plots: Polygons, id_field: str | None, file: Path) -> None:
    """Set ``plots.ids`` from the fields in ``id_field``, and refuse missing or repeated ids.

    If the ids come from a field named ``id``, that field is removed from the plots' attributes (``facts``). Plots
    without any field are numbered in order, with a note.
    """
    names = list(dict.fromkeys(name for fields in plots.facts for name in fields))
    if not names and id_field is None:
        plots.ids = [str(number) for number in range(1, len(plots.facts) + 1)]
        plots.notes.append(
            f"The polygons of {file.name} have no fields to take ids from, so they are numbered in the file's order."
        )
        return
    spelling = {name.lower(): name for name in names} | {name: name for name in names}
    wanted = [id_field] if id_field in spelling else (id_field or "id").split(":")
    unique = [
        name
        for name in names
        if len({fields.get(name) for fields in plots.facts} - {None}) == len(plots.facts)
    ]
    advice = (
        f"Name the field of the plots' ids, as in --plot-id {unique[0]}."
        if unique
        else "Name the fields that together tell the plots apart, as in --plot-id row:column."
    )
    keys = [spelling.get(name) or spelling.get(name.lower()) for name in wanted]
    if None in keys:
        raise InputError(
            f"{file} has no field {wanted[keys.index(None)]!r}. Its fields: {first_few(names, 12)}. {advice}"
        )
    for number, fields in enumerate(plots.facts, 1):
        parts = ["" if fields.get(str(key)) is None else str(fields[str(key)]).strip() for key in keys]
        if not all(parts):
            raise InputError(
                f"Polygon {number} of {file} has no {keys[parts.index('')]!r}. Fill it in, or use other ids. {advice}"
            )
        plots.ids.append("_".join(parts))
        if [str(key).lower() for key in keys] == ["id"]:
            del fields[str(keys[0])]
    if repeated := [name for name, count in Counter(plots.ids).items() if count > 1]:
        raise InputError(
            f"{file} has several polygons with the same id: {first_few(repeated)}. {advice} If they are parts of one "
            "plot, merge them into one feature."
        )
