"""What a field's trend, a cheap second trait or residuals by site gain, beside knowing the true variances.

    python -m benchmarks.studies.covariances field|few|traits|sites [TRIALS] [FIRST_SEED]

A gain is the mean of the best fifth that ``blup`` picks. It is scored on each group's expected true value, given the
data and the true variances. That has the same mean as the true value itself, and much less noise.
"""

import logging
import sys
from functools import partial

import numpy as np
import pandas as pd

import hsinet
from benchmarks.covariances import field_trial
from hsinet.breeding.joint import USUAL_SHRINKAGE

# The variance of the field, that of its rows and columns, and its correlations. Lines and plots have a variance of 1.
FIELDS = {
    "strong trend": (2.0, 0.2, (0.8, 0.6)),
    "weak trend": (0.5, 0.0, (0.8, 0.8)),
    "no trend": (0.0, 0.0, (0.5, 0.5)),
}
# Families, trees in each, the share with the first trait, the traits, and the genetic and residual correlations.
TRAITS = {
    "cheap trait, 60 families": (60, 20, 0.2, 2, 0.8, 0.5),
    "cheap trait, 24 families": (24, 16, 0.25, 2, 0.8, 0.5),
    "cheap trait, no residual correlation": (60, 20, 0.2, 2, 0.8, 0.0),
    "useless second trait": (60, 20, 0.2, 2, 0.0, 0.0),
    "second trait that shares only the tree": (60, 20, 0.2, 2, 0.0, 0.7),
    "six independent traits, 24 families": (24, 8, 1.0, 6, 0.0, 0.0),
    "six correlated traits, 24 families": (24, 8, 1.0, 6, 0.5, 0.5),
}
FAMILY_SHARE = 0.1
# At each site, the standard deviation of the lines' effects and that of the plots.
SITES = {
    "equal sites": ((1, 1, 1), (1.5, 1.5, 1.5)),
    "a noisy site": ((1, 1, 1), (1.5, 1.5, 4.5)),
    "a precise site": ((1, 1, 1), (2, 2, 0.8)),
    "two sites, one noisy": ((1, 1), (1.5, 4.5)),
    "a failed site": ((1, 1, 0), (1.5, 1.5, 0.3)),
    "a poor site": ((1, 1, 0.2), (1.5, 1.5, 0.7)),
    "two sites, one poor": ((1, 0.2), (1.5, 0.7)),
    "three scales": ((0.4, 1, 2), (0.6, 1.5, 3)),
}


def gain(expected, blups):
    """The mean of the best fifth. Ties are broken by the order of the groups, which is random."""
    best = np.argsort(-np.asarray(blups), kind="stable")[: len(expected) // 5]
    return expected[best].mean() - expected.mean()


def field_gains(rng, field, lines, correlations, plots=200):
    """100 lines in two replicates of a 20 × 10 field, of which so many ``plots`` have a value."""
    table = field_trial(rng, 20, 10, 2, field, lines, correlations)[0]
    if plots < len(table):
        table = table.sample(plots, random_state=rng)
    asked = hsinet.blup(table, "y", "line", "rep", row="row", column="col")
    variances = {"line": 1, "row": lines, "col": lines, "field": field, "residual": 1}
    given = {name: np.array([[variance]]) for name, variance in variances.items()} | {"rho": correlations}
    expected = asked.trial.fit_jointly(given=given).blup[0]
    fits = {
        "default": hsinet.blup(table, "y", "line", "rep"),
        "--row --column": asked,
        "blocks alone": hsinet.blup(table, "y", "line", "rep", ignore="row"),
    }
    return {"true": gain(expected, expected)} | {
        name: gain(expected, fit.effects.blup[0]) for name, fit in fits.items()
    }


def trait_gains(rng, families, trees, assayed, traits, genetic, residual):
    """The gain in the first trait, by half-sib families in two blocks."""
    given = {
        "family": FAMILY_SHARE * (genetic + (1 - genetic) * np.eye(traits)),
        "residual": (1 - FAMILY_SHARE) * (residual + (1 - residual) * np.eye(traits)),
    }
    family, tree = np.divmod(np.arange(families * trees), trees)
    values = rng.multivariate_normal(np.zeros(traits), given["family"], families)[family]
    values += rng.multivariate_normal(np.zeros(traits), given["residual"], len(family))
    values[tree >= assayed * trees, 0] = np.nan
    measured = pd.DataFrame(values).add_prefix("y")
    settings = ["traits=joint", f"shrinkage={USUAL_SHRINKAGE}", "outliers=keep"]
    table = measured.assign(family=family, block=tree % 2)
    joint = hsinet.blup(table, list(measured), "family", "block", overrides=settings)
    expected = joint.trial.fit_jointly(given=given).blup[0]
    fits = {
        "shrinkage=2": joint.effects,
        "auto": joint.trial.fit_jointly(),
        "no shrinkage": joint.trial.fit_jointly(shrinkage=0),
        "separate": joint.separate,
    }
    return {"true": gain(expected, expected)} | {
        name: gain(expected, fit.blup[0]) for name, fit in fits.items()
    }


def site_gains(rng, slopes, errors):
    """50 lines in two replicates at each site."""
    site, rep, line = np.indices((len(slopes), 2, 50)).reshape(3, -1)
    slopes, errors = np.array(slopes)[site], np.array(errors)[site]
    y = slopes * rng.normal(size=50)[line] + rng.normal(0, errors)
    table = pd.DataFrame({"site": site, "rep": rep, "line": line, "y": y})
    expected = np.bincount(line, y * slopes / errors**2) / (1 + np.bincount(line, (slopes / errors) ** 2))
    gains = {"true": gain(expected, expected)}
    for residual in ("auto", "shared", "by_site"):
        settings = [f"residual={residual}", "outliers=keep"]
        fit = hsinet.blup(table, "y", "line", "rep", site="site", overrides=settings)
        gains[residual] = gain(expected, fit.effects.blup[0])
    return gains


def main(study, trials=40, first_seed=1000):
    """Print each gain as a share of that with the true variances."""
    logging.disable()
    studies = {
        "field": (FIELDS, field_gains),
        "few": (FIELDS, partial(field_gains, plots=75)),
        "traits": (TRAITS, trait_gains),
        "sites": (SITES, site_gains),
    }
    cases, gains = studies[study]
    seeds = range(int(first_seed), int(first_seed) + int(trials))
    means = {
        name: pd.DataFrame(gains(np.random.default_rng(seed), *case) for seed in seeds).mean()
        for name, case in cases.items()
    }
    table = pd.DataFrame(means).T
    print(table.div(table.pop("true"), axis=0).round(3).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
