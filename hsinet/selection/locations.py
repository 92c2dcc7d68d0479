"""The columns of a trial's table by which a breeder finds a candidate: its parents, its origin and its place."""

import pandas as pd

from hsinet.breeding.trial import Trial
from hsinet.data.columns import Role, columns_with_role, header_words, is_ambiguous_header, scalar_columns
from hsinet.formats.tables import Table

# In the order in which the report shows them: descent, then from the widest place down to the single tree.
_LOCATING_ROLES = (
    Role.FAMILY, Role.FATHER, Role.PARENT, Role.POPULATION, Role.ORIGIN, Role.SITE, Role.REPLICATE, Role.BLOCK,
    Role.PLOT, Role.ROW, Role.COLUMN, Role.INDIVIDUAL,
)  # fmt: skip
# Fmt: skip.
_COORDINATE_PAIRS = (
    ("x", "y"),
    ("easting", "northing"),
    ("longitude", "latitude"),
    ("lon", "lat"),
    ("long", "lat"),
    ("lng", "lat"),
)
_COORDINATE_FILLERS = {
    "coord",
    "coordinate",
    "pos",
    "position",
    "utm",
    "gps",
    "m",
}  # as in "x_coord" and "UTM Y"


def locating_columns(trial: Trial, rows: Table) -> pd.DataFrame:
    """The columns (records, columns) that say where each record of a trial grows, and what it descends from.

    They are the factors that the user named with flags such as ``--block``, and any other columns of ``rows`` whose
    headers mean a parent, an origin, a place or a coordinate. The column of groups and the traits are left out.
    """
    factors = trial.factors
    flagged = factors.columns_for("parent", "sire", "population", "site", "block", "fixed", "random")
    not_locating = {*factors.group.split(":"), factors.group, *trial.traits, *trial.auxiliary_names}
    by_role = [
        header for header in columns_with_role(rows, *_LOCATING_ROLES) if not is_ambiguous_header(header)
    ]
    positions = [*factors.named["row"], *factors.named["column"]]
    headers = [*by_role, *positions, *_coordinate_headers(rows, not_locating)]

    columns = {}
    for header in dict.fromkeys([*headers, *flagged]):
        if header in flagged and header != factors.group:
            columns[header] = flagged[header]
        elif header not in not_locating:
            cells = rows.facts[header].to_numpy()[trial.rows]
            if pd.Series(cells).nunique() > 1:
                columns[header] = cells
    return pd.DataFrame(columns, index=range(len(trial.rows)))


def _coordinate_headers(rows: Table, excluded: set[str]) -> list[str]:
    """The headers of coordinates, such as x and y. Only whole pairs count, since a lone "y" is often a trait."""
    header_by_word = {}
    for header in scalar_columns(rows):
        words = [word for word in header_words(header) if word not in _COORDINATE_FILLERS]
        if len(words) == 1 and header not in excluded:
            header_by_word[words[0]] = header
    pairs = [pair for pair in _COORDINATE_PAIRS if set(pair) <= set(header_by_word)]
    return [header_by_word[word] for pair in pairs for word in pair]
