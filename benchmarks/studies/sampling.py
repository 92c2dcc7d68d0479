"""Calibrations on 30 picked samples against random ones: python -m benchmarks.studies.sampling DATA [SPLITS]

DATA holds the open sets under ``tables`` and ``benchmarks``. Each split holds out 30% of the samples, and the default
model learns from 30 of the rest. With ``speed`` in place of DATA, it picks 200 of 100,000 simulated spectra.
"""

import resource
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import hsinet

PICKS, RANDOM_DRAWS, MOST_SAMPLES = 30, 4, 600
SETS = {  # the targets, and the rows
    "tables/bundleflower_nir": (["protein", "adf", "ndf"], "scan == 1"),
    "tables/cassava_ikeogu": (["dmc", "tcc"], None),
    "tables/ely_crops_leaf": (["nitrogen", "lma", "water"], None),
    "tables/wheat_cimmyt_htp": (["yield_e1"], None),
    "benchmarks/corn": (["oil", "protein"], "instrument == 'm5'"),
    "benchmarks/tablets_idrc2002": (["assay"], "instrument == 1"),
    "benchmarks/tecator": (["fat"], None),
}


def rmse(training: pd.DataFrame, test: pd.DataFrame, targets: list[str]) -> np.ndarray:
    settings = ["outliers=keep", "split.folds=2", "split.rotate=false"]
    predicted = hsinet.train(training, targets, group="none", overrides=settings).model.predict(test)
    return np.sqrt(np.mean((predicted[targets].to_numpy() - test[targets].to_numpy()) ** 2, 0))


def ratios(table: pd.DataFrame, targets: list[str], split: int) -> np.ndarray:
    """(targets,) the picks' error over the mean error of random choices."""
    table = table.sample(min(len(table), MOST_SAMPLES), random_state=split)
    pool, test = table[: len(table) * 7 // 10], table[len(table) * 7 // 10 :]
    picked = pool.iloc[hsinet.sample(pool.drop(columns=targets), PICKS).picks["row"]]
    chance = [rmse(pool.sample(PICKS, random_state=draw), test, targets) for draw in range(RANDOM_DRAWS)]
    return rmse(picked, test, targets) / np.mean(chance, 0)


def speed(rows: int = 100_000, bands: int = 256) -> None:
    rng = np.random.default_rng(0)
    spectra = rng.normal(size=(rows, 30)) @ (rng.normal(size=(30, bands)).cumsum(1) / 1000) + 0.5
    table, started = (
        pd.DataFrame(spectra, columns=1000 + 5 * np.arange(bands), copy=False),
        time.process_time(),
    )
    hsinet.sample(table, 200)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.process_time() - started:.1f} s of CPU, {gigabytes:.2f} GB at the peak")


def accuracy(data: Path, splits: int) -> None:
    found = {}
    for name, (targets, rows) in SETS.items():
        table = pd.read_csv(data / name / "data.csv.gz").dropna(subset=targets)
        table = (table.query(rows) if rows else table).drop_duplicates("id")
        logs = np.log([ratios(table, targets, split) for split in range(splits)])
        for target, column in zip(targets, logs.T, strict=True):
            found[name, target] = column.mean()
            print(
                f"{name} {target}: {np.exp(column.mean()):.3f}, better in {(column < 0).sum()} of {splits}",
                flush=True,
            )
    print(f"Geometric mean: {np.exp(np.mean(list(found.values()))):.3f}")


if __name__ == "__main__":
    if sys.argv[1] == "speed":
        speed()
    else:
        accuracy(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 12)
