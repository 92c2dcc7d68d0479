"""The opening of the selection report: which families to keep, and how sure that is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hsinet.errors import some

_MOST_NAMED = 25
# One-sided 5%. Each family also trains the others' models, which doubles the variance of a chance correlation.
_BEYOND_CHANCE = 1.645 * math.sqrt(2)


@dataclass(frozen=True)
class Findings:
    """What a ``select`` run found. The tables are those of its run folder."""

    ranking: pd.DataFrame
    components: pd.DataFrame  # with each trait's signed weight
    metrics: Mapping[str, Any]
    observed: np.ndarray  # (held-out families, traits)
    predicted: np.ndarray  # likewise, averaged over the repeats
    index_correlation: float  # between those two
    repeats: int
    level: float
    sensitivity: pd.DataFrame
    cross_block: pd.DataFrame
    ablation: pd.DataFrame
    gates: pd.DataFrame
    notes: Sequence[str]


def answer(found: Findings) -> list[str]:
    traits = found.components[found.components.weight != 0]
    flat = traits.var_group == 0
    if flat.all():
        return [
            f"The families cannot be ranked, so none is selected. In the lab values of {some(traits.target)} they "
            "differ no more than the trees within them do: the family variance is zero. Assay more trees in each "
            "family, or choose another trait."
        ]
    differ = bool((traits.p < 0.05).any())
    paragraphs = [
        _choice(found.ranking),
        _worth_of_spectra(found, differ),
        _against_pls(found.metrics["comparisons"]["tt_pls"]),
    ]
    if not differ:
        paragraphs.insert(
            0,
            "These data cannot rank the families with confidence: for no trait do they differ by more than chance "
            "could make them. The list below is a best guess.",
        )
    if flat.any():
        paragraphs.append(
            f"The families cannot be ranked on {some(traits.target[flat])}, where the family variance is zero. "
            "The index rests on the other traits."
        )
    return paragraphs


def _choice(ranking: pd.DataFrame) -> str:
    kept, ranked = ranking[ranking.selected], ranking["rank"].notna().sum()
    names = ", ".join(kept.group[:_MOST_NAMED])
    more = f" and {len(kept) - _MOST_NAMED} more (see ranking.csv)" if len(kept) > _MOST_NAMED else ""
    text = f"Keep these {len(kept)} of {ranked} families: {names}{more}."
    if len(unassayed := kept.group[~kept.assayed]):
        listed = ", ".join(unassayed) if len(unassayed) <= 8 else f"{len(unassayed)} of them"
        text += (
            f" Confirm {listed} in the lab: only spectra speak for {'it' if len(unassayed) == 1 else 'them'}."
        )
    if len(unlike := ranking.group[ranking.iloc[:, -1] & ~ranking.assayed]):
        text += f" Predictions for {some(unlike)} are doubtful: the spectra are unlike the assayed families'."
    if ranked < len(ranking):
        text += f" {len(ranking) - ranked} more cannot be ranked: they have neither lab values nor spectra."
    return text


def _worth_of_spectra(found: Findings, families_differ: bool) -> str:
    index, families = found.metrics["index"]["frcf_mtr"], len(found.observed)
    if math.isnan(index["capture"]):
        return "Too few families were held out to say how well spectra rank them."
    measured = (
        f"on {families} families whose lab values were hidden in turn, choosing by spectra alone captured "
        f"{index['capture']:.0%} of the gain attainable with the lab values, and found {index['overlap']:.0%} of "
        "the lab's top families"
    )
    if found.index_correlation * math.sqrt(families - 1) > _BEYOND_CHANCE:
        if families_differ:
            return f"Spectra can rank families here: {measured}."
        return f"Spectra follow the lab values, so they share that doubt: {measured}."
    return f"Spectra cannot rank families here, so rely on the lab values: {measured}, which chance could do."


def _against_pls(test: Mapping[str, float]) -> str:
    if math.isnan(test["p"]):
        return "FRCF-MTR and plain PLS could not be compared."
    change = f"{abs(test['relative']):.1%} {'lower' if test['relative'] >= 0 else 'higher'}"
    useful = test["leader_beats_guess"]
    verdict = "did not clearly beat"
    if useful and test["p"] < 0.05:
        verdict = "beat" if test["relative"] > 0 else "did worse than"
    p = "p < 0.001" if test["p"] < 0.001 else f"p = {test['p']:.3f}"
    caveat = (
        "" if useful else ", and neither came clearly closer to the lab values than the trial's mean does"
    )
    return (
        f"FRCF-MTR {verdict} plain PLS here: its squared error on those families was {change} ({p}){caveat}."
    )
