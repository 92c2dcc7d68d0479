"""Spectra in each layout, scored on true genetic values: ``python -m benchmarks.studies.layouts [FIRST] [TRIALS]``.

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

LINES = 120
SITES = 3
CONSTITUENTS = 12
WAVELENGTHS = np.arange(1000, 1600, 10)
BANDS = [str(wavelength) for wavelength in WAVELENGTHS]
LAYOUTS = ("each plot", "copied", "copied from a plot", "on one row", "one row a line")
HERITABILITIES = (0.2, 0.4, 0.6)  # of one plot
UNTESTED_SHARES = (0.25, 0.5)
ENVIRONMENT_SHARES = (0.1, 0.35, 0.6)  # of the variance of a spectrum's constituents


@dataclass(frozen=True)
class Scenario:
    """The conditions of one simulated trial."""

    heritability: float  # of one plot
    untested: float  # the share of the lines that have no lab values
    environment: float  # the share of the constituents' variance that is due to the plot

    @classmethod
    def from_seed(cls, seed):
        """The scenario that belongs to a seed. Any 18 consecutive seeds give every combination once."""
        return cls(HERITABILITIES[seed % 3], UNTESTED_SHARES[seed % 2], ENVIRONMENT_SHARES[seed // 6 % 3])


def simulate(seed, layout):
    """Simulate a trial with its spectra in this ``layout``. Return its table, and the lines' true values.

    Constituents vary between lines and between plots, and make the spectrum. They explain 70% of the trait's genetic
    variance. The more of them is environment, the more they also explain of the trait's variance between plots.
    """
    scenario = Scenario.from_seed(seed)
    rng = np.random.default_rng(seed)
    effects = rng.normal(size=CONSTITUENTS) * 0.85 ** np.arange(CONSTITUENTS)
    effects /= np.linalg.norm(effects)
    of_line = rng.normal(size=(LINES, CONSTITUENTS))
    of_plot = rng.normal(size=(SITES + 1, LINES, CONSTITUENTS))  # the last is a sample from outside the trial
    of_site = rng.normal(size=(SITES + 1, 1, CONSTITUENTS))

    genetic = 0.7**0.5 * of_line @ effects + 0.3**0.5 * rng.normal(size=LINES)
    environment_share = scenario.environment
    residual = environment_share**0.5 * of_plot @ effects + (1 - environment_share) ** 0.5 * rng.normal(
        size=(SITES + 1, LINES)
    )
    site_means = 20 + rng.normal(0, 2, (SITES, 1))
    y = site_means + genetic + (1 / scenario.heritability - 1) ** 0.5 * residual[:SITES]
    y[:, round(LINES * (1 - scenario.untested)) :] = np.nan

    centres = rng.uniform(WAVELENGTHS[0], WAVELENGTHS[-1], (CONSTITUENTS, 1))
    peaks = np.exp(-0.5 * ((WAVELENGTHS - centres) / rng.uniform(20, 80, (CONSTITUENTS, 1))) ** 2)
    amounts = (1 - environment_share) ** 0.5 * of_line + environment_share**0.5 * of_plot + of_site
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
    """Run ``select`` on one simulated trial, and score its values, intervals and gain against the true values."""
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
    """The mean scores for each value of the columns ``by``, with the expected gain over the realised one."""
    means = scores.groupby(by, sort=False).mean(numeric_only=True)
    means["expected / realised"] = means.pop("expected") / means.pop("realised")
    return means.drop(columns=list(Scenario.__annotations__), errors="ignore")


def study(first=7000, trials=36, overrides=("comparators=[]",), layouts=LAYOUTS):
    """The scores of each trial in each layout. Comparators are left out, since they do not affect the ranking."""
    seeds = range(int(first), int(first) + int(trials))
    return pd.DataFrame(
        {"layout": layout, **vars(Scenario.from_seed(seed)), **score(seed, layout, overrides)}
        for layout in layouts
        for seed in seeds
    )


if __name__ == "__main__":
    scores = study(*sys.argv[1:])
    print(summary(scores, "layout").round(3).to_string())
    for factor in Scenario.__annotations__:
        print(summary(scores.sort_values(factor, kind="stable"), ["layout", factor]).round(3).to_string())
