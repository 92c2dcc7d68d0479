import numpy as np
import pandas as pd
import pytest
from PIL import Image
from skimage.measure import regionprops

import hsinet
from hsinet import InputError
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.corrections import Corrections, Edit, Stroke
from hsinet.imaging.objects.layout import well_names
from hsinet.imaging.objects.roi import Objects
from hsinet.imaging.scan import Scan
from hsinet.simulation.trays import seed_spectra, simulate_tray

NM = np.linspace(450, 1000, 8)
GRID = (4, 6)
PITCH = 24
Y, X = np.indices((110, 158))


def tray_of(**settings):
    return simulate_tray(NM, GRID, **({"touching": 0.4, "degrees": 3, "seed": 1} | settings))


def find(cube, corrections=None, **settings):
    return Objects(**(settings or {"grid": GRID}))(Scan.from_array(cube, NM), corrections or Corrections())


def assert_right(found, wells, least=0.7):
    assert not found.waits, found.notes
    assert set(np.unique(found.labels)) == set(np.unique(wells))
    for well in np.unique(wells)[1:]:
        ours, true = found.labels == well, wells == well
        assert (ours & true).sum() / (ours | true).sum() > least


def drawn(shape, missing=(9,)):
    """Wells 24 pixels apart, without the simulator. ``shape(offset, well)`` is true within an object."""
    wells = np.zeros(Y.shape, int)
    for well, (row, column) in enumerate(np.ndindex(GRID), 1):
        if well not in missing:
            wells[shape(X - 19 - PITCH * column + 1j * (Y - 19 - PITCH * row), well)] = well
    noise = np.random.default_rng(0).normal(0, 0.005, (*wells.shape, len(NM)))
    return np.where(wells[..., None] > 0, NM / 2000, 0.05) + noise, wells


def dots(offset, well):
    return abs(offset) < 7


@pytest.mark.parametrize(
    "look",
    [
        {},
        {"background": 0.9},
        {"background": 0.8, "shadow": 0.2},
        {"background": 0.9, "seed_colour": 0.1},
        {"background": 0.9, "seed_colour": 0.55, "shadow": 1},
        {"background": 0.4, "seed_colour": 0.8},
        {"background": np.linspace(0.5, 0.1, 8)},
        {"noise": 0.03},
        {"background": 0, "noise": 0},
        {"degrees": -12},
    ],
    ids=str,
)
def test_each_seed_gets_its_well_without_its_shadow(look):
    tray = tray_of(**look)
    assert_right(find(tray.cube), tray.wells)
    full = tray_of(**look, empty=0)
    assert_right(find(full.cube, count=24), full.wells)


@pytest.mark.parametrize(("background", "other"), [(0.05, 0.13), (0.9, 0.08)], ids=["dim", "black"])
def test_seeds_of_another_material_are_not_taken_for_empty_wells(background, other):
    tray = tray_of(background=background)
    tray.cube[(tray.wells > 0) & (tray.wells % 3 == 0)] = other
    assert_right(find(tray.cube), tray.wells)


@pytest.mark.parametrize(("floor", "cups"), [(0.7, None), (1.05, None), (1.3, True)])
def test_the_floor_of_an_empty_well_is_no_object(floor, cups):
    cube, wells = drawn(dots)
    floors = drawn(lambda offset, well: abs(offset) < 11.5, missing=())[1] > 0
    cube[wells == 0] += 0.7
    cube[floors & (wells == 0)] *= floor
    assert_right(find(cube, grid=GRID, cups=cups), wells)
    if cups:
        assert "roi.cups=true" in find(cube).notes[0]
        assert not find(cube, grid=GRID, cups=False).waits


def test_a_belt_a_white_strip_a_label_dust_and_a_dead_column_change_no_name():
    tray = tray_of(background=0.9)
    belt = np.pad(tray.cube, ((20, 9), (12, 30), (0, 0)), constant_values=0.03)
    assert_right(find(belt), np.pad(tray.wells, ((20, 9), (12, 30))))
    cube, wells = drawn(dots)
    cube = np.pad(cube, ((40, 0), (0, 0), (0, 0)), constant_values=0.05)
    cube[:8] = cube[18:32, 40:100] = 0.95
    cube[71::24, 7::24] = 0.5
    cube[:, 43] = np.nan
    assert_right(find(cube), np.pad(wells, ((40, 0), (0, 0))))


