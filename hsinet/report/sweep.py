"""The report of ``sweep``: which settings are best, and which mattered."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hsinet.report.grades import Skill, joint_mark
from hsinet.report.page import Mark, Page, PageTable, Part, Section, Verdict, join_names
from hsinet.report.plot import BLUE, GREY, ORANGE, Plot, draw_plot, legend_above, shorten_name, shorten_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LEVELS = 8  # a numeric setting with more values is plotted on a continuous axis
_MOST_PLOTS = 12
_MOST_SCORES = 6  # columns of inner scores in the table of trials
_LARGE_GAP = 0.2  # a setting with this much more loss than the best is never advised, even within noise


def sweep_verdict(trials: pd.DataFrame, winner: str, folds: int, skills: Sequence[Skill]) -> Verdict:
    """The opening paragraph of the report of ``sweep``, which says which settings to use.

    A setting is *within noise* of the best if the difference is not statistically significant. A *guess* always
    predicts the mean, or the most common class.

    Args:
        trials: The table of ``trials.csv``, with a row for each setting that was tried.
        winner: The overrides of the setting that was refitted on all rows.
        folds: The number of outer folds.
        skills: For each target, the predictions of the nested validation, and what they are good for.
    """
    count = f"{len(trials):,} settings"
    tied = trials[trials["vs_best"] == "within noise"].sort_values("rank")
    beaten = np.count_nonzero(trials["vs_best"] == "worse")
    least_loss = trials.loc[trials["best"], "loss"].iloc[0]
    far_behind = np.count_nonzero(tied["loss"] > (1 + _LARGE_GAP) * least_loss)
    refitted = f"{winner} had the least loss, and was refitted on all rows."
    if all(skill.vs_guess != "better" for skill in skills):
        decision = f"Of {count}, there is no winner: the search does not clearly beat a guess."
        words = [f"{len(tied) + 1:,} are within noise of each other." if len(tied) else "", refitted]
    elif far_behind:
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
        others = join_names(
            [_as_overrides(values) for values in tied[_swept_keys(trials)].to_dict("records")], most=4
        )
        rest = "the one" if len(tied) == 1 else f"any of the {len(tied):,}"
        decision = f"Of {count}, use {winner}, or {rest} within noise of it."
        words = [f"The {'setting' if len(tied) == 1 else 'settings'} within noise of the best: {others}."]
        words.append(f"{beaten:,} {'is' if beaten == 1 else 'are'} clearly worse." if beaten else "")
        words.append("The best was refitted on all rows.")
    else:
        decision = (
            f"Of {count}, use {winner}: it {'is clearly the best' if beaten else 'has the least loss'}."
        )
        words = ["The best was refitted on all rows."]
    mark = joint_mark([skill.mark for skill in skills])
    if mark is not Mark.YES and any(skill.vs_guess == "better" for skill in skills):
        limit = f"is {skills[0].use}" if len(skills) == 1 else "is weak for some targets"
        decision = f"{decision.removesuffix('.')}; but the best one {limit}."
    for status, label in (("failed", "Failed"), ("dropped", "Dropped early, and not compared")):
        ended = np.count_nonzero(trials["status"] == status)
        if ended:
            words.append(f"{label}: {ended:,}.")
    return Verdict(mark, decision, *words, _scoring_sentence(trials, folds))


def _scoring_sentence(trials: pd.DataFrame, folds: int) -> str:
    """A sentence that says how the reported scores were kept independent of the choice of setting."""
    if folds == 1:
        return "The scores are those of the held-out rows, which were not used to choose the setting."
    return (
        f"The scores are nested: each of the {folds:,} folds was predicted by a setting chosen on the other folds. "
        f"In {trials['folds_won'][trials['best']].sum():,} of the folds, the choice was the refitted setting."
    )


def _swept_keys(trials: pd.DataFrame) -> list[str]:
    """The names of the settings that the sweep varied.

    They are the headers of ``trials.csv`` between the first column and ``status``.
    """
    return list(trials.columns[1 : trials.columns.get_loc("status")])


def _as_overrides(values: dict[str, Any]) -> str:
    """A trial's settings as a user would type them: ``key=value key=value``."""
    return " ".join(f"{key}={_format_value(value)}" for key, value in values.items() if pd.notna(value))


