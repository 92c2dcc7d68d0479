from functools import cache

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage

import hsinet
from hsinet import InputError
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.discs.geometry import mean_distance, polygon_mask
from hsinet.imaging.discs.roi import DiscRoi, find_disc
from hsinet.imaging.reflectance import open_scan
from hsinet.imaging.scan import Scan
from hsinet.simulation.discs import simulate_disc, wood_spectra

NM = np.linspace(1069, 2284, 16)
HEART, SAP = wood_spectra(NM)


@cache
def simulated(size, seed):
    return simulate_disc(size, NM, HEART, SAP, seed)


def plain_disc(heart=0.8 * SAP, sap=SAP, bark=0.4 * SAP, background=0.03, rings=0.08, noise=0.004):
    """Circles of radius 25, 50 and 55 about (78, 70), drawn without the simulator."""
    y, x = np.indices((150, 160))
    r = np.hypot(x - 78, y - 70)[..., None]
    wood = np.where(r < 25, heart, sap) * (1 + rings * np.sin(r))
    image = np.where(r < 50, wood, np.where(r < 55, bark, background)) * (0.85 + 0.3 * x[..., None] / 160)
    return image + np.random.default_rng(0).normal(0, noise, image.shape)


def radius_error(points, radius):
    return np.abs(np.hypot(*(points - [78, 70]).T) - radius).mean()


def facts(image, corrections=None, **settings):
    found = DiscRoi(**settings)(Scan.from_array(image, NM), corrections or Corrections())
    return found.regions[0].facts, found


@pytest.mark.parametrize(
    ("size", "seed"), [*(((320, 333), seed) for seed in range(6)), *((64, seed) for seed in range(6))]
)
def test_boundaries_and_defects_of_simulated_discs(size, seed):
    truth = simulated(size, seed)
    disc = find_disc(truth.cube)
    assert mean_distance(disc.heartwood, truth.heartwood) < 1
    assert mean_distance(disc.outer, truth.outer) < 1
    assert np.linalg.norm(disc.pith - truth.pith) < 1.5
    wood = ndimage.binary_erosion(polygon_mask(truth.outer, truth.defects.shape), iterations=2)
    assert disc.defects[truth.defects & wood].mean() > 0.9
    assert disc.defects[wood & ~ndimage.binary_dilation(truth.defects, iterations=3)].mean() < 0.03


@pytest.mark.parametrize(
    "look",
    [
        {},
        {"heart": 1.5 * SAP},
        {"heart": SAP * np.linspace(0.96, 1.04, 16)},
        {"background": 0.9},
        {"bark": 0.03},
        {"bark": SAP * np.linspace(0.7, 1.3, 16)},
        {"heart": HEART, "bark": SAP * np.linspace(1.2, 1.6, 16)},
        {"rings": 0, "noise": 0},
    ],
    ids=["darker", "paler", "hue alone", "white tray", "no bark", "bark as light", "pale bark", "flat"],
)
def test_nothing_is_assumed_of_the_colours(look):
    disc = find_disc(plain_disc(**look))
    assert radius_error(disc.heartwood, 25) < 0.7
    assert radius_error(disc.outer, 50) < 0.7


@pytest.mark.parametrize("heart", [HEART, SAP], ids=["heartwood", "none"])
def test_a_label_on_the_pith_is_a_defect_and_not_heartwood(heart):
    image = plain_disc(heart=heart)
    image[62:79, 67:90] = 0.95
    disc = find_disc(image)
    assert disc.defects[62:79, 67:90].all()
    assert disc.heartwood is None if heart is SAP else radius_error(disc.heartwood, 25) < 0.7


def test_a_tray_is_not_taken_for_the_disc():
    image = np.pad(plain_disc(background=0.3), ((15, 15), (15, 15), (0, 0)), constant_values=0.02)
    assert radius_error(find_disc(image).outer - 15, 50) < 0.7


def test_the_scale_of_each_band_does_not_matter():
    cube = simulated(64, 1).cube
    first, second = find_disc(cube), find_disc(cube * np.geomspace(4000, 30000, 16))
    assert mean_distance(first.heartwood, second.heartwood) < 0.3
    assert mean_distance(first.outer, second.outer) < 0.3


