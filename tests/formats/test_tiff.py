import tracemalloc

import numpy as np
import pandas as pd
import pytest
import tifffile

import hsinet
from hsinet.errors import InputError
from hsinet.formats.cubes.files import open_cube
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


def write(file, values, **options):
    tifffile.imwrite(file, values, **{"photometric": "minisblack", "metadata": None, **options})
    return file


def gdal(**items):
    listed = (
        f'<Item name="{name}" sample="{band}">{value}</Item>'
        for name, values in items.items()
        for band, value in enumerate(values)
    )
    return 42112, "s", 0, f"<GDALMetadata>{''.join(listed)}</GDALMetadata>"


@pytest.mark.parametrize(
    "storage", [{}, {"byteorder": ">"}, {"compression": "lzw", "predictor": True}, {"tile": (16, 16)}]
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
    assert envi.header.fields["map info"][:9] == "UTM 1.0 1.0 441000.0 4855000.0 0.5 0.5 15 North".split()  # noqa: SIM905
    with tifffile.TiffFile(tmp_path / "map.tif") as ours, tifffile.TiffFile(file) as theirs:
        assert ours.geotiff_metadata == theirs.geotiff_metadata
        np.testing.assert_array_equal(layers := ours.asarray(), envi.values())
    mapped = layers[..., 0]
    assert np.isnan(mapped[0]).all()
    np.testing.assert_allclose(mapped[1:], VALUES[1:, :, 2] * 1e-5, atol=0.02)


def test_a_packed_cube_is_not_held_in_memory(tmp_path):
    values = np.broadcast_to(VALUES[0, :20, 0], (1000, 400, 20))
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
    file = write(tmp_path / "a.tif", PLANES, planarconfig="separate", compression="zlib")
    with tifffile.TiffFile(file, mode="r+") as tiff:
        tiff.pages[0].tags["ImageWidth"].overwrite(1_000_000, dtype=4)
    with pytest.raises(InputError, match="times its size"):
        open_cube(file)
