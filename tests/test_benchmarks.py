"""The speed table refuses a row whose two sides did different work."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import hsinet

NAN = np.nan


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return lambda name: import_module(f"benchmarks.{name}")


@pytest.mark.parametrize(
    ("check", "limit", "ours", "theirs", "agree"),
    [
        ("Same", 0.01, [1, 2], [1, 2.005], True),
        ("Same", 0.01, [1, 2], [1, 2.1], False),
        ("Same", 0.01, [1, 2], [1, NAN], False),
        ("Same", 0.01, [1, 1], [1], False),
        ("Same", 0.01, None, None, False),
        ("Same", 0.01, [], [], False),
        ("LikeError", 1.15, [1, 3, 9], [3.2, 1, NAN], True),
        ("LikeError", 1.15, [1, 1], [1.2, 1.2], False),
        ("LikeError", 1.15, [1.2, 1.2], [1, 1], False),
        ("LikeError", 1.15, [[1, 2]], [[2, 1]], False),
        ("LikeError", 1.15, [1, NAN], [1, 1], False),
        ("LikeError", 1.15, [1, 1], [NAN, NAN], False),
    ],
)
def test_only_sides_that_agree_get_a_speed_up(module, check, limit, ours, theirs, agree):
    case = module("harness").Case(
        "job", "small", dict, {"peer": 2}, check=getattr(module("checks"), check)(limit)
    )
    measured = module("timing").Measured
    sides = {"hsinet": measured(1, 0, 1, ours), "peer": measured(3, 0, 1, theirs)}
    (row,) = module("__main__").rows(case, sides.get)
    assert ("3.0×" in row, "failed" in row, "MISMATCH" in row[-1]) == (agree, not agree, not agree)


def test_a_row_with_a_peer_cannot_leave_out_its_check(module):
    with pytest.raises(TypeError, match="needs check="):
        module("harness").Case("job", "small", dict, {"peer": 2, "imports alone": None})


def test_the_manuals_rows_can_be_timed_again(module):
    main, manual, measured = module("__main__"), module("manual"), module("timing").Measured
    cases = [case for _, _, case in manual.on_the_page(main.listed([]))]
    assert list(cases[0].peers) == ["ikpls", "scikit-learn"]
    sides = {"hsinet": measured(1, 5, 1, [1]), "ikpls": measured(2, 6, 1, [1])}
    sides["scikit-learn"] = measured(8, 7, 0.1, [1])
    assert manual.page_row(main.rows(cases[0], sides.get))[3:] == [
        "1 s, 5 MB",
        "ikpls: 2 s, 6 MB, 2.0×<br>scikit-learn†: 8 s, 7 MB, 8.0×",
    ]


@pytest.mark.filterwarnings("ignore:Image data contains NaN")
def test_the_checked_scripts_find_the_faults_that_hsinet_finds(module, tmp_path):
    scans = module("scans")
    sides = scans.pls_map(tmp_path, (40, 30), layers=[0, 1])
    stored = np.memmap(tmp_path / "scan0.img", np.uint16, "r+", shape=(40, 256, 30))
    stored[3, 7, 4] = 65535
    stored[9, :, 5] //= 4
    stored.flush()
    ours, theirs = (side.read(side()) for side in (sides["hsinet"], sides["checked script"]))
    assert np.isnan(ours[3, 4]).all() and ours[9, 5, 1] == 1
    np.testing.assert_allclose(ours, theirs, atol=1e-3)

    module("peers.checked").whole(tmp_path)
    table = hsinet.extract(tmp_path / "scan0.hdr", overrides=["roi=whole"]).table
    np.testing.assert_allclose(
        table.iloc[0, -256:].to_numpy(float), np.loadtxt(tmp_path / "peer.csv", delimiter=","), 1e-6
    )
