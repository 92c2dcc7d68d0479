import tracemalloc

import numpy as np
import pandas as pd
import pytest
import rasterio
import tifffile
from PIL import Image

import hsinet
from hsinet.errors import InputError
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.cubes.files import convert, open_cube
from hsinet.formats.cubes.gdal import cube_georeference
from hsinet.formats.tables import read_table
from hsinet.imaging.reflectance import open_scan

VALUES = np.random.default_rng(0).integers(1, 60_000, (20, 37, 5), np.uint16)
PLANES = VALUES.transpose(2, 0, 1)
NM = [450, 560, 650, 730, 840]
PLACE = [
    (33550, "d", 3, (0.5, 0.5, 0)),
    (33922, "d", 6, (0, 0, 0, 441_000, 4_855_000, 0)),
    (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32615)),
    (34737, "s", 0, "WGS 84 / UTM zone 15N|"),
]
GRID = {"transform": rasterio.Affine(0.5, 0, 441_000, 0, -0.5, 4_855_000), "crs": "EPSG:32615"}


def geotiff(file, values, names=None, tags=None, **options):
    lines, samples, bands = values.shape
    with rasterio.open(
        file, "w", "GTiff", samples, lines, bands, dtype=values.dtype, **GRID | options
    ) as out:
        out.write(values.transpose(2, 0, 1))
        if names:
            out.descriptions = names
        if tags:
            tags(out)
    return file


def write(file, values, **options):
    tifffile.imwrite(file, values, **{"photometric": "minisblack", "metadata": None, **options})
    return file


def gdal(**items):
    listed = (
        f'<Item name="{name}" sample="{band}" role="{name.lower()}">{value}</Item>'
        for name, values in items.items()
        for band, value in enumerate(values)
    )
    return 42112, "s", 0, f"<GDALMetadata>{''.join(listed)}</GDALMetadata>"


@pytest.mark.parametrize(
    "storage", [{}, {"byteorder": ">"}, {"compression": "zlib", "predictor": True}, {"tile": (16, 16)}]
)
@pytest.mark.parametrize(("values", "planes"), [(PLANES, None), (PLANES, "separate"), (VALUES, "contig")])
def test_pages_and_samples_are_bands_at_full_depth(tmp_path, values, planes, storage):
    scan = open_scan(write(tmp_path / "a.tif", values, planarconfig=planes, **storage))
    assert (scan.quantity, scan.wavelengths.tolist()) == ("relative", [1, 2, 3, 4, 5])
    np.testing.assert_array_equal(scan.image(range(5)), VALUES)


