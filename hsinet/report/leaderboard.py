"""The report of ``benchmark``: several models on the same folds."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from hsinet.evaluation.comparison import SIGNIFICANCE_LEVEL
from hsinet.report.grades import Skill, joint_mark, uses_by_target
from hsinet.report.page import (
    DETAILED_TARGETS,
    Page,
    PageTable,
    Part,
    Section,
    Verdict,
    format_value,
    join_names,
)
from hsinet.report.plot import BLUE, GREY, ORANGE, Plot, draw_plot, shorten_name, shorten_names
from hsinet.report.training import UNDERFITTED, UNDERFITTED_ADVICE


def leaderboard_page(
    best: Page,
    name: str,
    board: pd.DataFrame,
    answer: list[str],
    guesses: Mapping[str, float],
    groups: int,
    winners: Mapping[str, str],
) -> Page:
    """The report of ``benchmark``: a leaderboard for each target, and then the report on the best model.

    Args:
        best: The report on the best model.
        name: The name of the best model.
        board: The table of ``leaderboard.csv``.
        answer: The opening paragraphs.
        guesses: For each target, the score of always predicting the mean, or the most common class.
        groups: The number of held-out groups.
        winners: For each model whose settings were searched, the setting that was best on all rows.
    """
    method = (
        "Every model was validated on the same folds. The column 'inputs' names each model's preprocessing, "
        "and 'as measured' means no scatter correction and no derivative. "
        f"Intervals and tests resample the {groups:,} held-out groups, and never split a group. "
        "Tests are paired, so two models can differ clearly although their intervals overlap. q is the p "
        f"value adjusted for all pairs of models, and a difference with q above {SIGNIFICANCE_LEVEL} is within "
        "noise. Only a model that beats a guess can win against another. Fit time covers all folds, any search "
        "and the refit."
    )
    if "within" in board:
        method += " Where a column such as the date explains a target, models are ranked and tested within its values."
    if is_underfitted(board).any():
        method += f" {UNDERFITTED} {UNDERFITTED_ADVICE}"
    smallest_possible_p = 2 / 2 ** min(groups, 20)  # of a sign-flip test
    if smallest_possible_p > SIGNIFICANCE_LEVEL:
        method += " With so few groups, no difference can be distinguished from noise."
    sections: list[Section] = []
    for target, rows in list(board.groupby("target", sort=False))[:DETAILED_TARGETS]:
        parts: list[Part] = [
            PageTable(leaderboard_table(rows, with_q=True), f"{target} leaderboard", download=rows),
            _scores_plot(rows, guesses[str(target)]),
        ]
        if not sections:
            parts.append(_fit_times_plot(rows))
        sections.append(Section(f"Leaderboard for {target}", parts))
    swept = [
        f"{model} was tuned inside each fold. On all rows, the best setting was {setting}."
        for model, setting in winners.items()
    ]
    sections.append(Section("How the models were compared", [method, *swept]))
    sections += [Section(f"{name}: {section.heading}", section.parts) for section in best.sections]
    return Page(f"{board['model'].nunique()} models compared", answer, sections, best.notes)


def leaderboard_table(board: pd.DataFrame, with_q: bool = False) -> pd.DataFrame:
    """The leaderboard with readable headers and formatted cells. ``with_q`` adds each test's adjusted p value."""
    metrics = " or ".join(map(_metric_name, board["metric"].unique()))
    table = {"target": board["target"]} if board["target"].nunique() > 1 else {}
    table |= {"model": marked_names(board), metrics: board["score"]}
    table["95% interval"] = (
        board["lower"].map(format_value) + " to " + board["upper"].map(format_value)
    ).mask(board["lower"].isna(), "undefined")
    if "within" in board and board["within"].notna().any():
        names = board["within"].dropna().unique()
        header = f"R² within {names[0] if len(names) == 1 else 'batches'}"
        table[header] = board["r2_within"].map(format_value).mask(board["within"].isna(), "")
    for column in board.filter(regex="^vs_"):
        if column not in ("vs_best", "vs_guess") and board[column].equals(board["vs_best"]):
            continue  # the reference is the best
        q = board[f"q_{column}"].map(_q_suffix) if with_q and column != "vs_guess" else ""
        table["against " + column.removeprefix("vs_")] = board[column] + q
    # A blend is a weighted mean of a network's predictions and a ridge regression's.
    blends = board.get("made_of", pd.Series(dtype=object)).fillna("network") != "network"
    if blends.any():
        table["made of"] = board["made_of"].fillna("")
        table["RMSE of network alone"] = (
            board["rmse_alone"].map(format_value).where(blends & board["rmse_alone"].notna(), "")
        )
    table |= {"inputs": board["inputs"], "fit seconds": board["seconds"].map("{:.1f}".format)}
    return pd.DataFrame(table | {"parameters": board["parameters"].map("{:,}".format)})