def setting_importance(trials: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """For each swept setting, the share of the variance in the trials' ranks that it explains (adjusted R²).

    Ranks are used instead of losses, so that one very bad trial cannot dominate, and a failed trial is ranked last.
    """
    ranks = _comparable_losses(trials).rank(na_option="bottom")
    shares = {}
    for key in keys:
        levels = _as_levels(trials[key])
        ranked = ranks[levels.index]
        degrees_of_freedom = len(ranked) - levels.nunique()
        within = ((ranked - ranked.groupby(levels).transform("mean")) ** 2).sum()
        is_defined = degrees_of_freedom > 0 and ranked.var() > 0
        shares[key] = max(0, 1 - within / degrees_of_freedom / ranked.var()) if is_defined else np.nan
    return pd.Series(shares, dtype=float).sort_values(ascending=False)


def sweep_page(page: Page, trials: pd.DataFrame, choices: pd.DataFrame, loss: str) -> Page:
    """The report of ``sweep``: the report on its nested predictions, with sections on the search added.

    Args:
        page: The report on the nested predictions.
        trials: The table of ``trials.csv``.
        choices: The setting that each outer fold chose.
        loss: The name of the loss by which the trials were ranked.
    """
    keys = _swept_keys(trials)
    shares = setting_importance(trials, keys)
    mattered: list[Part] = [_effect_plot(trials, key, loss) for key in shares.index[:_MOST_PLOTS]]
    if (trials["best"] | (trials["vs_best"] == "within noise")).all():
        mattered.insert(0, "No setting made a clear difference.")
    elif shares.count() > 1 and shares.max() > 0:
        mattered.insert(0, _importance_plot(shares.dropna()))
    caution = (
        f"The settings are ranked by their loss: {loss}. "
        "Do not quote the scores of this table; quote the nested scores above. The scores here were used to choose "
        "the setting, so the best of them are too good, and their fits had fewer rows. A setting is called worse if "
        "its loss is over 1% above the best, and a paired test over whole groups confirms that. The test allows for "
        "the number of settings. It detects a small difference in most groups more easily than a large difference "
        "in a few. With few groups, it rarely detects any."
    )
    votes = choices.drop(columns=["repeat", "fold"]).map(_format_value).value_counts()
    sections = [
        Section("The settings", [caution, _trials_table(trials, keys)]),
        Section("What mattered", mattered),
        Section("What the folds chose", [votes.rename("folds").reset_index()]),
    ]
    return Page(page.title, page.answer, [page.sections[0], *sections, *page.sections[1:]], page.notes)


def _trials_table(trials: pd.DataFrame, keys: Sequence[str]) -> PageTable:
    """The report's table of all trials (combinations of settings), best first.

    The best trial is highlighted, and so are those that are not significantly worse.
    """
    ranked = trials.sort_values("rank")
    scores = {
        name: name.replace("inner_rmse", "inner_RMSE").replace("_", " ", 2)
        for name in ranked.filter(regex="^inner_").columns[:_MOST_SCORES]
    }
    ranked = ranked.assign(
        vs_best=_status_against_best(ranked), **{key: ranked[key].map(_format_value) for key in keys}
    )
    table = ranked[["rank", *keys, "vs_best", "loss", *scores, "folds_won"]].astype(object).fillna("")
    table = table.rename(columns=scores | {"vs_best": "against best", "folds_won": "folds won"})
    good = ranked["vs_best"].isin(["best", "within noise"])
    return PageTable(table, "trials", filters=["against best"], highlighted=good, download=trials)


def _status_against_best(trials: pd.DataFrame) -> pd.Series:
    """For each trial: ``best``, ``within noise`` (not significantly worse) or ``worse``.

    A trial that was not compared gets its status, such as ``failed``.
    """
    return trials["vs_best"].mask(trials["vs_best"] == "", trials["status"]).mask(trials["best"], "best")


def _format_value(value: Any) -> str:
    """A setting's value as text. A float keeps up to 12 digits, so that close values can be distinguished."""
    if pd.isna(value):
        return ""
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _comparable_losses(trials: pd.DataFrame) -> pd.Series:
    """Each trial's loss after the same amount of training.

    With successive halving, only the better trials train on after the first round, so the first round's loss is used.
    """
    return trials["first_round_loss" if "first_round_loss" in trials else "loss"]


def _as_continuous(values: pd.Series) -> pd.Series | None:
    """A setting's values as numbers, if all are numeric and there are many different ones. Otherwise None."""
    numbers = pd.to_numeric(values, errors="coerce")
    return numbers if numbers.notna().all() and numbers.nunique() > _MOST_LEVELS else None


def _as_levels(values: pd.Series) -> pd.Series:
    """A setting's values as a few levels: the values themselves, or their quartiles if the setting is continuous."""
    values = values.dropna()
    numbers = _as_continuous(values)
    return values if numbers is None else pd.qcut(numbers, 4, labels=False, duplicates="drop")


def _importance_plot(shares: pd.Series) -> Plot:
    """A bar chart of the share of the variance in the trials' ranks that each setting explains."""
    data = pd.DataFrame({"setting": shares.index, "explained (%)": 100 * shares.to_numpy()})
    plot = Plot("what mattered", "How much of the trials' order each setting explains on its own.", data)
    places = np.arange(len(shares))
    plot.name_points(100 * shares, places)
    with draw_plot(plot) as axes:
        axes.bar_label(axes.barh(places, 100 * shares, 0.6, color=BLUE), fmt="%.0f", padding=3)
        axes.set_yticks(places, [shorten_name(key, 22) for key in shares.index])
        axes.set(xlabel="variance of ranks explained (%)", xlim=(0, 108), ylim=(len(shares) - 0.5, -0.5))
    return plot


def _effect_plot(trials: pd.DataFrame, key: str, loss: str) -> Plot:
    """A plot of each trial's loss against its value of the setting ``key``. ``loss`` names the y axis."""
    others = [other for other in _swept_keys(trials) if other != key]
    trials = trials[trials[key].notna()]
    numbers = _as_continuous(trials[key])
    y = _comparable_losses(trials)
    standing = _status_against_best(trials)
    off_scale = ~(y <= max(2, 3 * y.min()))  # failed, or so bad that it would compress the axis
    caption = f"Each point is a trial, by its {key}"
    caption += ". A bar is a median" if numbers is None else ""
    caption += ". A cross is a trial that failed or is above the scale" if off_scale.any() else ""
    caption += ". Losses are those of the first round." if "first_round_loss" in trials else "."
    data = trials[[key, *others]].map(_format_value).assign(loss=y, **{"against best": standing})
    plot = Plot(f"loss by {key}", caption, data)
    with draw_plot(plot) as axes:
        if numbers is None:
            x = _draw_levels(axes, trials[key], y.mask(off_scale, np.inf))
        else:
            x = numbers
            # Use a log axis if most values would be crowded at the left end.
            if x.min() > 0 and x.max() > 8 * x.median():
                axes.set_xscale("log")
        kinds = standing.where(standing.isin(["best", "within noise"]), "others")
        for kind, colour, size in (("others", GREY, 5), ("within noise", BLUE, 5), ("best", ORANGE, 8)):
            rows = ~off_scale & (kinds == kind)
            if rows.any():
                style: dict[str, Any] = {"markersize": size, "alpha": 0.8, "markeredgewidth": 0}
                axes.plot(x[rows], y[rows], "o", color=colour, label=kind, **style)
        at_top: dict[str, Any] = {
            "transform": axes.get_xaxis_transform(),
            "clip_on": False,
            "in_layout": False,
        }
        axes.plot(x[off_scale], np.ones(off_scale.sum()), "x", color=GREY, **at_top)
        if not off_scale.all():
            low, high = axes.get_ylim()
            margin = 0.03 * y.min()  # so that a tiny difference does not fill the axis
            axes.set_ylim(min(low, y.min() - margin), max(high, y.min() + margin))
            legend_above(axes, columns=3)
        plot.name_points(x, y.mask(off_scale, axes.get_ylim()[1]))
        axes.set(xlabel=shorten_name(key, 36), ylabel=f"{loss}\n(lower is better)")
    return plot


def _draw_levels(axes: "Axes", values: pd.Series, losses: pd.Series) -> pd.Series:
    """Label the x axis with a setting's values, and draw a bar at the median loss of each value.

    Returns each trial's x position, with a little jitter so that points do not hide each other.
    """
    in_order = pd.to_numeric(values, errors="coerce").sort_values(kind="stable")
    names = list(values[in_order.index].unique())
    places = values.map(names.index)
    medians = losses.groupby(places).median().replace(np.inf, np.nan).dropna()
    axes.hlines(medians, medians.index - 0.3, medians.index + 0.3, color=GREY)
    ticks = range(0, len(names), math.ceil(len(names) / 16))
    labels = shorten_names((_format_value(names[tick]) for tick in ticks), 20)
    tilt = 35 if max(map(len, labels)) * len(labels) > 32 else 0
    axes.set_xticks(ticks, labels, rotation=tilt, ha="right" if tilt else "center")
    return places + np.random.default_rng(0).uniform(-0.18, 0.18, len(places))
