"""The report parts about wavelengths: which ones matter to a model, and the report of ``bands``."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hsinet.evaluation.importance import band_columns
from hsinet.formats.bands import Bands, are_numbered
from hsinet.report.grades import Skill, joint_mark, limits_in_words, uses_by_target
from hsinet.report.page import (
    DETAILED_TARGETS,
    Mark,
    Page,
    PageTable,
    Section,
    Verdict,
    format_value,
    join_names,
)
from hsinet.report.plot import BLUE, GREY, ORANGE, Plot, draw_plot, legend_above, shorten_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: The methods that ``bands`` compares.
CHOSEN, EVEN, FULL = "chosen", "even", "full"
_LABELS = {CHOSEN: "chosen bands", EVEN: "evenly spaced", FULL: "full spectrum"}
_NEAR_FULL = 1.1  # above this multiple of the full spectrum's error, the report says that accuracy is lost


def importance_plot(rows: pd.DataFrame, bands: Bands, mean: np.ndarray, is_skilled: bool) -> Plot:
    """A plot of each band's importance for one target, drawn over the mean spectrum.

    Args:
        rows: The target's rows of ``importance.csv``.
        bands: The bands of the table.
        mean: (bands,) the mean spectrum.
        is_skilled: Whether the model is clearly better than always predicting the mean or the most common class.
            If not, the caption warns.
    """
    target = rows["target"].iloc[0]
    importance = rows["importance"].to_numpy()
    sd = rows["sd"].to_numpy()
    has_spread = bool(np.isfinite(sd).any())
    spread_words = ", as the mean and SD over the folds" if has_spread else ""
    caption = (
        f"Which wavelengths matter: each band's share of the variance of the predictions{spread_words}. Negative "
        "shares are drawn as 0, so the sum can exceed 100%. If bands are highly correlated, a model may use any."
    )
    if not is_skilled:
        caption += " This model is not clearly better than a guess, so the peaks may be chance."
    data = rows.drop(columns="target").assign(**{"mean spectrum": mean})
    plot = Plot(f"{target} importance", caption, data, wide=True)
    with draw_plot(plot) as axes:
        places = _wavelength_axis(axes, bands)
        spread = np.nan_to_num(sd)
        lower, upper = (100 * (importance + sign * spread).clip(0) for sign in (-1, 1))
        top = upper.max() or 1
        _draw_mean_spectrum(axes, bands, places, mean, 0.05 * top, top)
        for part in _unbroken_ranges(bands):
            axes.fill_between(places[part], lower[part], upper[part], color=BLUE, alpha=0.2, linewidth=0)
            style = "o-" if len(bands) < 30 else "-"
            axes.plot(places[part], 100 * importance[part], style, color=BLUE, linewidth=1.3)
        axes.lines[-1].set_label("importance")
        axes.set(ylabel="importance (%)", ylim=(0, 1.05 * top))
        legend_above(axes)
        plot.name_points(places, 100 * importance)
    return plot


def bands_answer(
    scores: pd.DataFrame, enough: Bands, skills: Sequence[Skill], keep: str, group_column: str | None
) -> list[str]:
    """The paragraphs that open the report of ``bands``: which few bands to use, and how well they predict.

    Args:
        scores: As ``scores.csv``.
        enough: The smallest set of bands that predicts about as well as the best set.
        skills: For each target, the held-out predictions from the bands ``enough``, and what they are good for.
        keep: The setting that makes ``train`` use only the bands ``enough``.
        group_column: The column of the held-out groups, or None for single samples.
    """
    unseen = f"new {group_column} groups" if group_column else "new samples"
    few = scores[(scores["method"] == FULL) | (scores["count"] == len(enough))]
    by_target = {str(target): rows.set_index("method") for target, rows in few.groupby("target", sort=False)}
    most = scores.loc[scores["method"] == CHOSEN, "count"].max()
    if all(skill.vs_guess != "better" for skill in skills):
        by_all = [target for target, rows in by_target.items() if rows.at[FULL, "vs_guess"] == "better"]
        full = f"does predict {join_names(by_all)}: allow more bands with -n" if by_all else "does not either"
        reason = (
            f"With up to {_count_of_bands(most)}, no choice predicts {join_names(list(by_target))} clearly better "
            f"than a guess for {unseen}. The full spectrum {full}."
        )
        return [Verdict(Mark.NO, "Do not choose a sensor's bands from these data.", reason)]
    unit = "" if are_numbered(enough.wavelengths) or enough.headers[-1].endswith("nm") else " nm"
    named = f"{_count_of_bands(len(enough))}: {join_names(enough.headers)}{unit}"
    mark = joint_mark([skill.mark for skill in skills])
    if len(skills) == 1:
        use = f"A model of these bands is {skills[0].use_and_error}."
    else:
        use = uses_by_target(skills, "a model of these bands")
    more = f"More bands, up to {most}, gain little." if len(enough) < most else ""
    if any(map(_loses_accuracy, by_target.values())):
        mark = Mark.NO if mark is Mark.NO else Mark.LIMITED
        more = (
            f"With so few bands, accuracy is lost. {more or 'Allow more bands with -n: they may do better.'}"
        )
    if mark is Mark.NO:
        opening = Verdict(mark, f"Do not rely on even the best {named}.", use, more)
    else:
        opening = Verdict(mark, f"Use {named}.", use, more)
    paragraphs = [
        opening,
        *(
            _target_paragraph(target, by_target[target], unseen)
            for target in list(by_target)[:DETAILED_TARGETS]
        ),
    ]
    return [*paragraphs, f"To train on these bands, give hsinet train the setting '{keep}'."]


def score_table(scores: pd.DataFrame) -> pd.DataFrame:
    """A table with a row for each target and count of bands: the scores of chosen, evenly spaced and all bands."""
    frames = []
    for target, rows in scores.groupby("target", sort=False):
        metric, name = _main_metric(rows)
        chosen, even, full = (rows[rows["method"] == method] for method in _LABELS)
        columns = {"target": target, "bands": chosen["count"].to_numpy(), "score": name}
        for label, values in zip(_LABELS.values(), (chosen, even, full), strict=True):
            columns[label] = np.resize(values[metric].to_numpy(), len(chosen))
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def bands_page(
    answer: Sequence[str],
    scores: pd.DataFrame,
    chosen: pd.DataFrame,
    bands: Bands,
    mean: np.ndarray,
    by_count: Sequence[np.ndarray],
    notes: Sequence[str],
) -> Page:
    """The report of ``bands``: the scores for each count of bands, and the bands that were chosen.

    Args:
        answer: The opening paragraphs.
        scores: The table of ``scores.csv``.
        chosen: The chosen bands, with the share of the folds that chose each.
        bands: All bands of the table.
        mean: (bands,) the mean spectrum.
        by_count: For one band, two bands and so on, the positions of the chosen bands among ``bands``.
        notes: What was read and what was left out.
    """
    targets = list(scores.groupby("target", sort=False))
    method = (
        "Each fold chose its own bands from its training rows, and was scored on its held-out rows. The model of a few "
        "bands is a ridge regression, or a linear discriminant for classes. It uses no other band, not even for "
        "preprocessing. The model of the full spectrum is tuned PLS, or LDA. The advised count is the smallest whose "
        "error is within 5% of the lowest error. That count was picked on these scores, so its own score is a little "
        "too good."
    )
    sensor = (
        "The scores are for bands as narrow and as precise as this table's. A real sensor may do worse, above all "
        "where two chosen bands lie close together: a setting such as spacing=30 (in nm) keeps them apart. "
        "A band that few folds chose can be replaced by others."
    )
    plots = [_score_plot(str(target), rows) for target, rows in targets[:DETAILED_TARGETS]]
    limits = limits_in_words([_main_metric(rows)[0] == "accuracy" for _, rows in targets])
    agreeing = "folds that chose it or a neighbour"
    formats = {"wavelength": _format_wavelength, agreeing: "{:.0%}".format}
    listing = PageTable(chosen.rename(columns={"folds": agreeing}), formats=formats)
    sections = [
        Section("Scores", [*plots, score_table(scores), method, limits]),
        Section("The bands", [_chosen_plot(bands, mean, by_count), listing, sensor]),
    ]
    subject = targets[0][0] if len(targets) == 1 else f"{len(targets)} traits"
    return Page(f"The bands that predict {subject}", answer, sections, notes)


def _target_paragraph(target: str, rows: pd.DataFrame, unseen: str) -> str:
    """A paragraph that compares the chosen bands with evenly spaced bands and the full spectrum, for one target.

    ``rows`` has the scores, indexed by method. ``unseen`` names what was held out, such as "new samples".
    """
    if rows.at[CHOSEN, "vs_guess"] != "better":
        return f"These bands do not predict {target} clearly better than a guess."
    metric, name = _main_metric(rows)
    errors = _error_by_method(rows)
    shown = rows[metric].map("{:.1%}".format if metric == "accuracy" else format_value)
    text = (
        f"For {unseen}, their {name} for {target} is {shown[CHOSEN]}, against {shown[EVEN]} for as many evenly "
        f"spaced bands and {shown[FULL]} for the full spectrum."
    )
    if _loses_accuracy(rows):
        text += " The full spectrum does better."
    if errors[CHOSEN] >= errors[EVEN]:
        text += " Evenly spaced bands do as well."
    return text


def _error_by_method(rows: pd.DataFrame) -> pd.Series:
    """For each method in one target's scores, the RMSE or the share of wrong classes."""
    return rows["rmse"] if _main_metric(rows)[0] == "rmse" else 1 - rows["accuracy"]


