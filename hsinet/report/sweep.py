"""The report of ``sweep``: which settings are best, and which mattered."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from hsinet.report.page import Page, Section
from hsinet.report.plot import BLUE, GREY, ORANGE, Plot, drawing

_MOST_LEVELS = 8
_MOST_ROWS = 12


def sweep_verdict(trials: pd.DataFrame, winner: str, folds: int, beats_guess: bool) -> str:
    failed, won = np.count_nonzero(trials["status"] == "failed"), trials["folds_won"][trials["best"]].sum()
    outcome = (
        f"the best is {winner}"
        if beats_guess
        else f"there is no winner: the search does not clearly beat a guess. The least loss was that of {winner}"
    )
    scored = (
        f"The scores are nested: each of the {folds:,} folds was predicted by the setting that won without it, "
        f"and in {won:,} of them that was the same one."
        if folds > 1
        else "The scores are those of the held-out rows, which had no say in the choice."
    )
    return (
        f"Of {len(trials):,} settings, {outcome}. It is the one that was refitted on all rows. "
        + (f"{failed:,} failed. " if failed else "")
        + scored
    )


def importance(trials: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """The share of the variance in the trials' ranks that each setting explains alone, less what chance would.

    Ranks keep one terrible trial from deciding it, and let a failed one count as the worst.
    """
    ranks = _comparable(trials).rank(na_option="bottom")
    shares = {}
    for key in keys:
        levels = _levels(trials[key])
        ranked = ranks[levels.index]
        free = len(ranked) - levels.nunique()
        within = ((ranked - ranked.groupby(levels).transform("mean")) ** 2).sum()
        shares[key] = max(0, 1 - within / free / ranked.var()) if free > 0 and ranked.var() > 0 else np.nan
    return pd.Series(shares, dtype=float).sort_values(ascending=False)


def sweep_page(page: Page, trials: pd.DataFrame, choices: pd.DataFrame, loss: str) -> Page:
    """Put the search into the ``page`` of its nested predictions. ``loss`` names what the trials were ranked by."""
    keys = list(trials.columns[1 : trials.columns.get_loc("status")])
    shares = importance(trials, keys)
    plots = [_importance_plot(shares.dropna())] if shares.count() > 1 else []
    plots += [_effect_plot(trials, key, loss) for key in shares.index[:12]]
    best = trials.sort_values("rank").head(_MOST_ROWS)
    shown = ["rank", *keys, *best.filter(like="inner_").columns[:6], "folds_won", "status"]
    caution = (
        "These scores come from the folds that chose the setting, so the best of them flatter, and each fit saw "
        "fewer rows. Quote the nested scores above. trials.csv lists every trial."
    )
    votes = choices.drop(columns=["repeat", "fold"]).map(_word).value_counts()
    sections = [
        Section("What mattered", plots),
        Section("The best trials", [caution, _readable(best[shown], keys)]),
        Section("What the folds chose", [votes.head(_MOST_ROWS).rename("folds").reset_index()]),
    ]
    return Page(page.title, page.answer, [page.sections[0], *sections, *page.sections[1:]], page.notes)


def _readable(table: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    names = {"folds_won": "folds won"} | {
        name: name.replace("inner_rmse", "inner_RMSE").replace("_", " ", 2)
        for name in table.filter(regex="^inner_")
    }
    table = table.assign(**{key: table[key].map(_word) for key in keys})
    return table.astype(object).fillna("").rename(columns=names)


def _word(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:g}" if isinstance(value, float) else str(value)


def _comparable(trials: pd.DataFrame) -> pd.Series:
    """Each trial's loss after the same amount of training."""
    return trials["first_round_loss" if "first_round_loss" in trials else "loss"]


def _numbers(values: pd.Series) -> pd.Series | None:
    """The values as numbers, if there are too many of them to list."""
    numbers = pd.to_numeric(values, errors="coerce")
    return numbers if numbers.notna().all() and numbers.nunique() > _MOST_LEVELS else None


def _levels(values: pd.Series) -> pd.Series:
    numbers = _numbers(values := values.dropna())
    return values if numbers is None else pd.qcut(numbers, 4, labels=False, duplicates="drop")


def _importance_plot(shares: pd.Series) -> Plot:
    plot = Plot(
        "what mattered",
        "How much of the trials' order each setting explains on its own.",
        shares.rename_axis("setting").reset_index(name="share"),
    )
    with drawing(plot) as axes:
        bars = axes.barh([key[-26:] for key in shares.index], 100 * shares, 0.6, color=BLUE)
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set(xlabel="variance of the ranks explained (%)", xlim=(0, 100), ylim=(len(shares) - 0.5, -0.5))
    return plot


def _effect_plot(trials: pd.DataFrame, key: str, loss: str) -> Plot:
    trials = trials[trials[key].notna()]
    numbers, y = _numbers(trials[key]), _comparable(trials)
    off = ~(y <= max(2, 3 * y.min()))  # far worse than a guess, and would squash the rest
    caption = f"Each point is a trial, by its {key}. The winner is orange"
    caption += ", and a bar is a median" if numbers is None else ""
    caption += "; crosses failed or lie far above" if off.any() else ""
    caption += ". Losses are those of the first round." if "first_round_loss" in trials else "."
    plot = Plot(f"loss by {key}", caption, trials[["trial", key]].assign(loss=y))
    with drawing(plot) as axes:
        if numbers is None:
            known = pd.to_numeric(trials[key], errors="coerce").sort_values(kind="stable")
            names = list(trials[key][known.index].unique())
            places = trials[key].map(names.index)
            x = places + np.random.default_rng(0).uniform(-0.18, 0.18, len(places))
            medians = y.mask(off, np.inf).groupby(places).median().replace(np.inf, np.nan).dropna()
            axes.hlines(medians, medians.index - 0.3, medians.index + 0.3, color=GREY)
            ticks = range(0, len(names), math.ceil(len(names) / 16))
            labels = [_word(names[tick])[:20] for tick in ticks]
            tilt = 35 if sum(len(label) + 2 for label in labels) > 42 else 0
            axes.set_xticks(ticks, labels, rotation=tilt, ha="right" if tilt else "center")
        else:
            x = numbers
            if x.min() > 0 and x.max() > 8 * x.median():
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter("{x:g}")
                axes.minorticks_off()
        for rows, colour, size in ((~off & ~trials["best"], BLUE, 5), (~off & trials["best"], ORANGE, 8)):
            axes.plot(x[rows], y[rows], "o", color=colour, markersize=size, alpha=0.8, markeredgewidth=0)
        axes.plot(
            x[off], np.ones(off.sum()), "x", color=GREY, transform=axes.get_xaxis_transform(), clip_on=False
        )
        plot.name_points(x, y)
        axes.set(xlabel=key[-40:], ylabel=f"{loss}\n(lower is better)")
    return plot
