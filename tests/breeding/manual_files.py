"""The tables that docs/designs.md and docs/selection.md name."""

import numpy as np
import pandas as pd


def write_design_files(folder):
    rng = np.random.default_rng(0)
    trees = pd.MultiIndex.from_product(
        [["N", "S"], [1, 2, 3], range(1, 13)], names=["site", "block", "family"]
    )
    trees = trees.to_frame(False).assign(id=range(101, 173), sire=rng.integers(21, 25, 72))
    trees["height"] = 10 + rng.normal(size=13)[trees.family] + rng.normal(size=72)
    trees.assign(origin=trees.family % 3).to_csv(folder / "sites.csv", index=False)
    trees[["id", "family", "sire"]].rename(columns={"family": "dam"}).to_csv(
        folder / "pedigree.csv", index=False
    )
    firs = pd.concat([trees, trees.assign(id=trees.id + 100, family=trees.family + 40)])
    firs = firs.assign(origin=firs.family % 3, circumference_2013=firs.pop("height") + rng.normal(size=144))
    firs.to_csv(folder / "douglas.csv", index=False)
    north = trees[:36]
    lattice = {
        "rep": north.block,
        "block": rng.integers(3, size=36),
        "line": north.family,
        "height": north.height,
    }
    pd.DataFrame(lattice).to_csv(folder / "lattice.csv", index=False)
    months = pd.concat(
        north.assign(month=month, height=north.height + rng.normal(size=36)) for month in (5, 6)
    )
    months.rename(columns={"id": "tree"}).to_csv(folder / "monthly.csv", index=False)
    north[["id", "height"]].to_csv(folder / "lines.csv", index=False)
    pd.DataFrame(rng.integers(3, size=(36, 20)), north.id).add_prefix("snp").to_csv(folder / "markers.csv")
