"""``hsinet benchmark``: several models on identical folds, and whether their differences are more than noise."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from hsinet.calibration.within import within_batches
from hsinet.commands.results.benchmark import Benchmark
from hsinet.commands.results.run_folder import run_folder
from hsinet.commands.results.suite import Suite
from hsinet.commands.settings.given_modules import ModelChoice, named_models
from hsinet.commands.settings.inputs import FairSpace
from hsinet.commands.settings.line_up import model_names, suited_models
from hsinet.commands.settings.study import StudyInput, band_choices
from hsinet.commands.suites.asking import suite_plan
from hsinet.commands.suites.running import run_suite
from hsinet.errors import InputError
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput
from hsinet.tuning.nested import Tuning
from hsinet.tuning.search import Search
from hsinet.tuning.standings import standings


def benchmark(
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
    suite: Path | str | None = None,
    seeds: int | None = None,
    reuse: Path | str | Sequence[Path | str] | None = None,
) -> Benchmark | Suite:
    """Validate several models on the same folds, and rank them.

    Args:
        table: A file or a DataFrame with a row per sample and a column per band.
        target: The columns to predict.
        model: Files of ``configs/model``, or of ``config_dir/model``, or your own ``torch.nn.Module`` classes.
            PLS is always among them, as the reference.
        overrides: Settings. One of ``model.*`` applies to the models that have it; if it has several values,
            those models are tuned inside each fold.
        group, id, join, sheet, where, encoding, fold, test, config_dir, overwrite: As for :func:`hsinet.train`.
        out: The run folder. With one, a call that was cut short resumes when it is repeated.
        suite: A YAML file of several tables, each with its own flags, in place of ``table``.
        seeds: Repeat the comparison with so many seeds. With this or ``suite``, the result is a :class:`Suite`,
            which has each score's mean and SD and no saved model.
        reuse: Run folders of earlier suites. What they found for the same data and settings is not fitted again.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=20).table
        >>> run = benchmark(table, "heartwood_lignin", model="kernel_ridge", group="family")
        >>> sorted(run.leaderboard["model"])
        ['kernel_ridge', 'pls']
    """
    given = StudyInput(TableInput(table, id, join, sheet, where, encoding), target, group, fold, test)
    space = FairSpace(overrides, config_dir)
    named = [*named_models(model), *filter(None, space.models)]
    if suite is not None or seeds is not None or space.seeds:
        plan = suite_plan(suite, given, named, overrides, seeds, config_dir)
        return run_suite(plan, suite, reuse, config_dir, out, overwrite)
    if reuse:
        raise InputError("--reuse takes the results of earlier suites, so it needs --suite or --seeds.")
    config = space.base
    names = model_names(space, named or config["benchmark"]["models"], config["benchmark"]["reference"])
    with ExitStack() as until_published, run_folder(out, overwrite) as folder:
        study = given.read(config, band_choices(space, names))
        names = names if named else suited_models(space, names, study)
        space.refuse_idle(names, given.flags | {"out": out, "model": named}, study.tasks)
        tuning = Tuning(
            space.sweep, study, [Search(space, [name], study.tasks) for name in names], config_dir
        )
        journal = until_published.enter_context(tuning.journal(out, given.flags))
        results = dict(zip(names, tuning.run(journal, folder.logs if folder else None), strict=True))
        order = standings(results, study.table.note, journal, partial(within_batches, study))
        tuned = {name: result for name, result in results.items() if result}
        chosen = {
            name: {key: tuned[name].winner.config[key] for key in ("model", "preprocess")} for name in order
        }
        config = tuned[order[0]].winner.config | {"benchmark": config["benchmark"] | {"models": chosen}}
        models = {name: tuned[name].validated for name in order}
        run = Benchmark(config, study, models, Path(out) if out else None, tuned=tuned)
        if folder:
            run.write(folder, "benchmark", given, model=named)
    return run
