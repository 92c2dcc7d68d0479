import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from hsinet.formats.tables import read_table
from hsinet.formats.tables.labels import to_labels
from hsinet.formats.tables.numbers import NO_NAME

NAMES = st.none() | st.text("aA1 .0-é\n", max_size=4) | st.text("aA", max_size=1).map(("x" * 15).__add__)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(NAMES, min_size=1, max_size=5))
def test_ids_are_the_same_by_the_fast_way_and_cell_by_cell(names):
    expected = to_labels(pd.Series(names, dtype=object), NO_NAME, lambda _: None).tolist()
    halves = [pd.Series(part, dtype="str") for part in (names[:2], names[2:])]
    table = read_table(pd.concat(halves, ignore_index=True).to_frame("id").assign(height=1.0))
    assert table.ids.tolist() == expected
    named = list(filter(None, expected))
    assert any("Rows with the same id" in note for note in table.notes) == (len(set(named)) < len(named))
