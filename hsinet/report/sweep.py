"""The report of ``sweep``: which settings are best, and which mattered."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hsinet.report.grades import Skill, joint_mark
from hsinet.report.page import Mark, Page, PageTable, Part, Section, Verdict, listed
from hsinet.report.plot import BLUE, GREY, ORANGE, Plot, drawing, legend_above, shortened, shortened_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LEVELS = 8
_MOST_PLOTS = 12
_MOST_SCORES = 6
_LARGE_GAP = 0.2  # a setting whose loss is greater by this share is not advised, even if that may be chance


def sweep_verdict(trials: pd.DataFrame, winner: str, folds: int, skills: Sequence[Skill]) -> Verdict:
    """Which settings to use. ``winner`` is the refitted one's overrides, and ``skills`` are the nested scores'."""
    count = f"{len(trials):,} settings"
    tied = trials[trials["vs_best"] == "within noise"].sort_values("rank")
    beaten = np.count_nonzero(trials["vs_best"] == "worse")
    least_loss = trials.loc[trials["best"], "loss"].iloc[0]
    refitted = f"The least loss was that of {winner}, which was refitted on all rows."
    if all(skill.vs_guess != "better" for skill in skills):
        decision = f"Of {count}, there is no winner: the search does not clearly beat a guess."
        words = [f"{len(tied) + 1:,} are within noise of each other." if len(tied) else "", refitted]
    elif far_behind := np.count_nonzero(tied["loss"] > (1 + _LARGE_GAP) * least_loss):
        decision = f"Of {count}, use {winner}: it has the least loss, but the data are too few to be sure."
        words = [
            f"Within noise of it: {len(tied):,}, of which {far_behind:,} had a loss over {_LARGE_GAP:.0%} greater.",
            f"Clearly worse: {beaten:,}." if beaten else "",
            "The best was refitted on all rows.",
        ]
    elif len(tied) == len(trials) - 1:
        decision = f"It does not matter which of these {count} you use: all are within noise of the best."
        words = [refitted]
    elif len(tied):
        others = listed([_overrides(values) for values in tied[_keys(trials)].to_dict("records")], most=4)
        rest = "the one" if len(tied) == 1 else f"any of the {len(tied):,}"
        decision = f"Of {count}, use {winner}, or {rest} within noise of it."
        words = [f"{'That is' if len(tied) == 1 else 'Those are'} {others}."]
        words.append(f"{beaten:,} {'is' if beaten == 1 else 'are'} clearly worse." if beaten else "")
        words.append("The best was refitted on all rows.")
    else:
        decision = (
            f"Of {count}, use {winner}: it {'is clearly the best' if beaten else 'has the least loss'}."
        )
        words = ["It was refitted on all rows."]
    mark = joint_mark([skill.mark for skill in skills])
    if mark is not Mark.YES and any(skill.vs_guess == "better" for skill in skills):
        limit = f"is {skills[0].use}" if len(skills) == 1 else "is weak for some targets"
        decision = f"{decision.removesuffix('.')}; but the best one {limit}."
    for status, fate in (("failed", "Failed"), ("dropped", "Dropped early, and not compared")):
        if ended := np.count_nonzero(trials["status"] == status):
            words.append(f"{fate}: {ended:,}.")
    return Verdict(mark, decision, *words, _how_scored(trials, folds))


def _how_scored(trials: pd.DataFrame, folds: int) -> str:
    if folds == 1:
        return "The scores are those of the held-out rows, which had no say in the choice."
    return (
        f"The scores are nested: each of the {folds:,} folds was predicted by the setting that won without it, "
        f"and in {trials['folds_won'][trials['best']].sum():,} of them that was the refitted one."
    )


def _keys(trials: pd.DataFrame) -> list[str]:
    """The swept settings."""
    return list(trials.columns[1 : trials.columns.get_loc("status")])


def _overrides(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={_word(value)}" for key, value in values.items() if pd.notna(value))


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
    keys = _keys(trials)
    shares = importance(trials, keys)
    mattered: list[Part] = [_effect_plot(trials, key, loss) for key in shares.index[:_MOST_PLOTS]]
    if (trials["best"] | (trials["vs_best"] == "within noise")).all():
        mattered.insert(0, "No setting made a clear difference.")
    elif shares.count() > 1 and shares.max() > 0:
        mattered.insert(0, _importance_plot(shares.dropna()))
    caution = (
        f"The settings are ranked by their loss: {loss}. "
        "These scores come from the folds that chose the setting, so the best of them flatter, and each fit saw "
        "fewer rows. Quote the nested scores above. A setting is worse than the best if a paired test over whole "
        "groups says so, allowing for the number of settings, and its loss is over 1% greater. A small difference in "
        "most groups is thus clearer than a large one in a few, and with few groups hardly any is clear."
    )
    votes = choices.drop(columns=["repeat", "fold"]).map(_word).value_counts()
    sections = [
        Section("The settings", [caution, _trials_table(trials, keys)]),
        Section("What mattered", mattered),
        Section("What the folds chose", [votes.rename("folds").reset_index()]),
    ]
    return Page(page.title, page.answer, [page.sections[0], *sections, *page.sections[1:]], page.notes)


def _trials_table(trials: pd.DataFrame, keys: Sequence[str]) -> PageTable:
    """Every trial, the best first. Those within noise of it stand out."""
    ranked = trials.sort_values("rank")
    scores = {
        name: name.replace("inner_rmse", "inner_RMSE").replace("_", " ", 2)
        for name in ranked.filter(regex="^inner_").columns[:_MOST_SCORES]
    }
    ranked = ranked.assign(vs_best=_standing(ranked), **{key: ranked[key].map(_word) for key in keys})
    table = ranked[["rank", *keys, "vs_best", "loss", *scores, "folds_won"]].astype(object).fillna("")
    table = table.rename(columns=scores | {"vs_best": "against best", "folds_won": "folds won"})
    good = ranked["vs_best"].isin(["best", "within noise"])
    return PageTable(table, "trials", filters=["against best"], highlighted=good, download=trials)


def _standing(trials: pd.DataFrame) -> pd.Series:
    """``best``, ``within noise`` or ``worse``; or the status of a trial that was not compared."""
    return trials["vs_best"].mask(trials["vs_best"] == "", trials["status"]).mask(trials["best"], "best")


def _word(value: Any) -> str:
    """A setting's value, with all the digits that tell it from another."""
    return "" if pd.isna(value) else f"{value:.12g}" if isinstance(value, float) else str(value)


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
    data = pd.DataFrame({"setting": shares.index, "explained (%)": 100 * shares.to_numpy()})
    plot = Plot("what mattered", "How much of the trials' order each setting explains on its own.", data)
    places = np.arange(len(shares))
    plot.name_points(100 * shares, places)
    with drawing(plot) as axes:
        axes.bar_label(axes.barh(places, 100 * shares, 0.6, color=BLUE), fmt="%.0f", padding=3)
        axes.set_yticks(places, [shortened(key, 22) for key in shares.index])
        axes.set(xlabel="variance of ranks explained (%)", xlim=(0, 108), ylim=(len(shares) - 0.5, -0.5))
    return plot