def is_underfitted(board: pd.DataFrame) -> pd.Series:
    """For each row of a leaderboard, whether its model is an underfitted network.

    A network is underfitted if its error on its training rows is above ridge regression's error on new rows.
    """
    return board["underfitted"].eq(True) if "underfitted" in board else pd.Series(False, board.index)


def marked_names(board: pd.DataFrame) -> pd.Series:
    """The model names of a leaderboard, with "(underfitted)" added where that applies."""
    return board["model"].mask(is_underfitted(board), board["model"] + " (underfitted)")


def leaderboard_answer(
    board: pd.DataFrame, best: str, winners: Sequence[Skill], reference: str | None
) -> list[str]:
    """The opening paragraphs of the report of ``benchmark``, which say which model to use and what it is good for.

    Each target gets a verdict. If there are several targets, a summary of all comes first.

    Args:
        board: The table of ``leaderboard.csv``.
        best: The model that comes first over all targets.
        winners: For each target, the held-out predictions of its best model, and what they are good for.
        reference: The model that the others are tested against, if any.
    """
    verdicts: list[str] = [
        _target_verdict(board[board["target"] == skill.held.target], skill, reference)
        for skill in winners[:DETAILED_TARGETS]
    ]
    if len(winners) == 1:
        return verdicts
    own = board[board["model"] == best]
    mark = joint_mark([skill.mark for skill in winners])
    if not (own["vs_guess"] == "better").any():
        return [Verdict(mark, "Over all targets, there is no winner."), *verdicts]
    beaten = board.loc[
        (board["vs_best"] == "worse") & board["target"].isin(own["target"][own["rank"] == 1]), "model"
    ]
    tied = [name for name in board["model"].unique() if name not in {best, *beaten}]
    doubt = f", though it is not shown to beat {join_names(tied, most=4)}" if tied else ""
    uses = uses_by_target(winners, "the best model")
    return [Verdict(mark, f"Over all targets, {best} comes first{doubt}.", uses), *verdicts]


def _target_verdict(rows: pd.DataFrame, skill: Skill, reference: str | None) -> Verdict:
    """The paragraph on one target: which model comes first, and which models it clearly beats.

    ``rows`` are the target's rows of the leaderboard, best first. ``skill`` says what the first model is good for. A
    *guess* always predicts the mean or the most common class. *Within noise* means not statistically significant.
    """
    best = rows.iloc[0]
    target = skill.held.target
    metric = best["metric"]
    in_words = "{:.1%}".format if skill.held.classes else format_value
    guess = in_words(skill.held.baseline.scores()[metric])
    score = f"{_metric_name(metric)} {in_words(best['score'])}, against {guess} for a guess"
    if pd.notna(best.get("within")):
        # A column such as the date explains the target, so the models were compared within its values (batches).
        target = f"{target} within the same {best['within']}"
        score = f"R² {format_value(best['r2_within'])} there; with the differences between batches, {score}"
    if best["vs_guess"] != "better":
        doubt = "no better than a guess" if best["vs_guess"] == "no better" else "within noise of a guess"
        return Verdict(
            skill.mark,
            f"For {target}, there is no winner: even the model with the least error, {best['model']}, is {doubt} "
            f"({score}).",
        )
    words = [f"R² is {format_value(best['r2_within'])} there."] if pd.notna(best.get("within")) else []
    tied = list(marked_names(rows)[rows["vs_best"] == "within noise"])
    beaten = list(marked_names(rows)[rows["vs_best"] == "worse"])
    if tied:
        words.append(f"Its lead over {join_names(tied)} is within noise.")
    if beaten:
        words.append(f"The best model is clearly ahead of {join_names(beaten)}.")
    if f"vs_{reference}" in rows:
        better = list(rows["model"][rows[f"vs_{reference}"] == "better"])
        if set(better) - {best["model"]}:
            words.append(f"Clearly better than {reference}: {join_names(better)}.")
    if is_underfitted(rows).any():
        words.append("An underfitted network's rank says little about its architecture.")
    decision = f"For {target}, {best['model']} comes first, and is {skill.use_and_error}."
    return Verdict(skill.mark, decision, *words, f"A guess has {_metric_name(metric)} {guess}.", skill.doubt)


