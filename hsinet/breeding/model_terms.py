"""The fixed and random terms of a trial's model, from the columns that the user named. A new term is added here."""

import numpy as np
import pandas as pd
from scipy import sparse

from hsinet.breeding.covariances import RandomTerm, indicators
from hsinet.breeding.family_model import Design
from hsinet.breeding.mixed_model import MixedModel
from hsinet.breeding.relatives.matching import Relatives
from hsinet.breeding.terms import Factors, coded, nests
from hsinet.data.copies import crossed
from hsinet.errors import InputError

MOST_FIXED_LEVELS = 2_000


def model_of(
    factors: Factors,
    design: Design,
    families: np.ndarray,
    ids: np.ndarray,
    relatives: Relatives | None,
    plots: bool,
) -> MixedModel:
    """The model of these records. Where the records cannot tell two random terms apart, the earlier one stays."""
    group, family = factors.group, design.family
    if relatives is None:
        genetic = RandomTerm(group, "genetic", family, design.families, True)
        individual, names = pd.factorize(ids)
        weights = sparse.eye_array(design.families, format="csr")
    else:
        individual, names = relatives.individual, relatives.kinship.names
        genetic = RandomTerm("additive", "genetic", individual, len(names), True, relatives.kinship)
        weights = relatives.group_weights(family, families)

    def term(name: str, role: str, labels: np.ndarray, phenotypic: bool = True) -> RandomTerm:
        level, levels = pd.factorize(labels)
        return RandomTerm(name, role, level, len(levels), phenotypic)

    def within_groups(name: str, role: str, codes: np.ndarray) -> list[RandomTerm]:
        cells = np.where((family >= 0) & (codes >= 0), crossed(family, codes), np.nan)
        found = term(f"{group}:{name}", role, cells)
        return [found] if found.size < np.count_nonzero(found.level >= 0) else []

    random = [genetic]
    random += [term(name, "subject", labels) for name, labels in factors.of_flags("subject").items()]
    for name, labels in factors.of_flags("population").items():
        random.append(term(name, "population", labels, phenotypic=False))
    site, sites = np.full(len(family), -1), np.empty(0, object)
    for name, labels in factors.of_flags("site").items():
        site, sites = coded(labels)
        random += within_groups(name, "site", site) if len(sites) > 1 else []
    for name, labels in factors.of_flags("random").items():
        known = pd.notna(labels) & (family >= 0)
        random.append(term(name, "random", labels, nests(labels[known], family[known])))
    if plots and factors.named["block"] and design.blocks > 1:
        random += within_groups(factors.named["block"][-1], "plots", design.block)

    fixed, log_scale = _fixed_columns(factors, design)
    group_is = "family" if relatives is None else relatives.group_is
    return MixedModel(
        design, fixed, tuple(random), weights, group_is, names, individual, sites, site, log_scale
    )


def _fixed_columns(factors: Factors, design: Design) -> tuple[sparse.csr_array, float]:
    """The blocks, other factors and standardised covariates, and the log of the covariates' scales."""
    columns, log_scale = [indicators(design.block, design.blocks)], 0.0
    for labels in factors.of_flags("fixed").values():
        level, levels = pd.factorize(labels)
        columns.append(indicators(level, len(levels)))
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
    return sparse.hstack(columns, "csr"), log_scale