def test_previews_are_no_bands_and_masks_hide_pixels(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for plane, nm in zip(PLANES, NM, strict=True):
            tiff.write(plane, description=f"{nm} nm", metadata=None)
            tiff.write(plane[::2, ::2], subfiletype=1, metadata=None)
        tiff.write(shown := PLANES[0] > 9000, subfiletype=4, photometric="mask", metadata=None)
    scan = open_scan(tmp_path / "a.tif")
    assert scan.wavelengths.tolist() == NM
    np.testing.assert_array_equal(scan.image(range(5)), np.where(shown[..., None], VALUES, np.nan))


def test_an_alpha_band_is_no_band(tmp_path):
    values = np.dstack([VALUES, shown := VALUES[..., 0] > 9000])
    scan = open_scan(write(tmp_path / "a.tif", values, planarconfig="contig", extrasamples=[0, 0, 0, 0, 2]))
    np.testing.assert_array_equal(scan.image(range(5)), np.where(shown[..., None], VALUES, np.nan))
    assert len(scan.wavelengths) == 5


def test_imagej_stacks_name_their_bands(tmp_path):
    labels = {"Labels": [f"{nm / 1000} um" for nm in NM]}
    scan = open_scan(write(tmp_path / "a.tif", PLANES, imagej=True, truncate=True, metadata=labels))
    np.testing.assert_allclose(scan.wavelengths, NM)
    np.testing.assert_array_equal(scan.image(range(5)), VALUES)


def test_a_header_beside_it_gives_the_wavelengths(tmp_path):
    write(tmp_path / "a.tif", PLANES)
    (tmp_path / "a.hdr").write_text(
        "ENVI\nfile type = TIFF\nlines = 20\nsamples = 37\nbands = 5\ndata type = 12\ninterleave = bsq\n"
        "wavelength = {450, 560, 650, 730, 840}\n"
    )
    for named in (tmp_path, tmp_path / "a.tif"):
        table = read_table(hsinet.extract(named, overrides=["roi=whole"]).table)
        assert table.bands.wavelengths.tolist() == NM
        np.testing.assert_allclose(table.spectra, [VALUES.mean((0, 1))])


def test_a_colour_photograph_keeps_its_16_bits(tmp_path):
    scan = open_scan(write(tmp_path / "a.tif", VALUES[..., :3], photometric="rgb"))
    assert scan.quantity == "colour"
    np.testing.assert_allclose(scan.image([2, 1, 0]) * 65535, VALUES[..., :3], 1e-6)


def test_references_may_be_tiffs_and_numbered_bands_make_a_table(tmp_path):
    for name, level in {"a": 600, "white": 1100, "dark": 100}.items():
        write(tmp_path / f"{name}.tif", np.full_like(PLANES, level))
    table = read_table(hsinet.extract(tmp_path, overrides=["roi=whole"]).table)
    assert table.bands.headers == [f"band_{number}" for number in range(1, 6)]
    np.testing.assert_allclose(table.spectra, [[0.5] * 5], 1e-6)


def test_a_geotiff_is_scaled_and_its_map_lies_where_it_does(tmp_path):
    tags = [*PLACE, gdal(wavelength=NM, SCALE=[1e-5] * 5), (42113, "s", 0, "0")]
    values = VALUES.copy()
    values[0] = 0
    file = write(tmp_path / "field.tif", values, planarconfig="contig", compression="zlib", extratags=tags)
    table = pd.DataFrame(VALUES[1] * 1e-5, columns=NM).assign(y=VALUES[1, :, 2] * 1e-5)
    run = hsinet.train(table, target="y", overrides=["model=pls", "split.folds=2"])
    hsinet.predict(run, file, out=tmp_path / "map.hdr", overrides=["roi=whole"])
    envi = open_cube(tmp_path / "map.hdr")
    assert cube_georeference(envi.header) == (GRID["transform"], rasterio.CRS.from_epsg(32615))
    with rasterio.open(tmp_path / "map.tif") as ours:
        assert (ours.transform, ours.crs, ours.descriptions) == (
            *cube_georeference(envi.header),
            ("y", "outside"),
        )
        np.testing.assert_array_equal(layers := ours.read().transpose(1, 2, 0), envi.values())
    mapped = layers[..., 0]
    assert np.isnan(mapped[0]).all()
    np.testing.assert_allclose(mapped[1:], VALUES[1:, :, 2] * 1e-5, atol=0.02)


def test_a_packed_cube_is_not_held_in_memory(tmp_path):
    values = np.broadcast_to(VALUES[0, :20, 0], (4000, 400, 20))
    file = write(tmp_path / "a.tif", values, planarconfig="contig", compression="zlib", rowsperstrip=16)
    tracemalloc.start()
    last = open_cube(file).values()[-1, -1].tolist()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert last == VALUES[0, :20, 0].tolist() and peak < values.nbytes / 4


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_cut_file_is_refused(tmp_path, compression, share):
    whole = write(file := tmp_path / "a.tif", PLANES, compression=compression).read_bytes()
    file.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(InputError, match=r"a\.tif cannot be read"):
        open_scan(file).image([0])


def test_gains_that_were_cut_off_are_missed(tmp_path):
    file = write(tmp_path / "a.tif", PLANES, planarconfig="separate", extratags=[gdal(SCALE=[2])])
    with tifffile.TiffFile(file, mode="r+") as tiff:
        tiff.pages[0].tags[42112].overwrite(gdal(SCALE=[2] * 5)[3])  # GDAL, too, puts it last
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot be read"):
        open_cube(file)


def test_a_file_that_unpacks_too_far_is_refused(tmp_path):
    rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 9000, 9000, 2, dtype="float32", tiled=True, sparse_ok=True
    ).close()
    with pytest.raises(InputError, match="times its size"):
        open_cube(tmp_path / "a.tif").values()


