"""``hsinet blup``: variances, heritabilities and family BLUPs from a trial's lab values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from hsinet.breeding.analysis import AnalysisSettings, TrialAnalysis
from hsinet.breeding.from_table import build_trial
from hsinet.breeding.terms import Terms, factor_headers
from hsinet.building import Config
from hsinet.config import as_list
from hsinet.config.compose import compose_settings, refuse_idle
from hsinet.data.columns import encode_binary_traits
from hsinet.data.errors import screen_values
from hsinet.errors import check_choice
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.idle import ConfigContext, IdleRule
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

# The conditions under which a setting of the trial's analysis has no effect, and so is refused, in blup and in select.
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
Result = TypeVar("Result")


class BlupResult(TrialAnalysis, HasPage):
    """The result of :func:`blup`. Each table is an attribute, and a CSV file of the same name in the run folder."""

    def tables(self) -> dict[str, pd.DataFrame]:
        """The result's tables by name, without those that are empty for this design."""
        return {name: getattr(self, name) for name in _TABLES if len(getattr(self, name))}

    def answer(self) -> list[str]:
        """The report's conclusions: which traits differ between the groups, and whether the sites agree."""
        return [*blup_answer(self), *sites_answer(self)]

    def page(self) -> Page:
        """The page that is written as ``report.html``."""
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
    """Estimate heritabilities and family BLUPs from a trial's lab values, with a mixed model. No spectra are needed.

    Args:
        table: A file or a DataFrame with a row per tree or scan.
        target: The columns of the traits.
        group: The column of families, clones or lines. With ``parent`` it may be left out.
        block: The columns of field blocks, each nested in the site and in those before it.
        site: The column of sites, which adds family×site.
        fixed, covariate, random: Other fixed factors, slopes and random factors. ``a:b`` is an interaction.
        population: The column of provenances. A provenance's effect is added to its families' values in the ranking,
            but is not part of the heritability.
        subject: The column of individuals, where each was measured repeatedly.
        sire: The column of fathers; ``group`` is then the mother.
        pedigree: A file or a DataFrame with the columns id, dam and sire.
        markers: A file or a DataFrame of marker calls, with a row per group or id.
        kinship: A file or a DataFrame with the matrix of relationships among the groups or the ids.
        numbering: ``shared`` if the same number always means the same individual: in the table and in the file of
            relatives, or in both ``parent`` columns. Otherwise ``separate``. It is needed only if the data do not
            show which is true.
        row, column: The columns of positions, for a trend over each field.
        parent: The two columns of parents, where the rows are plots of crosses.
        check, candidates: The rows of check varieties, and of the groups that may be selected, as ``COL=VALUE``.
        ignore: Columns that look like part of the design, and are to stay out of the model.
        id, join, sheet, where, encoding, overrides, config_dir, out, overwrite: As for ``train``.

    Returns:
        The tables, such as ``components`` (heritabilities) and ``blups``, and the notes.

    Example:
        >>> import pandas as pd
        >>> trees = pd.DataFrame({"family": list("aaabbbccc"), "height": [4, 5, 6, 6, 7, 8, 8, 9, 10]})
        >>> blup(trees, "height", "family").components.var_group.round(2).tolist()
        [3.67]
    """
    config = compose_settings("blup", overrides, config_dir)
    analysis = analysis_settings(config)
    check_choice("unit", analysis.unit, ("auto", "parents", "crosses"))
    given = TableInput(table, id, join, sheet, where, encoding)
    terms = trial_terms(
        config, group, block, site=site, fixed=fixed, covariate=covariate, random=random, population=population,
        subject=subject, sire=sire, pedigree=pedigree, markers=markers, kinship=kinship, numbering=numbering,
        row=row, column=column, parent=parent, check=check, candidates=candidates, ignore=ignore, encoding=encoding,
    )  # fmt: skip

    def fit(rows: Table) -> BlupResult:
        return BlupResult.fit(build_trial(rows, as_list(target), terms), rows, analysis)

    with run_folder(out, overwrite) as run:
        rows = given.read(lab_only=as_list(target))
        result = fit(screen_trial(rows, as_list(target), terms, config, fit, describe_analysis_change))
        facts = trial_facts(result) | {"spectra": False, "several_traits": len(as_list(target)) > 1}
        # Refuse any setting that the user gave and that has no effect on this trial.
        refuse_idle(overrides, [ConfigContext("blup", config, facts, rules=TRIAL_RULES)])
        if run:
            run.write_tables(result.tables())
            result.page().write(run.path / "report.html")
            flags = {"target": result.trial.traits} | terms.flags | given.flags
            run.record("blup", config, flags, given.sources + terms.sources)
    return result


