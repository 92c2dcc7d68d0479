"""Builds the fixed and random terms of a trial's mixed model from the columns that the user named.

Add a new term here.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from hsinet.breeding.covariances import Field, RandomTerm, indicators
from hsinet.breeding.family_model import Design
from hsinet.breeding.mixed_model import MixedModel
from hsinet.breeding.relatives.matching import Relatives
from hsinet.breeding.terms import Factors, Terms, encode_labels, is_nested_in, pair_codes
from hsinet.data.copies import combination_codes
from hsinet.errors import InputError

MAX_FIXED_LEVELS = 2_000  # their cross products are held in a dense matrix
_MAX_GROUPS_PER_POSITION = 1.1  # on average; a few positions may be mistyped


def build_mixed_model(
    factors: Factors,
    design: Design,
    families: np.ndarray,
    ids: np.ndarray,
    relatives: Relatives | None,
    terms: Terms,
) -> MixedModel:
    """Build the mixed model of a trial's records.

    The order of the random terms matters: where the data cannot separate two of them, only the earlier one is
    estimated.

    Args:
        factors: The records' design columns.
        design: The records' family and block codes.
        families: (families,) names.
        ids: (records,) the names of the individuals.
        relatives: The records' relationships, or None.
        terms: The user's flags.
    """
    group = factors.group
    family = design.family
    parents = None
    if terms.parent:
        individual, names = pd.factorize(ids)
        random, parents = _combining_abilities(factors, family, relatives)
        group_weights = sparse.csr_array(random[0].incidence[np.unique(family, return_index=True)[1]])
        group_is = "cross"
    elif relatives is None:
        individual, names = pd.factorize(ids)
        random = [RandomTerm(group, "genetic", family, design.families, True)]
        group_weights = sparse.eye_array(design.families, format="csr")
        group_is = "family"
    else:
        individual = relatives.individual
        names = relatives.kinship.names
        random = [RandomTerm("additive", "genetic", individual, len(names), True, relatives.kinship)]
        group_weights = relatives.group_weights(family, families)
        group_is = relatives.group_is

    def group_interaction(name: str, role: str, codes: np.ndarray) -> list[RandomTerm]:
        """A list with the term of group × ``codes``; empty if no cell has two records, as it is then the residual."""
        cells = np.where((family >= 0) & (codes >= 0), combination_codes(family, codes), np.nan)
        term = _independent_term(f"{'cross' if terms.parent else group}:{name}", role, cells)
        return [term] if term.size < np.count_nonzero(term.level >= 0) else []

    random += [
        _independent_term(name, "subject", labels) for name, labels in factors.columns_for("subject").items()
    ]
    for name, labels in factors.columns_for("population").items():
        random.append(_independent_term(name, "population", labels, phenotypic=False))
    site = np.full(len(family), -1)
    sites = np.empty(0, object)
    for name, labels in factors.columns_for("site").items():
        site, sites = encode_labels(labels)
        random += group_interaction(name, "site", site) if len(sites) > 1 else []
    for name, labels in factors.columns_for("random").items():
        known = pd.notna(labels) & (family >= 0)
        is_within_groups = is_nested_in(labels[known], family[known])
        # A --random factor with one level for each related group fits the non-additive (specific) genetic value.
        is_same_as_groups = (
            is_within_groups
            and group_is not in ("family", "cross")
            and is_nested_in(family[known], labels[known])
        )
        random.append(
            _independent_term(name, "specific" if is_same_as_groups else "random", labels, is_within_groups)
        )
    if terms.plots and factors.named["block"] and design.blocks > 1:
        random += group_interaction(factors.named["block"][-1], "plots", design.block)

    fixed, log_scale, group_level_fixed = _fixed_columns(factors, design, ids)
    model = MixedModel(
        design=design,
        fixed=fixed,
        random=tuple(random),
        group_weights=group_weights,
        group_is=group_is,
        individuals=names,
        individual_of=individual,
        sites=sites,
        site=site,
        log_scale=log_scale,
        group_level_fixed=group_level_fixed,
        parents=parents,
    )
    return with_field(model, factors, terms) if terms.row or terms.column else model


def _independent_term(name: str, role: str, labels: np.ndarray, phenotypic: bool = True) -> RandomTerm:
    """A random term with an independent effect for each distinct value in ``labels`` (records,).

    ``phenotypic`` says that the term counts in the variance that h² is a share of.
    """
    level, levels = pd.factorize(labels)
    return RandomTerm(name, role, level, len(levels), phenotypic)


def _combining_abilities(
    factors: Factors, family: np.ndarray, relatives: Relatives | None
) -> tuple[list[RandomTerm], np.ndarray]:
    """The random terms of crosses, general (GCA) and specific (SCA) combining ability, and the parents' names.

    Each record has the GCA effects of both its parents. Reciprocal crosses share one SCA effect.
    """
    parents = np.column_stack(list(factors.columns_for("parent").values()))
    if relatives is None:
        codes, names = encode_labels(parents.ravel())
        codes = codes.reshape(-1, 2)
    else:
        codes = relatives.individual
        names = relatives.kinship.names
    weights = indicators(codes[:, 0], len(names)) + indicators(codes[:, 1], len(names))
    kinship = relatives.kinship if relatives else None
    general = RandomTerm("gca", "genetic", codes.max(1), len(names), True, kinship, weights=weights)
    # With an unknown parent, two crosses need not be the same.
    cross = combination_codes(pair_codes(parents), np.where((codes < 0).any(1), family, -1))
    return [general, _independent_term("sca", "specific", cross)], names


def with_specific_term(model: MixedModel, name: str) -> MixedModel:
    """A copy of the model with an independent random effect for each group, called ``name``.

    With relatives, that term fits the non-additive part of a group's genetic value, as ``--random GROUP`` does.
    """
    genetic, *others = model.random
    specific = RandomTerm(name, "specific", model.design.family, model.design.families, True)
    return replace(model, random=(genetic, specific, *others))


def with_field(model: MixedModel, factors: Factors, terms: Terms) -> MixedModel:
    """A copy of the model with a spatial AR1 × AR1 trend in each field.

    Random row and column effects are added too, if ``terms.rows_and_columns``. Raises an ``InputError`` if no record
    has a position.
    """
    given = [factors.single_column(flag) for flag in ("row", "column")]
    positions = np.column_stack([np.zeros(len(model.site)) if values is None else values for values in given])
    one_field_per_site = [*factors.named["site"]], model.site.clip(0)
    names, field = find_fields(factors, positions) or one_field_per_site
    if np.isnan(positions).any(1).all():
        raise InputError(
            "No row of the table has a position in both --row and --column. Check those two columns."
        )
    random = list(model.random)
    axes = factors.columns_for("row", "column") if terms.rows_and_columns else {}
    for name, values in axes.items():
        label = ":".join([*names, name])
        if label not in factors.named["random"]:
            lines = np.where(np.isnan(values), np.nan, combination_codes(field, values))
            random.append(_independent_term(label, "position", lines, phenotypic=False))
    labels = [factors.columns[name] for name in names]
    first = np.unique(field, return_index=True)[1]
    titles = [" ".join(str(column[record]) for column in labels) for record in first]
    trend = RandomTerm.from_field(Field(field, positions))
    return replace(model, random=(*random, trend), field_names=tuple(titles))


def find_fields(factors: Factors, positions: np.ndarray) -> tuple[list[str], np.ndarray] | None:
    """Find which design columns separate the trial's fields, each of which gets its own trend.

    Within one field, a position holds one group. So if rows are numbered anew in each block, or each year is sown
    anew, then each block or year is a field. Of several possible choices, the one with the fewest fields is taken.

    Args:
        factors: The records' design columns.
        positions: (records, 2) rows and columns, NaN where unknown.

    Returns:
        The headers of those columns and each record's field code, or None if no columns separate the fields.
    """
    groups = factors.columns[factors.group]
    has_position = ~np.isnan(positions).any(1) & pd.notna(groups)
    sites = factors.named["site"]
    blocks = factors.named["block"]
    others = [  # a field holds several groups, and a group lies in several fields
        [name]
        for name, labels in factors.columns_for("fixed", "random").items()
        if not (
            is_nested_in(labels[has_position], groups[has_position])
            or is_nested_in(groups[has_position], labels[has_position])
        )
    ]
    choices = [
        [*sites, *other, *blocks[:depth]] for depth in range(len(blocks) + 1) for other in [[], *others]
    ]
    # With rows alone or columns alone, only the sites are tried.
    if not (factors.named["row"] and factors.named["column"]):
        choices = choices[:1]
    valid_choices = []
    for names in choices if has_position.any() else ():
        field = combination_codes(np.zeros(len(groups)), *(factors.columns[name] for name in names))
        if has_one_group_per_position(groups[has_position], field[has_position], *positions[has_position].T):
            valid_choices.append((names, field))
    return min(valid_choices, key=lambda choice: choice[1].max(), default=None)


def has_one_group_per_position(groups: np.ndarray, *coordinates: np.ndarray) -> bool:
    """Whether each position holds only one of the ``groups`` (records,), apart from a few exceptions.

    A position is a combination of values in the arrays ``coordinates``, such as the field, the row and the column.
    """
    cell = combination_codes(*coordinates)
    return bool(combination_codes(cell, groups).max() + 1 <= _MAX_GROUPS_PER_POSITION * (cell.max() + 1))


def _fixed_columns(
    factors: Factors, design: Design, ids: np.ndarray
) -> tuple[sparse.csr_array, float, tuple[tuple[str, slice], ...]]:
    """Build the design matrix of the fixed effects: the blocks, the --fixed factors and the standardised covariates.

    Too many --fixed levels, or a constant covariate, raise an ``InputError``.

    Returns:
        The matrix (records, columns); the sum of the logs of the covariates' SDs; and the name and the columns of
        each factor that is constant within the groups.
    """
    columns = [indicators(design.block, design.blocks)]
    log_scale = 0.0
    group_level_fixed = []
    for name, labels in factors.columns_for("fixed").items():
        level, levels = pd.factorize(labels)
        start = sum(part.shape[1] for part in columns)
        columns.append(indicators(level, len(levels)))
        if _is_group_level_factor(level, design, ids if factors.named["subject"] else np.arange(len(level))):
            group_level_fixed.append((name, slice(start, start + len(levels))))
    count = sum(part.shape[1] for part in columns[1:])
    if count > MAX_FIXED_LEVELS:
        raise InputError(
            f"--fixed has {count:,} levels, and the limit is {MAX_FIXED_LEVELS:,}. If a column holds measurements, "
            "name it with --covariate, such as --covariate age. If it is a factor with many levels, name it with "
            "--random, such as --random plot."
        )
    for name, values in factors.columns_for("covariate").items():
        known = values[~np.isnan(values)]
        if not len(known) or known.min() == known.max():
            raise InputError(f"--covariate {name} has no effect, since it does not vary. Leave it out.")
        columns.append(sparse.csr_array(np.nan_to_num((values - known.mean()) / known.std())[:, None]))
        log_scale += np.log(known.std())
    return sparse.hstack(columns, "csr"), log_scale, tuple(group_level_fixed)


def _is_group_level_factor(level: np.ndarray, design: Design, individual: np.ndarray) -> bool:
    """Whether a fixed factor describes whole groups (families or lines), such as a column that marks check varieties.

    ``level`` and ``individual`` (records,) are the factor's codes and the individuals. The factor must be constant
    within each group, which only groups with several individuals can show. A factor that is also constant within each
    block describes the layout instead.
    """
    known = (level >= 0) & (design.family >= 0)
    family = design.family[known]
    is_replicated = not is_nested_in(family, individual[known])
    return (
        is_replicated
        and is_nested_in(family, level[known])
        and not is_nested_in(design.block[known], level[known])
    )
