"""The command line of ``train``, ``sweep``, ``benchmark``, ``bands`` and ``rerun``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from hsinet.cli import flags
from hsinet.cli.flags import flag, with_flags
from hsinet.cli.running import run_and_show
from hsinet.errors import InputError

app = Typer()


@app.command()
@with_flags(flags.STUDY, flags.RUN)
def train(
    table: flags.TableFile, target: flags.Targets, overrides: flags.Overrides = None, **given: Any
) -> None:
    """Train, validate and save a model that predicts traits.

    The model is scored on groups that it did not see. It is then fitted on all rows and saved.
    """
    run_and_show("train", table=table, target=target, overrides=overrides, **given)


@app.command()
@with_flags(flags.STUDY, flags.RUN)
def sweep(
    table: flags.TableFile, target: flags.Targets, overrides: flags.Overrides = None, **given: Any
) -> None:
    """Find a model's best settings, and score them on unseen groups.

    Give settings several values, such as model=mlp model.activation=relu,tanh 'model.dropout=interval(0,0.5)'.
    If a sweep is interrupted, run the same command again to resume it.
    """
    run_and_show("sweep", table=table, target=target, overrides=overrides, **given)


@app.command()
@with_flags(
    flags.STUDY,
    flags.RUN,
    model=flag("NAME", "A model to compare with PLS, such as mlp. Repeat for several.", list[str]),
    suite=flag("FILE", "A YAML file that lists several tables and their flags, in place of TABLE.", Path),
    seeds=flag("N", "Repeat with N seeds, and report each score's mean and standard deviation.", int),
    reuse=flag(
        "RUN",
        "An earlier run with --suite or --seeds, whose results are reused. Repeat for several.",
        list[Path],
    ),
)
def benchmark(
    table: Annotated[
        str | None,
        Argument(metavar="TABLE", help="A table with one row per sample. Leave it out with --suite."),
    ] = None,
    target: flags.Targets = [],  # noqa: B006
    overrides: flags.Overrides = None,
    **given: Any,
) -> None:
    """Compare several models on the same folds.

    The report ranks the models, and tests whether their differences could be due to chance.
    """
    # With --suite there is no TABLE, so the parser has taken the first setting for one.
    if given["suite"] and table and "=" in table:
        overrides = [table, *(overrides or ())]
        table = None
    if not (given["suite"] or (table and target)):
        raise InputError("benchmark needs a TABLE and a --target, or a --suite.")
    run_and_show("benchmark", table=table and Path(table), target=target, overrides=overrides, **given)


@app.command()
@with_flags(flags.STUDY, flags.RUN)
def bands(
    table: flags.TableFile,
    target: flags.Targets,
    overrides: flags.Overrides = None,
    n: Annotated[
        int, Option("-n", "--n", metavar="N", help="The largest number of bands that the sensor can have.")
    ] = 8,
    **given: Any,
) -> None:
    """Choose the few wavelengths that a cheap sensor needs.

    The choice is scored on groups that were not used to make it.
    """
    run_and_show("bands", table=table, target=target, n=n, overrides=overrides, **given)


@app.command()
@with_flags(flags.RUN, table=flag("FILE", "The run's input table, if it has been moved.", Path))
def rerun(
    run: Annotated[Path, Argument(metavar="RUN", help="The run folder to repeat.")],
    overrides: flags.Overrides = None,
    **given: Any,
) -> None:
    """Repeat a run, and compare the results.

    It also says whether the data or your own code have changed since the first run.
    """
    run_and_show("rerun", run=run, overrides=overrides, **given)
