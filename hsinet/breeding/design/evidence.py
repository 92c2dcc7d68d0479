"""What makes an unused column a design factor: its name, its layout, and what it explains."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from hsinet.breeding.design.factors import crossed, headers
from hsinet.breeding.trial import Trial
from hsinet.errors import InputError
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import header_key

_MOST_COLUMNS, MOST_PLACES = 100, 200
_NAMES = {
    "subject": "tree|plant|individual|indiv|subject|ramet|stem|seedling|animal|tag",
    "site": "site|loc|location|locality|env|environment|county|trial|test|field|farm|station|year|season",
    "replicate": "rep|replicate|replication|set",
    "population": "pop|population|prov|provenance|origin|race|subrace|region|(seed)?source|geneticgroup|(sub)?species",
    "sire": "sire|father|dad|male",
    "fold": "fold|split",
}


@dataclass(frozen=True)
class MissingTerm:
    columns: list[str]
    what: str  # a sentence
    flags: list[str]  # that put it right


def is_named(header: str, kind: str) -> bool:
    return bool(re.fullmatch(f"({_NAMES[kind]})s?(id|no|nr|num|number|name|code)?", header_key(header)))


def free_headers(trial: Trial, table: Table) -> list[str]:
    """The columns that have no role, and were not declined."""
    declined = {name for factor in trial.terms.ignore for name in headers(table, factor)}
    if both := {table.find(name) for name in trial.terms.ignore} & trial.factors.used:
        raise InputError(f"{both.pop()!r} is both in the model and under --ignore. Choose one.")
    taken = {*declined, *trial.factors.used, *trial.traits, *map(table.column, trial.auxiliary_names)}
    return [name for name in table.facts if name not in taken and not is_named(name, "fold")][:_MOST_COLUMNS]


def unused_columns(trial: Trial, table: Table) -> dict[str, np.ndarray]:
    """The trees' codes (−1 where empty) in the columns that could be factors: text, dates or whole numbers."""
    columns = {}
    for name in free_headers(trial, table):
        codes, levels = pd.factorize(table.facts[name].iloc[trial.rows[: len(trial.values)]])
        measured = pd.Series(levels[:50]).astype(str).str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").mean() > 0.5
        known = np.count_nonzero(codes >= 0)
        if (
            2 <= len(levels) <= known / 1.2
            and 2 * known > len(codes)
            and (not measured or is_named(name, "subject"))
        ):
            columns[name] = codes
    return columns


def explains(
    values: np.ndarray, outer: np.ndarray, inner: np.ndarray, level: float, share: float = 0.1
) -> bool:
    """Whether splitting ``outer`` by ``inner`` removes this ``share`` of some trait's variance, beyond chance."""
    for trait in values.T:
        known = ~np.isnan(trait) & (inner >= 0)
        trait, sums = trait[known], []
        for codes in (crossed(outer[known]), crossed(outer[known], inner[known])):
            means = np.bincount(codes, trait) / np.bincount(codes)
            sums.append((((trait - means[codes]) ** 2).sum(), len(trait) - len(means)))
        (before, freedom), (after, rest) = sums
        if 0 < rest < freedom and after / rest < (1 - share) * before / freedom:
            ratio = (before - after) / (freedom - rest) / max(after / rest, 1e-300)
            if fdtrc(freedom - rest, rest, ratio) < level / values.shape[1]:
                return True
    return False
