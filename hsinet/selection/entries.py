"""Advice where a trial seems to hold checks, or varieties that are no longer tested, and no flag says so."""

import shlex

import numpy as np

from hsinet.breeding.terms import coded
from hsinet.breeding.trial import Trial
from hsinet.data.columns import Role, columns_with_role, header_words, plain_columns
from hsinet.errors import some
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import as_text

_CHECK_WORDS = {
    "check",
    "checks",
    "control",
    "controls",
    "standard",
    "reference",
    "testigo",
    "témoin",
    "对照",
}
_YES = {"1", "true", "yes", "y", "x"}
_MOST_VALUES = 12  # of a column that sorts the entries into kinds
_MOST_CHECKS = 0.2  # of the groups
_MOST_NAMED = 6


def advice_on_entries(trial: Trial, rows: Table, kept: np.ndarray) -> list[str]:
    """What ``--candidates`` and ``--check`` would change, if they seem needed. ``kept`` masks the families first."""
    kept = kept[: len(trial.families)]
    rows = rows.take(trial.rows[: len(trial.design.family)])
    advice = []
    if not trial.terms.candidates:
        advice.append(_on_earlier_seasons(trial, rows, kept))
    if not trial.terms.check and not trial.terms.candidates:
        advice.append(_on_checks(trial, rows))
    return list(filter(None, advice))


def _on_earlier_seasons(trial: Trial, rows: Table, kept: np.ndarray) -> str | None:
    for header in columns_with_role(rows, Role.YEAR):
        cells = rows.facts[header]
        seasons = coded(cells.map(as_text, na_action="ignore").to_numpy(object))
        if len(seasons[1]) < 2:
            continue
        present = np.zeros(len(kept), bool)
        present[trial.design.family[seasons[0] == len(seasons[1]) - 1]] = True
        if (kept & ~present).any():
            last = seasons[1][-1]
            return (
                f"{np.count_nonzero(kept & ~present):,} of the {kept.sum():,} kept have no row in the last {header!r}, "
                f"{last}, and the gain is over the {trial.words.groups} of all years. To choose among the "
                f"{present.sum():,} of that year, add {_flag('--candidates', header, last)}."
            )
    return None


def _on_checks(trial: Trial, rows: Table) -> str | None:
    """Checks are named so in a column, or else are a few groups with several times the usual number of plots."""
    family = trial.design.family
    effect = "They count as candidates here. To state the gain over them, and never keep them, add"
    for header, cells in plain_columns(rows).items():
        values = cells.dropna().unique()
        if header in trial.traits or len(values) > _MOST_VALUES:
            continue
        words = _YES if _CHECK_WORDS.intersection(header_words(header)) else set()
        for value in values:
            if as_text(value).casefold() in _CHECK_WORDS | words:
                marked = (cells == value).to_numpy(bool, na_value=False)
                checks = np.unique(family[marked])
                if len(checks) <= max(1, 2 * _MOST_CHECKS * len(trial.families)):
                    names = some(trial.families[checks], 3)
                    return f"{header!r} marks {names} as checks. {effect} {_flag('--check', header, as_text(value))}."
    plots = trial.assays.max(1)
    usual = np.median(plots[plots > 0])
    checks = trial.families[plots > usual]
    if (
        0 < len(checks) <= min(_MOST_NAMED, _MOST_CHECKS * len(plots))
        and plots[plots > usual].min() >= 3 * usual
    ):
        flags = " ".join(_flag("--check", trial.factors.group, name) for name in checks)
        names = some(checks, _MOST_NAMED)
        have = "has" if len(checks) == 1 else "have"
        return f"{names} {have} far more {trial.words.records} than the rest, as checks do. {effect} {flags}."
    return None


def _flag(name: str, header: str, value: str) -> str:
    return f"{name} {shlex.quote(f'{header}={value}')}"
