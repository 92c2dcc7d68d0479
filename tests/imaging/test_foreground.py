import numpy as np
import pytest

import hsinet
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.foreground import Foreground
from hsinet.imaging.scan import Scan

NM = np.linspace(400, 1000, 40)


def found(cube):
    return Foreground()(Scan.from_array(cube.astype(np.float32), NM), Corrections()).labels > 0


@pytest.mark.parametrize(
    "sample", [0.8, 0.1, np.linspace(0.2, 0.6, 40)], ids=["paler", "darker", "another hue"]
)
def test_two_seeds_are_found_without_a_speck_or_a_glint(sample):
    seeds = np.zeros((60, 70), bool)
    seeds[5:25, 10:30] = seeds[40:, 40:55] = True  # the second touches the rim
    cube = np.where(seeds[..., None], sample, 0.4) + np.random.default_rng(0).normal(0, 0.02, (60, 70, 40))
    cube[30, 3], cube[33, 60], cube[0, 0] = sample, 50, np.nan
    np.testing.assert_array_equal(found(cube), seeds)


@pytest.mark.parametrize(
    ("shape", "level", "noise"), [(30, 0.4, 0.02), (30, 0.4, 0), (1, 0.4, 0), (9, np.nan, 0)]
)
def test_a_scan_with_nothing_on_it_is_refused(shape, level, noise):
    with pytest.raises(hsinet.InputError, match="roi=whole"):
        found(np.random.default_rng(0).normal(level, noise, (shape, shape, 40)))


def test_a_real_kernel_is_brighter_without_its_background(shared):
    whole, kernel = (
        hsinet.extract(shared / "data/cubes/maize_kernel", overrides=[f"roi={roi}"]).table.iloc[0]
        for roi in ("whole", "foreground")
    )
    assert 0.45 < kernel["pixels"] / whole["pixels"] < 0.7
    assert kernel.iloc[-200] > 1.25 * whole.iloc[-200]


def test_the_default_keeps_the_real_kernel(shared):
    default, kernel = (
        hsinet.extract(shared / "data/cubes/maize_kernel", overrides=overrides).table
        for overrides in (None, ["roi=foreground"])
    )
    np.testing.assert_allclose(default.iloc[:, -200:], kernel.iloc[:, -200:], rtol=0.01)


def test_the_default_judges_each_scan_and_says_what_it_did(tmp_path):
    random, (y, x) = np.random.default_rng(0), np.mgrid[-1:1:60j, -1:1:60j]
    scenes = {
        "seed": np.where(x**2 + y**2 < 0.3, 0.7, 0.1),
        "plain": 0.4 + 0 * x,
        "slope": 0.4 + 0.2 * x,
        "vignette": 0.6 - 0.15 * (x**2 + y**2),
        "halves": np.where(x < 0, 0.2, 0.6),
        "stripe": np.where(np.arange(60) == 20, 0.9, 0.4) + 0 * x,
        "fields": random.uniform(0.1, 0.6, (6, 6)).repeat(10, 0).repeat(10, 1),
    }
    for name, scene in scenes.items():
        write_envi(tmp_path / f"{name}.hdr", scene[..., None] + random.normal(0, 0.01, (60, 60, 40)), NM)
    result = hsinet.extract(tmp_path)
    table = result.table.set_index("id")
    assert table["roi"].to_dict() == dict.fromkeys(scenes, "whole") | {"seed": "foreground"}
    assert table.loc["seed", "400"] == pytest.approx(0.7, abs=0.005)
    assert any("background is left out in 1 and every pixel is used in 6," in note for note in result.notes)
