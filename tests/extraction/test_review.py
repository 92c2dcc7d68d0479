import json
import os
import shutil
import signal
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

import hsinet
from hsinet import InputError
from hsinet.commands.review import serving
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.centroids import Centroids, write_centroids
from hsinet.formats.stored.corrections import corrections_file, read_corrections
from hsinet.simulation.discs import simulate_disc, wood_spectra

NM = np.linspace(1069, 2284, 20)
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
HEART, SAP = (rf"^{tissue}_\d" for tissue in ("heartwood", "sapwood"))


def extract(table, *overrides, **flags):
    hsinet.extract(sorted(table.parent.glob("*.hdr")), out=table, overrides=list(overrides), **flags)
    return table


def rows(table):
    return pd.read_csv(table, index_col="id")


@pytest.fixture
def discs(tmp_path):
    """Two discs, of which the second in the table is the less sure."""
    heart, sap = wood_spectra(NM)
    for name, strength in (("clear", 1), ("faint &amp; é", 0.3)):
        write_envi(
            tmp_path / f"{name}.hdr", simulate_disc(96, NM, sap + strength * (heart - sap), sap, 3).cube, NM
        )
    return extract(tmp_path / "spectra.csv", "roi=disc")


@pytest.fixture
def pots(tmp_path):
    """Two pots, each with one plant that is pale on its left and dark on its right."""
    nm = np.array([450.0, 556, 672, 740, 900])
    spectra = np.array([[0.05, 0.15, 0.05, 0.5, 0.6], [0.03, 0.08, 0.03, 0.3, 0.35], [0.1] * 5])
    cube = np.tile(spectra[2], (40, 40, 1)).astype(np.float32)
    cube[10:30, 10:20], cube[10:30, 20:30] = spectra[0], spectra[1]
    for name in "ab":
        write_envi(tmp_path / f"{name}.hdr", cube, nm)
    write_centroids(Centroids(nm, spectra, np.array([True, True, False])), tmp_path / "set.json")
    return extract(tmp_path / "spectra.csv", "roi=seedlings", centroids=tmp_path / "set.json")


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        if not program and not os.access(playwright.chromium.executable_path, os.X_OK):
            pytest.skip("Chromium is not installed")
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def page(chromium):
    page, faults, asked = chromium.new_page(viewport={"width": 1400, "height": 850}), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: asked.append(urlsplit(request.url)))
    yield page
    page.close()
    assert not faults
    assert {url.hostname for url in asked if url.scheme != "data"} == {"127.0.0.1"}


def settle(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false", timeout=30_000)


def press(page, key):
    page.keyboard.press(key)
    settle(page)


def drag(page, *points):
    """Points are in the scan's pixels."""
    script = "([x, y]) => new DOMPoint(x, y).matrixTransform(stage.getScreenCTM()).toJSON()"
    first, *rest = (page.evaluate(script, list(map(float, point))) for point in points)
    page.mouse.move(first["x"], first["y"])
    page.mouse.down()
    for point in rest:
        page.mouse.move(point["x"], point["y"], steps=4)
    page.mouse.up()
    settle(page)


def drawn(page, name):
    pairs = page.get_attribute(f"#{name}-line", "points").split()
    return np.array([pair.split(",") for pair in pairs], float)


def ask(url, path, change=None, **headers):
    address = urlsplit(url)
    connection = HTTPConnection(address.netloc)
    body = None if change is None else json.dumps(change)
    connection.request("POST" if body else "GET", address.path + path, body, headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_a_dragged_boundary_survives_a_reload_and_a_new_extract(discs, page):
    before = rows(discs)
    with serving(discs) as server:
        page.goto(server.url)
        settle(page)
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
        each.filter(regex=tissue).loc["clear"].to_numpy()
        for each, tissue in ((before, HEART), (after, HEART), (before, SAP))
    )
    shapes = [each / each.mean() for each in (old, new, sap)]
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
    with serving(discs) as server:
        page.goto(server.url)
        settle(page)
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
    with serving(pots) as server:
        page.goto(server.url)
        settle(page)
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


def test_a_whole_scan_can_be_painted(pots):
    table = extract(pots.with_name("whole.csv"), "roi=whole")
    with serving(table) as server:
        stroke = {"points": [[19.5, -5], [19.5, 45]], "radius": 10}
        assert ask(server.url, "scans/0", {"stroke": stroke})[0] == 200
    assert rows(table)["740"].tolist() == pytest.approx([0.1, 0.175])


def test_the_server_answers_only_to_its_token_and_with_its_own_files(discs):
    with serving(discs) as server:
        assert server.server_address[0] == "127.0.0.1"
        root = server.url.removesuffix(f"{server.token}/")
        for path in ("", "scans", "page.js", f"{server.token[:-1]}/scans"):
            assert ask(root, path)[0] == 403
        assert ask(root, "scans/0", {"verdict": "rejected"})[0] == 403
        assert ask(server.url, "scans", Host="elsewhere.invalid")[0] == 403
        for path in ("server.py", "../spectra.csv", "spectra.csv", "undo"):
            assert ask(server.url, path)[0] == 404
        assert ask(server.url, "page.js")[0] == 200
    assert set(rows(discs).review) == {"unreviewed"}


def test_a_bad_change_changes_nothing(discs):
    before = discs.read_bytes()
    bad = [
        {"pith": [1]},
        {"outer": []},
        {"verdict": 1},
        {"clusters": {"1": True}},
        {"stroke": 3},
        {"sizes": {}},
        [1],
    ]
    with serving(discs) as server:
        assert [ask(server.url, "scans/0", change)[0] for change in bad] == [400] * len(bad)
        assert ask(server.url, "scans/2")[0] == ask(server.url, "undo", {})[0] == 400
    assert discs.read_bytes() == before


def test_a_table_edited_meanwhile_is_left_alone(discs):
    with serving(discs) as server:
        original = discs.read_bytes()
        discs.write_bytes(b"mine")
        status, answer = ask(server.url, "scans/1", {"verdict": "rejected"})
        assert (status, discs.read_bytes()) == (400, b"mine")
        assert "was changed" in answer
        discs.write_bytes(original)
        assert ask(server.url, "scans/0", {"verdict": "accepted"})[0] == 200
        assert rows(discs).review.tolist() == ["unreviewed", "accepted"]


def test_mistakes_are_named(discs, cli):
    assert "no table missing.csv" in cli("review", "missing.csv").err
    other = shutil.copy(discs, discs.with_name("other.csv"))
    with serving(discs) as server:
        with pytest.raises(InputError, match="Another run"):
            hsinet.review(discs, browser=False)
        second = extract(discs.with_name("second.csv"), "roi=whole")
        with pytest.raises(InputError, match=f"port {server.server_port}"):
            hsinet.review(second, port=server.server_port, browser=False)
    refused = cli("review", other)
    assert (refused.status, "not a table that extract wrote" in refused.err) == (2, True)


@pytest.mark.parametrize("ending", ["finish", "interrupt"])
def test_the_command_prints_its_address_and_ends_cleanly(discs, ending):
    command = [sys.executable, "-X", "importtime", "-m", "hsinet", "review", discs, "--no-browser"]
    log = discs.with_name("log")

    def hear_interrupts():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with (
        log.open("w") as err,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=err, text=True, preexec_fn=hear_interrupts
        ) as process,
    ):
        try:
            url = process.stdout.readline().split()[-1]
            ask(url, "scans/0", {"verdict": "accepted"})
            ask(url, "finish", {}) if ending == "finish" else process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()
    assert "1 unreviewed, 1 accepted, 0 rejected" in log.read_text()
    assert " torch" not in log.read_text()
