"""``hsinet train``: validate a model on whole groups, then refit it on all rows."""

from collections.abc import Sequence
from pathlib import Path

from hsinet.commands.results.run import Run
from hsinet.commands.results.run_folder import run_folder
from hsinet.commands.settings.compose import settings
from hsinet.commands.settings.given_modules import ModelChoice, with_model
from hsinet.commands.settings.idle import refuse_idle
from hsinet.commands.settings.study import StudyInput
from hsinet.commands.settings.uses import Use
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput
from hsinet.training.cross_validation import validate


def train(
    table: Source | None = None,
    target: str | Sequence[str] = (),
    *,
    model: ModelChoice | None = None,
    group: str | None = None,
    id: str | None = None,
    join: Source | Sequence[Source] | None = None,
    sheet: str | None = None,
    where: Conditions | None = None,
    encoding: str | None = None,
    fold: str | None = None,
    test: Conditions | None = None,
    overrides: Sequence[str] | None = None,
    config_dir: Path | str | None = None,
    out: Path | str | None = None,
    overwrite: bool = False,
) -> Run:
    """Validate a model on groups that it never saw, and refit it on all rows.

    Args:
        table: A file or a DataFrame with a row per sample and a column per band.
        target: The columns to predict. Numbers mean regression, words classification.
        model: A name, as after ``model=``, or your own ``torch.nn.Module`` class, called as ``model(bands, outputs)``.
        group: The column of families or other groups, which no fold ever cuts. By default it is a column
            named like family, clone or tree; ``"none"`` validates row by row.
        id: The column of sample names (default ``id``). Rows that share one stay together.
        join: Lab sheets, matched on ``id``.
        sheet: Which sheet of a workbook to read.
        where: The rows to use: ``"site=North"``, a list of such, or ``{"site": "North", "year": [2020, 2021]}``.
        encoding: That of text tables, if it is not UTF-8.
        fold: A column of your own outer folds.
        test: The rows that make the one held-out fold, named as for ``where``.
        overrides: Settings, such as ``["model=mlp", "split.folds=10"]``.
        config_dir: A folder of your own Hydra configs.
        out: The run folder. With None, nothing is written or drawn.
        overwrite: Replace a finished run at ``out``.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=20).table
        >>> run = train(table, "heartwood_lignin", group="family", overrides=["model=pls", "model.components=3"])
        >>> run.metrics["counts"]["pls"]
        {'heartwood_lignin': {'rows': 40, 'groups': 10, 'components': 3}}
    """
    overrides = with_model(model, overrides)
    config = settings("train", overrides, config_dir)
    given = StudyInput(TableInput(table, id, join, sheet, where, encoding), target, group, fold, test)
    with run_folder(out, overwrite) as folder:
        study = given.read(config)
        refuse_idle(overrides, [Use("train", config, given.flags | {"out": out}, study.tasks)])
        validated = validate(config, study, folder.logs if folder else None, config_dir)
        run = Run(config, study, {config["model"]["name"]: validated}, Path(out) if out else None)
        if folder:
            run.write(folder, "train", given)
    return run
