import json
import sqlite3
import struct
import zipfile
from contextlib import closing

import numpy as np
import pandas as pd
import pyogrio.raw
import pytest
import rasterio
import rasterio.mask
from rasterio.warp import transform_geom

import hsinet
from hsinet.errors import InputError
from hsinet.extraction.plots import rasterize
from hsinet.formats.cubes import cube
from hsinet.formats.cubes.files import convert, open_cube
from hsinet.formats.polygons import read_polygons
from hsinet.formats.tables import read_table

UTM = "EPSG:32633"
GRID = rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 5_500_000)
NAMES = ["Blue", "Green", "Red", "Red edge", "NIR"]
LEAF = np.array([0.04, 0.1, 0.05, 0.25, 0.5])
SOIL = np.array([0.1, 0.14, 0.18, 0.2, 0.24])
NOISE = np.random.default_rng(0).uniform(0.9, 1.1, (70, 90, 5))
IS_LEAF = np.random.default_rng(1).random((70, 90)) < 0.7
FIELD = (np.where(IS_LEAF[..., None], LEAF, SOIL) * NOISE).astype(np.float32)


def ring(*corners):
    """From (sample, line) to the map."""
    return [[500_000 + 0.1 * sample, 5_500_000 - 0.1 * line] for sample, line in (*corners, corners[0])]


def box(left, top, right, bottom):
    return ring((left, top), (right, top), (right, bottom), (left, bottom))


SHAPES = {
    "007": [[ring((3.2, 5.1), (30.7, 2.3), (33.4, 41.9), (6.1, 44.6))]],
    "holed": [[box(40.2, 4.2, 70.3, 50.8), box(50.1, 20.1, 60.2, 30.3)]],
    "two parts": [[box(2.2, 50.2, 10.3, 60.3)], [box(75.2, 3.3, 85.3, 12.2)]],
    "overlapping": [[box(20.3, 30.3, 55.2, 60.2)]],
    "half off": [[box(80, 50, 100, 60)]],
    "off": [[box(200, 0, 210, 10)]],
}
ON = list(SHAPES)[:-1]


def geometry(name):
    return {"type": "MultiPolygon", "coordinates": SHAPES[name]}


def mosaic(file, values=FIELD, names=NAMES, **options):
    lines, samples, bands = values.shape
    options = {"transform": GRID, "crs": UTM, "dtype": values.dtype} | options
    with rasterio.open(file, "w", "GTiff", samples, lines, bands, **options) as out:
        out.write(values.transpose(2, 0, 1))
        if names:
            out.descriptions = names
    return file


def polygons(file, crs=UTM, fields=None, stated=True, **options):
    """The shapes as any kind of file, in any system."""
    fields = fields or {"id": list(SHAPES), "line": list("aabbcc"), "rep": [1, 2] * 3}
    shapes = [transform_geom(UTM, crs, geometry(name)) for name in SHAPES]
    if file.suffix == ".geojson":
        rows = pd.DataFrame(fields).to_dict("records")
        features = [{"properties": row, "geometry": shape} for row, shape in zip(rows, shapes, strict=True)]
        system = (
            {"crs": {"properties": {"name": f"urn:ogc:def:crs:{crs.replace(':', '::')}"}}} if stated else {}
        )
        file.write_text(json.dumps({"type": "FeatureCollection", "features": features, **system}))
        return file
    packed = np.array([wkb(shape["coordinates"]) for shape in shapes], object)
    columns = [pd.Series(cells).to_numpy() for cells in fields.values()]
    pyogrio.raw.write(
        str(file), packed, columns, list(fields), geometry_type="MultiPolygon", crs=crs, **options
    )
    return file


def wkb(parts):
    packed = struct.pack("<BII", 1, 6, len(parts))
    for part in parts:
        packed += struct.pack("<BII", 1, 3, len(part))
        packed += b"".join(struct.pack("<I", len(corners)) + np.array(corners).tobytes() for corners in part)
    return packed


def masked(file, name):
    """(pixels, bands) by rasterio's own masking."""
    with rasterio.open(file) as dataset:
        values = rasterio.mask.mask(dataset, [geometry(name)], filled=False)[0]
    return values.data[:, ~values.mask.any(axis=0)].T.astype(float)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(cube, "PIECE_VALUES", 1000)


