"""How often clean traits are refused, and how often an error decides the list.

python -m benchmarks.studies.data_errors [TRIALS] [SEED]
"""

import sys

import numpy as np
import pandas as pd
from scipy import stats

import hsinet

LAYOUTS = ((15, 4), (24, 6), (60, 10))  # families, and trees in each


class Trial:
    """Half-sib families, with a standard normal ``z`` for each tree of which a quarter is the family's."""

    def __init__(self, rng, families, trees):
        self.rng = rng
        self.family = np.repeat(np.arange(families), trees)
        self.size = families * trees
        self.effect = self.by_family(rng.normal(size=families))
        self.z = 0.5 * self.effect + 0.75**0.5 * rng.normal(size=self.size)

    def by_family(self, values):
        return values[self.family]

    def lognormal(self, median, sigma):
        return median * np.exp(sigma * self.z)

    def shaped(self, distribution):
        return distribution.ppf(stats.norm.cdf(self.z))

    def at_random(self, share):
        return self.rng.random(self.size) < share

    def carriers(self, share):
        return self.by_family(self.rng.random(self.family[-1] + 1) < share)

    def student(self, freedom):
        return self.rng.standard_t(freedom, self.size)

    def table(self, values):
        return pd.DataFrame({"family": [f"F{number}" for number in self.family], "y": np.round(values, 2)})


CLEAN = {
    "ordinary": {
        "normal, CV 8%": lambda t: 25 + 2 * t.z,
        "normal, CV 30%": lambda t: (20 + 6 * t.z).clip(0.1),
        "both signs": lambda t: t.z,
        "negative": lambda t: -28 + 1.2 * t.z,
        "lognormal, CV 30%": lambda t: t.lognormal(20, 0.3),
        "percent near 100": lambda t: 100 * t.shaped(stats.beta(8, 1)),
        "percent at both ends": lambda t: 100 * t.shaped(stats.beta(0.4, 0.4)),
        "counts near 20": lambda t: t.rng.poisson(t.lognormal(20, 0.3)),
        "score from 0 to 5": lambda t: (3 + 1.3 * t.z).round().clip(0, 5),
        "score from 1 to 9, mostly 1": lambda t: t.lognormal(1.2, 0.6).round().clip(1, 9),
    },
    "true zeros": {
        "normal, cut off at zero": lambda t: (20 + 8 * t.z).clip(0),
        "half at zero": lambda t: np.where(t.z < 0, 0, 20 + 8 * t.z),
        "under the detection limit as 0": lambda t: np.where(t.z < -1.4, 0, t.lognormal(1.5, 0.45)),
        "under it as half of the limit": lambda t: np.where(t.z < -1.4, 0.4, t.lognormal(1.5, 0.45)),
        "7% without heartwood": lambda t: np.where(t.z < -1.5, 0, 30 + 10 * t.z),
        "2% without heartwood": lambda t: np.where(t.z < -2, 0, 30 + 10 * t.z),
        "90% at zero": lambda t: np.where(t.z < 1.28, 0, t.lognormal(1, 1)),
        "30% at random": lambda t: t.lognormal(7, 0.5) * ~t.at_random(0.3),
        "5% failed plots": lambda t: (5 + 1.3 * t.z).clip(0.1) * ~t.at_random(0.05),
        "whole families at zero": lambda t: np.where(t.carriers(0.15), 0, 20 + 2 * t.z),
        "zeros that segregate": lambda t: np.where(t.carriers(0.3) & t.at_random(0.5), 0, 20 + 2 * t.z),
        "rare counts": lambda t: t.rng.poisson(t.lognormal(0.3, 0.8)),
        "percent in steps of 5": lambda t: 5 * t.lognormal(1.5, 1).clip(0, 20).round(),
    },
    "rare modes": {
        "10% at 130 times": lambda t: np.where(t.z > 1.28, 45 + 3 * t.z, t.lognormal(0.4, 0.5)),
        "10% at 11 times": lambda t: np.where(t.z > 1.28, t.lognormal(6, 0.3), t.lognormal(0.9, 0.25)),
        "7% at 8 times": lambda t: np.where(t.z > 1.5, 90 + 10 * t.z, 14 + 3 * t.z),
        "7% at a fifteenth": lambda t: np.where(t.z < -1.5, t.lognormal(3, 0.3), 28 + 2 * t.z),
        "whole families at 10 times": lambda t: t.lognormal(2, 0.25) * np.where(t.carriers(0.1), 10, 1),
        "whole families at 5 times": lambda t: t.lognormal(2, 0.2) * np.where(t.carriers(0.07), 5, 1),
        "whole families at a tenth": lambda t: np.where(t.carriers(0.1), t.lognormal(2.5, 0.3), 25 + 2 * t.z),
        "100 times, segregating": lambda t: (
            t.lognormal(0.4, 0.3) * np.where(t.carriers(0.15) & t.at_random(0.5), 100, 1)
        ),
        "15% at 4 times, at random": lambda t: np.where(t.at_random(0.15), 40, 10) + t.z,
    },
    "heavy tails": {
        "lognormal, σ 0.6": lambda t: t.lognormal(5, 0.6),
        "lognormal, σ 1": lambda t: t.lognormal(5, 1),
        "lognormal, σ 2": lambda t: t.lognormal(50, 2),
        "exponential": lambda t: t.shaped(stats.expon(scale=5)),
        "gamma, shape 0.5": lambda t: t.shaped(stats.gamma(0.5, scale=10)),
        "Pareto, index 1": lambda t: t.shaped(stats.pareto(1)),
        "Pareto, index 2": lambda t: t.shaped(stats.pareto(2)),
        "Laplace": lambda t: t.shaped(stats.laplace(30, 3)),
        "25 + 2 t, 3 degrees of freedom": lambda t: 25 + t.effect + 2 * t.student(3),
        "t of both signs, 2 degrees of freedom": lambda t: t.effect + t.student(2),
        "exp(t), 4 degrees of freedom": lambda t: 10 * np.exp(0.15 * t.effect + 0.25 * t.student(4)),
        "100 less a lognormal": lambda t: 100 - t.lognormal(3, 0.8),
        "overdispersed counts": lambda t: t.rng.poisson(t.lognormal(3, 1.2)),
    },
}
VARYING_BY_30 = {name: CLEAN["ordinary"][name] for name in ("normal, CV 30%", "lognormal, CV 30%")}


