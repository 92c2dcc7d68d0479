"""How often a sweep calls a setting worse than the best, where it is not and where it is.

    python -m benchmarks.studies.sweep_ties [SWEEPS]

Four stretches of a simulated spectrum each see the trait through their own noise, and the sweep chooses one. Three
are truly as good as each other. The fourth has twice their noise.
"""

import sys

import numpy as np
import pandas as pd

import hsinet

NOISE = (1, 1, 1, 2)
BANDS = 10  # in each stretch
STRETCHES = [f"[[{1000 + 100 * place},{1099 + 100 * place}]]" for place in range(len(NOISE))]


def simulated_table(groups: int, seed: int) -> pd.DataFrame:
    """Five rows of each group, which share part of the trait and part of each band's noise."""
    rng = np.random.default_rng(seed)
    group = np.arange(groups).repeat(5)

    def related(columns: int) -> np.ndarray:
        return 0.6 * rng.normal(size=(groups, columns))[group] + 0.8 * rng.normal(size=(len(group), columns))

    signal = related(1)
    spectra = signal + 1.5 * np.repeat(NOISE, BANDS) * related(BANDS * len(NOISE))
    table = pd.DataFrame(spectra, columns=1000 + 10 * np.arange(spectra.shape[1]))
    return table.assign(family=group, y=signal[:, 0] + 0.2 * rng.normal(size=len(group)))


def called_worse(groups: int, seed: int) -> np.ndarray:
    """(stretches,) whether the sweep calls each worse than the best."""
    overrides = ["model=pls", "model.components=2", f"preprocess.keep={','.join(STRETCHES)}", "outliers=keep"]
    swept = hsinet.sweep(simulated_table(groups, seed), "y", group="family", overrides=overrides)
    return (swept.trials["vs_best"] == "worse").to_numpy()


if __name__ == "__main__":
    sweeps = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    for groups in (10, 30, 100):
        worse = np.array([called_worse(groups, 10_000 * groups + seed) for seed in range(sweeps)])
        print(
            f"{groups} groups: a tied setting is called worse in {worse[:, :3].mean():.1%} of {sweeps} sweeps, "
            f"and the noisier one in {worse[:, 3].mean():.0%}."
        )
