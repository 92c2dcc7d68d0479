"""``hsinet sweep``: search over settings, and validate the search itself on groups that it never saw."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from hsinet.commands.results.run_folder import run_folder
from hsinet.commands.results.sweep import Sweep
from hsinet.commands.settings.given_modules import ModelChoice, with_model
from hsinet.commands.settings.space import Space
from hsinet.commands.settings.study import StudyInput, band_choices
from hsinet.errors import InputError
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput
from hsinet.tuning.nested import Tuning
from hsinet.tuning.search import Search
from hsinet.tuning.ties import refuse_ties


def sweep(
    table: Source | None = None,
    target: str | Sequence[str] = (),
    *,
    model: ModelChoice | Sequence[ModelChoice] | None = None,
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
) -> Sweep:
    """Find the best setting, and report how well such a search does on groups that had no say in it.

    Args:
        table: A file or a DataFrame with a row per sample and a column per band.
        target: The columns to predict.
        model: As for :func:`hsinet.train`, or several to choose among.
        overrides: Settings, some with several values in Hydra's sweep syntax, as in
            ``["model=mlp", "model.activation=relu,tanh"]``.
        group, id, join, sheet, where, encoding, fold, test, config_dir, overwrite: As for :func:`hsinet.train`.
        out: The run folder. With one, a call that was cut short resumes when it is repeated.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=20).table
        >>> run = sweep(table, "heartwood_lignin", group="family", overrides=["model=pls", "model.components=1,3"])
        >>> len(run.trials), len(run.choices)
        (2, 5)
    """
    given = StudyInput(TableInput(table, id, join, sheet, where, encoding), target, group, fold, test)
    space = Space("sweep", with_model(model, overrides), config_dir)
    space.check(space.models)
    if len(space.models) == 1 and not space.dimensions(space.models[0]):
        raise InputError(
            "There is nothing to sweep. Give a setting several values: model=mlp model.lr=0.01,0.001."
            + " Seeds are repeats: benchmark --seeds gives a score's mean and SD over them."
            * bool(space.seeds)
        )
    with ExitStack() as until_published, run_folder(out, overwrite) as folder:
        config = space.base
        study = given.read(config, band_choices(space, space.models))
        space.refuse_idle(space.models, given.flags | {"out": out}, study.tasks)
        search = Search(space, space.models, study.tasks)
        if not search.has_choice:
            raise InputError(f"There is nothing to sweep: {' '.join(search.lines)} comes to one setting.")
        tuning = Tuning(space.sweep, study, [search], config_dir)
        journal = until_published.enter_context(tuning.journal(out, given.flags))
        [tuned] = tuning.run(journal, folder.logs if folder else None)
        if tuned is None or (tuned.trials["status"] == "failed").all():
            journal.discard()
            raise InputError("Training diverged with every setting. Try a lower model.lr.")
        refuse_ties([tuned.trials], study.table.note, journal)
        config = tuned.winner.config | {"sweep": config["sweep"] | {"params": search.lines}}
        name = "sweep" if len(space.models) > 1 else config["model"]["name"]
        run = Sweep(config, study, {name: tuned.validated}, Path(out) if out else None, tuned=tuned)
        if folder:
            run.write(folder, "sweep", given)
    return run
