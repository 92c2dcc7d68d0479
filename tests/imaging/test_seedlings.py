import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hsinet
from hsinet.commands.extract import open_extraction
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.centroids import Centroids, read_centroids
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging import seedlings
from hsinet.imaging.kmeans import lloyd
from hsinet.imaging.scan import Scan
from hsinet.imaging.seedlings import Seedlings, find_specks, plant_index, section_boxes
from hsinet.simulation.pots import simulate_pot

LLOYD_IN_R = """
files <- commandArgs(TRUE)
pixels <- matrix(readBin(files[1], "double", file.size(files[1]) / 8), ncol = 394, byrow = TRUE)
start <- as.matrix(read.table(files[2])) / 10000
cat(suppressWarnings(kmeans(pixels, start, iter.max = 10, algorithm = "Lloyd"))$cluster - 1)
"""


@pytest.fixture(scope="module")
def published(shared):
    return shared / "data/psi/85centroids.txt"


@pytest.fixture(scope="module")
def centroids(published):
    return read_centroids(published)


@pytest.fixture(scope="module")
def pot(centroids):
    """Two plants in a row, on backgrounds that fail the index."""
    index = plant_index(Scan.from_array(centroids.spectra[None], centroids.wavelengths))[0]
    spectra = centroids.spectra
    return simulate_pot(
        spectra[centroids.plant], spectra[index < 0.15], (100, 150), ((0.52, 0.17), (0.48, 0.5))
    )


def iou(found, true):
    return (found & true).sum() / (found | true).sum()


def test_the_papers_centroids_read_as_published(centroids, published, tmp_path):
    assert centroids.spectra.shape == (85, 394)
    assert centroids.spectra[0, [0, 93, 195, 254]] * 1e4 == pytest.approx(
        [820.0655, 1382.0337, 605.0674, 4271.8071]
    )
    assert (centroids.spectra.min() * 1e4, centroids.spectra.max() * 1e4) == pytest.approx(
        (239.312, 7299.317), abs=1e-3
    )
    assert centroids.wavelengths[[0, 93, 195, 254, -1]].tolist() == [449.66, 555.95, 672.35, 739.68, 898.30]
    passes = plant_index(Scan.from_array(centroids.spectra[None], centroids.wavelengths))[0] >= 0.15
    assert (centroids.plant.tolist(), passes[:23].sum(), passes[23:].sum()) == (
        [True] * 23 + [False] * 62,
        23,
        20,
    )
    (tmp_path / "spaced.txt").write_text(published.read_text().replace("\n", "\n\n"))
    alone = read_centroids(tmp_path / "spaced.txt")
    assert np.array_equal(alone.spectra, centroids.spectra)
    assert alone.wavelengths == pytest.approx(centroids.wavelengths, abs=0.13)
    for name in ("ID_data.txt", "WLs.txt"):
        with pytest.raises(hsinet.InputError, match=name):
            read_centroids(published.with_name(name))


def test_clusters_equal_those_of_r(centroids, published, tmp_path):
    if not shutil.which("Rscript"):
        pytest.skip("R is not installed")
    spectra = centroids.spectra
    cube = simulate_pot(spectra[:23], spectra[23:], (90, 100), ((0.5, 0.5),), seed=3).cube
    green, red, edge = cube[..., [93, 195, 254]].transpose(2, 0, 1)
    passed = 1.2 * (2.5 * (edge - red) - 1.3 * (edge - green)) >= 0.15
    cube[passed].astype(float).tofile(tmp_path / "pixels")
    (tmp_path / "lloyd.R").write_text(LLOYD_IN_R)
    printed = subprocess.check_output(["Rscript", tmp_path / "lloyd.R", tmp_path / "pixels", published])
    found = Seedlings(centroids=centroids, misfit=9)(
        Scan.from_array(cube, centroids.wavelengths), Corrections()
    )
    assert passed.sum() > 2000
    assert found.editable["clusters"][passed].tolist() == list(map(int, printed.split()))
    assert (found.editable["clusters"][~passed] == -1).all()


