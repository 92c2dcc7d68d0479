"""``hsinet blup``: variances, heritabilities and family BLUPs from a trial's lab values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from hsinet.breeding.analysis import AnalysisSettings, TrialAnalysis
from hsinet.breeding.from_table import trial_of
from hsinet.breeding.terms import Terms, headers
from hsinet.building import Config
from hsinet.config import as_list
from hsinet.config.compose import refuse_idle, settings
from hsinet.data.columns import with_yes_or_no_as_numbers
from hsinet.data.errors import screen_values
from hsinet.errors import one_of
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.idle import IdleRule, Use
from hsinet.progress import log
from hsinet.report.blup import blup_answer, blup_page, sites_answer
from hsinet.report.page import HasPage, Page
from hsinet.runs.call import repeatable
from hsinet.runs.folder import run_folder

_TABLES = (
    "components", "variances", "covariances", "blups", "parents", "individuals", "field", "field_correlations",
    "sites", "site_agreement", "concordance", "tissue_contrasts",
    "band_heritability",
)  # fmt: skip

# When the settings of a trial's analysis have no effect, in blup and in select.
TRIAL_RULES = (
    IdleRule(
        "heritability.draws",
        lambda use: use["heritability.interval"] == "profile",
        "on the profile interval. Add heritability.interval=within_families.",
    ),
    IdleRule("plots", lambda use: use.lacks("block"), "without --block.", unless="plots=false"),
    IdleRule(
        "traits",
        lambda use: use.lacks("several_traits") and use.lacks("spectra"),
        "with one trait.",
        unless="traits=separate",
    ),
    IdleRule(
        "shrinkage",
        lambda use: use.lacks("spectra") and (use["traits"] == "separate" or use.lacks("several_traits")),
        "unless several traits are fitted together, with traits=joint.",
    ),
    IdleRule("residual", lambda use: use.lacks("sites"), "without several sites.", unless="residual=shared"),
    IdleRule(
        "rows_and_columns",
        lambda use: use.lacks("field"),
        "without --row and --column.",
    ),
    IdleRule("unit=parents unit=crosses", lambda use: use.lacks("crosses"), "without --parent."),
    IdleRule(
        "tissues",
        lambda use: use.lacks("tissue_pairs"),
        "since no two targets differ only in one of these prefixes.",
        unless="tissues=[]",
    ),
    IdleRule(
        "seed",
        lambda use: (
            use["heritability.interval"] == "profile"
            and use.lacks("tissue_pairs")
            and (use.command == "blup" or use.lacks("folds") or (use.lacks("spectra") and use.own_folds))
        ),
        "here, since nothing is drawn at random.",
    ),
)
Answer = TypeVar("Answer")


class BlupResult(TrialAnalysis, HasPage):
    """What ``blup`` returns. Each of its tables is the file of the same name in the run folder."""

    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that have rows, by name."""
        return {name: getattr(self, name) for name in _TABLES if len(getattr(self, name))}

    def answer(self) -> list[str]:
        """Which traits differ between families, and whether the sites agree, in plain words."""
        return [*blup_answer(self), *sites_answer(self)]

    def page(self) -> Page:
        return blup_page(self)

    def __repr__(self) -> str:
        return self.components.to_string(index=False)