@pytest.mark.parametrize(
    "shape",
    [
        lambda offset, well: abs(offset) < 8 * (1 + 0.35 * np.cos(5 * np.angle(offset) + well)),
        lambda offset, well: abs(offset) < 7 * (1 + 0.45 * np.cos(2 * np.angle(offset) + well)),
        lambda offset, well: abs(offset) < 12.6,
    ],
    ids=["lobed", "waisted", "all touch"],
)
def test_necks_are_cut_between_objects_and_not_within_them(shape):
    cube, wells = drawn(shape)
    assert_right(find(cube), wells)
    cube, wells = drawn(shape, missing=())
    assert_right(find(cube, count=24), wells)


@pytest.mark.parametrize("side", range(4))
def test_an_empty_edge_waits_unless_the_frame_leaves_it_one_place(side):
    empty = np.zeros(GRID, bool)
    np.rot90(empty, side)[0] = True
    tight, wide = (tray_of(empty=empty, margin=margin) for margin in (0.55, 2))
    assert_right(find(tight.cube), tight.wells)
    waiting = find(wide.cube)
    assert waiting.waits and "unclear which" in waiting.notes[0]
    assert {region.facts["area"] for region in waiting.regions} == {None}
    y, x = np.argwhere(wide.wells == 9).mean(axis=0)
    assert_right(find(wide.cube, Corrections(edits=(Edit("name", ((x, y),), "B3"),))), wide.wells)


@pytest.mark.parametrize("seed", range(30))
def test_no_wrong_well_passes_on_a_sparse_tray(seed):
    random = np.random.default_rng(seed)
    settings = {"empty": random.uniform(0.3, 0.9), "margin": random.uniform(0.55, 2), "touching": 0}
    tray = tray_of(**settings, degrees=random.uniform(-8, 8), seed=seed, pitch=14)
    found = find(tray.cube)
    if not found.waits:
        assert_right(found, tray.wells)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"grid": (6, 4)}, "do not lie in 4 columns"),
        ({"grid": (4, 5)}, "do not lie in 5 columns"),
        ({"grid": (4, 7)}, "unclear which column"),
        ({"count": 24}, "objects found is 23"),
    ],
)
def test_a_tray_that_does_not_add_up_waits_and_says_why(settings, reason):
    cube = drawn(dots)[0]
    found = find(cube, **settings)
    assert found.waits and reason in " ".join(found.notes)
    assert not find(cube, Corrections(verdict="accepted"), **settings).waits


def test_ovals_that_lie_side_by_side_are_split():
    def oval(offset, well):
        offset = offset + {2: -8, 3: 8}.get(well, 0)
        return np.hypot(offset.real / (4 if well == 2 else 6), offset.imag / 10) < 1

    cube, wells = drawn(oval)
    assert_right(find(cube), wells)


def test_a_dark_crease_is_part_of_its_seed():
    cube, wells = drawn(dots)
    cube[drawn(lambda offset, well: dots(offset, well) & (abs(offset.imag) < 1))[1] > 0] *= 0.35
    assert_right(find(cube), wells, least=0.95)


@pytest.mark.parametrize(
    "line",
    [
        lambda offset, well: np.maximum(abs(offset.real), abs(offset.imag)) == 12,
        lambda offset, well: abs(abs(offset) - 10) < 0.8,
    ],
    ids=["grid", "rims"],
)
def test_lines_on_the_tray_are_no_objects(line):
    cube, wells = drawn(dots)
    cube[drawn(line, missing=())[1] > 0] = 0.5
    assert_right(find(cube), wells, least=0.95)


def test_a_well_whose_seed_is_barely_visible_is_not_called_empty():
    cube, wells = drawn(dots)
    cube = np.where(wells[..., None] > 0, 3 * cube, cube)
    cube[wells == 3] = 0.08
    assert find(cube).notes == [
        "A patch in well 'A3' was taken for a shadow or a stain, but may be an object."
    ]