@pytest.mark.parametrize(
    ("storage", "name", "crs"),
    [
        ({}, "a.geojson", UTM),
        ({"interleave": "band"}, "a.geojson", "EPSG:4326"),
        ({"tiled": True, "blockxsize": 16, "blockysize": 32, "compress": "lzw"}, "a.shp", "EPSG:3857"),
        (
            {
                "compress": "deflate",
                "transform": rasterio.Affine(0.1, -0.005, 500_000, -0.005, -0.1, 5_500_000),
            },
            "a b.gpkg",
            "EPSG:4326",
        ),
        ({"transform": rasterio.Affine(0.1, 0.007, 500_000, 0.007, -0.1, 5_500_000)}, "a.zip", "EPSG:25832"),
    ],
)
def test_plots_have_the_means_that_rasterio_gives(tmp_path, storage, name, crs):
    values = FIELD.copy()
    values[:10, :20] = -1
    scan = file = mosaic(tmp_path / "june.tif", values, nodata=-1, **storage)
    plots = polygons(tmp_path / name.replace("zip", "shp"), crs, stated=crs != "EPSG:4326")
    if name == "a.zip":
        with zipfile.ZipFile(plots := tmp_path / name, "w") as archive:
            for part in tmp_path.glob("a.[scdp]*"):
                archive.write(part, f"folder/{part.name}")
        convert(file, out=(scan := tmp_path / "envi.hdr"))
    if name.endswith("gpkg"):
        plots = plots.rename(tmp_path / "new!.zip.gpkg")
    result = hsinet.extract(scan, plots=plots)
    table = result.table
    assert table[["id", "line", "rep"]].to_numpy().tolist() == list(
        map(list, zip(ON, "aabbc", [1, 2, 1, 2, 1], strict=True))
    )
    assert "off the mosaic get no row (1): 'off'" in " ".join(result.notes)
    for row, plot in enumerate(ON):
        pixels = masked(file, plot)
        green = pixels[pixels[:, 4] > 0.4]
        assert (table["pixels"][row], table["dead_pixels"][row]) == (len(green), 0)
        assert table["cover"][row] == pytest.approx(len(green) / len(pixels), abs=1e-6)
        np.testing.assert_allclose(read_table(table).spectra[row], green.mean(axis=0), 1e-6)
    assert table["imaged_share"][0] < 0.95 and table["imaged_share"][3] == 1
    assert "transform" in storage or table["imaged_share"][4] == 0.5


def test_any_polygon_covers_the_pixels_that_gdal_gives_it():
    random = np.random.default_rng(2)
    for _ in range(60):
        corners = random.uniform(-10, 50, (2, 2, 7, 2))  # two parts with a hole each, all of which cross
        corners = corners.round() if random.random() < 0.5 else corners
        shape = np.concatenate([corners, corners[:, :, :1]], axis=2)
        polygon = {"type": "MultiPolygon", "coordinates": shape.tolist()}
        expected = rasterio.features.rasterize(
            [polygon], (30, 35), transform=rasterio.Affine.translation(5, 3)
        )
        np.testing.assert_array_equal(rasterize(list(shape), np.s_[3:33, 5:40]), expected)
    on_centres = np.array([[1.5, 1.5], [4.5, 1.5], [4.5, 4.5], [1.5, 4.5], [1.5, 1.5]])
    polygon = {"type": "Polygon", "coordinates": [(on_centres * [1, -1]).tolist()]}
    expected = rasterio.features.rasterize([polygon], (6, 6), transform=rasterio.Affine.scale(1, -1))
    np.testing.assert_array_equal(rasterize([[on_centres]], np.s_[0:6, 0:6]), expected)


def test_soil_is_kept_if_asked_or_unknown_or_alone(tmp_path):
    plots = polygons(tmp_path / "a.geojson")
    bare = mosaic(tmp_path / "bare.tif", (SOIL * NOISE).astype("f4"))
    counts = mosaic(tmp_path / "counts.tif", (FIELD * 9000).astype("u2"), None)
    for file, overrides, cover in (
        (mosaic(tmp_path / "a.tif"), ["roi.soil=keep"], 0.7),
        (bare, [], 0),
        (counts, [], None),
    ):
        table = hsinet.extract(file, plots=plots, overrides=overrides).table
        np.testing.assert_allclose(
            read_table(table).spectra, [masked(file, plot).mean(axis=0) for plot in ON], 1e-6
        )
        assert "cover" not in table if cover is None else table["cover"][1] == pytest.approx(cover, abs=0.03)
    with pytest.raises(InputError, match="has no effect without a red"):
        hsinet.extract(counts, plots=plots, overrides=["roi.min_ndvi=0.2"])
    typed = hsinet.extract(
        counts, plots=plots, overrides=["band_wavelengths=[blue,green,red,rededge,840]"]
    ).table
    assert typed["840"].tolist() == pytest.approx([4500] * 5, rel=0.02)


