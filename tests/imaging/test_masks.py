import numpy as np
import pytest
import rasterio
from PIL import Image, ImageDraw, ImageFilter

import hsinet
from hsinet.errors import InputError
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.masks import Mask
from hsinet.imaging.reflectance import open_scan
from hsinet.imaging.scan import Scan

RED, GREEN, BLUE = (237, 28, 36), (34, 177, 76), (0, 162, 232)
SCAN = Scan.from_array(np.zeros((60, 60, 2), np.float32), [500, 600])


def geotiff(file, values, left=500_000, step=1, crs="EPSG:32633", **options):
    place = {"transform": rasterio.Affine(step, 0, left, 0, -step, 5_500_000), "crs": crs}
    with rasterio.open(
        file, "w", "GTiff", *values.shape[:0:-1], len(values), dtype=values.dtype, **place, **options
    ) as out:
        out.write(values)
    return file


def painting(page, zoom=4):
    picture = Image.new("RGBA", (60 * zoom, 60 * zoom), page)
    pen = ImageDraw.Draw(picture)
    pen.ellipse([zoom * place for place in (3, 3, 50, 50)], GREEN)
    pen.ellipse([zoom * place for place in (25, 15, 55, 40)], RED)
    pen.line([zoom * place for place in (5, 52, 55, 57)], BLUE, 2 * zoom)
    return picture


def areas(file, names=None):
    found = Mask(file, names)(SCAN, Corrections())
    return {region.name: found.labels == region.tissues[""] for region in found.regions}


@pytest.mark.parametrize("page", ["black", "white", (0, 0, 0, 0)])
@pytest.mark.parametrize("blur", [0, 3])
@pytest.mark.parametrize("resize", [Image.BOX, Image.LANCZOS])
def test_a_soft_painting_has_the_classes_that_were_painted(tmp_path, page, blur, resize):
    soft = painting(page).convert("RGBa").filter(ImageFilter.GaussianBlur(blur))
    soft.resize((60, 60), resize).convert("RGBA").save(tmp_path / "a.png")
    truth = np.asarray(painting(page).resize((60, 60), Image.NEAREST))[..., :3]
    found = areas(tmp_path / "a.png")
    assert found.keys() == {"red", "green", "blue"}
    for name, colour, least in (("red", RED, 0.9), ("green", GREEN, 0.9), ("blue", BLUE, 0.6)):
        painted = (truth == colour).all(axis=2)
        assert (found[name] & painted).sum() > least * (found[name] | painted).sum()


def test_a_soft_black_and_white_mask_is_one_region(tmp_path):
    sharp = painting("black", 1).convert("L").point(lambda level: 255 * (level > 0))
    sharp.filter(ImageFilter.GaussianBlur(1)).save(tmp_path / "a.png")
    (found,) = areas(tmp_path / "a.png").values()
    assert np.mean(found == (np.asarray(sharp) > 0)) > 0.98


@pytest.mark.parametrize("channels", [1, 3])
def test_many_hard_labels_are_all_kept(tmp_path, channels):
    levels = np.random.default_rng(0).permutation(225).reshape(15, 15, 1) + 1
    values = (levels * [1, 7, 13][:channels] % 256).astype(np.uint8).repeat(4, 0).repeat(4, 1)
    Image.fromarray(values.squeeze()).save(tmp_path / "a.png")
    assert [area.sum() for area in areas(tmp_path / "a.png").values()] == [16] * 225


def test_the_user_names_colours_and_a_photograph_is_refused(tmp_path):
    painting("black", 1).save(tmp_path / "a.png")
    plain = areas(tmp_path / "a.png")
    named = areas(tmp_path / "a.png", ["Red:sick", "22b14c:well", "blue:sick"])
    assert (named["sick"] == plain["red"] | plain["blue"]).all() and (named["well"] == plain["green"]).all()
    with pytest.raises(InputError, match="has the label blue"):
        areas(tmp_path / "a.png", ["red:sick", "green:well"])
    Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 60, 3), dtype="u1")).save(
        tmp_path / "a.png"
    )
    with pytest.raises(InputError, match="looks like a photograph"):
        areas(tmp_path / "a.png")