def _effect_plot(trials: pd.DataFrame, key: str, loss: str) -> Plot:
    """Each trial's loss by the value of one setting."""
    others = [other for other in _keys(trials) if other != key]
    trials = trials[trials[key].notna()]
    numbers, y, standing = _numbers(trials[key]), _comparable(trials), _standing(trials)
    off = ~(y <= max(2, 3 * y.min()))  # far worse than a guess, and would squash the rest
    caption = f"Each point is a trial, by its {key}"
    caption += ". A bar is a median" if numbers is None else ""
    caption += ". Crosses failed or lie far above" if off.any() else ""
    caption += ". Losses are those of the first round." if "first_round_loss" in trials else "."
    data = trials[[key, *others]].map(_word).assign(loss=y, **{"against best": standing})
    plot = Plot(f"loss by {key}", caption, data)
    with drawing(plot) as axes:
        if numbers is None:
            x = _draw_levels(axes, trials[key], y.mask(off, np.inf))
        else:
            x = numbers
            if x.min() > 0 and x.max() > 8 * x.median():
                axes.set_xscale("log")
        kinds = standing.where(standing.isin(["best", "within noise"]), "others")
        for kind, colour, size in (("others", GREY, 5), ("within noise", BLUE, 5), ("best", ORANGE, 8)):
            if (rows := ~off & (kinds == kind)).any():
                style: dict[str, Any] = {"markersize": size, "alpha": 0.8, "markeredgewidth": 0}
                axes.plot(x[rows], y[rows], "o", color=colour, label=kind, **style)
        at_top: dict[str, Any] = {
            "transform": axes.get_xaxis_transform(),
            "clip_on": False,
            "in_layout": False,
        }
        axes.plot(x[off], np.ones(off.sum()), "x", color=GREY, **at_top)
        if not off.all():
            low, high = axes.get_ylim()
            least = 0.03 * y.min()  # so that a difference in the seventh digit looks like none
            axes.set_ylim(min(low, y.min() - least), max(high, y.min() + least))
            legend_above(axes, columns=3)
        plot.name_points(x, y.mask(off, axes.get_ylim()[1]))
        axes.set(xlabel=shortened(key, 36), ylabel=f"{loss}\n(lower is better)")
    return plot


def _draw_levels(axes: "Axes", values: pd.Series, losses: pd.Series) -> pd.Series:
    """Give each value a place on the x axis, with its median loss. Returns each trial's x, spread a little."""
    in_order = pd.to_numeric(values, errors="coerce").sort_values(kind="stable")
    names = list(values[in_order.index].unique())
    places = values.map(names.index)
    medians = losses.groupby(places).median().replace(np.inf, np.nan).dropna()
    axes.hlines(medians, medians.index - 0.3, medians.index + 0.3, color=GREY)
    ticks = range(0, len(names), math.ceil(len(names) / 16))
    labels = shortened_names((_word(names[tick]) for tick in ticks), 20)
    tilt = 35 if max(map(len, labels)) * len(labels) > 32 else 0
    axes.set_xticks(ticks, labels, rotation=tilt, ha="right" if tilt else "center")
    return places + np.random.default_rng(0).uniform(-0.18, 0.18, len(places))
