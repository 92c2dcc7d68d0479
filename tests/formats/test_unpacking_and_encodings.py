import bz2
import lzma
import zipfile

import numpy as np
import pytest

from hsinet.errors import InputError
from hsinet.formats.stored.extract_record import ScanRows, read_rows, write_rows
from hsinet.formats.tables import limits, read_table

TEXT = "id,site,500,510,520\n湿地松1,Süd,0.1,0.2,0.3\n湿地松2,北京,0.2,0.3,0.4\n"


def test_a_utf8_table_joins_a_gbk_lab_sheet(tmp_path):
    (tmp_path / "t.csv").write_bytes(TEXT.encode())
    (tmp_path / "lab.csv").write_bytes("id,family\n湿地松2,乙\n湿地松1,甲\n".encode("gbk"))
    table = read_table(tmp_path / "t.csv", join=tmp_path / "lab.csv", encoding="gbk")
    assert list(table.labels("site")) == ["Süd", "北京"]
    assert list(table.labels("family")) == ["甲", "乙"]


@pytest.mark.parametrize("pack", [bz2.compress, lzma.compress])
def test_bzip2_and_xz_are_read_under_the_size_limit(tmp_path, monkeypatch, pack):
    (file := tmp_path / "t.csv.packed").write_bytes(pack(TEXT.encode()))
    assert list(read_table(file).labels("site")) == ["Süd", "北京"]
    file.write_bytes(pack(TEXT.encode())[:-9])
    with pytest.raises(InputError, match="damaged"):
        read_table(file)
    monkeypatch.setattr(limits, "SMALL", 1000)
    file.write_bytes(pack(b"a,b\n" + b"1,1\n" * 2**16))
    with pytest.raises(InputError, match="times its size"):
        read_table(file)


def test_a_zipped_table_is_to_be_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", TEXT)
    with pytest.raises(InputError, match=r"zip archive\. Unpack it"):
        read_table(tmp_path / "t.zip")


def test_stored_rows_larger_than_their_file_are_not_unpacked(tmp_path):
    rows = ScanRows([{"region": ""}], np.zeros((1, 1, 9000)), [""], np.zeros(9000), "reflectance", [])
    write_rows(rows, table := tmp_path / "t.csv", "a")
    assert read_rows(table, "a").spectra.shape == (1, 1, 9000)
    (file,) = tmp_path.rglob("*.npz")
    with np.load(file) as stored:
        arrays = dict(stored)
    np.savez_compressed(file, **arrays)
    assert read_rows(table, "a") is None
