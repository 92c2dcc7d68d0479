"""Spectra in four layouts, scored on true genetic values: ``python -m benchmarks.studies.layouts [FIRST] [TRIALS]``.

Each simulated trial has its own heritability, share of untested lines, and share of the spectrum that is the plot's
environment. The reference is ridge regression of the lines' means on their mean spectra. Seeds from 7000 up played no
part in choosing the method.
"""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hsinet

LINES, SITES, CONSTITUENTS = 120, 3, 12
WAVELENGTHS = np.arange(1000, 1600, 10)
BANDS = [str(wavelength) for wavelength in WAVELENGTHS]
LAYOUTS = ("each plot", "copied", "copied from a plot", "on one row", "one row a line")
HERITABILITIES = (0.2, 0.4, 0.6)  # of one plot
UNTESTED_SHARES = (0.25, 0.5)
ENVIRONMENT_SHARES = (0.1, 0.35, 0.6)  # of the variance of a spectrum's constituents


@dataclass(frozen=True)
class Scenario:
    heritability: float
    untested: float
    environment: float

    @classmethod
    def of(cls, seed):
        """Any 18 seeds in a row give every combination once."""
        return cls(HERITABILITIES[seed % 3], UNTESTED_SHARES[seed % 2], ENVIRONMENT_SHARES[seed // 6 % 3])


def simulate(seed, layout):
    """A trial's table, and the lines' true values on the trait's scale.

    Constituents vary between lines and between plots, and make the spectrum. They explain 70% of the trait's genetic
    variance. The more of them is environment, the more they also explain of the trait's variance between plots.
    """
    scenario = Scenario.of(seed)
    rng = np.random.default_rng(seed)
    effects = rng.normal(size=CONSTITUENTS) * 0.85 ** np.arange(CONSTITUENTS)
    effects /= np.linalg.norm(effects)
    of_line = rng.normal(size=(LINES, CONSTITUENTS))
    of_plot = rng.normal(size=(SITES + 1, LINES, CONSTITUENTS))  # the last is a sample from outside the trial
    of_site = rng.normal(size=(SITES + 1, 1, CONSTITUENTS))

    genetic = 0.7**0.5 * of_line @ effects + 0.3**0.5 * rng.normal(size=LINES)
    seen = scenario.environment
    residual = seen**0.5 * of_plot @ effects + (1 - seen) ** 0.5 * rng.normal(size=(SITES + 1, LINES))
    site_means = 20 + rng.normal(0, 2, (SITES, 1))
    y = site_means + genetic + (1 / scenario.heritability - 1) ** 0.5 * residual[:SITES]
    y[:, round(LINES * (1 - scenario.untested)) :] = np.nan

    centres = rng.uniform(WAVELENGTHS[0], WAVELENGTHS[-1], (CONSTITUENTS, 1))
    peaks = np.exp(-0.5 * ((WAVELENGTHS - centres) / rng.uniform(20, 80, (CONSTITUENTS, 1))) ** 2)
    amounts = (1 - seen) ** 0.5 * of_line + seen**0.5 * of_plot + of_site
    spectra = 0.5 + 0.02 * (amounts * 0.85 ** np.arange(CONSTITUENTS)) @ peaks
    spectra += rng.normal(0, 0.002, spectra.shape)

    names = [f"L{number}" for number in range(LINES)]
    truth = pd.Series(genetic + site_means.mean(), names)
    if layout == "one row a line":
        table = pd.DataFrame({"line": names, "y": y.mean(0)})
        return table.join(pd.DataFrame(spectra[0], columns=BANDS)), truth
    if layout == "copied":
        spectra[:SITES] = spectra[SITES]
    elif layout == "copied from a plot":
        spectra[:SITES] = spectra[0]
    elif layout == "on one row":
        spectra[1:] = np.nan
    sites = np.repeat([f"S{number}" for number in range(SITES)], LINES)
    table = pd.DataFrame({"line": names * SITES, "site": sites, "y": y.ravel()})
    return table.join(pd.DataFrame(np.vstack(spectra[:SITES]), columns=BANDS)), truth


def ridge_predictions(table):
    """The untested lines' values by ridge regression, whose strength is chosen by leaving one line out."""
    means = table.groupby("line")[["y", *BANDS]].mean()
    tested = means.y.notna()
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(0, 4, 17)))
    ridge.fit(means.loc[tested, BANDS], means.y[tested])
    return pd.Series(ridge.predict(means.loc[~tested, BANDS]), means.index[~tested])


def score(seed, layout, overrides=()):
    table, truth = simulate(seed, layout)
    site = "site" if "site" in table else None
    result = hsinet.select(table, "y", "line", site=site, overrides=["heritability.factor=1", *overrides])
    ranking = result.ranking.set_index("group")
    truth = truth[ranking.index]
    untested = ~ranking.assayed
    covered = (ranking.y_lower <= truth) & (truth <= ranking.y_upper)
    gain = result.gain.iloc[0]
    realised = truth[ranking.selected].mean() - truth.mean() if ranking.selected.any() else 0
    return {
        "untested covered": covered[untested].mean(),
        "tested covered": covered[~untested].mean(),
        "correlation": ranking.y[untested].corr(truth) if np.ptp(ranking.y[untested]) else 0,
        "ridge": ridge_predictions(table).corr(truth),
        "expected": gain.gain,
        "realised": realised,
        "gain covered": gain.gain_lower <= realised <= gain.gain_upper,
        "credited": result.metrics["spectra_help"],
    }


def summary(scores, by):
    means = scores.groupby(by, sort=False).mean(numeric_only=True)
    means["expected / realised"] = means.pop("expected") / means.pop("realised")
    return means.drop(columns=list(Scenario.__annotations__), errors="ignore")


def study(first=7000, trials=36, overrides=("comparators=[]",), layouts=LAYOUTS):
    """A row for each trial and layout. The comparators have no part in the ranking."""
    seeds = range(int(first), int(first) + int(trials))
    return pd.DataFrame(
        {"layout": layout, **vars(Scenario.of(seed)), **score(seed, layout, overrides)}
        for layout in layouts
        for seed in seeds
    )


if __name__ == "__main__":
    found = study(*sys.argv[1:])
    print(summary(found, "layout").round(3).to_string())
    for factor in Scenario.__annotations__:
        print(summary(found.sort_values(factor, kind="stable"), ["layout", factor]).round(3).to_string())
