"""What makes an unused column a design factor: its name, its layout, and what it explains."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from hsinet.breeding.design.factors import crossed, headers
from hsinet.breeding.trial import Trial
from hsinet.data.columns import Role, has_decimals, is_ambiguous, plain_columns, role_of
from hsinet.errors import InputError
from hsinet.formats.tables import Table

_MOST_COLUMNS, MOST_PLACES = 100, 200
# What the checks of a design look for, by the roles that a header may name.
_KINDS = {
    "subject": (Role.INDIVIDUAL,),
    "site": (Role.SITE, Role.YEAR),
    "replicate": (Role.REPLICATE,),
    "block": (Role.BLOCK,),
    "population": (Role.POPULATION, Role.ORIGIN),
    "sire": (Role.FATHER,),
}
_NO_FACTORS = (Role.FOLD, Role.TRAIT, Role.REMARK)


@dataclass(frozen=True)
class MissingTerm:
    columns: list[str]
    what: str  # a sentence
    flags: list[str]  # that put it right


def is_named(header: str, kind: str) -> bool:
    """Whether a header names this kind of factor. "dead tree" and "border plant" name no subject."""
    return role_of(header) in _KINDS[kind] and (kind != "subject" or not is_ambiguous(header))


def free_headers(trial: Trial, table: Table) -> list[str]:
    """The columns that are not in the model, were not declined, and may be factors by their names."""
    declined = {name for factor in trial.terms.ignore for name in headers(table, factor)}
    if both := {table.find(name) for name in trial.terms.ignore} & trial.factors.used:
        raise InputError(f"{both.pop()!r} is both in the model and under --ignore. Choose one.")
    taken = {*declined, *trial.factors.used, *trial.traits, *map(table.column, trial.auxiliary_names)}
    first = replace(
        table, facts=table.facts[[name for name in table.facts if name not in taken][:_MOST_COLUMNS]]
    )
    return [name for name in plain_columns(first) if role_of(name) not in _NO_FACTORS]


def unused_columns(trial: Trial, table: Table) -> dict[str, np.ndarray]:
    """The trees' codes (−1 where empty) in the columns that could be factors: text, dates or whole numbers."""
    columns = {}
    for name in free_headers(trial, table):
        codes, levels = pd.factorize(table.facts[name].iloc[trial.rows[: len(trial.values)]])
        known = np.count_nonzero(codes >= 0)
        if (
            2 <= len(levels) <= known / 1.2
            and 2 * known > len(codes)
            and (not has_decimals(table.facts[name]) or is_named(name, "subject"))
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
