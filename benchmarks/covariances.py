"""Benchmarks of field trends, joint traits, site residuals and diallels, on real trials and large simulated ones."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import hsinet
from benchmarks.harness import Case

SHARED = Path(__file__).resolve().parents[2] / "shared"
SEED = 2027
_FIELD = {"target": "yield", "group": "gen", "block": "rep", "row": "row", "column": "col"}
_SITES = _FIELD | {"site": "county"}
_JOINT = ["traits=joint"]
_DOUGLAS = {"group": "family", "block": "block", "overrides": [*_JOINT, "plots=false"]}
_CROSSES = {"target": "yield", "overrides": ["unit=parents"]}
# By the name of its file of reference values, the flags of each fit.
REFERENCES = {
    "spatial_slatehall": _FIELD,
    "spatial_serpentine": _FIELD | {"overrides": ["plots=false"]},
    "spatial_nin": _FIELD | {"overrides": ["plots=false"]},
    "spatial_sites": _SITES | {"overrides": ["residual=shared", "rows_and_columns=false"]},
    "spatial_sites_rows_columns": _SITES | {"overrides": ["residual=shared"]},
    "two_traits_families": _DOUGLAS,
    "three_traits_markers": {"group": "id", "overrides": _JOINT},
    "two_traits_pedigree": {"group": "animal", "overrides": _JOINT},
    "two_traits_pedigree_douglas": _DOUGLAS | {"sire": "sire"},
    "site_variances": {
        "target": "yield", "group": "gen", "site": "county", "block": ["rep", "block"], "ignore": "row",
        "overrides": ["residual=by_site"],
    },
    "diallel": _CROSSES | {"parent": ["male", "female"], "fixed": "env"},
    "diallel_selfs": _CROSSES | {"parent": ["parent1", "parent2"], "fixed": "rep"},
}  # fmt: skip


def reference_case(name, shared=SHARED):
    """Load the real trial ``name``: other programs' results for it, its table, and the arguments of ``blup``."""
    reference = json.loads((shared / f"reference/covariances/{name}.json").read_text())
    file = shared / "data" / reference["data"]
    table = pd.read_csv(file, sep="\t" if file.suffix == ".txt" else ",")
    if "douglas" in reference["data"]:
        table = table[table.site == "s3"].reset_index(drop=True).drop(columns="origin")
    if name == "two_traits_families":
        table = table.drop(columns="sire")
        table.loc[(table.index + 1) % 7 != 0, "circumference_2013"] = np.nan
    files = {flag: shared / "data" / reference[flag] for flag in ("markers", "pedigree") if flag in reference}
    return reference, table, {"target": reference.get("traits")} | REFERENCES[name] | files


def real_trial(name, folder):
    """The benchmark of ``blup`` on the real trial ``name``."""
    _, table, flags = reference_case(name)
    return {"hsinet": partial(hsinet.blup, table, **flags)}


def autoregressive(rng, rows, columns, correlations):
    """Draw an AR1 × AR1 field (rows, columns) with a variance of 1, and these ``correlations`` along its two axes."""
    along_rows, along_columns = (
        np.linalg.cholesky(correlation ** np.abs(np.subtract.outer(range(size), range(size))))
        for size, correlation in zip((rows, columns), correlations, strict=True)
    )
    return along_rows @ rng.normal(size=(rows, columns)) @ along_columns.T


def field_trial(rng, rows=100, columns=100, replicates=4, field=2.0, lines=0.2, correlations=(0.8, 0.6)):
    """Simulate a trial of lines on a grid with a field trend. Returns the table of plots, and the lines' true values.

    The lines' values and the plots' noise have a variance of 1. ``field`` is the variance of the trend, and ``lines``
    that of the row effects and of the column effects.
    """
    count = rows * columns // replicates
    row, column = np.divmod(np.arange(rows * columns), columns)
    line = np.concatenate([rng.permutation(count) for _ in range(replicates)])
    truth = rng.normal(size=count)
    trend = field**0.5 * autoregressive(rng, rows, columns, correlations).ravel()
    trend += lines**0.5 * (rng.normal(size=rows)[row] + rng.normal(size=columns)[column])
    names = np.char.add("L", np.arange(count).astype(str))
    table = pd.DataFrame(
        {"line": names[line], "rep": np.arange(len(line)) // count, "row": row, "col": column}
    )
    return table.assign(y=truth[line] + trend + rng.normal(size=len(line))), pd.Series(truth, names)


def large_field(folder):
    """The benchmark of ``blup`` with a field trend on 100 × 100 simulated plots."""
    table = field_trial(np.random.default_rng(SEED))[0]
    return {"hsinet": partial(hsinet.blup, table, "y", "line", "rep", row="row", column="col")}


def pedigree_trial(rng, trees=10_000, parents=200, traits=6):
    """Simulate two generations of trees in 50 blocks, with correlated traits.

    Returns the trees' table and their pedigree.

    h² is 0.3, and a tenth of the values is missing.
    """
    root = np.linalg.cholesky(0.5 + 0.5 * np.eye(traits)).T
    values = rng.normal(size=(parents, traits)) @ root * 0.3**0.5
    pairs = np.zeros((0, 2), int)
    for _ in range(2):
        chosen = len(values) - 1 - rng.choice(max(parents, len(pairs)), parents, replace=False)
        crosses = chosen[rng.integers(parents // 2, size=(2 * parents, 2)) + np.array([0, parents // 2])]
        born = crosses[rng.integers(len(crosses), size=trees // 2)]
        sampling = rng.normal(size=(len(born), traits)) @ root * 0.15**0.5
        values = np.vstack([values, values[born].mean(1) + sampling])
        pairs = np.vstack([pairs, born])
    names = np.char.add("T", np.arange(len(values)).astype(str))
    pedigree = pd.DataFrame({"id": names[parents:], "dam": names[pairs[:, 0]], "sire": names[pairs[:, 1]]})
    block = rng.integers(50, size=trees)
    y = (
        10
        + values[parents:]
        + rng.normal(size=(50, traits))[block]
        + rng.normal(size=(trees, traits)) @ root * 0.7**0.5
    )
    y[rng.random(y.shape) < 0.1] = np.nan
    measured = pd.DataFrame(y).add_prefix("y")
    return pedigree[["id", "dam"]].assign(block=block).join(measured), pedigree


def large_pedigree(folder):
    """The benchmark of a joint fit of six traits on 10,000 simulated trees with a pedigree."""
    table, pedigree = pedigree_trial(np.random.default_rng(SEED))
    traits = [name for name in table if name.startswith("y")]
    flags = {"pedigree": pedigree, "overrides": ["traits=joint", "plots=false"]}
    return {"hsinet": lambda: hsinet.blup(table, traits, "dam", "block", **flags).individuals}


CASES = [
    *(Case("blup", name.replace("_", " "), partial(real_trial, name)) for name in REFERENCES),
    Case("blup --row --column", "2,500 lines in 100 × 100 plots", large_field),
    Case("blup traits=joint", "six traits on 10,000 trees with a pedigree", large_pedigree),
]
