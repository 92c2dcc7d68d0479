"""What ``blup`` and ``select`` both make of their flags and settings."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from hsinet.breeding.analysis import AnalysisSettings, TrialAnalysis
from hsinet.breeding.design.factors import headers
from hsinet.breeding.terms import Terms
from hsinet.building import Config
from hsinet.data.errors import screen_values
from hsinet.formats.tables import Table

Answer = TypeVar("Answer")


def analysis_settings(config: Config) -> AnalysisSettings:
    """The mixed model's settings, checked before any work starts."""
    return AnalysisSettings(**config["heritability"], tissues=config["tissues"], seed=config["seed"])


def names(given: str | Sequence[str] | None) -> list[str]:
    """A flag that may be repeated, as a list."""
    return [given] if isinstance(given, str) else list(() if given is None else given)


def screen_trial(
    rows: Table,
    columns: Sequence[str],
    terms: Terms,
    config: Config,
    answer: Callable[[Table], Answer],
    difference: Callable[[Answer, Answer], str | None],
    calibrates: bool = False,
) -> Table:
    """The trial's rows after the check for data errors.

    Where values are contradicted, the ``answer`` is worked out with them and without them. The run stops if
    ``difference`` names a difference between the two, or if the command ``calibrates`` spectra and the values would
    raise that error.
    """

    def influence(table: Table, without: Table) -> str | None:
        log = logging.getLogger("hsinet")
        was_disabled, log.disabled = log.disabled, True  # the notes on these two fits are not for the user
        try:
            return difference(answer(replace(table, notes=[])), answer(replace(without, notes=[])))
        finally:
            log.disabled = was_disabled

    places = [header for name in (*terms.places, *terms.fixed) for header in headers(rows, name)]
    group = headers(rows, terms.group)
    calibrates = calibrates and len(rows.bands) > 0
    return screen_values(rows, columns, config["outliers"], group, places, influence, calibrates)


def change_of_analysis(given: TrialAnalysis, without: TrialAnalysis) -> str | None:
    """How some values change a trial's heritabilities and BLUPs, if by more than a user would overlook."""
    traits = given.components.merge(without.components, on="target", suffixes=("", "_without"))
    for trait in traits.itertuples():
        if abs(trait.h2 - trait.h2_without) > max(0.02, 0.1 * trait.h2_without):
            return f"the heritability would be {trait.h2:.2f} instead of {trait.h2_without:.2f}"
    blups = given.blups.merge(without.blups, on=["group", "target"], suffixes=("", "_without"))
    for blup in blups[(blups["blup"] - blups["blup_without"]) ** 2 > blups["pev_without"]].itertuples():
        return f"the BLUP of {blup.group!r} would be {blup.blup:.3g} instead of {blup.blup_without:.3g}"
    return None
