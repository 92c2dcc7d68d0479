from hsinet.report import maps


def test_a_map_tells_names_apart_on_a_machine_without_their_font(monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    assert maps._text_and_font.__wrapped__("杉 1")[0] == "\\u6749 1"