def test_dead_columns_dead_bands_and_a_blanked_background_are_bridged():
    image = plain_disc(background=np.nan)
    image[:, 60], image[..., 3] = np.nan, np.nan
    row, _ = facts(image)
    assert row["heartwood_share"] == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_a_disc_without_heartwood_says_so(seed):
    row, found = facts(simulate_disc(128, NM, SAP, SAP, seed).cube)
    assert (row["has_heartwood"], row["heartwood_share"]) == (False, 0)
    assert not (found.labels == 1).any()
    assert "No heartwood is visible" in found.notes[0]


@pytest.mark.parametrize("rim", [4, 9])
def test_dark_heartwood_is_found_inside_a_thin_pale_ring(rim):
    y, x = np.indices((260, 260))
    r = np.hypot(x - 128, y - 132)[..., None]
    wood = np.where(r < 110 - rim, 0.55 * SAP, SAP) * (1 + 0.08 * np.sin(r))
    disc = find_disc(np.where(r < 110, wood, 0.03) + np.random.default_rng(0).normal(0, 0.005, wood.shape))
    assert np.hypot(*(disc.heartwood - [128, 132]).T).mean() == pytest.approx(110 - rim, abs=0.5)


def sawn(image, kept):
    """The piece in these rows and columns, on the same background."""
    piece = np.random.default_rng(1).normal(0.03, 0.004, image.shape)
    piece[kept] = image[kept]
    return piece


def test_the_pith_and_heartwood_of_a_half_disc():
    disc = find_disc(sawn(plain_disc(), np.s_[:72]))
    assert not disc.unsure
    assert np.linalg.norm(disc.pith - [78, 70]) < 2.5
    assert polygon_mask(disc.heartwood, (150, 160)).sum() == pytest.approx(np.pi * 25**2 / 2, rel=0.12)


def test_a_slab_of_one_colour_waits_until_someone_has_looked(tmp_path):
    from hsinet.formats.cubes.envi import write_envi

    slab = sawn(plain_disc(heart=SAP), np.s_[:, 58:98])
    for name, image in {"slab": slab, "whole": plain_disc()}.items():
        write_envi(tmp_path / f"{name}.hdr", image.astype(np.float32), NM)
    extracted = hsinet.extract(tmp_path, overrides=["roi=disc"])
    table = extracted.table.set_index("id")
    tissues = table.filter(regex=r"wood_\d|has_heartwood|heartwood_share|pith")
    assert tissues.loc["slab"].isna().all() and tissues.loc["whole"].notna().all()
    assert "Waiting for hsinet review: 1 of 2 scans." in extracted.notes
    for looked in (Corrections(verdict="accepted"), Corrections(heartwood=())):
        row, found = facts(slab, looked)
        assert not found.waits and row["heartwood_share"] == 0
        assert (row["pith_x"], row["pith_y"]) == pytest.approx((78, 70), abs=1)
    assert facts(slab, Corrections(heartwood=(), heartwood_switched=True))[1].waits


@pytest.mark.parametrize(("heart", "wet", "width"), [(0.75, 0.96, 0.8), (0.6, 0.85, 0.5), (0.5, 0.75, 1.5)])
def test_a_stretch_of_wet_sapwood_is_left_out_of_the_heartwood_or_the_disc_waits(heart, wet, width):
    y, x = np.indices((170, 170)) - 85
    depth, angle = np.hypot(x, y)[..., None] / 80, np.arctan2(x, y)[..., None]
    wood = np.where(depth < np.where(np.abs(angle) < width, wet, heart), HEART, SAP)
    image = np.where(depth < 1, wood * (1 + 0.08 * np.sin(80 * depth)), 0.03)
    row, found = facts(image + np.random.default_rng(0).normal(0, 0.004, image.shape))
    assert found.waits or row["heartwood_share"] == pytest.approx(heart**2, abs=0.02)


def test_fainter_heartwood_is_less_sure():
    faint, clear = (find_disc(plain_disc(heart=SAP * darker)) for darker in (0.9, 0.6))
    assert 0 <= faint.confidence < clear.confidence <= 1


def test_a_large_scan_is_reported_in_its_own_pixels():
    image = plain_disc()[..., :3].repeat(7, axis=0).repeat(7, axis=1)
    found = DiscRoi()(Scan.from_array(image, NM[:3]), Corrections())
    row = found.regions[0].facts
    assert (row["pith_x"], row["pith_y"]) == pytest.approx((78 * 7 + 3, 70 * 7 + 3), abs=3)
    assert row["heartwood_area"] == pytest.approx(np.pi * 175**2, rel=0.03)


