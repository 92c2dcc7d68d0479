"""The analysis of a trial's lab values: variances, heritabilities and family BLUPs, with checks on them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from hsinet.breeding import diagnostics
from hsinet.breeding.from_table import Note
from hsinet.breeding.heritability import bootstrap_within_families, profile_interval
from hsinet.breeding.likelihood import CEILING
from hsinet.breeding.reml import FamilyEffects, fit_reml
from hsinet.breeding.trial import Trial
from hsinet.errors import InputError, number, one_of, some, whole
from hsinet.formats.tables import Table


@dataclass(frozen=True)
class AnalysisSettings:
    """The settings of a trial's analysis. The first four are those under ``heritability``."""

    factor: float  # times the family share of the variance: 4 for half-sibs
    interval: str  # profile or within_families
    level: float
    draws: int  # of the bootstrap within families
    tissues: list[str]  # traits that differ only in such a prefix are compared within trees
    seed: int

    def __post_init__(self) -> None:
        number("heritability.factor", self.factor, least=1)
        number("heritability.level", self.level, least=0.5, below=1)
        one_of("heritability.interval", self.interval, ("profile", "within_families"))
        whole("heritability.draws", self.draws, least=20, most=100_000)
        whole("seed", self.seed, least=0, most=2**32 - 1)
        if not isinstance(self.tissues, list) or not all(isinstance(name, str) for name in self.tissues):
            raise InputError("tissues must be a list of names, such as tissues=[bark,wood].")


@dataclass(repr=False)
class TrialAnalysis:
    """The mixed model of a trial, fitted to all its trees, and the tables that follow from it."""

    components: pd.DataFrame
    blups: pd.DataFrame
    notes: list[str]
    trial: Trial
    effects: FamilyEffects
    settings: AnalysisSettings

    @classmethod
    def fit(cls, trial: Trial, rows: Table, block: str | None, settings: AnalysisSettings) -> Self:
        """Fit each trait, refusing a design that cannot bear the model. Findings become notes of ``rows``."""
        if not trial.traits:
            raise InputError("Name at least one trait with --target.")
        effects = fit_reml(trial.cells)
        _refuse_unestimable(trial, effects, rows.source)
        bounds, p = profile_interval(trial.cells, effects, settings.level)
        if settings.interval == "within_families":
            bounds = bootstrap_within_families(
                trial.design, trial.values, settings.draws, settings.level, settings.seed
            )
        h2, lower, upper = settings.factor * np.vstack([effects.family_share, bounds])
        assays = trial.assays.T
        components = pd.DataFrame(
            {
                "target": trial.traits,
                **dict(
                    zip(("var_group", "var_group_block", "var_residual"), effects.variances.T, strict=True)
                ),
                "h2": h2,
                "h2_lower": lower,
                "h2_upper": upper,
                "p": p,
                "mean": effects.mean,
                "reliability": effects.reliability.mean(1, where=assays > 0),
                "groups": (assays > 0).sum(1),
                "trees": assays.sum(1),
                "reml_deviance": effects.deviance,
            }
        )
        trait, family = np.nonzero(assays)
        blups = pd.DataFrame(
            {
                "group": trial.families[family],
                "target": np.array(trial.traits, dtype=object)[trait],
                **{name: getattr(effects, name)[trait, family] for name in ("blup", "pev", "reliability")},
                "trees": assays[trait, family],
            }
        )
        _note_findings(trial, effects, h2, block, rows.note)
        return cls(components, blups, rows.notes, trial, effects, settings)

    @cached_property
    def concordance(self) -> pd.DataFrame:
        return diagnostics.concordance(self.trial).dropna()

    @property
    def tissue_pairs(self) -> list[tuple[int, int]]:
        """The traits that differ only in their tissue."""
        tissues = [*self.trial.bands.tissues, *self.settings.tissues]
        return diagnostics.tissue_pairs(self.trial.traits, tissues)

    @cached_property
    def tissue_contrasts(self) -> pd.DataFrame:
        return diagnostics.tissue_contrasts(self.trial, self.effects, self.tissue_pairs, self.settings.seed)

    @cached_property
    def band_heritability(self) -> pd.DataFrame:
        bands = diagnostics.band_shares(self.trial).dropna()
        return bands.assign(h2=bands.pop("share") * self.settings.factor)


def _refuse_unestimable(trial: Trial, effects: FamilyEffects, source: str) -> None:
    for position in np.flatnonzero(~effects.estimable):
        trait, assays = f"{source}: {trial.traits[position]!r}", trial.assays[:, position]
        families = np.count_nonzero(assays)
        if families < 2:
            raise InputError(f"{trait} has values in {families} of the families, and at least 2 are needed.")
        if assays.max() == 1:
            raise InputError(
                f"{trait} has one tree in each of {families} families, so family and residual variance cannot "
                "be told apart. Check that --group names the families, or add replicates."
            )
        raise InputError(
            f"{trait} has too few families that share a block, so family, block and residual variance cannot "
            "be told apart. Check --block, or leave it out."
        )


def _note_findings(
    trial: Trial, effects: FamilyEffects, h2: np.ndarray, block: str | None, note: Note
) -> None:
    one_block = (trial.cells.count.sum(1) > 0).sum(1) == 1
    single_trees = trial.cells.count.max((1, 2)) == 1
    left_out = ~effects.interaction & ~one_block
    findings = {
        f"{block!r} has one value, so the block and family×block terms are left out": one_block & bool(block),
        "Family×block is left out, as single-tree plots cannot tell it from the residual": left_out
        & single_trees,
        "Family×block is left out, as too few families share two blocks to tell it from family": (
            left_out & ~single_trees
        ),
        "Family×block variance is at its boundary, zero": effects.interaction
        & (effects.variances[:, 1] == 0),
        "Family variance is at its boundary, zero, so every BLUP is 0 and the families cannot be ranked": h2
        == 0,
        "Values do not vary within a family and block, so heritability and reliability are overstated if they "
        "are copies of one measurement": (effects.point >= CEILING).any(1),
        "Heritability is above 1, which suggests relatives closer than assumed (set heritability.factor: 4 for "
        "half-sibs, 2 for full-sibs, 1 for clones or lines), families that share their surroundings, or chance": (
            h2 > 1
        ),
    }
    for finding, holds in findings.items():
        if holds.any():
            note(f"{finding}: {some(np.array(trial.traits, dtype=object)[holds])}.")
