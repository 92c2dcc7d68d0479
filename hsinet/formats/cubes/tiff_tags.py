"""What a TIFF's tags say of its bands and of its place on the ground, as the fields of an ENVI header."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

_GEOTAGS = (33550, 33922, 34264, 34735, 34736, 34737)  # scale, tie points, matrix and the three of geokeys
_GDAL_METADATA, _GDAL_NODATA, _PAGE_NAME = 42112, 42113, 285
_NAMED_BAND = re.compile(r"([0-9]+(?:\.[0-9]+)?)[ _]*(nm|nanomet|[uµμ]m|micro)", re.IGNORECASE)


def band_fields(tiff: Any, pages: Sequence[Any], bands: int) -> dict[str, Any]:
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


def geotags(page: Any) -> tuple[tuple[Any, ...], ...]:
    """The tags of the georeference, as tifffile takes them for writing."""
    found = (page.tags[code] for code in _GEOTAGS if code in page.tags)
    return tuple((tag.code, int(tag.dtype), tag.count, tag.value) for tag in found)


def place_fields(page: Any) -> dict[str, Any]:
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