def test_a_paint_has_one_name_in_all_scans(tmp_path):
    for name, colours in {"a": [GREEN, (0, 255, 0)], "b": [GREEN, RED]}.items():
        write_envi(tmp_path / f"{name}.hdr", np.ones((1, 2, 2), np.float32), [500, 600])
        Image.fromarray(np.array([colours], np.uint8)).save(tmp_path / f"{name}_mask.png")
    table = hsinet.extract(tmp_path, overrides=["roi=mask"]).table
    assert table["id"].tolist() == ["a_green_00ff00", "a_green_22b14c", "b_green_22b14c", "b_red"]
    assert table["label"].tolist() == [name[2:] for name in table["id"]]


@pytest.mark.parametrize(
    ("dtype", "nodata", "step"), [("f4", np.nan, 1), ("u1", 255, 1), ("i2", -1, 0.5), ("u2", None, 2)]
)
def test_a_mask_is_placed_by_its_georeference_and_its_no_data_is_no_label(tmp_path, dtype, nodata, step):
    mosaic = geotiff(tmp_path / "a.tif", np.zeros((5, 10, 40), "f4"))
    labels = np.repeat([1, 2, nodata or 0, nodata or 0], int(10 / step))
    values = np.tile(labels, (1, int(10 / step), 1)).astype(dtype)
    mask = geotiff(tmp_path / "plots.tif", values, 500_010, step, nodata=nodata)
    found = Mask(mask)(open_scan(mosaic), Corrections())
    assert [region.name for region in found.regions] == ["1", "2"]
    assert (found.labels == np.repeat([0, 1, 2, 0], 10)).all()
    with pytest.raises(InputError, match="no label of"):
        Mask(geotiff(mask, values, crs="EPSG:32632", nodata=nodata))(open_scan(mosaic), Corrections())


@pytest.mark.parametrize(
    ("page", "paints", "blur", "areas"),
    [
        ((0, 0, 0, 0), [(*RED, 90), (*GREEN, 90)], 0, {"red": 900, "green": 900}),
        ((0, 0, 0, 0), [RED, "black"], 0, {"red": 900, "black": 900}),
        ("white", [RED, "black"], 1, {"red": 900, "black": 900}),
        ((250, 250, 246), [RED, GREEN], 0, {"red": 900, "green": 900}),
        ("black", [(128,) * 3, "white"], 1.5, {128: 900, 255: 800}),
        ("white", [RED, GREEN, "blue"], "resized", {"red": 900, "green": 900, "blue": 900}),
    ],
    ids=[
        "translucent",
        "black on a layer",
        "black on white",
        "off-white",
        "a blur passes a paint",
        "overshoot",
    ],
)
def test_paints_are_told_from_their_page_and_from_their_edges(tmp_path, page, paints, blur, areas):
    scale = 3 if blur == "resized" else 1
    picture = Image.new("RGBA", (150 * scale, 50 * scale), page)
    for number, paint in enumerate(paints):
        corner = np.array([27 + 45 * number, 25]) * scale
        ImageDraw.Draw(picture).circle(corner.tolist(), 16.5 if scale == 1 else 51, paint)
    if blur:
        picture = picture.resize((150, 50), Image.LANCZOS)
        picture = picture.filter(ImageFilter.GaussianBlur(blur if scale == 1 else 0))
    picture.save(tmp_path / "mask.png")
    found = Mask(tmp_path / "mask.png")(Scan.from_array(np.ones((50, 150, 1)), [500]), Corrections())
    counted = {region.facts["label"]: np.sum(found.labels == region.tissues[""]) for region in found.regions}
    assert counted == pytest.approx(areas, rel=0.05)
