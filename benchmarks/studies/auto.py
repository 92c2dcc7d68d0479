"""auto and the baselines against tuned PLS on the open tables: python -m benchmarks.studies.auto TABLES [MODEL...]

TABLES is a folder with one folder per table, each holding ``data.csv.gz``; docs/accuracy.md names their sources.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import hsinet

REPEATS = 3
REGRESSIONS = {
    "bundleflower_nir": (["protein", "adf", "ndf"], "accession"),
    "cassava_ikeogu": (["dmc", "tcc"], None),
    "ely_crops_leaf": (["nitrogen", "lma", "water", "carbon"], "species"),
    "wheat_cimmyt_htp": (["yield_e1"], "trial"),
}


def held_out(folder: Path, target: list[str], group: str | None, model: str) -> pd.DataFrame:
    overrides = [f"model={model}", f"split.repeats={REPEATS}"]
    return hsinet.train(folder / "data.csv.gz", target, group=group, overrides=overrides).predictions


def rmse(tables: Path, model: str) -> pd.Series:
    rows = pd.concat(held_out(tables / name, *asked, model) for name, asked in REGRESSIONS.items())
    return ((rows["predicted"] - rows["observed"]) ** 2).groupby(rows["target"], sort=False).mean() ** 0.5


def classes(tables: Path, model: str) -> dict[str, float]:
    rows = held_out(tables / "lemon_myrtle_rust", ["status"], None, model)
    chances = rows.filter(regex="^p_")
    given = chances.to_numpy()[np.arange(len(rows)), chances.columns.get_indexer("p_" + rows["observed"])]
    errors = (rows["predicted"] != rows["observed"]).sum() / REPEATS
    return {
        "errors": errors,
        "expected": (1 - chances.max(axis=1)).sum() / REPEATS,
        "log loss": -np.log(given.clip(1e-15)).mean(),
    }


if __name__ == "__main__":
    tables = Path(sys.argv[1])
    models = sys.argv[2:] or ["auto", "kernel_ridge", "lda", "random_forest", "extra_trees"]
    reference = rmse(tables, "pls")
    ratios = pd.DataFrame({model: rmse(tables, model) / reference for model in models if model != "lda"})
    ratios.loc["geometric mean"] = np.exp(np.log(ratios).mean())
    print(ratios.assign(pls_rmse=reference).to_string(float_format="%.3f"), flush=True)
    print(pd.DataFrame({model: classes(tables, model) for model in ["pls", *models]}).T.round(3))
