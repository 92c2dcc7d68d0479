"""``hsinet blup``: variances, heritabilities and family BLUPs from a trial's lab values."""

from collections.abc import Sequence
from pathlib import Path

from hsinet.breeding.from_table import trial_of
from hsinet.commands.results.blup import BlupResult
from hsinet.commands.results.run_folder import run_folder
from hsinet.commands.settings.compose import settings
from hsinet.commands.settings.idle import refuse_idle
from hsinet.commands.settings.trials import analysis_settings, names
from hsinet.commands.settings.uses import Use
from hsinet.datamodules.outliers import screen_values
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput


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
    """Fit ``trait = block + family + family×block + residual`` to each target, by REML. It needs no spectra.

    Args:
        table: A file or a DataFrame with a row per tree or scan.
        target: The traits.
        group: The column of families.
        block: The column of field blocks.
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
    with run_folder(out, overwrite) as run:
        rows = screen_values(given.read(), names(target), config["outliers"])
        trial = trial_of(rows, names(target), group, block)
        result = BlupResult.fit(trial, rows, block, analysis)
        refuse_idle(overrides, [Use("blup", config, {"tissue_pairs": result.tissue_pairs})])
        if run:
            result.write_tables(run.path)
            result.page().write(run.path / "report.html")
            flags = {"target": trial.traits, "group": group, "block": block} | given.flags
            run.record("blup", config, flags, given.sources)
    return result