@pytest.mark.parametrize(
    ("dtype", "bands", "full", "photometric"),
    [
        ("u1", 3, 255, "rgb"),
        ("u2", 5, 65535, "minisblack"),
        ("f4", 5, 255, "minisblack"),
        ("f4", 4, 1, "minisblack"),
    ],
)
def test_an_unmarked_alpha_band_hides_pixels(tmp_path, dtype, bands, full, photometric):
    values = np.zeros((8, 8, bands + 1), dtype)
    values[:, 4:] = [*range(100, 100 + bands), full]
    values[2, 4, -1] = full / 2  # a soft edge
    extra = [0] * (1 if photometric == "rgb" else bands)
    write(tmp_path / "a.tif", values, planarconfig="contig", photometric=photometric, extrasamples=extra)
    spectrum = read_table(hsinet.extract(tmp_path, overrides=["roi=whole"]).table).spectra[0]
    expected = np.arange(100, 100 + bands)
    np.testing.assert_allclose(spectrum, expected[::-1] / 255 if photometric == "rgb" else expected, 1e-6)


def test_infrared_that_gdal_marks_as_alpha_is_a_band(tmp_path):
    values = (VALUES[..., :4] % 200 + 1).astype(np.uint8)
    np.testing.assert_array_equal(open_scan(geotiff(tmp_path / "a.tif", values)).image(range(4)), values)


@pytest.mark.filterwarnings("ignore:.*stored as RGB")
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_an_array_that_tifffile_takes_for_colours_keeps_its_bands(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "a.tif", VALUES[..., :4].astype(dtype))
    np.testing.assert_array_equal(open_scan(tmp_path / "a.tif").image(range(4)), VALUES[..., :4])
    tifffile.imwrite(tmp_path / "b.tif", VALUES[:4].astype(dtype))
    with pytest.raises(InputError, match="band_axis=last for 5"):
        open_scan(tmp_path / "b.tif")
    np.testing.assert_array_equal(open_scan(tmp_path / "b.tif", band_axis="last").image(range(5)), VALUES[:4])


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_grey_picture_has_one_band(tmp_path, name, dtype):
    Image.fromarray(np.full((4, 4), 51, dtype)).save(tmp_path / name)
    table = hsinet.extract(tmp_path).table
    assert (table.columns[-2:].tolist(), table["quantity"][0]) == (["quantity", "band_1"], "relative")
    assert table["band_1"][0] == pytest.approx(51 if name == "a.tif" else 51 / np.iinfo(dtype).max)


@pytest.mark.parametrize(("values", "axes", "axis"), [(VALUES, "YXC", "last"), (PLANES, "CYX", "first")])
def test_an_array_is_read_only_when_its_band_axis_is_known(tmp_path, values, axes, axis):
    tifffile.imwrite(file := tmp_path / "a.tif", values)
    tifffile.imwrite(white := tmp_path / "white.tif", np.full_like(values, 2))
    with pytest.raises(InputError, match=r"band_axis=first for \d+ bands, or band_axis=last"):
        open_scan(file)
    np.testing.assert_array_equal(open_scan(file, white, band_axis=axis).image(range(5)), VALUES / 2)
    np.testing.assert_array_equal(open_scan(file, band_wavelengths=NM).image(range(5)), VALUES)
    convert(file, out=tmp_path / "copy.hdr", band_axis=axis)
    np.testing.assert_array_equal(open_cube(tmp_path / "copy.hdr").values(), VALUES)
    tifffile.imwrite(file, values, photometric="minisblack", metadata={"axes": axes})
    np.testing.assert_array_equal(open_scan(file).image(range(5)), VALUES)


