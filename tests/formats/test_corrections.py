import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsinet import InputError
from hsinet.formats.stored.corrections import (
    Corrections,
    Stroke,
    corrections_file,
    read_corrections,
    write_corrections,
)

FULL = Corrections(
    (40, 50),
    "accepted",
    (Stroke(((1, 2), (3, 4.5)), 2),),
    (5, 6),
    (),
    ((0, 0), (9, 0), (0, 9)),
    {3: False},
    {"a": 1.5},
)


@pytest.mark.parametrize("name", ["plain", "../up", "é 1,2.b", "a/b:c"])
def test_corrections_come_back_from_their_own_folder(tmp_path, name):
    file = corrections_file(tmp_path / "spectra.csv", name)
    assert read_corrections(file) == Corrections()
    write_corrections(file, FULL)
    assert read_corrections(file) == FULL
    assert list((tmp_path / "spectra.csv.corrections").iterdir()) == [file]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"format_version": 4}), "newer hsinet"),
        ("{", "damaged"),
        ("[]", "damaged"),
        (json.dumps(FULL.to_json() | {"pith": [float("nan"), 1]}), "damaged"),
        (json.dumps(FULL.to_json() | {"outer": [[1, 1]]}), "damaged"),
        (json.dumps(FULL.to_json() | {"verdict": "maybe"}), "damaged"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=rf"a\.json.*{message}"):
        read_corrections(tmp_path / "a.json")


coordinate = st.integers(-100, 400).map(lambda tenths: tenths / 10)


@given(st.lists(st.tuples(coordinate, coordinate), min_size=1, max_size=4), st.floats(0.5, 6))
def test_a_stroke_covers_what_a_brush_dabbed_along_it_would(points, radius):
    painted = Corrections(strokes=(Stroke(tuple(points), radius),)).painted((20, 30))
    dabs = np.concatenate(
        [np.linspace(a, b, 500) for a, b in zip(points, points[1:] or points, strict=False)]
    )
    y, x = np.indices((20, 30))
    gap = np.hypot(x[..., None] - dabs[:, 0], y[..., None] - dabs[:, 1]).min(-1)
    assert painted[gap < radius - 1e-6].all()
    assert not painted[gap > radius + 0.1].any()


def test_each_kind_of_region_keeps_its_own_corrections(tmp_path):
    file = tmp_path / "a.json"
    pot = Corrections(strokes=(Stroke(((1, 2),), 2, restores=True),), plants={3: (0, 4, 1, 5)}, seen="ab")
    write_corrections(file, FULL, "disc")
    write_corrections(file, pot, "seedlings")
    assert [read_corrections(file, roi) for roi in ("disc", "seedlings", "mask")] == [
        FULL,
        pot,
        Corrections(),
    ]
    write_corrections(file, Corrections(), "seedlings")
    assert read_corrections(file, "disc") == FULL
