import numpy as np
import pandas as pd
import pytest
from PIL import Image

import hsinet
from hsinet.errors import InputError
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.cubes.files import open_cube

NM = np.linspace(450, 900, 12)
LEAF = 0.05 + 0.45 / (1 + np.exp((715 - NM) / 11))
SPECTRA = np.array([NM / 3000, LEAF, 0.5 * LEAF + 0.1])  # soil, healthy and diseased
COLOURS = np.array([[0, 0, 0], [0, 200, 0], [255, 0, 0]], np.uint8)


def scan(file, seed):
    """Two plants on soil, of which 30% and none are diseased."""
    kinds = np.zeros((20, 30), int)
    kinds[:, :10] = kinds[:, 20:] = 1
    kinds[:6, :10] = 2
    random = np.random.default_rng(seed)
    values = SPECTRA[kinds] * random.uniform(0.7, 1, (20, 30, 1)) + random.normal(0, 0.003, (20, 30, 12))
    write_envi(file, values.astype(np.float32), NM)
    return kinds


def test_painted_classes_give_each_plants_diseased_share(tmp_path):
    for seed in range(3):
        Image.fromarray(COLOURS[scan(tmp_path / f"old/{seed}.hdr", seed)]).save(
            tmp_path / f"old/{seed}_mask.png"
        )
    names = "roi.names=[red:diseased,green:healthy]"
    pixels = hsinet.extract(tmp_path / "old", overrides=["roi=mask", "pixels=50", names]).table
    run = hsinet.train(pixels, "label", overrides=["model=lda", "split.folds=3"])
    kinds = scan(new := tmp_path / "new.hdr", 9)
    np.save(plants := tmp_path / "plants.npy", np.tile(np.repeat([1, 2], 15), (20, 1)))

    each = hsinet.predict(run, new, mask=plants).predictions
    assert each[["id", "label"]].to_numpy().tolist() == [["new_1", "healthy"], ["new_2", "healthy"]]
    shares = each[["share_diseased", "share_healthy", "outside_share"]]
    np.testing.assert_allclose(shares, [[0.3, 0.7, 1 / 3], [0, 1, 1 / 3]], atol=0.01)
    assert hsinet.predict(run, new).predictions["share_diseased"].tolist() == pytest.approx([0.15], abs=0.01)

    on_black = np.pad(open_cube(new).values()[:, :10], [(60, 60), (40, 40), (0, 0)], constant_values=0.002)
    write_envi(tmp_path / "tray.hdr", on_black, NM)
    alone = hsinet.predict(run, tmp_path / "tray.hdr").predictions
    assert alone["share_diseased"].tolist() == pytest.approx([0.3], abs=0.01)

    means = hsinet.extract(new, mask=plants, out=tmp_path / "means.csv").table
    pd.testing.assert_frame_equal(hsinet.predict(run, tmp_path / "means.csv").predictions, each)
    with pytest.raises(InputError, match="holds mean spectra"):
        hsinet.predict(run, means)

    hsinet.predict(run, new, out=tmp_path / "map.hdr")
    diseased = open_cube(tmp_path / "map.hdr").values()[..., 0]
    assert np.isnan(diseased[kinds == 0]).all() and np.mean((diseased > 0.5) == (kinds == 2)) > 0.99