@pytest.mark.parametrize(
    ("names", "nm"),
    [
        (["450.5 Nanometers", "550.5 Nanometers", "650.5 Nanometers"], [450.5, 550.5, 650.5]),
        (["Band 1 (0.45 µm)", "Band 2 (0.55 µm)", "Band 3 (0.65 µm)"], [450, 550, 650]),
        (
            ["Resize (Band 1:a.img) (450.0)", "Resize (Band 2:a.img) (550.0)", "Resize (Band 3) (650.0)"],
            [450, 550, 650],
        ),
        (["R450", "R550", "R650"], [450, 550, 650]),
        (["Red-650", "Red edge-705", "NIR (840nm)"], [650, 705, 840]),
        (["NIR", "red", "Red_Edge"], [842, 668, 717]),
        (["Thermal", "NIR", "Red"], [0, 842, 668]),
        (["Band 200", "Band 201", "Band 202"], [1, 2, 3]),
        (["B2", "B3", "B4"], [1, 2, 3]),
    ],
)
def test_the_names_of_bands_give_their_wavelengths(tmp_path, names, nm):
    write_envi(tmp_path / "a.hdr", VALUES[..., :3], [], {"band names": names})
    geotiff(tmp_path / "b.tif", VALUES[..., :3], names)
    convert(tmp_path / "b.tif", out=tmp_path / "c.hdr")
    order = [band for band in np.argsort(nm) if nm[band]]
    for name in ("a.hdr", "b.tif", "c.hdr"):
        scan = open_scan(tmp_path / name)
        assert scan.wavelengths.tolist() == np.take(nm, order).tolist()
        np.testing.assert_array_equal(scan.image(range(len(order))), VALUES[..., order])


@pytest.mark.parametrize(
    "tags",
    [
        lambda out: out.update_tags(wavelength=str(NM), wavelength_units="nm"),
        lambda out: out.update_tags(**{f"Band_{band}": f"{nm} Nanometers" for band, nm in enumerate(NM, 1)}),
        lambda out: [out.update_tags(band, CentralWavelength=nm) for band, nm in enumerate(NM, 1)],
        lambda out: [
            out.update_tags(i, "IMAGERY", CENTRAL_WAVELENGTH_UM=nm / 1000) for i, nm in enumerate(NM, 1)
        ],
    ],
)
@pytest.mark.parametrize("profile", ["GDALGeoTIFF", "GeoTIFF"])  # the second puts them in an .aux.xml
def test_wavelengths_may_stand_in_other_metadata(tmp_path, tags, profile):
    assert (
        open_scan(geotiff(tmp_path / "a.tif", VALUES, tags=tags, profile=profile)).wavelengths.tolist() == NM
    )


def test_no_file_sends_gdal_to_another(tmp_path):
    geotiff(other := tmp_path / "other.tif", np.zeros((20, 37, 1), np.uint8))
    detour = (
        '<VRTDataset rasterXSize="37" rasterYSize="20"><Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>'
        f'<VRTRasterBand dataType="Byte" band="1"><SimpleSource><SourceFilename>{other}</SourceFilename>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    (tmp_path / "a.tif").write_text(detour)
    geotiff(tmp_path / "b.tif", VALUES)
    (tmp_path / "b.tif.msk").write_text(detour)
    geotiff(tmp_path / "c.tif", VALUES, tags=lambda out: out.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=other))
    for name in "abc":
        with pytest.raises(InputError, match=r"cannot be read as a TIFF|names another file"):
            open_cube(tmp_path / f"{name}.tif").values()


@pytest.mark.parametrize("inside", [True, False])
def test_gdals_mask_hides_pixels(tmp_path, inside):
    shown = VALUES[..., 0] > 9000
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=inside):
        geotiff(tmp_path / "a.tif", VALUES, tags=lambda out: out.write_mask(shown), compress="lzw")
    expected = np.where(shown[..., None], VALUES, np.nan)
    np.testing.assert_array_equal(open_scan(tmp_path / "a.tif").image(range(5)), expected)


@pytest.mark.parametrize(
    ("options", "nm"),
    [
        ({"metadata": {"axes": "CYX", "wavelengths": [500, 600, 700]}}, [500, 600, 700]),
        (
            {"ome": True, "metadata": {"axes": "CYX", "Channel": {"Name": ["500 nm", "Red", "NIR"]}}},
            [500, 668, 842],
        ),
    ],
)
def test_a_stacks_description_gives_its_wavelengths(tmp_path, options, nm):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((3, 5, 6), np.float32), photometric="minisblack", **options)
    assert open_cube(tmp_path / "a.tif").header.wavelengths.tolist() == nm


def test_three_bands_of_an_array_are_no_colours(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((5, 6, 3), np.float32), photometric="rgb")
    assert open_cube(tmp_path / "a.tif").header.wavelengths.tolist() == [1, 2, 3]
