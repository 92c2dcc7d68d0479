"""Band headers, rows of types and encodings, as other programs write them."""

import numpy as np
import pytest

from hsinet.errors import InputError
from hsinet.formats.tables import read_table

FOURIER = np.linspace(1801.3, 902.6, 234).round()


def read(folder, headers, *above, separator=";"):
    rows = [["id", "y", *headers], *above, *([name, 1.5] + [0.25] * len(headers) for name in "ab")]
    (folder / "t.csv").write_text("\n".join(separator.join(map(str, row)) for row in rows))
    return read_table(folder / "t.csv")


@pytest.mark.parametrize(
    ("headers", "nm", "said"),
    [
        ([f"scan_visnir.{nm}_ref" for nm in range(350, 362, 2)], range(350, 362, 2), None),
        (["1,000", "1,002", "1,004"], [1000, 1002, 1004], None),
        (["1,000 nm", "1,100 nm"], [1000, 1100], None),
        (["10.000 cm-1", "5.000 cm-1"], [1000, 2000], "wavenumbers"),
        (["1,000 µm", "1,100 µm"], [1000, 1100], "micrometres"),
        ([f"spectrum_{i} + 740" for i in range(6)], range(740, 746), None),
        (FOURIER, 1e7 / FOURIER, "taken as wavenumbers"),
        (range(2500, 1000, -4), range(1004, 2501, 4), "nm is assumed"),
        ([f"V{i}" for i in range(1, 701)], range(1, 701), "'V1' to 'V700' are taken as numbered bands"),
        (range(100), range(100), "numbered bands"),
        (["band_1", "band_2", "band_4"], [1, 2, 4], "numbered bands"),
    ],
)
def test_the_axis_is_read_and_what_is_assumed_is_said(tmp_path, headers, nm, said):
    table = read(tmp_path, headers)
    np.testing.assert_allclose(table.bands.wavelengths, nm)
    assert list(table.facts) == ["id", "y"]
    assert said in table.notes[1] if said else len(table.notes) == 1


@pytest.mark.parametrize(
    "above",
    [
        [["int", "unicode", "float", "float", "float"]],
        [["string", "oak ash", "continuous", "continuous", "continuous"], ["meta", "class", "", "", ""]],
        [["s", "c", "c", "c", "c"], ["meta", "", "", "", ""]],
    ],
)
def test_rows_of_types_are_left_out(tmp_path, above):
    table = read(tmp_path, [500, 510, 520], *above, separator="\t")
    assert table.ids.tolist() == ["a", "b"] and table.numbers("y").tolist() == [1.5, 1.5]
    assert "units or types" in table.notes[-1]


def test_a_scio_export(tmp_path):
    text = "name,pears\nnum_records,2\nwavelengths_start,740\nid,comment,temperature,"
    text += "".join(f"spectrum_{i} + 740," for i in range(9)) + "\nint,NoneType,float," + "float," * 9
    (tmp_path / "t.csv").write_text(text + "".join(f"\n{name},,20.5," + "0.25," * 9 for name in "12"))
    table = read_table(tmp_path / "t.csv")
    assert (table.ids.tolist(), table.bands.wavelengths.tolist()) == (["1", "2"], list(range(740, 749)))


def test_the_named_encoding_holds_for_text_that_is_also_utf8(tmp_path):
    (file := tmp_path / "t.csv").write_bytes("id,species\n1,杉木\n".encode("gbk"))
    assert read_table(file).labels("species")[0] != "杉木"
    assert read_table(file, encoding="gbk").labels("species")[0] == "杉木"
    (lab := tmp_path / "lab.csv").write_bytes("id,site\n1,北京\n".encode("gbk"))
    with pytest.raises(InputError, match=r"t\.csv is valid in two encodings.*'杉木' as gbk"):
        read_table(file, join=lab, encoding="gbk")
    file.write_text("id,species\n1,杉木\n", "utf-8-sig")
    assert read_table(file, join=lab, encoding="gbk").facts.iloc[0].tolist() == ["1", "杉木", "北京"]


def test_an_encoding_that_the_only_file_cannot_have_is_refused(tmp_path):
    (file := tmp_path / "t.csv").write_text("id,species\n1,松\n", "utf-8")
    with pytest.raises(InputError, match="not gbk but UTF-8 text, with '松'"):
        read_table(file, encoding="gbk")
