"""``predict --watch``: each file is answered once, and only when it is whole."""

import os
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.commands import watching
from hsinet.formats import arrivals
from hsinet.formats.cubes.envi import write_envi
from tests.commands.test_predict import NM, leaves, trained

NEW = leaves(rows=6, seed=1).drop(columns="y")
SPECTRA = NEW.drop(columns="id").to_numpy()


@pytest.fixture(scope="module")
def model():
    return trained(leaves()).model


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    monkeypatch.setattr(arrivals, "_QUIET_SECONDS", 0.03)
    monkeypatch.setattr(watching, "_SAVING_SECONDS", 0.03)
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


@contextmanager
def watched(model, inbox, **flags):
    """Watch in a thread. Yields a list that holds the command's result once the block has ended."""
    stop = threading.Event()
    result = []
    thread = threading.Thread(
        target=lambda: result.append(
            hsinet.predict(model, watch=inbox, out=inbox / "results.csv", stop=stop, **flags)
        )
    )
    thread.start()
    try:
        yield result
    finally:
        stop.set()
        thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def results(inbox, count, **options):
    """The results, once there are so many."""
    file = inbox / "results.csv"
    wait_until(lambda: file.exists() and len(file.read_bytes().splitlines()) > count)
    return pd.read_csv(file, dtype={"id": str}, **options)


def spectrum_text(row):
    return "nm\treflectance\n" + "".join(
        f"{nm}\t{value}\n" for nm, value in zip(NM, SPECTRA[row], strict=True)
    )


def test_files_are_answered_only_when_they_are_whole(model, inbox, tmp_path, monkeypatch):
    monkeypatch.setattr(arrivals, "_CUT_SECONDS", 600)
    table = NEW[:3].to_csv(index=False)
    write_envi(tmp_path / "cube.hdr", np.tile(2 * SPECTRA[4], (2, 2, 1)), NM)
    with watched(model, inbox) as result:
        (inbox / "bad.asd").write_bytes(b"as7\0")
        (inbox / "cut at a line.txt").write_text("".join(spectrum_text(3).splitlines(True)[:90]))
        (inbox / "cut in a number.txt").write_text(spectrum_text(5)[:-16])
        (inbox / "day.csv").write_text("".join(table.splitlines(True)[:3]))
        (tmp_path / "cube.hdr").rename(inbox / "cube.hdr")
        assert results(inbox, 2)["id"].tolist() == ["000", "001"]

        (inbox / "day.csv").write_text(table)
        results(inbox, 3)
        (inbox / "cut at a line.txt").write_text(spectrum_text(3))
        results(inbox, 4)
        write_envi(inbox / "white.hdr", np.full((2, 2, len(NM)), 2.0), NM)
        (tmp_path / "cube.img").rename(inbox / "cube.img")
        results(inbox, 5)
        (inbox / "cut in a number.txt").write_text(spectrum_text(5))
        found = results(inbox, 6)
    assert found["file"].tolist()[2:] == ["day.csv", "cut at a line.txt", "cube.hdr", "cut in a number.txt"]
    np.testing.assert_allclose(found["y"], model.predict(NEW)["y"], rtol=1e-4)
    assert list(result[0].failures) == ["bad.asd"]


def test_a_restart_neither_repeats_nor_misses_a_file(model, inbox):
    (inbox / "a.txt").write_text(spectrum_text(0))
    (inbox / "b.txt").write_text(spectrum_text(1))
    with watched(model, inbox):
        first = results(inbox, 2)

    # Excel saves an older copy in its own way, a backup changes a file's time, and a name is used again.
    first[first["id"] == "a"].assign(checked="ja").round(8).to_csv(
        inbox / "results.csv", sep=";", decimal=",", index=False
    )
    os.utime(inbox / "a.txt", (1e9, 1e9))
    (inbox / "later").mkdir()
    (inbox / "later" / "c.txt").write_text(spectrum_text(2))
    with watched(model, inbox):
        results(inbox, 3, sep=";")
        (inbox / "a.txt").write_text(spectrum_text(3))
        found = results(inbox, 4, sep=";", decimal=",")
    assert found["file"].tolist() == ["a.txt", "b.txt", "later/c.txt", "a.txt"]
    assert found["checked"].count() == 1
    np.testing.assert_allclose(found["y"], model.predict(NEW[:4])["y"])

    with pytest.raises(hsinet.InputError, match="results of another model"):
        hsinet.predict(trained(leaves(seed=2)), watch=inbox, out=inbox / "results.csv")


def test_a_file_is_known_by_its_spectra_and_not_by_its_time_or_folder(model, inbox):
    def write_at_one_time(rows):
        NEW[:rows].to_csv(inbox.parent / "day.csv", index=False)
        os.utime(inbox.parent / "day.csv", (1e9, 1e9))
        (inbox.parent / "day.csv").replace(inbox / "day.csv")

    with watched(model, inbox):
        write_at_one_time(1)
        results(inbox, 1)
        if sys.platform == "linux":  # a name that is not UTF-8 must not end the watching
            (inbox / os.fsdecode(b"Pe\xf1a.log")).touch()
        write_at_one_time(2)
        found = results(inbox, 2)

    # Excel turns 001 into 1, and the user moves the file.
    found.astype({"id": int}).to_csv(inbox / "results.csv", index=False)
    (inbox / "done").mkdir()
    (inbox / "day.csv").rename(inbox / "done" / "day.csv")
    (inbox / "=a.txt").write_text(spectrum_text(2))
    with watched(model, inbox):
        assert results(inbox, 3)["id"].tolist() == ["0", "1", "'=a"]


@pytest.mark.parametrize(
    "whole",
    [
        "nm\tvalue\n400\t0.2500\n410\t0.2600\n420\t0.2700",
        "id;400;410;420\r\nleaf 1;0,25;0,26;0,27",
        "id,400,410\na,1.0E-01,2.0E-01\nb,1.0E-01,2.0E-01",
    ],
)
def test_text_without_a_last_line_break_waits_only_if_it_is_cut(whole, tmp_path):
    for lacking in range(8):
        (tmp_path / "a.txt").write_bytes(whole[: len(whole) - lacking].encode())
        assert arrivals._seems_truncated(tmp_path / "a.txt") == (lacking > 0), lacking


def test_rows_wait_while_excel_holds_the_results(model, inbox, monkeypatch):
    attempts = []

    def locked(draft, target):
        attempts.append(target)
        raise PermissionError

    shown = []
    with watched(model, inbox, show=shown.append):
        with monkeypatch.context() as excel:
            excel.setattr(Path, "replace", locked)
            (inbox / "a.txt").write_text(spectrum_text(0))
            wait_until(lambda: len(attempts) > 1)
            assert len(shown) == 1
        assert results(inbox, 1)["id"].tolist() == ["a"]


@pytest.mark.skipif(not Path("/proc/locks").exists(), reason="needs Linux")
def test_a_file_that_is_open_for_writing_is_not_whole(tmp_path):
    with (tmp_path / "a.raw").open("wb"):
        assert arrivals._is_being_written(tmp_path / "a.raw")
    assert not arrivals._is_being_written(tmp_path / "a.raw")


def test_a_file_of_the_users_is_not_written_to(model, inbox):
    (inbox / "lab.csv").write_text("id,y\na,1\n")
    with pytest.raises(hsinet.InputError, match="no record that predict wrote it"):
        hsinet.predict(model, watch=inbox, out=inbox / "lab.csv")
    with pytest.raises(hsinet.InputError, match="CSV"):
        hsinet.predict(model, watch=inbox, out=inbox / "lab.xlsx")
