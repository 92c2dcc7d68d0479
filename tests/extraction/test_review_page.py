"""The review page in a browser, under the gestures that a person makes."""

import io
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

import hsinet
from hsinet.commands.review import serve_review
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.centroids import read_centroids, write_centroids
from hsinet.formats.stored.corrections import corrections_file, read_corrections
from hsinet.simulation.discs import simulate_disc, wood_spectra
from hsinet.simulation.trays import simulate_tray

NM = np.linspace(1069, 2284, 20)
HEART, SAP = (rf"^{tissue}_\d" for tissue in ("heartwood", "sapwood"))


def extract(table, *overrides, **flags):
    hsinet.extract(sorted(table.parent.glob("*.hdr")), out=table, overrides=list(overrides), **flags)
    return table


def rows(table):
    return pd.read_csv(table, index_col="id")


def _is_fault(message):
    """The page words a refused request itself."""
    return message.type == "error" and not re.search("status of 40[03]|CONNECTION_REFUSED", message.text)


@pytest.fixture(scope="module")
def window(chromium):
    """One window for all tests, since a tab costs less. The page keeps its state in its tab alone."""
    window = chromium.new_context(viewport={"width": 1400, "height": 850})
    window.new_page()  # keeps it open
    return window


@pytest.fixture
def page(window):
    page = window.new_page()
    faults = []
    asked = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: _is_fault(message) and faults.append(message.text))
    page.on("request", lambda request: asked.append(urlsplit(request.url)))
    yield page
    page.close()
    assert not faults
    assert {url.hostname for url in asked if url.scheme != "data"} == {"127.0.0.1"}


def settle(page):
    """Wait until the page is idle. Playwright's own waits poll, and so end up to half a second late."""
    page.evaluate(
        """() => new Promise((resolve, reject) => {
            const check = () => document.body.getAttribute("aria-busy") === "false" && resolve();
            new MutationObserver(check).observe(document.body, { attributeFilter: ["aria-busy"] });
            setTimeout(() => reject(new Error("The page is still busy.")), 30000);
            check();
        })"""
    )


def press(page, key):
    page.keyboard.press(key)
    settle(page)


def visit(page, server):
    page.goto(server.url)
    settle(page)


def click(page, selector):
    page.click(selector)
    settle(page)


def on_screen(page, points):
    script = (
        "points => points.map(([x, y]) => new DOMPoint(x, y).matrixTransform(stage.getScreenCTM()).toJSON())"
    )
    return [(point["x"], point["y"]) for point in page.evaluate(script, np.array(points, float).tolist())]


def hold(page, *points, steps=4):
    """Press, and move through these points of the scan."""
    first, *rest = on_screen(page, points)
    page.mouse.move(*first)
    page.mouse.down()
    for point in rest:
        page.mouse.move(*point, steps=steps)


def drag(page, *points, steps=4):
    hold(page, *points, steps=steps)
    page.mouse.up()
    settle(page)


def seen(page, *points):
    """The colours on the screen at these points of the scan."""
    picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    return np.array([picture.getpixel((int(x), int(y))) for x, y in on_screen(page, points)])


def pith_of(page):
    return np.array([page.get_attribute("#pith", axis) for axis in ("cx", "cy")], float)


def gap(points, outline):
    """The farthest that any of the points lies from the outline."""
    fine = np.linspace(outline, np.roll(outline, -1, axis=0), 20).reshape(-1, 2)
    return np.linalg.norm(np.array(points)[:, None] - fine, axis=2).min(axis=1).max()


def drawn(page, name):
    pairs = page.get_attribute(f"#{name}-line", "points").split()
    return np.array([pair.split(",") for pair in pairs], float)


