"""GeoTIFFs whose coordinate system involves a grid file of datum shifts. All files here are local."""

import numpy as np
import pytest
import rasterio
import tifffile

import hsinet
from hsinet.errors import InputError
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.cubes.gdal import cube_georeference

VALUES = np.arange(60, dtype=np.uint16).reshape(3, 4, 5)
TRANSFORM_TAGS = [(33550, "d", 3, (0.5, 0.5, 0)), (33922, "d", 6, (0, 0, 0, 441_000, 4_855_000, 0))]
WKT = (
    'PROJCS["a",GEOGCS["b",DATUM["c",SPHEROID["Clarke 1866",6378206.4,294.978698213898],'
    'EXTENSION["PROJ4_GRIDS","{}"]],PRIMEM["Greenwich",0],UNIT["degree",0.0174532925199433]],'
    'PROJECTION["Transverse_Mercator"],PARAMETER["latitude_of_origin",0],PARAMETER["central_meridian",-93],'
    'PARAMETER["scale_factor",0.9996],PARAMETER["false_easting",500000],PARAMETER["false_northing",0],'
    'UNIT["metre",1]]'
)
PROJ_STRING = "+proj=utm +zone=15 +ellps=clrk66 +nadgrids={}"


def write_geotiff(file, tags=(), **options):
    options |= {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}
    tifffile.imwrite(file, VALUES, extratags=[*TRANSFORM_TAGS, *tags], **options)
    return file


def with_system_in_tags(file, grid, **options):
    text = f"ESRI PE String = {WKT.format(grid)}|"
    keys = (1, 1, 0, 2, 1024, 0, 1, 32767, 3073, 34737, len(text), 0)
    return write_geotiff(file, [(34735, "H", len(keys), keys), (34737, "s", 0, text)], **options)


def with_sidecar(file, system):
    file.with_name(f"{file.name}.aux.xml").write_text(f"<PAMDataset><SRS>{system}</SRS></PAMDataset>")
    return write_geotiff(file)


WRITERS = {
    "tags": with_system_in_tags,
    "big-endian BigTIFF": lambda file, grid: with_system_in_tags(file, grid, bigtiff=True, byteorder=">"),
    "WKT beside it": lambda file, grid: with_sidecar(file, WKT.format(grid)),
    "PROJ string beside it": lambda file, grid: with_sidecar(file, PROJ_STRING.format(grid)),
    "CDATA beside it": lambda file, grid: with_sidecar(file, f"<![CDATA[{PROJ_STRING.format(grid)}]]>"),
}
for_each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@pytest.fixture(autouse=True)
def offline_proj(monkeypatch):
    monkeypatch.setenv("PROJ_NETWORK", "OFF")


@pytest.fixture
def without_gdal(monkeypatch):
    """PROJ looks for a grid while GDAL opens the file, so a refusal has to come before that."""
    monkeypatch.setattr(rasterio, "open", lambda *_, **__: pytest.fail("GDAL was given the file"))


@pytest.mark.parametrize("code", [26715, 27700])  # NAD27 and the British National Grid
def test_an_epsg_system_is_read_without_its_grid(tmp_path, code):
    keys = (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, code)
    cube = open_cube(write_geotiff(tmp_path / "a.tif", [(34735, "H", len(keys), keys)]))
    transform = rasterio.Affine(0.5, 0, 441_000, 0, -0.5, 4_855_000)
    assert cube_georeference(cube.header) == (transform, rasterio.CRS.from_epsg(code))
    np.testing.assert_array_equal(cube.values(), VALUES)


@for_each_writer
def test_the_path_of_a_grid_never_reaches_gdal(tmp_path, write, without_gdal):
    with pytest.raises(InputError, match=r"names another file by its path.*EPSG code"):
        open_cube(write(tmp_path / "a.tif", tmp_path / "shifts.gsb"))


@for_each_writer
def test_a_grid_that_is_not_installed_is_not_called_damage(tmp_path, write):
    with pytest.raises(InputError, match=r"a\.tif needs a grid file .* not installed.*EPSG code"):
        open_cube(write(tmp_path / "a.tif", "shifts.gsb"))


@for_each_writer
def test_a_grid_that_proj_would_download_never_reaches_gdal(tmp_path, write, without_gdal, monkeypatch):
    monkeypatch.setenv("PROJ_NETWORK", "ON")
    with pytest.raises(InputError, match="Set PROJ_NETWORK=OFF"):
        open_cube(write(tmp_path / "a.tif", "shifts.gsb"))


def test_the_built_in_null_grid_is_read(tmp_path):
    cube = open_cube(with_sidecar(tmp_path / "a.tif", PROJ_STRING.format("@null")))
    assert cube_georeference(cube.header).crs.is_projected
    np.testing.assert_array_equal(cube.values(), VALUES)


def test_extract_gives_the_same_message(tmp_path):
    with pytest.raises(InputError, match="needs a grid file"):
        hsinet.extract(with_system_in_tags(tmp_path / "a.tif", "shifts.gsb"), overrides=["roi=whole"])
