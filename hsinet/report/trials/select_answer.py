"""The opening of the selection report: whom to keep, how sure that is, and what it gains."""

import numpy as np
import pandas as pd
from scipy.special import ndtr

from hsinet.errors import some
from hsinet.report.page import cell, listed
from hsinet.report.trials.design import sites_answer
from hsinet.selection.findings import Findings

_MOST_NAMED, _MOST_TRAITS = 50, 6
_SLIGHT_WEIGHT = 0.3


def answer(found: Findings) -> list[str]:
    index, unit = found.decision.index, found.decision.policy.unit
    traits = found.components[index.weights != 0]
    flat = index.variance[index.weights != 0] == 0
    if not found.ranking.selected.any():
        return [
            f"The {unit} cannot be ranked, so none is selected. In the lab values of {some(traits.target)} the "
            "families differ no more than the trees within them do: the family variance is zero. Assay more trees "
            "in each family, or choose another trait."
        ]
    paragraphs = [_choice(found), _certainty(found), _gain(found)]
    if not (traits.p < 0.05).any():
        within = " within their populations" if found.lab.trial.terms.population else ""
        paragraphs.insert(
            0,
            f"These data cannot rank the families{within} with confidence: for no trait do they differ by more than "
            "chance could make them. The list below is a best guess.",
        )
    if flat.any():
        paragraphs.append(
            f"The families cannot be ranked on {some(traits.target[flat])}, where the family variance is zero. "
            "The index rests on the other traits."
        )
    if left_out := [note for note in found.notes if note.startswith("A trait is left out")]:
        paragraphs.append(" ".join(left_out[:_MOST_TRAITS]))
    return [*paragraphs, *_worth_of_spectra(found), *_worth_of_relatives(found), *sites_answer(found.lab)]


def names_of(ranking: pd.DataFrame) -> pd.Series:
    """What the ranking's rows are called: its first column, ``group`` or ``id``."""
    return ranking.iloc[:, 0]


def p_in_words(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def _choice(found: Findings) -> str:
    ranking, policy = found.ranking, found.decision.policy
    kept, ranked = ranking[ranking.selected], ranking["rank"].notna().sum()
    more = f" and {len(kept) - _MOST_NAMED:,} more (see ranking.csv)" if len(kept) > _MOST_NAMED else ""
    these = "this one" if len(kept) == 1 else f"these {len(kept):,}"
    text = f"Keep {these} of {ranked:,} {policy.unit}: {', '.join(names_of(kept)[:_MOST_NAMED])}{more}."
    if policy.unit == "individuals":
        limit = f", at most {policy.max_per_family} from each" if policy.max_per_family else ""
        text += (
            f" They come from {kept.group[kept.group != ''].nunique():,} families{limit}. Their status number is "
            f"{found.metrics['status_number']:.1f}: they hold the diversity of that many unrelated individuals."
        )
    if len(unassayed := names_of(kept)[~kept.assayed]):
        who = listed(list(unassayed)) if len(unassayed) <= 8 else f"{len(unassayed):,} of them"
        lack = "it lacks" if len(unassayed) == 1 else "they lack"
        text += f" Confirm {who} by measuring: {lack} lab values of at least one trait."
    if len(unlike := _doubtful(found)):
        text += f" Predictions for {some(unlike)} are doubtful: the spectra are unlike the assayed families'."
    if ranked < len(ranking):
        text += f" {len(ranking) - ranked:,} more cannot be ranked: nothing was measured on them."
    return text


def _doubtful(found: Findings) -> np.ndarray:
    """The families that lean on spectra unlike those that the model learnt from."""
    candidates = found.decision.candidates
    return np.asarray(candidates.names["group"][candidates.facts.get("outside", False) & ~candidates.assayed])


def _certainty(found: Findings) -> str:
    decision, chance = found.decision, found.ranking.chance_top[found.ranking.selected]
    effects, count = decision.candidates.effects, len(chance)
    score, doubt = decision.index.coefficients @ effects.value, decision.index.errors(effects)[1].clip(1e-300)
    above = ndtr((score - score[decision.candidates.known].mean()) / doubt)[decision.selected]
    if count == 1:
        return (
            f"Its chance of truly being the best is {chance.sum():.0%}, and above average {above.sum():.0%}."
        )
    return (
        f"How sure is this list? Expect about {above.sum():,.0f} of the {count:,} to be truly above average, and about "
        f"{chance.sum():,.0f} to be truly among the best {count:,}. Each one's chance of belonging there is "
        f"{chance.min():.0%} to {chance.max():.0%}."
    )


def _gain(found: Findings) -> str:
    gains = found.gain[(found.decision.index.weights != 0) & (found.gain.gain != 0)]
    changes = [
        f"{row.target} {'+' * (row.gain > 0)}{cell(row.gain)}"
        + ("" if np.isnan(row.percent) else f" ({row.percent:+z.1f}%)")
        for row in gains.head(_MOST_TRAITS).itertuples()
    ]
    more = [f"{len(gains) - _MOST_TRAITS} more in gain.csv"] if len(gains) > _MOST_TRAITS else []
    if not changes:
        return "No gain is expected, since all are kept."
    what = "family" if found.decision.policy.unit == "families" else "individual's breeding value"
    return f"Expected gain over the average {what}, in each trait's units: {listed(changes + more)}."


def _worth_of_spectra(found: Findings) -> list[str]:
    if not (study := found.study):
        return []
    others = "a group's relatives" if found.held_out_sources else "other trees of the same family"
    top = f"ith the lab values hidden, they found {study.top_found:.0%} of the lab's top fifth"
    if study.helps:
        return [
            f"Spectra can rank families here: they predict the lab values of {others}, and not just of the tree that "
            f"was scanned ({p_in_words(study.p)}), so they count for whatever was not assayed. W{top}."
        ]
    weight = study.signal.weight[found.decision.index.weights != 0].max()
    say = "count for little in the ranking" if weight < _SLIGHT_WEIGHT else "count only in part"
    reason = (
        f"Whatever they say of the tree that was scanned, chance could explain how well they predict {others} "
        f"({p_in_words(study.p)})."
    )
    if study.p < 0.05:
        few = (
            "too few families were held out to try them"
            if np.isnan(study.top_found)
            else f"w{top}, as chance could"
        )
        reason = f"They see some of the genetics ({p_in_words(study.p)}), but {few}."
    return [
        f"Spectra cannot rank families here, as far as this trial can show, so rely on the lab values. {reason} "
        f"They {say}."
    ]


def _worth_of_relatives(found: Findings) -> list[str]:
    if not len(found.sources):
        return []
    sources = found.sources[found.decision.index.weights != 0].set_index("target").mean()
    name, relatives = sources.index[0], sources.iloc[0]
    mean = " on average over the traits" if np.count_nonzero(found.decision.index.weights) > 1 else ""
    if np.isnan(relatives):
        return []
    text = (
        f"For groups whose lab values were hidden, predictions from the {name} correlate with those values by "
        f"{relatives:.2f}{mean}."
    )
    if "both" in sources and not np.isnan(sources["both"]):
        text += (
            f" Spectra alone reach {sources['spectra']:.2f} and both together {sources['both']:.2f}: the spectra add "
            f"{sources['both'] - relatives:z.2f}, and the {name} {sources['both'] - sources['spectra']:z.2f}."
        )
    return [text]
