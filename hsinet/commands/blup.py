"""``hsinet blup``: variances, heritabilities and family BLUPs from a trial's lab values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hsinet.breeding import diagnostics
from hsinet.breeding.from_table import Note, trial_of
from hsinet.breeding.heritability import bootstrap_within_families, profile_interval
from hsinet.breeding.likelihood import CEILING
from hsinet.breeding.reml import FamilyEffects, fit_reml
from hsinet.breeding.trial import Trial
from hsinet.building import Config
from hsinet.commands.results.run_folder import run_folder
from hsinet.commands.settings.compose import settings
from hsinet.commands.settings.idle import refuse_idle
from hsinet.commands.settings.uses import Use
from hsinet.datamodules.outliers import screen_values
from hsinet.errors import InputError, number, one_of, some, whole
from hsinet.formats.tables import Table, write_table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput

if TYPE_CHECKING:
    from hsinet.report.page import Page


@dataclass(repr=False)
class BlupResult:
    """Each table is the file of the same name in the run folder."""

    components: pd.DataFrame
    blups: pd.DataFrame
    notes: list[str]
    trial: Trial
    effects: FamilyEffects
    config: Config

    @cached_property
    def concordance(self) -> pd.DataFrame:
        return diagnostics.concordance(self.trial).dropna()

    @property
    def tissue_pairs(self) -> list[tuple[int, int]]:
        """The traits that differ only in their tissue."""
        tissues = [*self.trial.bands.tissues, *self.config["tissues"]]
        return diagnostics.tissue_pairs(self.trial.traits, tissues)

    @cached_property
    def tissue_contrasts(self) -> pd.DataFrame:
        return diagnostics.tissue_contrasts(self.trial, self.effects, self.tissue_pairs, self.config["seed"])

    @cached_property
    def band_heritability(self) -> pd.DataFrame:
        bands = diagnostics.band_shares(self.trial).dropna()
        return bands.assign(h2=bands.pop("share") * self.config["heritability"]["factor"])

    def write_tables(self, folder: Path) -> None:
        for name in ("components", "blups", "concordance", "tissue_contrasts", "band_heritability"):
            if len(table := getattr(self, name)):
                write_table(table, folder / f"{name}.csv")

    def page(self) -> "Page":
        from hsinet.report.blup import blup_page

        checks = self.concordance, self.tissue_contrasts, self.band_heritability
        return blup_page(self.components, self.blups, *checks, self.notes)

    def __repr__(self) -> str:
        return self.components.to_string(index=False)

    def _repr_html_(self) -> str:
        return self.page().frame()


def blup(
    table: Source,
    target: str | Sequence[str],
    group: str,
    block: str | None = None,
    *,
    id: str | None = None,
    join: Source | Sequence[Source] | None = None,
    sheet: str | None = None,
    where: Conditions | None = None,
    encoding: str | None = None,
    overrides: Sequence[str] | None = None,
    config_dir: Path | str | None = None,
    out: Path | str | None = None,
    overwrite: bool = False,
) -> BlupResult:
    """Fit ``trait = block + family + family×block + residual`` to each target, by REML. It needs no spectra."""
    config = settings("blup", overrides, config_dir)
    check_mixed_model(config)
    given = TableInput(table, id, join, sheet, where, encoding)
    with run_folder(out, overwrite) as run:
        rows = screen_values(given.read(), names(target), config["outliers"])
        trial = trial_of(rows, names(target), group, block)
        result = analyse(trial, rows, block, config)
        refuse_idle(overrides, [Use("blup", config, {"tissue_pairs": result.tissue_pairs})])
        if run:
            result.write_tables(run.path)
            result.page().write(run.path / "report.html")
            flags = {"target": trial.traits, "group": group, "block": block} | given.flags
            run.record("blup", config, flags, given.sources)
    return result


def check_mixed_model(config: Config) -> None:
    """Refuse a bad setting before any work starts."""
    heritability = config["heritability"]
    number("heritability.factor", heritability["factor"], least=1)
    number("heritability.level", heritability["level"], least=0.5, below=1)
    one_of("heritability.interval", heritability["interval"], ("profile", "within_families"))
    whole("heritability.draws", heritability["draws"], least=20, most=100_000)
    whole("seed", config["seed"], least=0, most=2**32 - 1)
    if not isinstance(config["tissues"], list) or not all(
        isinstance(each, str) for each in config["tissues"]
    ):
        raise InputError("tissues must be a list of names, such as tissues=[bark,wood].")


def names(given: str | Sequence[str] | None) -> list[str]:
    """A flag that may be repeated, as a list."""
    return [given] if isinstance(given, str) else [] if given is None else list(given)


def analyse(trial: Trial, rows: Table, block: str | None, config: Config) -> BlupResult:
    """Fit the mixed model to all trees, refusing a design that cannot bear it."""
    if not trial.traits:
        raise InputError("Name at least one trait with --target.")
    effects = fit_reml(trial.cells)
    _refuse_unestimable(trial, effects, rows.source)
    heritability = config["heritability"]
    bounds, p = profile_interval(trial.cells, effects, heritability["level"])
    if heritability["interval"] == "within_families":
        bounds = bootstrap_within_families(
            trial.design, trial.values, heritability["draws"], heritability["level"], config["seed"]
        )
    h2, lower, upper = heritability["factor"] * np.vstack([effects.family_share, bounds])
    assays = trial.assays.T
    components = pd.DataFrame(
        {
            "target": trial.traits,
            **dict(zip(("var_group", "var_group_block", "var_residual"), effects.variances.T, strict=True)),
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
    return BlupResult(components, blups, rows.notes, trial, effects, config)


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