def analysis_settings(config: Config) -> AnalysisSettings:
    """Read the mixed model's settings from a command's ``config``, and check them before any work starts."""
    names = ("tissues", "seed", "traits", "shrinkage", "residual", "unit")
    return AnalysisSettings(**config["heritability"], **{name: config[name] for name in names})


def trial_terms(config: Config, group: str | None, block: str | Sequence[str] | None, **flags: Any) -> Terms:
    """Build the mixed model's terms from a command's design ``flags`` and the settings in its ``config``."""
    return Terms.from_flags(
        group, block, **flags, plots=config["plots"], rows_and_columns=config["rows_and_columns"]
    )


def trial_facts(analysis: TrialAnalysis) -> dict[str, object]:
    """What a fitted trial has, such as blocks or several sites. It decides which settings have no effect.

    The caller adds "spectra": whether predictions from spectra are among the traits.
    """
    trial = analysis.trial
    return {
        "tissue_pairs": analysis.tissue_pairs,
        "block": trial.terms.block,
        "several_traits": len(trial.traits) > 1,
        "sites": len(trial.model.sites) > 1,
        "field": trial.factors.columns_for("row", "column"),
        "crosses": trial.terms.parent,
    }


def screen_trial(
    rows: Table,
    columns: Sequence[str],
    terms: Terms,
    config: Config,
    analyse: Callable[[Table], Result],
    describe_difference: Callable[[Result, Result], str | None],
    calibrates: bool = False,
) -> Table:
    """Check a trial's lab values for data errors, and return the rows to analyse.

    For suspect values, the result is computed with them and without them. The run stops with an ``InputError`` if
    the two results differ, or if the values would raise the error of a calibration.

    Args:
        rows: The table.
        columns: The columns of lab values.
        terms: The trial's design.
        config: The command's settings, of which ``outliers`` is used.
        analyse: Computes the command's result from a table.
        describe_difference: Takes the results with and without the values. Returns how they differ, or None.
        calibrates: Whether the command also fits a calibration to the table's spectra.
    """

    def influence(table: Table, without: Table) -> str | None:
        """How the result from ``table`` differs from that ``without`` the suspect values; None if it does not."""
        was_disabled = log.disabled
        log.disabled = True  # the notes on these two fits are not for the user
        try:
            return describe_difference(analyse(replace(table, notes=[])), analyse(replace(without, notes=[])))
        finally:
            log.disabled = was_disabled

    rows = encode_binary_traits(rows, columns)
    places = [header for name in (*terms.places, *terms.fixed) for header in factor_headers(rows, name)]
    group = factor_headers(rows, terms.group)
    calibrates = calibrates and len(rows.bands) > 0
    return screen_values(
        rows, columns, config["outliers"], group, places, influence, calibrates, terms.covariate
    )


def describe_analysis_change(given: TrialAnalysis, without: TrialAnalysis) -> str | None:
    """Describe the first important difference between the analyses with (``given``) and ``without`` suspect values.

    Important is a change of h² by over 0.02 and over 10%, or of a BLUP by over its standard error. Returns None if
    there is no such change.
    """
    traits = given.components.merge(without.components, on="target", suffixes=("", "_without"))
    for trait in traits.itertuples():
        if abs(trait.h2 - trait.h2_without) > max(0.02, 0.1 * trait.h2_without):
            return f"the heritability would be {trait.h2:.2f} instead of {trait.h2_without:.2f}"
    blups = given.blups.merge(without.blups, on=["group", "target"], suffixes=("", "_without"))
    changed = blups[(blups["blup"] - blups["blup_without"]) ** 2 > blups["pev_without"]]
    if changed.empty:
        return None
    first = changed.iloc[0]
    return (
        f"the BLUP of {first['group']!r} would be {first['blup']:.3g} instead of {first['blup_without']:.3g}"
    )
