"""What a reader does with a report: point, touch, sort, search, download and print."""

import base64
import csv
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import hsinet
from hsinet.report.page import Mark, Page, PageTable, Section, Verdict
from hsinet.report.plot import Plot, draw_plot

NAMES = [
    '<img src=x onerror="document.title=1">',
    "</script><b>bold</b>",
    "=HYPERLINK(A1)",
    '杉木 "1", Сосна',
    "$x^2$ & co",
    "007",
]
SVG = "{http://www.w3.org/2000/svg}"
PHONE = {"width": 390, "height": 800}
DESKTOP = {"width": 1280, "height": 800}


@pytest.fixture(scope="module")
def tab(chromium):
    """One tab for all tests. ``tab.faults`` collects errors, and requests for anything but the page."""
    page = chromium.new_context(viewport=DESKTOP, has_touch=True).new_page()
    page.set_default_timeout(15_000)
    page.faults = []
    page.on("pageerror", lambda error: page.faults.append(error))
    page.on("console", lambda message: page.faults.append(message.text))
    page.on("request", lambda request: request.url.endswith(".html") or page.faults.append(request.url))
    return page


@pytest.fixture
def show(tab):
    def open_report(file, viewport=DESKTOP):
        tab.set_viewport_size(viewport)
        tab.goto(file.as_uri())
        return tab

    yield open_report
    assert not tab.faults


@pytest.fixture(scope="module")
def odd_names(tmp_path_factory):
    """A folder with a page of ``NAMES``, as a file and in a notebook's frame."""
    data = pd.DataFrame({"name": NAMES, "value": 10.0 ** np.arange(len(NAMES)) / 3})
    plot = Plot("odd", NAMES[1], data, wide=True)
    plot.name_points(data["value"], data.index)
    with draw_plot(plot) as axes:
        axes.plot(data["value"], data.index, "o", gid="points")
        axes.set_yticks(data.index, [name[:14] for name in NAMES])
        axes.set(xscale="log", xlabel="bell\a")
    many = pd.concat([data] * 40, ignore_index=True)
    table = PageTable(many, "names", filters=["name"])
    page = Page(NAMES[0], [Verdict(Mark.NO, NAMES[1], NAMES[0])], [Section(NAMES[1], [plot, table])])
    folder = tmp_path_factory.mktemp("odd")
    page.write(folder / "report.html")
    (folder / "notebook.html").write_text('<meta charset="utf-8">' + page.frame(), encoding="utf-8")
    return folder


def drawn_points(figure, style):
    """Where the browser shows the markers whose SVG style holds ``style``. This is read from the picture itself."""
    image = figure.locator("img")
    image.scroll_into_view_if_needed()
    svg = ElementTree.fromstring(base64.b64decode(image.evaluate("image => image.currentSrc").split(",")[1]))
    box = image.bounding_box()
    scale = box["width"] / float(svg.get("viewBox").split()[2])
    in_axes = [
        use for group in svg.iter(f"{SVG}g") if group.get("clip-path") for use in group.iter(f"{SVG}use")
    ]
    return [
        (box["x"] + scale * float(use.get("x")), box["y"] + scale * float(use.get("y")))
        for use in in_axes
        if style in use.get("style")
    ]


def saved(tab, link):
    with tab.expect_download() as download:
        link.click()
    return download.value.suggested_filename, download.value.path().read_text("utf-8")


def column(table, number):
    return table.locator(f"tbody td:nth-child({number})").all_text_contents()


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE])
def test_pointing_or_touching_names_each_point_as_text(show, odd_names, viewport):
    tab = show(odd_names / "report.html", viewport)
    points = drawn_points(tab.locator("figure"), "#0072b2")
    for name, point in zip(NAMES, points, strict=True):
        (tab.touchscreen.tap if viewport is PHONE else tab.mouse.move)(*point)
        assert tab.locator(".tip b").inner_text() == f"name {name}"
        box = tab.locator(".tip").bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= viewport["width"]
    assert tab.locator(".tip div").inner_text() == "value: 33333.3"
    tab.touchscreen.tap(5, 5)
    expect(tab.locator(".tip")).to_be_hidden()
    assert tab.title() == NAMES[0] and tab.locator("img").count() == 1
    assert tab.evaluate("document.documentElement.scrollWidth") == viewport["width"]