def _loses_accuracy(rows: pd.DataFrame) -> bool:
    """Whether the chosen bands have over 10% more error than the full spectrum, in one target's scores."""
    errors = _error_by_method(rows)
    return bool(errors[CHOSEN] > _NEAR_FULL * errors[FULL])


def _score_plot(target: str, rows: pd.DataFrame) -> Plot:
    """A plot of one target's held-out score against the count of bands, for each method."""
    data = score_table(rows).drop(columns=["target", "score"])
    name = _main_metric(rows)[1]
    plot = Plot(f"{target} by count of bands", f"Held-out {name} of {target} for each count of bands.", data)
    with draw_plot(plot) as axes:
        axes.plot(data["bands"], data[_LABELS[CHOSEN]], "o-", color=BLUE, label="chosen")
        axes.plot(data["bands"], data[_LABELS[EVEN]], "s-", color=ORANGE, markersize=4, label="even")
        axes.axhline(data[_LABELS[FULL]].iloc[0], color=GREY, linestyle="--", label=_LABELS[FULL])
        axes.locator_params("x", integer=True)
        axes.set(xlabel="bands", ylabel=f"{name} of {shorten_name(target, 24)}")
        legend_above(axes, columns=3)
        plot.name_points(data["bands"], data[_LABELS[CHOSEN]])
    return plot