@given(
    st.integers(0, 10**6),
    st.integers(1, 200),
    st.integers(1, 40),
    st.integers(1, 20),
    st.sampled_from([0, 100]),
)
def test_lloyd_equals_the_plain_algorithm(seed, count, bands, k, level):
    random = np.random.default_rng(seed)
    pixels, start = (
        (level + random.normal(size=(count, bands))).astype(np.float32),
        level + random.normal(size=(k, bands)),
    )
    expected = start.copy()
    for _ in range(4):
        labels = np.square(pixels[:, None] - expected).sum(axis=2).argmin(axis=1)
        for label in set(labels):  # an empty cluster stays where it is
            expected[label] = pixels[labels == label].mean(axis=0, dtype=float)
    found = lloyd(pixels, start, 4)
    assert np.array_equal(found.labels, labels)
    np.testing.assert_allclose(found.centroids, expected, atol=1e-9)


def test_the_mask_of_a_full_pot_is_near_the_truth_and_beats_the_index(centroids):
    spectra, wavelengths = centroids.spectra[:, ::3], centroids.wavelengths[::3]
    pot = simulate_pot(spectra[:23], spectra[23:], seed=11)
    scan = Scan.from_array(pot.cube, wavelengths)
    found = Seedlings(centroids=centroids)(scan, Corrections())
    assert [region.name for region in found.regions] == ["A1", "A2", "A3"]
    assert iou(found.labels > 0, pot.plant) >= 0.9 > iou(plant_index(scan) >= 0.15, pot.plant)


def test_a_tray_reports_its_empty_position_and_flags_a_foreign_thing(pot, centroids, published, tmp_path):
    cube, nm = pot.cube.copy(), centroids.wavelengths
    cube[5:15, 120:130] = np.where((nm > 700) & (nm < 780), 0.7, 0.1)  # a tag that passes the index
    write_envi(tmp_path / "tray.hdr", cube, nm)
    table = hsinet.extract(tmp_path, centroids=published, overrides=["roi.sections=[1,3]"]).table
    assert table["id"].tolist() == ["tray_A1", "tray_A2", "tray_A3"]
    assert (table["empty"].tolist(), table["unfit_pixels"][2]) == ([False, False, True], 100)
    assert table.iloc[2, -394:].isna().all()
    assert table.filter(like="_share").sum(axis=1).tolist() == pytest.approx([1, 1, 0])
    labels = Seedlings([1, 3], centroids=centroids)(Scan.from_array(cube, nm), Corrections()).labels
    for row in (0, 1):
        assert table.iloc[row, -394:].tolist() == pytest.approx(
            cube[labels == row + 1].mean(axis=0, dtype=float)
        )
        assert table["pixels"][row] == np.sum(labels == row + 1)


def test_without_centroids_they_are_learnt_and_marks_on_them_last(pot, centroids, tmp_path):
    cube, nm = (pot.cube * 1e4).astype(np.int16), centroids.wavelengths
    cube[5:15, 120:130] = np.where((nm > 700) & (nm < 780), 7000, 1000)  # a tag, which is no third plant
    for name in ("a", "b"):
        write_envi(tmp_path / f"{name}.hdr", cube, nm)
    with pytest.raises(hsinet.InputError, match="scale=10000"):
        hsinet.extract(tmp_path, overrides=["roi=seedlings"])
    options = {"out": tmp_path / "t.csv", "overrides": ["roi=seedlings", "scale=10000"]}
    before = hsinet.extract(tmp_path, **options).table
    assert before["id"].tolist() == ["a_1", "a_2", "b_1", "b_2"]
    opened = open_extraction(tmp_path / "t.csv")
    found = opened.measure("a", Corrections()).segmentation
    assert iou(found.labels > 0, pot.plant) > 0.8
    assert np.nonzero(found.labels == 1)[1].max() < np.nonzero(found.labels == 2)[1].min()
    cluster = int(np.bincount(found.editable["clusters"][found.labels > 0]).argmax())
    opened.mark_clusters({cluster: False})
    opened.refresh()
    assert (
        not opened.measure("a", Corrections())
        .segmentation.labels[found.editable["clusters"] == cluster]
        .any()
    )
    marked = pd.read_csv(tmp_path / "t.csv")["pixels"]
    assert marked[2:].sum() < before["pixels"][2:].sum()
    assert hsinet.extract(tmp_path, overwrite=True, **options).table["pixels"].equals(marked)
    reused = hsinet.extract(
        tmp_path, centroids=tmp_path / "t.csv.scans/centroids.json", overrides=["scale=10000"]
    )
    assert reused.table["pixels"].equals(marked)


