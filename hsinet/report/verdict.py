"""The words that say whether spectra predict a target: beyond a guess, and beyond the batch."""

import numpy as np
import pandas as pd

from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.within import Batches
from hsinet.report.page import cell, listed

WEAK = 0.2  # an R² that is real, yet of little use


def verdict(held: HeldOut, batches: Batches, groups: np.ndarray, group_column: str | None) -> str:
    """A paragraph on one target. ``groups`` holds each sample's group."""
    unseen = f"new {group_column} groups" if group_column else "new samples"
    found, scores, guess = batches.verdict(held, groups), held.scores(), held.baseline.scores()
    where = f"within the same {listed(batches.names)}" if batches.names else f"for {unseen}"
    if found["vs_guess"] == "no better":
        lead = f"These spectra do not predict {held.target} {where}."
    elif found["vs_guess"] == "within noise":
        lead = f"These spectra may predict {held.target} {where}, but the gain over a guess is within noise."
    elif found.get("r2", 1) < WEAK:
        lead = f"These spectra tell little about {held.target} {where}."
    else:
        lead = f"These spectra predict {held.target} {where} better than a guess."
    if batches.names:
        of_classes = " of the class probabilities" if held.classes else ""
        overall = f"accuracy of {scores['accuracy']:.1%}" if held.classes else f"R² of {cell(scores['r2'])}"
        there = f"There, R²{of_classes} is {cell(found['r2'])} for {unseen}."
        if np.isnan(found["r2"]):
            there = "It does not vary there."
        alone = listed([f"{name} alone gives R² {batches.alone[name]:.2f}" for name in batches.names])
        return (
            f"{lead} {there} The overall {overall} also counts the differences between batches: with no "
            f"spectrum, {alone}."
        )
    if held.classes:
        return (
            f"{lead} The model is right for {scores['accuracy']:.1%} of held-out rows (kappa {cell(scores['kappa'])}); "
            f"always naming the commonest class is right for {guess['accuracy']:.1%}."
        )
    return (
        f"{lead} The typical error (RMSE) is {cell(scores['rmse'])}, against {cell(guess['rmse'])} for guessing the "
        f"mean, and R² is {cell(scores['r2'])}."
    )


def within_table(held: HeldOut, batches: Batches) -> pd.DataFrame:
    """A row for each column that explains the target, and one for all together."""
    rows = {name: (batches.alone[name], batches.within(held, name).scores()) for name in batches.names}
    if len(rows) > 1:
        rows["all of these"] = ("", batches.within(held).scores())  # type: ignore[assignment]
    shown = {"r2": "R² of the spectra within it"} | (
        {} if held.classes else {"rmse": "RMSE", "pearson": "Pearson"}
    )
    return pd.DataFrame(
        [[name, share, *(scores[key] for key in shown)] for name, (share, scores) in rows.items()],
        columns=["column", "R² of the column alone", *shown.values()],
    )