def _chosen_plot(bands: Bands, mean: np.ndarray, by_count: Sequence[np.ndarray]) -> Plot:
    """A plot of the chosen wavelengths for each count of bands, drawn over the mean spectrum."""
    columns = np.concatenate(by_count)
    counts = np.repeat(np.arange(len(by_count)) + 1, list(map(len, by_count)))
    data = pd.DataFrame(band_columns(bands[columns]) | {"count": counts})
    plot = Plot("chosen bands", "The best bands for each count, as chosen on all rows.", data, wide=True)
    with draw_plot(plot) as axes:
        places = _wavelength_axis(axes, bands)
        _draw_mean_spectrum(axes, bands, places, mean, 0.7, len(by_count) + 0.3)
        axes.plot(places[columns], counts, "o", color=BLUE, alpha=0.8, label="a chosen band")
        axes.locator_params("y", integer=True)
        axes.set_ylabel("count of bands")
        legend_above(axes)
        plot.name_points(places[columns], counts)
    return plot


def _wavelength_axis(axes: "Axes", bands: Bands) -> np.ndarray:
    """Label the x axis with wavelengths, and return each band's x position. Tissues are placed side by side."""
    from matplotlib.ticker import MaxNLocator

    label = "band" if are_numbered(bands.wavelengths) else "wavelength (nm)"
    if len(bands.tissues) == 1:
        axes.set_xlabel(label)
        return bands.wavelengths
    places = np.zeros(len(bands))
    ticks: dict[float, str] = {}
    start = 0.0
    for part in bands.tissues.values():
        nm = bands.wavelengths[part]
        places[part] = start + nm - nm[0]
        round_values = np.asarray(MaxNLocator(3).tick_values(nm[0], nm[-1]))
        ticks |= {
            start + value - nm[0]: _format_wavelength(value)
            for value in round_values
            if nm[0] <= value <= nm[-1]
        }
        # The gap before the next tissue is 15% of the range of all wavelengths.
        start = places[part][-1] + 0.15 * (np.ptp(bands.wavelengths) or 1)
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xlabel(f"{label}: {', then '.join(shorten_name(name, 16) for name in bands.tissues)}")
    return places


def _draw_mean_spectrum(
    axes: "Axes", bands: Bands, places: np.ndarray, mean: np.ndarray, bottom: float, top: float
) -> None:
    """Draw the mean spectrum in grey at the x positions ``places``, scaled to run from ``bottom`` to ``top``."""
    heights = bottom + (top - bottom) * (mean - mean.min()) / (np.ptp(mean) or 1)
    for part in _unbroken_ranges(bands):
        axes.plot(places[part], heights[part], color=GREY, alpha=0.6, linewidth=1)
    axes.lines[-1].set_label("mean spectrum")


def _unbroken_ranges(bands: Bands) -> list[np.ndarray]:
    """Split the bands' positions into ranges to draw as one line. A range ends at a gap or at a new tissue."""
    stretches = []
    for part in bands.tissues.values():
        stretches += np.split(np.arange(part.start, part.stop), bands[part].holes)
    return stretches


def _main_metric(rows: pd.DataFrame) -> tuple[str, str]:
    """The main score of one target's rows: its column, and its name in a sentence."""
    return ("rmse", "RMSE") if "rmse" in rows and rows["rmse"].notna().any() else ("accuracy", "accuracy")


def _count_of_bands(count: int) -> str:
    return "1 band" if count == 1 else f"{count} bands"


def _format_wavelength(wavelength: float) -> str:
    return f"{wavelength:.10g}"
