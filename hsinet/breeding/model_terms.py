"""The fixed and random terms of a trial's model, from the columns that the user named. A new term is added here."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from hsinet.breeding.covariances import Field, RandomTerm, indicators
from hsinet.breeding.family_model import Design
from hsinet.breeding.mixed_model import MixedModel
from hsinet.breeding.relatives.matching import Relatives
from hsinet.breeding.terms import Factors, Terms, coded, nests, pair_codes
from hsinet.data.copies import crossed
from hsinet.errors import InputError

MOST_FIXED_LEVELS = 2_000
_MOST_GROUPS_IN_A_PLACE = 1.1  # on average; a few positions may be mistyped


def model_of(
    factors: Factors,
    design: Design,
    families: np.ndarray,
    ids: np.ndarray,
    relatives: Relatives | None,
    terms: Terms,
) -> MixedModel:
    """The model of these records. Where the records cannot tell two random terms apart, the earlier one stays."""
    group = factors.group
    family = design.family
    parents = None
    if terms.parent:
        individual, names = pd.factorize(ids)
        random, parents = _combining_abilities(factors, family, relatives)
        weights = sparse.csr_array(random[0].incidence[np.unique(family, return_index=True)[1]])
        group_is = "cross"
    elif relatives is None:
        individual, names = pd.factorize(ids)
        random = [RandomTerm(group, "genetic", family, design.families, True)]
        weights = sparse.eye_array(design.families, format="csr")
        group_is = "family"
    else:
        individual = relatives.individual
        names = relatives.kinship.names
        random = [RandomTerm("additive", "genetic", individual, len(names), True, relatives.kinship)]
        weights = relatives.group_weights(family, families)
        group_is = relatives.group_is

    def within_groups(name: str, role: str, codes: np.ndarray) -> list[RandomTerm]:
        cells = np.where((family >= 0) & (codes >= 0), crossed(family, codes), np.nan)
        found = _term(f"{'cross' if terms.parent else group}:{name}", role, cells)
        return [found] if found.size < np.count_nonzero(found.level >= 0) else []

    random += [_term(name, "subject", labels) for name, labels in factors.of_flags("subject").items()]
    for name, labels in factors.of_flags("population").items():
        random.append(_term(name, "population", labels, phenotypic=False))
    site = np.full(len(family), -1)
    sites = np.empty(0, object)
    for name, labels in factors.of_flags("site").items():
        site, sites = coded(labels)
        random += within_groups(name, "site", site) if len(sites) > 1 else []
    for name, labels in factors.of_flags("random").items():
        known = pd.notna(labels) & (family >= 0)
        is_within = nests(labels[known], family[known])
        is_group = is_within and group_is not in ("family", "cross") and nests(family[known], labels[known])
        random.append(_term(name, "specific" if is_group else "random", labels, is_within))
    if terms.plots and factors.named["block"] and design.blocks > 1:
        random += within_groups(factors.named["block"][-1], "plots", design.block)

    fixed, log_scale, of_groups = _fixed_columns(factors, design, ids)
    model = MixedModel(
        design,
        fixed,
        tuple(random),
        weights,
        group_is,
        names,
        individual,
        sites,
        site,
        log_scale,
        of_groups,
        parents,
    )
    return with_field(model, factors, terms) if terms.row or terms.column else model


def _term(name: str, role: str, labels: np.ndarray, phenotypic: bool = True) -> RandomTerm:
    level, levels = pd.factorize(labels)
    return RandomTerm(name, role, level, len(levels), phenotypic)


def _combining_abilities(
    factors: Factors, family: np.ndarray, relatives: Relatives | None
) -> tuple[list[RandomTerm], np.ndarray]:
    """The terms of the general combining ability, over both parents, and the specific one; and the parents' names."""
    parents = np.column_stack(list(factors.of_flags("parent").values()))
    if relatives is None:
        codes, names = coded(parents.ravel())
        codes = codes.reshape(-1, 2)
    else:
        codes = relatives.individual
        names = relatives.kinship.names
    weights = indicators(codes[:, 0], len(names)) + indicators(codes[:, 1], len(names))
    kinship = relatives.kinship if relatives else None
    general = RandomTerm("gca", "genetic", codes.max(1), len(names), True, kinship, weights=weights)
    # With an unknown parent, two crosses need not be the same.
    cross = crossed(pair_codes(parents), np.where((codes < 0).any(1), family, -1))
    return [general, _term("sca", "specific", cross)], names


def with_specific_term(model: MixedModel, name: str) -> MixedModel:
    """The model with an independent effect for each group, as ``--random GROUP`` gives beside relatives."""
    genetic, *others = model.random
    specific = RandomTerm(name, "specific", model.design.family, model.design.families, True)
    return replace(model, random=(genetic, specific, *others))