@repeatable
def blup(
    table: Source,
    target: str | Sequence[str],
    group: str | None = None,
    block: str | Sequence[str] | None = None,
    *,
    site: str | None = None,
    fixed: str | Sequence[str] | None = None,
    covariate: str | Sequence[str] | None = None,
    random: str | Sequence[str] | None = None,
    population: str | None = None,
    subject: str | None = None,
    sire: str | None = None,
    pedigree: Source | None = None,
    markers: Source | None = None,
    kinship: Source | None = None,
    numbering: str | None = None,
    row: str | None = None,
    column: str | None = None,
    parent: Sequence[str] | None = None,
    check: Conditions | None = None,
    candidates: Conditions | None = None,
    ignore: str | Sequence[str] | None = None,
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
    """Fit the trial's mixed model to each target, by REML. It needs no spectra.

    Args:
        table: A file or a DataFrame with a row per tree or scan.
        target: The traits.
        group: The column of families, clones or lines. With ``parent`` it may be left out.
        block: The columns of field blocks, each nested in the site and in those before it.
        site: The column of sites, which adds family×site.
        fixed, covariate, random: Other fixed factors, slopes and random factors. ``a:b`` is an interaction.
        population: The column of provenances. They count in a family's rank, and not in heritability.
        subject: The column of individuals, where each was measured repeatedly.
        sire: The column of fathers; ``group`` is then the mother.
        pedigree: A file or a DataFrame with the columns id, dam and sire.
        markers: A file or a DataFrame of marker calls, with a row per group or id.
        kinship: A file or a DataFrame with the matrix of relationships among the groups or the ids.
        numbering: ``shared`` if tree 7 is also the relative 7, or with ``parent`` if female 7 is also male 7. Else
            ``separate``. It is needed only where the data do not tell.
        row, column: The columns of positions, for a trend over each field.
        parent: The two columns of parents, where the rows are plots of crosses.
        check, candidates: The rows of checks, and of the groups that may be kept, as ``COL=VALUE``.
        ignore: Columns that look like part of the design, and are to stay out of the model.
        id, join, sheet, where, encoding, overrides, config_dir, out, overwrite: As for ``train``.

    Example:
        >>> import pandas as pd
        >>> trees = pd.DataFrame({"family": list("aaabbbccc"), "height": [4, 5, 6, 6, 7, 8, 8, 9, 10]})
        >>> blup(trees, "height", "family").components.var_group.round(2).tolist()
        [3.67]
    """
    config = settings("blup", overrides, config_dir)
    analysis = analysis_settings(config)
    one_of("unit", analysis.unit, ("auto", "parents", "crosses"))
    given = TableInput(table, id, join, sheet, where, encoding)
    terms = trial_terms(
        config, group, block, site=site, fixed=fixed, covariate=covariate, random=random, population=population,
        subject=subject, sire=sire, pedigree=pedigree, markers=markers, kinship=kinship, numbering=numbering,
        row=row, column=column, parent=parent, check=check, candidates=candidates, ignore=ignore, encoding=encoding,
    )  # fmt: skip

    def fit(rows: Table) -> BlupResult:
        return BlupResult.fit(trial_of(rows, as_list(target), terms), rows, analysis)

    with run_folder(out, overwrite) as run:
        rows = given.read(lab_only=as_list(target))
        result = fit(screen_trial(rows, as_list(target), terms, config, fit, change_of_analysis))
        facts = trial_facts(result) | {"spectra": False, "several_traits": len(as_list(target)) > 1}
        refuse_idle(overrides, [Use("blup", config, facts, rules=TRIAL_RULES)])
        if run:
            run.write_tables(result.tables())
            result.page().write(run.path / "report.html")
            flags = {"target": result.trial.traits} | terms.flags | given.flags
            run.record("blup", config, flags, given.sources + terms.sources)
    return result


def analysis_settings(config: Config) -> AnalysisSettings:
    """The mixed model's settings, checked before any work starts."""
    names = ("tissues", "seed", "traits", "shrinkage", "residual", "unit")
    return AnalysisSettings(**config["heritability"], **{name: config[name] for name in names})


def trial_terms(config: Config, group: str | None, block: str | Sequence[str] | None, **flags: Any) -> Terms:
    """The model's terms, from a command's flags and settings."""
    return Terms.of(group, block, **flags, plots=config["plots"], rows_and_columns=config["rows_and_columns"])


def trial_facts(analysis: TrialAnalysis) -> dict[str, object]:
    """What ``TRIAL_RULES`` ask about a trial, but for whether spectra are among its traits."""
    trial = analysis.trial
    return {
        "tissue_pairs": analysis.tissue_pairs,
        "block": trial.terms.block,
        "several_traits": len(trial.traits) > 1,
        "sites": len(trial.model.sites) > 1,
        "field": trial.factors.of_flags("row", "column"),
        "crosses": trial.terms.parent,
    }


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
        was_disabled = log.disabled
        log.disabled = True  # the notes on these two fits are not for the user
        try:
            return difference(answer(replace(table, notes=[])), answer(replace(without, notes=[])))
        finally:
            log.disabled = was_disabled

    rows = with_yes_or_no_as_numbers(rows, columns)
    places = [header for name in (*terms.places, *terms.fixed) for header in headers(rows, name)]
    group = headers(rows, terms.group)
    calibrates = calibrates and len(rows.bands) > 0
    return screen_values(
        rows, columns, config["outliers"], group, places, influence, calibrates, terms.covariate
    )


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
