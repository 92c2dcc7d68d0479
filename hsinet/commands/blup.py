"""``hsinet blup``: variances, heritabilities and family BLUPs from a trial's lab values."""

from collections.abc import Sequence
from pathlib import Path

from hsinet.breeding.from_table import trial_of
from hsinet.breeding.terms import Terms
from hsinet.commands.results.blup import BlupResult
from hsinet.commands.results.run_folder import run_folder
from hsinet.commands.settings.compose import settings
from hsinet.commands.settings.idle import refuse_idle
from hsinet.commands.settings.trials import analysis_settings, change_of_analysis, names, screen_trial
from hsinet.commands.settings.uses import Use
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput


def blup(
    table: Source,
    target: str | Sequence[str],
    group: str,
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
        group: The column of families.
        block: The columns of field blocks, each nested in the site and in those before it.
        site: The column of sites, which adds family×site.
        fixed, covariate, random: Other fixed factors, slopes and random factors. ``a:b`` is an interaction.
        population: The column of provenances. They count in a family's rank, and not in heritability.
        subject: The column of individuals, where each was measured repeatedly.
        sire: The column of fathers; ``group`` is then the mother.
        pedigree: A file or a DataFrame with the columns id, dam and sire.
        markers: A file or a DataFrame of marker calls, with a row per group or id.
        kinship: A file or a DataFrame with the matrix of relationships among the groups or the ids.
        numbering: ``shared`` if tree 7 is also the parent or relative 7, and ``separate`` if it is not. It is needed
            only where the data do not tell.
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
    given = TableInput(table, id, join, sheet, where, encoding)
    terms = Terms.of(
        group, block, site=site, fixed=fixed, covariate=covariate, random=random, population=population,
        subject=subject, sire=sire, pedigree=pedigree, markers=markers, kinship=kinship, numbering=numbering,
        ignore=ignore, plots=config["plots"], encoding=encoding,
    )  # fmt: skip

    def fit(rows: Table) -> BlupResult:
        return BlupResult.fit(trial_of(rows, names(target), terms), rows, analysis)

    with run_folder(out, overwrite) as run:
        rows = given.read(lab_only=names(target))
        result = fit(screen_trial(rows, names(target), terms, config, fit, change_of_analysis))
        refuse_idle(
            overrides, [Use("blup", config, {"tissue_pairs": result.tissue_pairs, "block": terms.block})]
        )
        if run:
            result.write_tables(run.path)
            result.page().write(run.path / "report.html")
            flags = {"target": result.trial.traits} | terms.flags | given.flags
            run.record("blup", config, flags, given.sources + terms.sources)
    return result
