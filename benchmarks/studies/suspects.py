"""How often ``train`` names sound and faulty samples, and how often ``validate`` raises an alarm.

python -m benchmarks.studies.suspects [TABLES OF EACH KIND]
"""

import sys

import numpy as np
import pandas as pd

import hsinet
from hsinet.simulation.trial import simulate_trial

PLS = ["model=pls", "outliers=keep"]


def trial(rows: int, seed: int) -> pd.DataFrame:
    table = simulate_trial(families=rows // 4, trees=4, bands=60, tissues=(), seed=seed).table
    score = (table["lignin"] - table["lignin"].mean()) / table["lignin"].std()
    grade = np.where(score > 0, "high", "low")
    return table.assign(id=f"{seed}-" + table["id"], skewed=np.exp(0.5 * score), grade=grade)


def named(rows: int, seed: int) -> dict[str, float]:
    table = trial(rows, seed)
    run = hsinet.train(table, ["lignin", "skewed", "grade"], group="family", overrides=PLS)
    kinds = run.outliers["target"].mask(run.outliers["suspect"] == "scan", "scan")
    shares = {f"sound {kind}": (kinds == kind).sum() / rows for kind in ("lignin", "skewed", "grade", "scan")}
    table.loc[0, "lignin"] += 6 * run.metrics["models"]["pls"]["lignin"]["rmse"]
    table.loc[5, table.filter(regex=r"^\d").columns[20:30]] *= 1.1
    found = hsinet.train(table, "lignin", group="family", overrides=PLS).outliers.set_index("row")["suspect"]
    return shares | {"value 6 RMSE off": found.get(0) == "lab value", "scan 10% off": found.get(5) == "scan"}


def alarms(seed: int) -> dict[str, bool]:
    """A calibration on 120 trees, checked on 40 of other families, in the same season."""
    table = trial(160, seed)
    run, new = hsinet.train(table[:120], "lignin", group="family", overrides=PLS), table[120:]
    error = run.metrics["models"]["pls"]["lignin"]["rmse"]
    noise = np.random.default_rng([seed, 1]).normal(0, 3**0.5 * error, len(new))
    return {
        name: hsinet.validate(run, new.assign(lignin=new["lignin"] + fault), overrides=PLS[1:])
        .checks[0]
        .holds
        is False
        for name, fault in {"no fault": 0, "bias of 1 RMSE": error, "twice the scatter": noise}.items()
    }


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 50)
    shares = {rows: pd.DataFrame([named(rows, seed) for seed in seeds]).mean() for rows in (40, 120, 600)}
    print("Named (%), by rows:", (100 * pd.DataFrame(shares)).round(2), sep="\n")
    print("No longer holds (%):", 100 * pd.DataFrame(map(alarms, seeds)).mean(), sep="\n")
