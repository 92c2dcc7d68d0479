"""The reports that compare: several models on the same folds, and the settings of a sweep."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hsinet.evaluation.comparison import LEVEL
from hsinet.report.page import DETAILED_TARGETS, Page, Section, cell, listed
from hsinet.report.plot import BLUE, GREY, ORANGE, Plot, drawing

_MOST_LEVELS = 8
_MOST_ROWS = 12


def leaderboard_page(
    best: Page,
    name: str,
    board: pd.DataFrame,
    answer: list[str],
    guesses: Mapping[str, float],
    groups: int,
    winners: Mapping[str, str],
) -> Page:
    """``best`` is the page of the best model, ``name``. ``winners`` holds each swept model's winning setting."""
    method = (
        f"Every model was validated on the same folds; its inputs are the treatment of the spectra that it used there. "
        f"Intervals and tests resample the {groups:,} held-out groups "
        "whole. Tests are paired, so two models can differ clearly although their intervals overlap. q is the p "
        f"value adjusted for all pairs of models, and a difference with q above {LEVEL} is within noise. Only a "
        "model that beats a guess can win against another. Fit time covers all folds, any search and the refit."
    )
    if "within" in board:
        method += (
            " Where a column such as the date explains a target, the order and the tests are those within it."
        )
    if 2 / 2 ** min(groups, 20) > LEVEL:
        method += " With so few groups, no difference can be told from noise."
    sections: list[Section] = []
    for target, rows in list(board.groupby("target", sort=False))[:DETAILED_TARGETS]:
        parts: list[pd.DataFrame | Plot] = [
            leaderboard_table(rows, with_q=True),
            _intervals(rows, guesses[str(target)]),
        ]
        parts += [] if sections else [_costs(rows)]
        sections.append(Section(f"Leaderboard for {target}", parts))
    swept = [
        f"{model} was tuned inside each fold. On all rows, {setting} won."
        for model, setting in winners.items()
    ]
    sections.append(Section("How the models were compared", [method, *swept]))
    sections += [Section(f"{name}: {section.heading}", section.parts) for section in best.sections]
    return Page(f"{board['model'].nunique()} models compared", answer, sections, best.notes)


def leaderboard_table(board: pd.DataFrame, with_q: bool = False) -> pd.DataFrame:
    """The leaderboard as people read it."""
    metrics = " or ".join(map(_metric, board["metric"].unique()))
    table = {"target": board["target"]} if board["target"].nunique() > 1 else {}
    table |= {"model": board["model"], metrics: board["score"]}
    table["95% interval"] = (board["lower"].map(cell) + " to " + board["upper"].map(cell)).mask(
        board["lower"].isna(), "undefined"
    )
    if "within" in board and board["within"].notna().any():
        names = board["within"].dropna().unique()
        header = f"R² within {names[0] if len(names) == 1 else 'batches'}"
        table[header] = board["r2_within"].map(cell).mask(board["within"].isna(), "")
    for column in board.filter(regex="^vs_"):
        if column not in ("vs_best", "vs_guess") and board[column].equals(board["vs_best"]):
            continue  # the reference is the best
        q = board[f"q_{column}"].map(_q) if with_q and column != "vs_guess" else ""
        table["against " + column.removeprefix("vs_")] = board[column] + q
    table |= {"inputs": board["inputs"], "fit seconds": board["seconds"].map("{:.1f}".format)}
    return pd.DataFrame(table | {"parameters": board["parameters"].map("{:,}".format)})


def verdicts(board: pd.DataFrame, guesses: Mapping[str, float], reference: str | None) -> list[str]:
    """A paragraph per target. ``guesses`` holds the score of a model that ignores the spectra."""
    paragraphs = []
    for target, rows in list(board.groupby("target", sort=False))[:DETAILED_TARGETS]:
        best, guess = rows.iloc[0], guesses[str(target)]
        score = f"{_metric(best['metric'])} {cell(best['score'])}, against {cell(guess)} for a guess"
        if pd.notna(best.get("within")):
            target = f"{target} within the same {best['within']}"
            score = f"R² {cell(best['r2_within'])} there; with the differences between batches, {score}"
        if best["vs_guess"] != "better":
            doubt = "no better than a guess" if best["vs_guess"] == "no better" else "within noise of a guess"
            paragraphs.append(
                f"For {target}, there is no winner: even the model with the least error, {best['model']}, is "
                f"{doubt} ({score})."
            )
            continue
        words = [f"For {target}, {best['model']} comes first: {score}."]
        if tied := list(rows["model"][rows["vs_best"] == "within noise"]):
            words.append(f"Its lead over {listed(tied)} is within noise.")
        if beaten := list(rows["model"][rows["vs_best"] == "worse"]):
            words.append(f"It is clearly ahead of {listed(beaten)}.")
        if f"vs_{reference}" in rows and len(rows) > 2 and best["model"] != reference:
            better = list(rows["model"][rows[f"vs_{reference}"] == "better"])
            words.append(f"Clearly better than {reference}: {listed(better) or 'none'}.")
        paragraphs.append(" ".join(words))
    return paragraphs


def _intervals(rows: pd.DataFrame, guess: float) -> Plot:
    plot = Plot(
        "Scores with 95% intervals. Orange models are clearly behind the best. The dashed line is a guess."
    )
    with drawing(plot, max(3.4, 0.25 * len(rows))) as axes:
        places, colours = np.arange(len(rows)), np.where(rows["vs_best"] == "worse", ORANGE, BLUE)
        axes.hlines(places, rows["lower"], rows["upper"], colors=list(colours))
        axes.scatter(rows["score"], places, c=colours)
        axes.axvline(guess, color=GREY, linewidth=1, linestyle="--")
        axes.set_yticks(places, [name[:24] for name in rows["model"]])
        axes.set(xlabel=_axis(rows), ylim=(len(rows) - 0.5, -0.5))
    return plot


def _costs(rows: pd.DataFrame) -> Plot:
    plot = Plot("What each model's fits cost, for all targets together.")
    with drawing(plot, max(3.4, 0.25 * len(rows))) as axes:
        bars = axes.barh(np.arange(len(rows)), rows["seconds"], 0.6, color=GREY)
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_yticks(np.arange(len(rows)), [name[:24] for name in rows["model"]])
        axes.margins(x=0.15)
        axes.set(xlabel="fit time (s)", ylim=(len(rows) - 0.5, -0.5))
    return plot


def _q(value: float) -> str:
    return "" if np.isnan(value) else " (q < 0.001)" if value < 0.001 else f" (q {value:.2g})"


def _axis(rows: pd.DataFrame) -> str:
    metric, target = rows.iloc[0][["metric", "target"]]
    return f"{_metric(metric)} of {target[:18]} ({'higher' if metric == 'accuracy' else 'lower'} is better)"


def _metric(name: str) -> str:
    return "RMSE" if name == "rmse" else name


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
    plot = Plot("How much of the trials' order each setting explains on its own.")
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
    plot = Plot(caption + (". Losses are those of the first round." if "first_round_loss" in trials else "."))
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
        axes.set(xlabel=key[-40:], ylabel=f"{loss}\n(lower is better)")
    return plot