def test_a_dragged_boundary_survives_a_reload_and_a_new_extract(discs, page):
    before = rows(discs)
    with serve_review(discs) as server:
        visit(page, server)
        assert page.locator("nav .name").all_inner_texts() == ["faint &amp; é", "clear"]
        press(page, "ArrowRight")
        start, curve = drawn(page, "heartwood")[0], page.inner_html("#chart")
        drag(page, start, start + np.array([8, 0]))
        assert page.inner_html("#chart") != curve
        page.reload()
        settle(page)
        assert page.inner_text("#name") == "clear"
        np.testing.assert_allclose(drawn(page, "heartwood")[0], start + np.array([8, 0]), atol=0.3)
        after = rows(discs)

    assert after.heartwood_area["clear"] > before.heartwood_area["clear"] + 40
    # Sapwood was taken in, so the heartwood's spectrum moves towards it, by about the share that was added.
    old, new, sap = (
        table.filter(regex=tissue).loc["clear"].to_numpy()
        for table, tissue in ((before, HEART), (after, HEART), (before, SAP))
    )
    shapes = [spectrum / spectrum.mean() for spectrum in (old, new, sap)]
    moved = (shapes[1] - shapes[0]) @ (shapes[2] - shapes[0]) / np.sum((shapes[2] - shapes[0]) ** 2)
    assert moved == pytest.approx(
        1 - before.heartwood_pixels["clear"] / after.heartwood_pixels["clear"], abs=0.06
    )
    assert moved > 0.04
    assert 0.5 < read_corrections(corrections_file(discs, "clear")).sizes["moved_heartwood_px"] < 3
    pd.testing.assert_series_equal(after.loc["faint &amp; é", before.columns], before.loc["faint &amp; é"])
    pd.testing.assert_frame_equal(rows(extract(discs, "roi=disc", overwrite=True)), after)


def test_keys_judge_paint_and_undo(discs, page):
    before, faint = rows(discs), "faint &amp; é"
    with serve_review(discs) as server:
        visit(page, server)
        pith = before.loc[faint, ["pith_x", "pith_y"]].to_numpy(float)
        drag(page, pith, pith + np.array([3, 4]))
        assert rows(discs).moved_pith_px[faint] == pytest.approx(5, abs=0.3)
        press(page, "h")
        assert rows(discs).heartwood_area[faint] == 0
        press(page, "r")
        assert page.inner_text("#name") == "clear"
        assert rows(discs).filter(regex=SAP).loc[faint].isna().all()
        press(page, "p")
        drag(page, (20, 48), (76, 48))
        press(page, "a")
        painted, counts = rows(discs).loc["clear"], ["heartwood_pixels", "sapwood_pixels"]
        assert painted.painted_pixels == before.loc["clear", counts].sum() - painted[counts].sum() > 50
        assert rows(discs).review.tolist() == ["accepted", "rejected"]
        for _ in range(5):
            press(page, "z")
        assert page.inner_text("#name") == faint
        assert page.is_disabled("#undo")
    pd.testing.assert_frame_equal(rows(discs), before)
    assert not corrections_file(discs, faint).exists()


def test_a_cluster_is_marked_in_one_scan_or_in_all(pots, page):
    with serve_review(pots) as server:
        visit(page, server)
        page.uncheck("#everywhere")
        drag(page, (25, 20))
        assert rows(pots)["740"].tolist() == pytest.approx([0.5, 0.4])
        press(page, "z")
        page.check("#everywhere")
        page.click("#clusters input[value='0']")
        settle(page)
        page.click("#refresh")
        settle(page)
        assert rows(pots)["740"].tolist() == pytest.approx([0.3, 0.3])
        press(page, "z")
    assert rows(pots)["740"].tolist() == pytest.approx([0.4, 0.4])


def test_a_sample_is_outlined_and_the_rest_is_dimmed(tmp_path, page):
    cube = np.full((40, 40, 3), 0.4, np.float32)
    cube[10:30, 10:30] = 0.1, 0.5, 0.9
    write_envi(tmp_path / "seed.hdr", cube, np.array([460.0, 550, 640]))
    with serve_review(extract(tmp_path / "seeds.csv", "roi=foreground")) as server:
        visit(page, server)
        places = (20, 20), (4, 20), (9.5, 20), (20, 29.5)
        masked = seen(page, *places)
        page.keyboard.press("m")
        plain = seen(page, *places)
        assert page.inner_text("#legend") == "sample"
    assert masked[0].tolist() == plain[0].tolist()
    assert masked[1].sum() < 0.6 * plain[1].sum()
    np.testing.assert_allclose(masked[2:], [[0x56, 0xB4, 0xE9]] * 2, atol=10)


