"""The flags and printed lines of the commands that fit models."""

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
    """Validate a model on unseen groups, then refit and save it."""
    run_and_show("train", table=table, target=target, overrides=overrides, **given)


@app.command()
@with_flags(flags.STUDY, flags.RUN)
def sweep(
    table: flags.TableFile, target: flags.Targets, overrides: flags.Overrides = None, **given: Any
) -> None:
    """Find a model's best settings, with a nested score.

    Give settings several values, such as model=mlp model.activation=relu,tanh 'model.dropout=interval(0,0.5)'.
    If a sweep is cut short, give the same command again and it resumes.
    """
    run_and_show("sweep", table=table, target=target, overrides=overrides, **given)


@app.command()
@with_flags(
    flags.STUDY,
    flags.RUN,
    model=flag("NAME", "A model to compare with PLS; repeat for several.", list[str]),
    suite=flag("FILE", "A YAML file of several tables, each with its flags.", Path),
    seeds=flag("N", "Repeat with N seeds, for a mean and an SD.", int),
    reuse=flag("RUN", "An earlier suite, whose results need not be fitted again; repeatable.", list[Path]),
)
def benchmark(
    table: Annotated[str | None, Argument(metavar="TABLE", help="As for train; none with --suite.")] = None,
    target: flags.Targets = [],  # noqa: B006
    overrides: flags.Overrides = None,
    **given: Any,
) -> None:
    """Rank several models on the same folds, and test their differences."""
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
    n: Annotated[int, Option("-n", "--n", metavar="N", help="The most bands that the sensor can have.")] = 8,
    **given: Any,
) -> None:
    """Choose the few bands that a cheap sensor needs, and score the choice on unseen groups."""
    run_and_show("bands", table=table, target=target, n=n, overrides=overrides, **given)


@app.command()
@with_flags(flags.RUN, table=flag("FILE", "The table, if it is no longer where the run found it.", Path))
def rerun(
    run: Annotated[Path, Argument(metavar="RUN", help="The run folder to repeat.")],
    overrides: flags.Overrides = None,
    **given: Any,
) -> None:
    """Repeat a run from its folder, and say whether the data, your code or the results have changed."""
    run_and_show("rerun", run=run, overrides=overrides, **given)