def test_dead_elements_and_a_section_too_large_to_hold_change_the_mask_little(pot, centroids, monkeypatch):
    scan, rule = Scan.from_array(pot.cube, centroids.wavelengths), Seedlings(centroids=centroids)
    clean, gain = rule(scan, Corrections()).labels > 0, np.ones(pot.cube.shape[1:], np.float32)
    gain[::3, 254] = gain[1::3, 40] = np.nan
    assert iou(rule(replace(scan, gain=gain), Corrections()).labels > 0, clean) > 0.95
    monkeypatch.setattr(seedlings, "MOST_HELD_VALUES", 200_000)
    assert iou(rule(scan, Corrections()).labels > 0, clean) > 0.85


def test_sections():
    assert section_boxes("auto", (620, 650))["A2"] == np.s_[109:500, 39:300]
    assert section_boxes([2, 2], (5, 8))["B1"] == np.s_[2:5, 0:4]
    with pytest.raises(hsinet.InputError, match="Section A1"):
        section_boxes("scots_pine", (300, 300))


def test_specks_go_but_a_small_plant_beside_a_large_one_stays():
    plant, place = np.zeros((60, 120), bool), np.repeat([[1] * 60 + [2] * 60], 60, axis=0)
    plant[10:50, 10:50] = plant[30, 50:63] = plant[20:26, 90:96] = plant[2, 2] = True
    assert np.argwhere(find_specks(plant, place)).tolist() == [[2, 2]]


def leaves_at(places, nm, spectrum):
    y, x = np.indices((40, 130))
    on_leaf = np.any([np.hypot((y - 20) / 14, (x - place) / 10.5) < 1 for place in places], axis=0)
    noise = np.random.default_rng(0).normal(0, 0.003, (40, 130, len(nm)))
    return (np.where(on_leaf[..., None], spectrum, 0.05) + noise).astype(np.float32)


@pytest.mark.parametrize("places", [(20, 39, 80, 110), (20, 60, 79), (15, 34, 53, 85, 115)])
def test_leaves_that_touch_are_split_and_wait(places):
    nm, leaf = np.array([450.0, 556, 672, 740, 900]), np.array([0.05, 0.15, 0.05, 0.5, 0.6])
    roi = Seedlings(centroids=Centroids(nm, np.array([leaf, [0.1] * 5]), np.array([True, False])))
    scan = Scan.from_array(leaves_at(places, nm, leaf), nm)
    found = roi(scan, Corrections())
    assert found.waits and found.labels[20, places].tolist() == list(range(1, len(places) + 1))
    assert not roi(scan, Corrections(verdict="accepted")).waits
    assert not roi(Scan.from_array(leaves_at((20, 50, 80), nm, leaf), nm), Corrections()).waits


@pytest.mark.parametrize("threshold", [0.15, -1])
def test_seeds_are_sent_to_the_roi_of_objects(threshold):
    nm = np.linspace(450, 900, 31)
    seeds = leaves_at((20, 60), nm, 0.15 + 0.45 / (1 + np.exp((560 - nm) / 50)))
    with pytest.raises(hsinet.InputError, match="use roi=objects"):
        seedlings.learn_centroids([Scan.from_array(seeds, nm)], 5, threshold)
