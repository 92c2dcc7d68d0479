import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hsinet
from hsinet.formats.cubes.envi import write_envi
from hsinet.imaging.reflectance import open_scan
from hsinet.imaging.scan import Scan, ScanSums, interpolate_missing_bands

NM = [500, 600, 700]


def flat(lines, value, samples=4):
    return np.full((lines, samples, len(NM)), value, np.uint16)


def opened(folder, *arrays, fields=None, **options):
    files = [folder / f"{name}.hdr" for name in ("scene", "white", "dark")[: len(arrays)]]
    for file, values in zip(files, arrays, strict=True):
        write_envi(file, values, NM, fields)
    return open_scan(*files, **options)


def everything(scan):
    return ScanSums(scan, np.ones(scan.shape, np.uint8), 2)


def test_references_are_averaged_over_their_lines_and_nothing_wraps(tmp_path):
    scene, white = flat(8, 600), flat(100, 1000)
    scene[3, 2], white[::2] = 90, 1200
    scan = opened(tmp_path, scene, white, flat(50, 100))
    np.testing.assert_allclose(scan.image([0, 1, 2]), np.where(scene == 90, -0.01, 0.5), rtol=1e-6)
    assert scan.quantity == "reflectance"


def test_a_rewritten_reference_is_read_again(tmp_path):
    for white in (1000, 2000):
        assert opened(tmp_path, flat(2, 500), flat(2, white)).image([0]) == pytest.approx(500 / white)


def test_references_that_cannot_be_right_are_refused(tmp_path):
    with pytest.raises(hsinet.InputError, match=r"white\.hdr is \(5, 16, 3\).*scene\.hdr is \(8, 4, 3\)"):
        opened(tmp_path, flat(8, 600), flat(5, 1100, samples=16))
    with pytest.raises(hsinet.InputError, match="swapped"):
        opened(tmp_path, flat(8, 600), flat(5, 100), flat(5, 1100))
    write_envi(tmp_path / "swir.hdr", flat(5, 1100), [1500, 1600, 1700])
    with pytest.raises(hsinet.InputError, match="differ"):
        open_scan(tmp_path / "scene.hdr", tmp_path / "swir.hdr")


@pytest.mark.parametrize(
    ("full", "options"),
    [
        (65535, {}),
        (4095, {}),
        (16383, {}),
        (3000, {"saturation": 3000}),
        (1023, {"fields": {"bit depth": 10}}),
    ],
)
def test_saturated_and_dead_pixels_are_left_out_and_counted(tmp_path, full, options):
    scene, white, dark = flat(8, 500), flat(3, 900), flat(3, 100)
    scene[0, 0] = 800, full, 800
    white[:, 1, 2] = 100  # no response
    scene[:, 3, 0] = white[:, 3, 0] = dark[:, 3, 0] = full  # stuck
    means = everything(opened(tmp_path, scene, white, dark, **options))
    assert means.spectra[1] == pytest.approx(0.5)
    assert (means.pixels[1], means.saturated[1], means.dead[1]) == (31, 1, 16)


def test_a_value_that_a_12_bit_camera_would_end_at_is_ordinary_in_a_brighter_scan(tmp_path):
    scene = flat(2, 4095)
    scene[1, 1, 1] = 5000
    scan = opened(tmp_path, scene)
    assert np.array_equal(scan.image([0]), scene[..., :1])
    assert (scan.quantity, everything(scan).saturated[1]) == ("relative", 0)
    assert everything(opened(tmp_path, flat(2, 4095), flat(2, 8190))).spectra[1] == pytest.approx(0.5)


@given(st.integers(0, 10**6), st.booleans())
def test_means_equal_a_plain_masked_mean(seed, striped):
    random = np.random.default_rng(seed)
    raw, dark, gain = random.normal(5, 1, (9, 7, 4)), random.random((7, 4)), random.random((7, 4)) + 1
    raw[random.random(raw.shape) < 0.02], gain[random.random(gain.shape) < 0.05] = -9999, np.nan
    raw[random.random(raw.shape) < 0.01] = np.inf
    labels = np.broadcast_to(random.integers(4, size=(1 if striped else 9, 7)), (9, 7))
    scan = Scan.from_array(raw, [1, 2, 3, 4])
    scan.dark, scan.gain, scan.ignore = dark, gain, -9999
    values = np.ma.masked_invalid((np.where(raw == -9999, np.nan, raw) - dark) * gain)
    spectra = ScanSums(scan, labels, 4).spectra
    for label in set(labels.flat) - {0}:
        np.testing.assert_allclose(spectra[label], values[labels == label].mean(0).filled(np.nan), rtol=1e-5)


def test_gaps_are_bridged_along_the_spectrum():
    random = np.random.default_rng(0)
    wavelengths, pixels = np.sort(random.uniform(400, 900, 20)), random.random((50, 20))
    pixels[random.random(pixels.shape) < 0.1], pixels[7] = np.nan, np.nan
    before = pixels.copy()
    whole = interpolate_missing_bands(pixels, wavelengths)
    assert np.array_equal(whole, np.isnan(before).sum(1) <= 5)
    for old, new in zip(before[whole], pixels[whole], strict=True):
        assert new == pytest.approx(np.interp(wavelengths, wavelengths[old == old], old[old == old]))


@pytest.mark.parametrize("interleave", ["bil", "bsq"])
def test_a_2_gb_cube_is_read_in_pieces(tmp_path, interleave):
    shape = {"bil": (4000, 250, 1000), "bsq": (250, 4000, 1000)}[interleave]
    stored = np.memmap(tmp_path / "big.raw", "<u2", "w+", shape=shape)  # sparse
    np.moveaxis(stored, shape.index(250), 2)[3990, 10] = np.arange(250)
    layout = f"lines = 4000\nsamples = 1000\nbands = 250\ndata type = 12\ninterleave = {interleave}"
    (tmp_path / "big.hdr").write_text("ENVI\n" + layout)
    mask = np.zeros((4000, 1000), np.uint8)
    mask[3600:, :500] = 1
    np.save(tmp_path / "big_mask.npy", mask)
    tracemalloc.start()
    table = hsinet.extract(tmp_path / "big.hdr", overrides=["roi=mask"]).table
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table.iloc[0, -250:].tolist() == pytest.approx(np.arange(250) / mask.sum())
    assert peak < 150e6


def test_a_photograph_is_an_upright_scan_of_blue_green_and_red(tmp_path):
    picture = Image.new("RGB", (6, 4), (255, 102, 0))
    picture.getexif()[0x0112] = 6  # taken with the camera on its side
    picture.save(tmp_path / "disc.png", exif=picture.getexif())
    scan = open_scan(tmp_path / "disc.png")
    assert (scan.shape, scan.quantity) == ((6, 4), "colour")
    assert everything(scan).spectra[1] == pytest.approx([0, 0.4, 1])
    assert scan.preview()[0, 0].tolist() == [255, 102, 0]


@pytest.mark.parametrize(
    ("dtype", "peak"), [("u1", 100), ("<u2", 4000), (">u2", 21845), ("<u2", 21846), ("u4", 10**9)]
)
def test_the_mean_of_many_lines_of_counts_does_not_overflow(dtype, peak):
    counts = (peak - np.random.default_rng(0).integers(0, 2, (50, 3, 4))).astype(dtype)
    means = ScanSums(Scan.from_array(counts, [500, 600, 700, 800]), np.ones((50, 3), int), 2)
    np.testing.assert_allclose(means.spectra[1], counts.mean(axis=(0, 1)), rtol=1e-12)
