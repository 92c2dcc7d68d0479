"""How often clean traits are refused, and slips found: python -m benchmarks.studies.slips"""

import numpy as np
import pandas as pd

from hsinet.data.value_errors import value_slips

TABLES, SIZES = 500, (12, 30, 150, 1000)
rng = np.random.default_rng(1)
CLEAN = {
    "normal, 25 ± 2": lambda n: rng.normal(25, 2, n),
    "normal, 0 ± 1": lambda n: rng.normal(0, 1, n),
    "lognormal, σ 0.5 to 2": lambda n: rng.lognormal(0, rng.uniform(0.5, 2), n),
    "overdispersed counts": lambda n: rng.negative_binomial(0.5, 0.1, n),
    "scores from 0 to 5": lambda n: rng.integers(0, 6, n),
    "lognormal with 30% true zeros": lambda n: rng.lognormal(2, 0.5, n) * (rng.random(n) > 0.3),
    "normal, cut off at zero": lambda n: rng.normal(rng.uniform(0.5, 4), 1, n).clip(0).round(2),
    "counts with a mean of 5 to 40": lambda n: rng.negative_binomial(8, 8 / (8 + rng.uniform(5, 40)), n),
    "two modes, 10 and 40, even": lambda n: rng.normal(rng.choice([10, 40], n), 1),
    "two modes, 15% in the upper": lambda n: rng.normal(rng.choice([10, 40], n, p=[0.85, 0.15]), 1),
    "Pareto, index 2": lambda n: 1 + rng.pareto(2, n),
    "100 less a lognormal": lambda n: 100 - rng.lognormal(1, 1, n),
    "25 + 2 t, 3 degrees of freedom": lambda n: 25 + 2 * rng.standard_t(3, n),
}


def refused(draw, rows: int) -> float:
    return np.mean([value_slips(1.0 * draw(rows)).any() for _ in range(TABLES)])


def found(spread: float, factor: float, rows: int) -> float:
    """The share of lognormal traits in which one value, multiplied by ``factor``, is found."""
    traits = rng.lognormal(3, spread, (TABLES, rows))
    traits[:, 0] *= factor
    return np.mean([value_slips(trait)[0] for trait in traits])


if __name__ == "__main__":
    shares = {f"refused: {name}": [refused(draw, rows) for rows in SIZES] for name, draw in CLEAN.items()}
    for spread in (0.1, 0.3):
        for factor in (0, 0.1, 10):
            shares[f"found: × {factor}, CV {spread:.0%}"] = [found(spread, factor, rows) for rows in SIZES]
    print((100 * pd.DataFrame(shares, index=SIZES).T).round(1))