@pytest.mark.parametrize("file", ["report.html", "notebook.html"])
def test_figures_and_tables_download_with_names_as_text(show, odd_names, file):
    tab = show(odd_names / file)
    page = tab.frames[-1]
    name, svg = saved(tab, page.get_by_role("link", name="SVG"))
    texts = [text.text for text in ElementTree.fromstring(svg).iter(f"{SVG}text")]
    assert name == "odd.svg" and {name[:14] for name in NAMES} | {"1", "100"} <= set(texts)
    harmless = [f"'{name}" if name.startswith("=") else name for name in NAMES]
    for link, copies in zip(page.get_by_role("link", name="CSV").all(), (1, 40), strict=True):
        rows = list(csv.DictReader(saved(tab, link)[1].splitlines()))
        assert [row["name"] for row in rows] == harmless * copies
        assert float(rows[0]["value"]) == pytest.approx(1 / 3, rel=1e-7)
    page.get_by_label("name").select_option(NAMES[1])
    assert column(page.locator("table"), 1) == [NAMES[1]] * 40


def test_each_suspect_can_be_told_on_both_plots(show, tmp_path):
    rng = np.random.default_rng(0)
    y = rng.normal(size=300)
    table = pd.DataFrame(
        np.outer(y, rng.normal(size=8)) + 0.1 * rng.normal(size=(300, 8)), columns=range(900, 908)
    )
    ids = np.array([f"North-ridge-2027-{row:03}-heartwood-core" for row in range(300)])
    wrong = np.arange(7) * 40
    y[wrong] += [1, -1, 1.2, -1.2, 1.4, -1.4, 1.6]
    settings = ["model=pls", "model.components=1", "outliers=keep"]
    run = hsinet.train(table.assign(id=ids, y=y), "y", group="none", overrides=settings, out=tmp_path / "run")
    assert set(run.outliers["id"]) == set(ids[wrong])
    tab = show(tmp_path / "run/report.html")
    for caption in ("Each point is a held-out row", "Suspects for y"):
        named = []
        for point in drawn_points(tab.locator("figure", has_text=caption), "#e69f00"):
            tab.mouse.move(*point)
            named.append(tab.locator(".tip b").first.inner_text())
        assert named == [f"sample {name}" for name in ids[wrong]]


def test_a_breeder_finds_sorts_and_locates_trees_on_a_phone(show, tmp_path):
    rng = np.random.default_rng(0)
    trees = pd.DataFrame({"id": [f"T{tree}" for tree in range(1200)], "family": np.arange(1200) % 30})
    trees["site"] = np.where(trees.index < 600, "North", "South")
    trees["block"] = "B" + (trees.index // 60).astype(str)
    trees["height"] = 1000 + 30 * rng.normal(size=30)[trees["family"]] + 90 * rng.normal(size=1200)
    settings = {"site": "site", "overrides": ["unit=individuals"], "out": tmp_path / "run"}
    ranking = hsinet.select(trees, "height", "family", "block", **settings).ranking
    tab = show(tmp_path / "run/report.html", PHONE)
    last_kept = ranking["id"][ranking["selected"]].iloc[-1]
    expect(tab.get_by_text(f"The last one kept is {last_kept} ")).to_be_visible()

    table = tab.locator(".table").first
    headers = table.locator("th").all_text_contents()
    table.get_by_role("searchbox").press_sequentially("t61")
    found = dict(zip(headers, table.locator("tbody tr").first.locator("td").all_text_contents(), strict=True))
    assert (found[headers[0]], found["site"], found["block"], found["family"]) == ("T61", "North", "B1", "1")
    table.get_by_role("searchbox").clear()

    table.get_by_label("site").select_option("South")
    table.get_by_role("button", name="height").tap()
    south = ranking[ranking["id"].isin(trees["id"][600:])]
    heights = [float(text.replace(",", "")) for text in column(table, headers.index("height") + 1)]
    assert heights[0] < 1000 and heights == south["height"].nsmallest(200).round().tolist()
    table.get_by_role("button", name="height").tap()
    table.get_by_role("button", name="Show more").tap()
    assert len(column(table, 1)) == 600 and table.locator("tr.kept").count() == south["selected"].sum()

    assert table.locator(".rows").evaluate("rows => rows.scrollLeft") > 100
    assert 0 <= table.locator("tbody td").first.bounding_box()["x"] < 30

    tab.emulate_media(media="print")
    try:
        expect(table.get_by_role("searchbox")).to_be_hidden()
        expect(table.get_by_text("Showing 600 of 600 matching rows, out of 1,200.")).to_be_visible()
    finally:
        tab.emulate_media(media="screen")