def is_refused(table):
    """Whether ``blup`` stops for the values. A trait whose variances cannot be estimated does not count."""
    try:
        hsinet.blup(table, "y", "family")
    except hsinet.InputError as error:
        return "outliers=" in str(error)
    return False


def error_decides(table, rng):
    """Whether one value, ten times too large, gets the worst family kept; and any family that was not kept."""
    ranking = hsinet.select(table, "y", "family", overrides=["outliers=keep"]).ranking
    outcomes = []
    for family in (ranking["group"].iloc[-1], rng.choice(ranking["group"][~ranking["selected"]])):
        row = rng.choice(np.flatnonzero(table["family"] == family))
        wrong = table.assign(y=table["y"] * np.where(table.index == row, 10, 1))
        try:
            outcomes.append(
                hsinet.select(wrong, "y", "family").ranking.set_index("group")["selected"][family]
            )
        except hsinet.InputError:
            outcomes.append(False)
    return outcomes


def main(trials=100, seed=1):
    rng = np.random.default_rng(seed)
    columns = [f"{families} × {trees}" for families, trees in LAYOUTS]

    def tables(draw, layout, count):
        for _ in range(count):
            trial = Trial(rng, *layout)
            yield trial.table(1.0 * draw(trial))

    refused = {
        (kind, name): [
            np.mean([is_refused(table) for table in tables(draw, layout, trials)]) for layout in LAYOUTS
        ]
        for kind, traits in CLEAN.items()
        for name, draw in traits.items()
    }
    refused = 100 * pd.DataFrame(refused, index=columns).T
    print("Clean tables refused, in percent", refused.round(1).to_string(), sep="\n")
    print(refused.groupby(level=0).mean().round(1), "all", refused.mean().round(2).tolist(), sep="\n")
    print("Tenfold errors that get their family kept, in percent: the worst family, and any other")
    for name, draw in VARYING_BY_30.items():
        for column, layout in zip(columns, LAYOUTS, strict=True):
            outcomes = [error_decides(table, rng) for table in tables(draw, layout, 5 * trials)]
            print(name, column, (100 * np.mean(outcomes, 0)).round(1).tolist(), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