def test_a_speck_does_not_make_up_the_count_for_two_seeds_that_overlap():
    def shape(offset, well):
        if well == 2:
            return (np.hypot(offset.real / 11, offset.imag / 4) < 1) | (
                np.hypot(offset.real / 4, offset.imag / 11) < 1
            )
        return abs(offset) < (3 if well == 20 else 5)

    assert find(drawn(shape)[0], count=23).notes == ["Object '2' may be two that touch."]


def test_two_objects_in_a_well_and_a_bare_tray_wait():
    cube, _ = drawn(lambda offset, well: abs(abs(offset.real) - 5 * (well == 8) + 1j * offset.imag) < 4)
    assert find(cube).notes == ["Several objects have the name 'B2'."]
    assert not find(cube, Corrections(edits=(Edit("merge", ((38, 43), (48, 43))),))).waits
    assert not find(cube, Corrections(strokes=(Stroke(((48, 43),), 5),))).waits
    assert find(drawn(lambda offset, well: X < 0)[0]).notes == ["No object was found in the scan."]


@pytest.mark.parametrize("seed", range(5))
def test_one_column_is_counted_from_the_top(seed):
    tray = simulate_tray(NM, (5, 1), empty=0, touching=1, seed=seed)
    assert_right(find(tray.cube, count=5), tray.wells)


@pytest.mark.parametrize("settings", [{"grid": GRID}, {"count": 3, "cups": True}])
@pytest.mark.parametrize(
    ("shape", "level"), [((1, 1), 0.4), ((1, 50), 0), ((30, 30), np.nan), ((30, 30), 0.4)]
)
def test_a_scan_of_nothing_waits(settings, shape, level):
    assert find(np.full((*shape, len(NM)), level), **settings).notes == ["No object was found in the scan."]


def test_counting_goes_on_from_a_named_object():
    cube, wells = drawn(dots)
    named = Corrections(verdict="accepted", edits=(Edit("name", ((91, 43),), "10"),))
    assert_right(find(cube, named, count=24), wells)


def test_sizes_are_those_of_scikit_image():
    found = find(tray_of().cube)
    for measured in regionprops(found.labels):
        facts = found.regions[measured.label - 1].facts
        ours = [facts[name] for name in ("area", "centre_y", "centre_x", "length", "width")]
        theirs = [measured.area, *measured.centroid, measured.axis_major_length, measured.axis_minor_length]
        np.testing.assert_allclose(ours, theirs, atol=0.1)  # ours counts each pixel's own width


def test_the_table_has_a_row_for_each_well(tmp_path):
    tray = tray_of(background=0.9, noise=0.001)
    write_envi(tmp_path / "t1.hdr", tray.cube, NM)
    Image.fromarray((255 * tray.cube[..., [3, 1, 0]].clip(0, 1)).astype(np.uint8)).save(tmp_path / "t2.jpg")
    Image.open(tmp_path / "t2.jpg").convert("L").save(tmp_path / "t3.png")
    for name in ("t3.png", "t2.jpg", "t1.hdr"):
        table = hsinet.extract(tmp_path / name, overrides=["roi=objects", "roi.grid=[4,6]"]).table
        assert table["id"].tolist() == [f"{name[:2]}_{well}" for well in well_names(*GRID)]
        np.testing.assert_array_equal(table["empty"], np.isnan(tray.protein).ravel())
    assert "roi=objects gives each its own" in " ".join(hsinet.extract(tmp_path / "t1.hdr").notes)
    assert pd.unique(table["tray"]).tolist() == ["t1"]
    ratio = table.filter(regex=r"^\d").to_numpy() / seed_spectra(NM, tray.protein.ravel())
    assert np.nanmax(np.std(ratio, axis=1)) < 0.12  # the white tray tints the pixels along the edge


def test_the_real_kernel_is_one_object_like_its_foreground(shared):
    counted, foreground = (
        hsinet.extract(shared / "data/cubes/maize_kernel", overrides=settings).table
        for settings in (["roi=objects", "roi.count=1"], ["roi=foreground"])
    )
    assert counted["id"].tolist() == ["kernel_1"]
    assert 1 <= counted["area"].item() / foreground["pixels"].item() < 1.3  # with its dim edge


@pytest.mark.parametrize(
    "settings", [{}, {"grid": [2, 2], "count": 4}, {"grid": 8}, {"grid": [8, 0]}, {"count": 1.5}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(InputError, match=r"roi\.(grid|count)"):
        Objects(**settings)
