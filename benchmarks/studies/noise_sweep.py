"""What 100-setting sweeps report for targets that are pure noise: python -m benchmarks.studies.noise_sweep"""

import numpy as np
import pandas as pd

import hsinet
from benchmarks.trials import trial

TARGETS = 20
SWEEP = ["model=mlp", "model.hidden=[8]", "model.patience=null", "trainer.max_epochs=15", "sweep.trials=100"]
SWEEP += [
    "experiment=plain",
    "preprocess=savgol1_pca",
    "model.lr=tag(log,interval(1e-4,0.1))",
    "model.dropout=interval(0,0.5)",
    "sweep.classes_by=accuracy",
]


def scores(seed: int) -> dict[str, float]:
    table, rng = trial(100, 40, seed), np.random.default_rng([seed, 1])
    table = table.assign(number=rng.normal(size=100), coin=rng.permutation(np.repeat(["heads", "tails"], 50)))
    number, coin = (hsinet.sweep(table, each, group="family", overrides=SWEEP) for each in ("number", "coin"))
    return {
        "nested R²": number.metrics["models"]["mlp"]["number"]["r2"],
        "nested accuracy": coin.metrics["models"]["mlp"]["coin"]["accuracy"],
        "best trial's accuracy": coin.trials["inner_accuracy"].max(),
    }


if __name__ == "__main__":
    print(pd.DataFrame(map(scores, range(TARGETS))).agg(["mean", "sem", "max"]).round(3))