def _scores_plot(rows: pd.DataFrame, guess: float) -> Plot:
    """A plot of each model's score and 95% interval for one target.

    ``guess`` is the score of always predicting the mean, or the most common class.
    """
    data = rows[["model", "score", "lower", "upper", "vs_best"]]
    plot = Plot(
        f"{rows['target'].iloc[0]} scores",
        "Scores with 95% intervals. Orange models are clearly behind the best. The dashed line is a guess.",
        data.set_axis(["model", _metric_name(rows["metric"].iloc[0]), "from", "to", "against best"], axis=1),
    )
    with draw_plot(plot, max(3.4, 0.25 * len(rows))) as axes:
        places = np.arange(len(rows))
        colours = np.where(rows["vs_best"] == "worse", ORANGE, BLUE)
        # The interval's ends are taller than the dot, so that a short one still shows.
        axes.hlines(places, rows["lower"], rows["upper"], colors=list(colours))
        for end in ("lower", "upper"):
            axes.scatter(rows[end], places, 150, colours, marker="|", linewidths=1)
        axes.scatter(rows["score"], places, 16, colours)
        plot.name_points(rows["score"], places)
        axes.axvline(guess, color=GREY, linewidth=1, linestyle="--")
        axes.set_yticks(places, shorten_names(rows["model"], 24))
        axes.set(xlabel=_score_axis_label(rows), ylim=(len(rows) - 0.5, -0.5))
    return plot


def _fit_times_plot(rows: pd.DataFrame) -> Plot:
    """A bar chart of each model's fit time in seconds."""
    plot = Plot("fit times", "Each model's fit time, for all targets together.", rows[["model", "seconds"]])
    plot.name_points(rows["seconds"], np.arange(len(rows)))
    with draw_plot(plot, max(3.4, 0.25 * len(rows))) as axes:
        bars = axes.barh(np.arange(len(rows)), rows["seconds"], 0.6, color=GREY)
        axes.bar_label(bars, fmt=format_value, padding=3)
        axes.set_yticks(np.arange(len(rows)), shorten_names(rows["model"], 24))
        axes.margins(x=0.25)
        axes.set(xlabel="fit time (s)", ylim=(len(rows) - 0.5, -0.5))
    return plot


def _q_suffix(q: float) -> str:
    """An adjusted p value in brackets, to append to a table's cell. Empty for NaN."""
    if np.isnan(q):
        return ""
    return " (q < 0.001)" if q < 0.001 else f" (q {q:.2g})"


def _score_axis_label(rows: pd.DataFrame) -> str:
    """The axis label for one target's rows of the leaderboard, which says whether higher or lower is better."""
    metric, target = rows.iloc[0][["metric", "target"]]
    direction = "higher" if metric == "accuracy" else "lower"
    return f"{_metric_name(metric)} of {shorten_name(target, 18)} ({direction} is better)"


def _metric_name(name: str) -> str:
    return "RMSE" if name == "rmse" else name