def test_a_colour_mosaic_with_a_transparent_border(tmp_path):
    colours = np.where(IS_LEAF[..., None], [60, 120, 40, 255], [140, 110, 90, 255]).astype("u1")
    colours[:, :5] = [255, 255, 255, 0]
    file = mosaic(tmp_path / "a.tif", colours, None, photometric="rgb", alpha="yes")
    table = hsinet.extract(file, plots=polygons(tmp_path / "a.geojson"), overrides=["indices=[exg]"]).table
    np.testing.assert_allclose(read_table(table).spectra * 255, [[40, 120, 60]] * 5, 1e-6)
    assert table["exg"].tolist() == pytest.approx([140 / 220] * 5)
    hsinet.extract(file, out=tmp_path / "map.hdr", overrides=["indices=[exg]"])
    with rasterio.open(tmp_path / "map.tif") as mapped:
        expected = np.where(colours[..., 3], np.where(IS_LEAF, 140 / 220, -10 / 340), np.nan)
        np.testing.assert_allclose(mapped.read(1), expected, 1e-5)
        assert mapped.transform == GRID
    assert table["cover"].tolist() == pytest.approx(
        [np.mean(masked(file, plot)[:, 0] == 60) for plot in ON], 1e-5
    )


@pytest.mark.parametrize(
    ("dtype", "scale", "padding"), [("f4", 1, -1), ("u1", 255, 255), ("u2", 10_000, 65535)]
)
def test_padding_that_is_not_declared_is_no_soil(tmp_path, dtype, scale, padding):
    values = (FIELD * scale).astype(dtype)
    values[:20] = padding
    plots = polygons(tmp_path / "a.geojson")
    declared = hsinet.extract(mosaic(tmp_path / "a.tif", values, nodata=padding), plots=plots).table
    table = hsinet.extract(mosaic(tmp_path / "a.tif", values), plots=plots).table
    assert table["imaged_share"][0] < 0.6
    pd.testing.assert_frame_equal(table, declared)


@pytest.mark.parametrize(
    "system",
    [
        {"type": "EPSG", "properties": {"code": 32633}},
        {"properties": {"name": "urn:ogc:def:crs,crs:EPSG::32633,crs:EPSG::5773"}},
        {"properties": {"name": "http://www.opengis.net/def/crs/EPSG/0/32633"}},
        {"properties": {"name": "urn:ogc:def:crs:EPSG:6.18.3:32633"}},
    ],
)
def test_geojson_names_its_system_in_many_ways(tmp_path, system):
    (file := tmp_path / "a.geojson").write_text(json.dumps({"crs": system, **geometry("007")}))
    assert read_polygons(file).crs == UTM


def test_no_file_sends_gdal_to_another(tmp_path):
    file = mosaic(tmp_path / "a.tif")
    linked = polygons(tmp_path / "a.gpkg")
    with closing(sqlite3.connect(linked)) as database:
        database.executescript(
            "PRAGMA writable_schema = 1; INSERT INTO sqlite_master VALUES "
            "('table', 't', 't', 0, 'CREATE VIRTUAL TABLE t /* USING rtree */ USING VirtualShape(b, UTF-8, 0)')"
        )
    with pytest.raises(InputError, match="'t' that links to another file"):
        hsinet.extract(file, plots=linked)

    plots = polygons(tmp_path / "b.shp")
    system = (
        f'GEOGCS["a",DATUM["b",SPHEROID["c",6378137,298.3],EXTENSION["PROJ4_GRIDS","{file}"]],'
        'PRIMEM["Greenwich",0],UNIT["degree",0.0174532925199433]]'
    )
    (tmp_path / "b.prj").write_text(system)
    with pytest.raises(InputError, match=r"b\.shp names another file"):
        hsinet.extract(file, plots=plots)
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset><SRS>{system}</SRS></PAMDataset>")
    with pytest.raises(InputError, match=r"aux\.xml names another file"):
        hsinet.extract(file, plots=polygons(tmp_path / "a.geojson"))


def test_ids_come_from_the_named_fields_and_other_fields_hide_no_column(tmp_path):
    file = mosaic(tmp_path / "a.tif")
    fields = {
        "Plot": [101.0, 102, 103, 104, 105, 106],
        "row": [1, 1, 2, 2, 3, 3],
        "col": [1, 2] * 3,
        "cover": [9] * 6,
        "500": [1] * 6,
    }
    plots = polygons(tmp_path / "a.shp", fields=fields)
    with pytest.raises(InputError, match=r"no field 'id'.*--plot-id Plot"):
        hsinet.extract(file, plots=plots)
    with pytest.raises(InputError, match="same id: '1', '2', '3'"):
        hsinet.extract(file, plots=plots, plot_id="row")
    table = hsinet.extract(file, plots=plots, plot_id="plot").table
    assert (table["id"][0], table["cover_of_plot"][0]) == ("101", 9) and table["cover"][0] < 1
    assert len(read_table(table).bands) == 5
    assert hsinet.extract(file, plots=plots, plot_id="row:col").table["id"][2] == "2_1"


