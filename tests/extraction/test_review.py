import json
import shutil
import signal
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pandas as pd
import pytest

import hsinet
from hsinet import InputError
from hsinet.commands.review import serve_review
from hsinet.formats.stored.corrections import corrections_file, read_corrections


def extract(table, *overrides, **flags):
    hsinet.extract(sorted(table.parent.glob("*.hdr")), out=table, overrides=list(overrides), **flags)
    return table


def rows(table):
    return pd.read_csv(table, index_col="id")


def ask(url, path, change=None, **headers):
    address = urlsplit(url)
    connection = HTTPConnection(address.netloc)
    body = None if change is None else json.dumps(change)
    connection.request("POST" if body else "GET", address.path + path, body, headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_a_whole_scan_can_be_painted(pots):
    table = extract(pots.with_name("whole.csv"), "roi=whole")
    with serve_review(table) as server:
        stroke = {"points": [[19.5, -5], [19.5, 45]], "radius": 10}
        assert ask(server.url, "scans/0", {"stroke": stroke})[0] == 200
    assert rows(table)["740"].tolist() == pytest.approx([0.1, 0.175])


def test_the_server_answers_only_to_its_token_and_with_its_own_files(discs):
    with serve_review(discs) as server:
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
    with serve_review(discs) as server:
        assert [ask(server.url, "scans/0", change)[0] for change in bad] == [400] * len(bad)
        assert ask(server.url, "scans/2")[0] == ask(server.url, "undo", {})[0] == 400
    assert discs.read_bytes() == before


def test_a_table_edited_meanwhile_is_left_alone(discs):
    with serve_review(discs) as server:
        original = discs.read_bytes()
        discs.write_bytes(b"mine")
        status, answer = ask(server.url, "scans/1", {"verdict": "rejected"})
        assert (status, discs.read_bytes()) == (400, b"mine")
        assert "is not as extract left it" in answer
        discs.write_bytes(original)
        assert ask(server.url, "scans/0", {"verdict": "accepted"})[0] == 200
        assert rows(discs).review.tolist() == ["unreviewed", "accepted"]


def test_mistakes_are_named(discs, cli):
    assert "no table missing.csv" in cli("review", "missing.csv").err
    other = shutil.copy(discs, discs.with_name("other.csv"))
    with serve_review(discs) as server:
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


def test_corrections_of_version_1_stay_with_the_region_that_they_were_made_for(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/0.1/scans", tmp_path / "scans")
    table = folder / "spectra.csv"
    file = corrections_file(table, "a")
    stored, text = read_corrections(file), file.read_text()
    assert rows(extract(table, "roi=whole", overwrite=True)).review["a"] == "unreviewed"
    file.write_text(text)  # as 0.1.0 left it beside a table of another roi
    with serve_review(table) as server:
        assert ask(server.url, "scans/0", {"verdict": "rejected"})[0] == 200
    assert read_corrections(file, "disc") == stored
    assert rows(extract(table, "roi=disc", overwrite=True)).loc["a", ["review", "pith_x"]].tolist() == [
        "accepted",
        24,
    ]


def test_a_verdict_of_version_1_does_not_pass_to_other_masks(pots):
    old = {
        "format_version": 1,
        "shape": [40, 40],
        "verdict": "accepted",
        "strokes": [],
        "clusters": {},
        "sizes": {},
    }
    for name in "ab":
        corrections_file(pots, name).parent.mkdir(exist_ok=True)
        corrections_file(pots, name).write_text(
            json.dumps(old | dict.fromkeys(["pith", "heartwood", "outer"]))
        )
    assert set(rows(extract(pots, "roi=whole", overwrite=True)).review) == {"unreviewed"}
    assert set(rows(extract(pots, centroids=pots.with_name("set.json"), overwrite=True)).review) == {
        "accepted"
    }
    with serve_review(pots) as server:
        ask(server.url, "scans/0", {"clusters": {"0": False}, "everywhere": True})
    assert set(rows(pots).review) == {"unreviewed"}
