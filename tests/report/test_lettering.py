from xml.etree import ElementTree

from hsinet.report import maps
from hsinet.report.plot import Plot, drawing


def drawn(name):
    with drawing(plot := Plot("")) as axes:
        axes.barh([name], [1])
    return plot


def test_letters_that_the_house_font_lacks_are_left_to_the_browser():
    assert drawn("Peña Сосна").data_url.startswith("data:image/png")
    plot = drawn("杉木 <1>")
    assert plot.data_url.startswith("data:image/svg+xml")
    assert "杉木 <1>" in [text.text for text in ElementTree.fromstring(plot.svg).findall(".//{*}text")]


def test_a_map_tells_names_apart_on_a_machine_without_their_font(monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    assert maps._lettered.__wrapped__("杉 1")[0] == "\\u6749 1"