def with_field(model: MixedModel, factors: Factors, terms: Terms) -> MixedModel:
    """The model with a trend over the rows and columns of each field, and with those as random factors."""
    given = [factors.only(flag) for flag in ("row", "column")]
    positions = np.column_stack([np.zeros(len(model.site)) if values is None else values for values in given])
    names, field = fields_of(factors, positions) or ([*factors.named["site"]], model.site.clip(0))
    if np.isnan(positions).any(1).all():
        raise InputError("No row has both a --row and a --column. Check those two columns.")
    random = list(model.random)
    for name, values in factors.of_flags("row", "column").items() if terms.rows_and_columns else ():
        label = ":".join([*names, name])
        if label not in factors.named["random"]:
            lines = np.where(np.isnan(values), np.nan, crossed(field, values))
            random.append(_term(label, "position", lines, phenotypic=False))
    labels = [factors.columns[name] for name in names]
    first = np.unique(field, return_index=True)[1]
    titles = [" ".join(str(column[record]) for column in labels) for record in first]
    trend = RandomTerm.of_field(Field(field, positions))
    return replace(model, random=(*random, trend), field_names=tuple(titles))


def fields_of(factors: Factors, positions: np.ndarray) -> tuple[list[str], np.ndarray] | None:
    """The columns that tell one field from another, and each record's field. None, if no columns do.

    In one field, a position holds one group. So where rows are numbered afresh in each block, or each year is sown
    anew, a block or a year is a field. Of several choices, that with the fewest fields is taken.
    """
    groups = factors.columns[factors.group]
    placed = ~np.isnan(positions).any(1) & pd.notna(groups)
    sites = factors.named["site"]
    blocks = factors.named["block"]
    others = [  # a field holds several groups, and a group lies in several fields
        [name]
        for name, labels in factors.of_flags("fixed", "random").items()
        if not (nests(labels[placed], groups[placed]) or nests(groups[placed], labels[placed]))
    ]
    choices = [
        [*sites, *other, *blocks[:depth]] for depth in range(len(blocks) + 1) for other in [[], *others]
    ]
    if not (factors.named["row"] and factors.named["column"]):
        choices = choices[:1]
    found = []
    for names in choices if placed.any() else ():
        field = crossed(np.zeros(len(groups)), *(factors.columns[name] for name in names))
        if has_one_group_in_a_place(groups[placed], field[placed], *positions[placed].T):
            found.append((names, field))
    return min(found, key=lambda choice: choice[1].max(), default=None)


def has_one_group_in_a_place(groups: np.ndarray, *places: np.ndarray) -> bool:
    """Whether records that agree in all the ``places`` (records,) are of one group, with few exceptions."""
    cell = crossed(*places)
    return bool(crossed(cell, groups).max() + 1 <= _MOST_GROUPS_IN_A_PLACE * (cell.max() + 1))


def _fixed_columns(
    factors: Factors, design: Design, ids: np.ndarray
) -> tuple[sparse.csr_array, float, tuple[tuple[str, slice], ...]]:
    """The blocks, other factors and standardised covariates.

    Also the log of the covariates' scales, and the columns of each factor that is constant within the groups.
    """
    columns = [indicators(design.block, design.blocks)]
    log_scale = 0.0
    of_groups = []
    for name, labels in factors.of_flags("fixed").items():
        level, levels = pd.factorize(labels)
        start = sum(part.shape[1] for part in columns)
        columns.append(indicators(level, len(levels)))
        if _belongs_to_groups(level, design, ids if factors.named["subject"] else np.arange(len(level))):
            of_groups.append((name, slice(start, start + len(levels))))
    if (count := sum(part.shape[1] for part in columns[1:])) > MOST_FIXED_LEVELS:
        raise InputError(
            f"--fixed has {count:,} levels, and the limit is {MOST_FIXED_LEVELS:,}. Name a measurement with "
            "--covariate, and a factor of many levels with --random."
        )
    for name, values in factors.of_flags("covariate").items():
        known = values[~np.isnan(values)]
        if not len(known) or known.min() == known.max():
            raise InputError(f"--covariate {name} has no effect, since it does not vary. Leave it out.")
        columns.append(sparse.csr_array(np.nan_to_num((values - known.mean()) / known.std())[:, None]))
        log_scale += np.log(known.std())
    return sparse.hstack(columns, "csr"), log_scale, tuple(of_groups)


def _belongs_to_groups(level: np.ndarray, design: Design, individual: np.ndarray) -> bool:
    """Whether a factor is constant within each group, as a mark of the checks is, and is no part of the layout.

    Only groups with several individuals can show that. A factor that is constant within each block is a place.
    """
    known = (level >= 0) & (design.family >= 0)
    family = design.family[known]
    is_replicated = not nests(family, individual[known])
    return is_replicated and nests(family, level[known]) and not nests(design.block[known], level[known])
