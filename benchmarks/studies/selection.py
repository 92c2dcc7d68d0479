"""The figures of docs/methods.md: ``python -m benchmarks.studies.selection STUDY [TABLES]``.

STUDY is one of the functions in ``STUDIES``. TABLES is a folder with one folder per public table, each holding
``data.csv.gz``; the page names their sources. No seed used here played a part in choosing the defaults.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import hsinet
from hsinet.breeding.family_model import Design, fit_reml
from hsinet.breeding.mixed_model import bootstrap_within_families, profile_interval
from hsinet.simulation.trial import simulate_trial

TRIALS = [(seed, 0.85 if seed < 1010 else 0.0) for seed in range(1000, 1020)]
PLS_ONLY = "comparators=[tt_pls,tt_pls_5]"
SMALL_FOREST = "+learners.extra_trees.settings.trees=100"


def model_errors(*overrides, trials=TRIALS):
    """Each model's mean normalised squared error, and FRCF-MTR's relative reduction of it, in simulated trials.

    ``trials`` has the seed of each, and the share of signal that its traits have in common. The result has a row for
    each such share.
    """
    rows = []
    for seed, shared in trials:
        trial = simulate_trial(seed=seed, shared_signal=shared)
        result = hsinet.select(trial.table, trial.traits, "family", "block", overrides=overrides)
        nse = {name: np.nanmean(result.validation.normalised_errors(name)) for name in result.models}
        rows.append({"shared": shared, **nse})
        print(overrides, seed, {name: round(float(error), 4) for name, error in nse.items()}, file=sys.stderr)
    table = pd.DataFrame(rows).set_index("shared")
    means = table.groupby("shared").mean()
    cuts = means.drop(columns="frcf_mtr").rdiv(means.frcf_mtr, axis=0).rsub(1).add_prefix("cut from ")
    return means.join(cuts).assign(cut_by_trial=(1 - table.frcf_mtr / table.tt_pls).groupby("shared").mean())


def default():
    """The errors of the default FRCF-MTR and of PLS, with both values of ``blups``."""
    return pd.concat({blups: model_errors(PLS_ONLY, f"blups={blups}") for blups in ("refit", "fixed")})


def paper():
    """The errors under the slash pine paper's protocol, with a smaller forest to save time."""
    return model_errors("experiment=slash_pine", "comparators=[tt_pls]", SMALL_FOREST)


def views():
    """The errors with and without the pooled derivative and SNV learners in the library, on further seeds."""
    trials = [(seed, 0.85 * (seed % 2)) for seed in range(5000, 5020)]
    libraries = {"with": [], "without": ["library=[tt_pls,both_pls,derivative_pls,pooled_pls]"]}
    return pd.concat(
        {name: model_errors("comparators=[]", *library, trials=trials) for name, library in libraries.items()}
    )


def heritability():
    """How often each 95% interval holds the true h², with 26 families of 8 trees."""
    rng = np.random.default_rng(1000)
    tree = np.arange(26 * 8)
    trials = 500
    rows = {}
    for blocks, h2 in ((2, 0.2), (2, 0.4), (2, 0.6), (1, 0.4)):
        design = Design(tree // 8, tree % blocks, 26, blocks)
        parts = ((design.family, h2 / 4), (2 * design.family + tree % 2, 0.01), (tree, 0.99 - h2 / 4))
        y = sum(rng.normal(0, share**0.5, (unit.max() + 1, trials))[unit] for unit, share in parts)
        cells = design.cells(y)
        fit = fit_reml(cells)
        bounds = {
            "profile": profile_interval(cells, fit)[0],
            "within_families": bootstrap_within_families(design, y),
        }
        rows[blocks, h2] = {
            name: np.mean((low <= h2 / 4) & (h2 / 4 <= high)) for name, (low, high) in bounds.items()
        }
        rows[blocks, h2]["family variance of zero"] = np.mean(fit.variances[:, 0] == 0)
    return pd.DataFrame(rows).T


def public(tables):
    """Each model's held-out RMSE of the family values, in the bundleflower and the slash pine trial."""
    bundleflower = Path(tables) / "bundleflower_nir/data.csv.gz"
    july = pd.read_csv(Path(tables) / "slash_pine_uav/data.csv.gz").query("month == 7")
    results = (
        hsinet.select(bundleflower, ["protein", "adf", "ndf"], "accession", "block", id="plot"),
        hsinet.select(july, ["height", "crown_area"], "family", "block"),
    )
    rows = {}
    for result in results:
        print(result, file=sys.stderr)
        own_h2 = result.lab.factor * result.lab.separate.share
        for trait, h2 in zip(result.components.target, own_h2, strict=True):
            scores = {name: each[trait] for name, each in result.metrics["models"].items()}
            rows[trait] = {
                "h2": h2,
                "r2": scores["frcf_mtr"]["r2"],
                **{k: v["rmse"] for k, v in scores.items()},
            }
    return pd.DataFrame(rows).T


def rank_loss(tables):
    """Spearman's correlation of held-out group means, under ridge (the squared pair loss) and the logistic loss."""
    trials = [simulate_trial(seed=seed) for seed, _ in TRIALS[:10]]
    july = pd.read_csv(Path(tables) / "slash_pine_uav/data.csv.gz").query("month == 7")
    jobs = [("simulated", trial.table, trial.traits, "family") for trial in trials]
    jobs += [
        (
            "bundleflower",
            Path(tables) / "bundleflower_nir/data.csv.gz",
            ["protein", "adf", "ndf"],
            "accession",
        ),
        ("slash pine", july, ["height", "crown_area"], "family"),
        ("wheat", Path(tables) / "wheat_cimmyt_htp/data.csv.gz", ["yield_e1"], "trial"),
    ]
    rows = []
    for name, table, targets, group in jobs:
        for loss in ("squared", "logistic"):
            overrides = ["model=rank_head", f"model.loss={loss}", "split.repeats=2"]
            held = hsinet.train(table, targets, group=group, overrides=overrides).predictions
            unit = "row" if name == "wheat" else "group"  # each row there is a line's mean
            means = held.groupby(["target", unit])[["observed", "predicted"]].mean()
            spearman = means.groupby("target").corr("spearman").xs("observed", level=1).predicted.mean()
            rows.append({"data": name, "loss": loss, "spearman": spearman})
    return pd.DataFrame(rows).pivot_table("spearman", "data", "loss")


STUDIES = {each.__name__: each for each in (default, paper, views, heritability, public, rank_loss)}

if __name__ == "__main__":
    print(STUDIES[sys.argv[1]](*sys.argv[2:]).round(4).to_string())