def test_corrections_are_obeyed_to_the_pixel():
    square = ((68.5, 60.5), (88.5, 60.5), (88.5, 80.5), (68.5, 80.5))
    row, found = facts(
        plain_disc(), Corrections(heartwood=square, pith=(77, 71)), margin=0, defect_limit=None
    )
    assert (row["heartwood_area"], row["pith_x"], row["pith_y"]) == (400, 77, 71)
    assert (found.labels[61:81, 69:89] == 1).all()
    assert facts(plain_disc(), Corrections(heartwood=()))[0]["heartwood_area"] == 0


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((60, 60, 16)), "no stem disc"),
        (np.full((60, 60, 16), np.nan), "no stem disc"),
        (np.random.default_rng(0).normal(1, 0.05, (120, 120, 16)), "no stem disc"),
        (np.ones((10, 60, 16)), "too small"),
    ],
)
def test_what_is_no_disc_is_refused(image, message):
    with pytest.raises(InputError, match=message):
        facts(image)


@pytest.mark.parametrize(
    "setting", [{"margin": -1}, {"margin": 0.5}, {"min_contrast": "a"}, {"defect_limit": 0}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(InputError, match=f"roi.{next(iter(setting))}"):
        DiscRoi(**setting)


def test_extract_recovers_the_two_spectra(tmp_path):
    from hsinet.formats.cubes.envi import write_envi

    write_envi(tmp_path / "disc.hdr", simulated((320, 333), 0).cube, NM)
    row = hsinet.extract([tmp_path / "disc.hdr"], overrides=["roi=disc"]).table.iloc[0]
    for tissue, truth in (("heartwood", HEART), ("sapwood", SAP)):
        ratio = row.filter(regex=rf"^{tissue}_\d").to_numpy(float) / truth
        assert np.ptp(ratio) < 0.005  # the light scales a spectrum, and must not bend it
        assert ratio.mean() == pytest.approx(1, abs=0.05)


@pytest.fixture(scope="module")
def photographs(shared):
    """Each one's facts. A disc that waits has no pith among them, so the one that review would show is added."""
    rows = {}
    for file in sorted((shared / "data/discs").glob("*.jpg")):
        found = DiscRoi()(open_scan(file), Corrections())
        x, y = found.editable["pith"]
        rows[file.name] = found.regions[0].facts | {"pith_x": x, "pith_y": y, "waits": found.waits}
    return pd.DataFrame.from_dict(rows, orient="index")


def test_the_pith_in_photographs_is_near_the_published_one(shared, photographs):
    errors = []
    for file, x, y in pd.read_csv(shared / "data/discs/pith.csv").itertuples(index=False):
        with Image.open(shared / "data/discs" / file) as picture:
            errors.append(
                np.hypot(photographs.pith_x[file] - x, photographs.pith_y[file] - y) / picture.width
            )
    assert len(errors) == 10
    assert np.median(errors) < 0.01
    assert sorted(errors)[-2] < 0.015  # slabs too; a knot hides the last


def test_distinct_douglas_fir_heartwood_is_found_with_or_without_its_surroundings(photographs):
    share = photographs.heartwood_share
    # Model-labelled: the squared ratio of the heartwood's diameter to the wood's, read from the pictures.
    for name, expected in {
        "C07c": 0.54,
        "C08d": 0.54,
        "C08d_scene": 0.54,
        "C10d": 0.39,
        "D06c": 0.59,
    }.items():
        assert share[f"douglas_{name}.jpg"] == pytest.approx(expected, abs=0.05)
    assert share["douglas_C08d_scene.jpg"] == pytest.approx(share["douglas_C08d.jpg"], abs=0.02)


def test_no_photograph_gets_a_wrong_tissue_unseen(photographs):
    """Model-labelled: every fir and oak has over a third of heartwood, and the young pines have none."""
    answered = photographs[photographs.heartwood_share.notna()]
    pines = answered.index.str.startswith("pine")
    assert len(answered) >= 11 and pines.sum() == 3
    assert (answered.heartwood_share[pines] == 0).all() and (answered.heartwood_share[~pines] > 1 / 3).all()
    assert photographs.drop(answered.index).waits.all()