def test_plots_that_cannot_be_placed_get_a_message(tmp_path):
    file = mosaic(tmp_path / "a.tif")
    polygons(tmp_path / "lost.shp").with_suffix(".prj").unlink()
    (tmp_path / "b.shp").write_text("<OGRVRTDataSource/>")
    (tmp_path / "b.gpkg").write_text("<OGRVRTDataSource/>")
    polygons(tmp_path / "two.gpkg", layer="trial")
    polygons(tmp_path / "two.gpkg", layer="border", append=True)
    for scan, plots, message in (
        (
            file,
            polygons(tmp_path / "a.geojson", stated=False),
            "has no coordinate system, and a.tif is in EPSG:32633",
        ),
        (file, tmp_path / "lost.shp", "has no coordinate system"),
        (
            mosaic(tmp_path / "far.tif", crs="EPSG:32632"),
            polygons(tmp_path / "b.geojson"),
            "No plot .* x 500000 to",
        ),
        (
            mosaic(tmp_path / "lab.tif", crs=None, transform=None),
            tmp_path / "b.geojson",
            "has no georeference",
        ),
        (file, tmp_path / "b.shp", "does not start as a shapefile"),
        (file, tmp_path / "b.gpkg", "does not start as a GeoPackage"),
        (file, tmp_path / "two.gpkg", "roi.layer=trial"),
    ):
        with pytest.raises(InputError, match=message):
            hsinet.extract(scan, plots=plots)
    assert len(hsinet.extract(file, plots=tmp_path / "two.gpkg", overrides=["roi.layer=border"]).table) == 5


def test_a_table_follows_its_polygons_and_its_model_predicts_and_maps_other_mosaics(tmp_path, cli):
    file = mosaic(tmp_path / "a.tif")
    plots = polygons(tmp_path / "a.shp", fields={"name": list(SHAPES)})
    arguments = ["extract", file, "--plots", plots, "--plot-id", "name", "indices=[ndvi]", "--out", "t.csv"]
    assert "Check the plots" in cli(*arguments).out
    polygons(tmp_path / "b.shp", fields={"name": list("uvwxyz")}).with_suffix(".dbf").replace(
        tmp_path / "a.dbf"
    )
    assert cli(*arguments).status == 0
    table = pd.read_csv(tmp_path / "t.csv")
    assert table["id"].tolist() == list("uvwxy")
    assert "Correct them in a GIS" in cli("review", "t.csv").err

    run = hsinet.train(
        tmp_path / "t.csv", "ndvi", group="none", overrides=["model=pls", "model.components=2"]
    )
    predictions = hsinet.predict(run, file, plots=plots).predictions
    pd.testing.assert_frame_equal(predictions, hsinet.predict(run, tmp_path / "t.csv").predictions)
    with pytest.raises(InputError, match="--plots"):
        hsinet.predict(run, file)
    hsinet.predict(run, file, out=tmp_path / "whole.hdr")
    assert np.isfinite(open_cube(tmp_path / "whole.hdr").values()).all()
    hsinet.predict(run, tmp_path / "t.csv", out=tmp_path / "plots.hdr")
    inside = rasterio.features.geometry_mask(map(geometry, ON), IS_LEAF.shape, GRID, invert=True)
    assert (np.isfinite(open_cube(tmp_path / "plots.hdr").values()[..., 0]) == inside & IS_LEAF).all()


def test_a_classifier_of_pixels_gives_shares_of_plots_that_overlap(tmp_path):
    is_sick = IS_LEAF & (np.arange(90) > 44)
    file = mosaic(
        tmp_path / "a.tif", np.where(is_sick[..., None], FIELD * [1, 1, 2, 1, 0.9], FIELD).astype("f4")
    )
    np.save(tmp_path / "paint.npy", IS_LEAF * 1 + is_sick)
    pixels = hsinet.extract(file, mask=tmp_path / "paint.npy", overrides=["pixels=99"]).table
    pixels["id"] = range(len(pixels))
    run = hsinet.train(pixels, "label", group="none", overrides=["task=classification", "model=lda"])
    plots = polygons(tmp_path / "a.geojson")
    expected = [
        np.mean(values[values[:, 4] > 0.4, 2] > 0.07) for values in (masked(file, plot) for plot in ON)
    ]
    assert hsinet.predict(run, file, plots=plots).predictions["share_2"].tolist() == pytest.approx(
        expected, abs=0.01
    )
    drawn = hsinet.extract(file, plots=plots, overrides=["pixels=3"]).table
    assert drawn["id"].tolist() == np.repeat(ON, 3).tolist() and (drawn["842"] > 0.4).all()