def test_a_traced_boundary_lies_on_the_path(discs, page):
    with serve_review(discs) as server:
        visit(page, server)
        press(page, "j")
        pith, original = pith_of(page), drawn(page, "heartwood")
        inwards = (pith - original[0]) / np.linalg.norm(pith - original[0])
        page.keyboard.down("Shift")
        drag(page, original[0], original[0] + 5 * inwards)
        page.keyboard.up("Shift")
        shrunk = drawn(page, "heartwood")
        assert gap(original, shrunk) > 4
        path = original[np.linspace(0, len(original) / 3, 12).astype(int)]
        drag(page, shrunk[0], *path, steps=2)
        traced = drawn(page, "heartwood")
        assert gap(path, traced) < 0.2
        assert gap(shrunk[[len(shrunk) * 2 // 3]], traced) < 0.05
        swell = 6 * np.sin(np.linspace(0, np.pi, len(path)))[:, None]
        bulge = path + swell * (path - pith) / np.linalg.norm(path - pith, axis=1, keepdims=True)
        drag(page, *bulge, steps=2)
        assert gap(bulge, drawn(page, "heartwood")) < 0.2
        assert gap(drawn(page, "heartwood"), traced) < 6.3


def test_a_save_that_ends_during_a_pan_is_shown(discs, page):
    with serve_review(discs) as server:
        visit(page, server)
        pith, facts = pith_of(page), page.inner_text("#facts")
        with server.working:  # the save waits for this
            hold(page, pith, pith + np.array([3, 4]))
            page.mouse.up()
            hold(page, (1, 1), (3, 3))
        settle(page)
        page.mouse.up()
        assert page.inner_text("#status") == "Saved"
        shown = page.inner_text("#facts"), page.inner_html("#chart")
        outer = drawn(page, "outer")
        page.reload()
        settle(page)
        assert facts != shown[0] == page.inner_text("#facts")
        assert shown[1] == page.inner_html("#chart")
        np.testing.assert_array_equal(outer, drawn(page, "outer"))


@pytest.fixture
def trays(pots):
    """Three plants in a row: a dark one, whose cluster is not called plant, then two pale ones."""
    centroids = read_centroids(pots.with_name("set.json"))
    cube = np.tile(centroids.spectra[2], (40, 90, 1)).astype(np.float32)
    cube[10:30, 5:20], cube[10:30, 35:50], cube[10:25, 65:80] = centroids.spectra[[1, 0, 0]]
    for name in "ab":
        write_envi(pots.with_name(f"{name}.hdr"), cube, centroids.wavelengths)
    write_centroids(replace(centroids, labelled=np.array([True, False, False])), pots.with_name("pale.json"))
    return extract(pots.with_name("trays.csv"), centroids=pots.with_name("pale.json"))


def test_plants_keep_their_numbers_and_changed_masks_lose_their_verdict(trays, page):
    def names():
        return page.eval_on_selector_all(
            "#names text", "all => all.map(e => [e.textContent, e.x.baseVal[0].value])"
        )

    with serve_review(trays) as server:
        visit(page, server)
        assert names() == [["1", 42.5], ["2", 72.5]]
        press(page, "a")
        drag(page, (12, 20))
        click(page, "#refresh")
        assert names() == [["1", 42.5], ["2", 72.5], ["3", 12.5]]
        assert page.inner_text("#progress") == "0 of 2 reviewed"
        table = rows(trays)
        assert table.pixels[["a_1", "a_2"]].tolist() == [300, 225]
        assert table["740"][["a_1", "a_3"]].tolist() == pytest.approx([0.5, 0.3])
        assert set(table.review) == {"unreviewed"}
        drag(page, (42, 20))
        click(page, "#refresh")
        assert rows(trays).index.tolist() == ["a_3", "b_3"]
        press(page, "k")
        assert "need a new verdict" in page.inner_text("#notes")
        press(page, "z")
        press(page, "z")
    assert rows(trays).review.to_dict() == {
        "a_1": "accepted",
        "a_2": "accepted",
        "b_1": "unreviewed",
        "b_2": "unreviewed",
    }


def test_no_work_or_verdict_changes_unseen(discs, page):
    with serve_review(discs) as server:
        visit(page, server)
        page.dblclick("#accept", delay=0)
        settle(page)
        page.mouse.down(click_count=2)  # a slower double click, whose second half finds the next scan
        page.mouse.up(click_count=2)
        settle(page)
        assert rows(discs).review.tolist() == ["unreviewed", "accepted"]
        press(page, "h")
        press(page, "h")
        assert not corrections_file(discs, "clear").exists()
        start = drawn(page, "heartwood")[0]
        drag(page, start, start + np.array([6, 0]))
        line = drawn(page, "heartwood")
        click(page, "#heartwood")
        assert rows(discs).heartwood_area["clear"] == 0
        page.reload()
        settle(page)
        click(page, "#heartwood")
        np.testing.assert_array_equal(drawn(page, "heartwood"), line)
        saved = discs.read_bytes()
        page.keyboard.press("m")
        drag(page, line[0], line[0] + np.array([4, 0]))
        assert discs.read_bytes() == saved
        press(page, "r")
        assert page.get_attribute("#masks", "aria-pressed") == "true"
        click(page, "#reset")
        assert rows(discs).review["clear"] == "rejected"
        assert "moved_heartwood_px" not in rows(discs)


def test_sound_wood_is_painted_back(tmp_path, page):
    heart, sap = wood_spectra(NM)
    cube = simulate_disc(96, NM, heart, sap, 3).cube
    cube[45:52, 69:76] *= np.linspace(0.1, 0.6, len(NM), dtype=np.float32)
    write_envi(tmp_path / "stained.hdr", cube, NM)
    table = extract(tmp_path / "spectra.csv", "roi=disc")
    before = rows(table).iloc[0]
    with serve_review(table) as server:
        visit(page, server)
        page.focus("#brush")
        for _ in range(8):
            page.keyboard.press("ArrowRight")
        assert page.input_value("#brush") == "12"
        page.keyboard.press("e")
        drag(page, (70, 43), (70, 53), (75, 53), (75, 43))
        restored = rows(table).iloc[0]
        assert restored.restored_pixels == before.defect_area - restored.defect_area > 25
        assert restored.sapwood_pixels > before.sapwood_pixels + 25
        page.keyboard.press("p")
        drag(page, (48, 48))
        assert rows(table).painted_pixels.item() > 0
        page.keyboard.press("e")
        drag(page, (48, 48))
    assert rows(table).heartwood_pixels.item() >= before.heartwood_pixels


def test_a_scan_that_cannot_be_read_keeps_its_rows_until_apply_works(pots, page):
    data = pots.with_name("b.img")
    with serve_review(pots) as server:
        visit(page, server)
        drag(page, (15, 20))
        data.rename(away := data.with_name("away"))
        for button in ("#refresh", "#finish"):
            click(page, button)
            assert "not up to date" in page.inner_text("#error")
            assert page.inner_text("#status") == "Not done"
            assert rows(pots)["740"].tolist() == pytest.approx([0.3, 0.4])
        assert not server.finished.is_set()
        away.rename(data)
        click(page, "#refresh")
        assert rows(pots)["740"].tolist() == pytest.approx([0.3, 0.3])
        click(page, "#finish")
        assert "up to date" in page.inner_text("#status")


def test_corrections_belong_to_their_kind_of_region(discs, page):
    with serve_review(discs) as server:
        visit(page, server)
        drag(page, pith_of(page), pith_of(page) + np.array([3, 4]))
        press(page, "a")
    corrected = rows(discs)
    whole = rows(extract(discs, "roi=whole", overwrite=True))
    assert set(whole.review) == {"unreviewed"}
    assert "moved_pith_px" not in whole
    with serve_review(discs) as server:
        visit(page, server)
        press(page, "j")
        press(page, "a")
        assert page.inner_text("#end") == "This is the last scan. 1 scan is not yet accepted or rejected."
        assert page.is_disabled("#next")
        press(page, "k")
        press(page, "a")
        assert "press Finish" in page.inner_text("#end")
    assert set(rows(discs).review) == {"accepted"}
    pd.testing.assert_frame_equal(rows(extract(discs, "roi=disc", overwrite=True)), corrected)


def test_a_waiting_oak_says_what_accepting_means_and_waits_until_it_is_drawn(shared, tmp_path, page):
    name = "31_12_2025-03-12_20-15-47_G8_1x1_square_302_SWIR_Data_of_an_oak"
    with Image.open(shared / "data/discs/oak_OF290.jpg") as photograph:
        photograph.resize((320, 320)).save(tmp_path / f"{name}.png")
    table = tmp_path / "oak.csv"
    hsinet.extract(tmp_path, out=table, overrides=["roi=disc"])
    with serve_review(table) as server:
        visit(page, server)
        assert "1 without spectra" in page.inner_text("#progress")
        assert "Accept saves all the wood as sapwood. To add a heartwood" in page.inner_text("#waits")
        assert page.locator("#tissue-names text").all_text_contents() == ["sapwood"]
        pith = pith_of(page)
        spot = pith + np.array([9, 20])
        as_sapwood = seen(page, spot)[0].astype(int)

        press(page, "h")
        assert "Accept saves the two tissues" in page.inner_text("#waits")
        assert rows(table).filter(regex=r"wood_\d|share|pith").isna().all(axis=None)
        click(page, "#finish")
        assert "still wait" in page.inner_text("#unfinished")
        with page.expect_response("**/scans/0"):  # the scan is opened only after the dialog has closed
            page.click("#go-on")
        settle(page)

        line = drawn(page, "heartwood")
        top = line[np.abs(np.angle((line - pith) @ [1, 1j] * 1j)).argmin()]
        page.keyboard.down("Shift")
        drag(page, top, (pith[0], 60))
        page.keyboard.up("Shift")
        expect(page.locator("#waits")).to_be_hidden()
        assert "heartwood" in page.locator("#tissue-names text").all_text_contents()
        assert (seen(page, spot)[0] - as_sapwood) @ [1, 0, -1] > 40  # from blue to orange
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.eval_on_selector(".scroll", "table => table.scrollWidth <= table.clientWidth")
    oak = rows(table).loc[name]
    assert oak.heartwood_share > 0.5
    assert oak.heartwood_pixels > 0.85 * oak.heartwood_area  # its dark core is sound, unlike its cracks


def test_objects_are_named_merged_and_split(tmp_path, page):
    empty = np.array([[True] * 3, [False] * 3, [False] * 3])
    tray = simulate_tray(NM, (3, 3), empty=empty, touching=0, margin=1.4)
    write_envi(tmp_path / "t.hdr", np.pad(tray.cube, ((9, 0), (0, 0), (0, 0)), "reflect"), NM)
    table = extract(tmp_path / "seeds.csv", "roi=objects", "roi.grid=[3,3]")
    first, second = (np.argwhere(tray.wells == well).mean(axis=0)[::-1] + np.array([0, 9]) for well in (4, 5))

    def name_first(name):
        drag(page, first)
        page.keyboard.type(name)
        with page.expect_response("**/scans/0"):
            page.keyboard.press("Enter")
        settle(page)

    with serve_review(table) as server:
        visit(page, server)
        assert "unclear which row" in page.inner_text("#waits")
        page.keyboard.press("n")
        name_first("z9")
        assert "from A1 to C3" in page.inner_text("#error")
        name_first("a01")
        assert rows(table)["empty"].tolist() == [False] * 6 + [True] * 3
        assert page.locator("#names .empty").all_text_contents() == ["C1", "C2", "C3"]
        areas = rows(table).area
        page.keyboard.press("g")
        drag(page, first, second)
        assert rows(table).pixels["t_A1"] == areas["t_A1"] + areas["t_A2"]
        press(page, "z")
        page.keyboard.press("s")
        drag(page, second - np.array([0, 11]), second + np.array([0, 11]))
        assert "Several objects have the name 'A2'" in page.inner_text("#waits")
        press(page, "a")
    pd.testing.assert_series_equal(rows(table).area, areas)


def test_nothing_moves_under_the_pointer_and_finish_names_lapsed_verdicts(pots, page):
    with serve_review(pots) as server:
        visit(page, server)
        press(page, "a")
        press(page, "a")
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            page.locator("#cluster-1").scroll_into_view_if_needed()
            box = page.locator("#cluster-1").bounding_box()
            for level in (0.5, 0.4):
                page.mouse.click(box["x"] + 5, box["y"] + 5)
                settle(page)
                assert page.locator("#cluster-1").bounding_box() == box
                assert rows(pots)["740"]["b_1"] == pytest.approx(level)
        click(page, "#cluster-1")
        click(page, "#finish")
        assert "since you accepted them, and that count as unreviewed (2): a, b." in page.inner_text(
            "#unfinished"
        )
        assert not server.finished.is_set()
        page.click("#finish-anyway")
        expect(page.locator("#status")).to_contain_text("Finished")


def test_redo_and_no_undo_of_another_tabs_work(pots, page):
    with serve_review(pots) as server:
        visit(page, server)
        press(page, "a")
        press(page, "r")
        press(page, "Control+z")
        assert rows(pots).review.tolist() == ["accepted", "unreviewed"]
        press(page, "Control+Shift+z")
        assert rows(pots).review.tolist() == ["accepted", "rejected"]
        server.session.change(0, {"verdict": "rejected", "tab": "another"})
        for _ in range(2):  # also once this tab has been brought up to date
            press(page, "z")
            assert "another tab" in page.inner_text("#error")
    assert rows(pots).review.tolist() == ["rejected", "rejected"]


def test_a_missing_scan_a_reload_and_the_keyboard(pots, page):
    with serve_review(pots) as server:
        visit(page, server)
        page.uncheck("#everywhere")
        page.reload()
        settle(page)
        assert not page.is_checked("#everywhere")
        away = pots.with_name("b.hdr").rename(pots.with_name("away"))
        press(page, "a")
        assert (page.inner_text("#status"), rows(pots).review["a_1"]) == ("Saved", "accepted")
        assert "b.hdr" in page.inner_text("#error")
        away.rename(pots.with_name("b.hdr"))
        press(page, "k")
        page.focus("#next")
        press(page, "Enter")
        assert page.inner_text("#name") == "b"
        expect(page.locator("#next")).to_be_focused()


def test_a_stale_tab_says_so_and_drops_its_line(discs, page):
    def drag_in_vain():
        line = drawn(page, "outer")
        drag(page, line[0], line[0] - np.array([5, 0]))
        np.testing.assert_array_equal(drawn(page, "outer"), line)
        return page.inner_text("#error")

    with serve_review(discs) as server:
        visit(page, server)
        server.session.change(0, {"verdict": "rejected"})  # as another tab would
        assert "another tab" in drag_in_vain()
        assert page.get_attribute("#reject", "aria-pressed") == "true"
    assert "has ended" in drag_in_vain()
    with serve_review(discs, server.server_port):
        assert "earlier review" in drag_in_vain()
    assert "moved_outer_px" not in rows(discs)


def test_own_labels_in_a_workbook_that_another_program_holds(pots, page, monkeypatch):
    def refusing(draft, target, replace=Path.replace):  # as Windows does while Excel has the file open
        if Path(target) == table:
            raise PermissionError(13, "Access is denied")
        return replace(draft, target)

    labels = np.zeros((40, 40), np.uint8)
    labels[10:30, 10:20], labels[10:30, 20:30] = 7, 9
    Image.fromarray(labels).save(mask := pots.with_name("labels.png"))
    table = extract(pots.with_name("labelled.xlsx"), mask=mask)
    with serve_review(table) as server:
        visit(page, server)
        assert page.locator("#names text").all_text_contents() == ["7", "9"]
        page.keyboard.press("p")
        with monkeypatch.context() as held:
            held.setattr(Path, "replace", refusing)
            drag(page, (12, 15), (12, 25))
        assert "open in Excel" in page.inner_text("#error")
        assert not page.get_attribute("#stroke", "points")
        assert not corrections_file(table, "a").exists()
        drag(page, (25, 15), (25, 25))
        press(page, "a")
    sheet = pd.read_excel(table, index_col="id", engine="openpyxl")
    assert sheet.pixels["a_7"] == 200 > sheet.pixels["a_9"]
    assert sheet.review.tolist() == ["accepted"] * 2 + ["unreviewed"] * 2
