"""The sweep and benchmark commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hsinet.cli import flags
from hsinet.cli.outcome import run_and_show
from hsinet.errors import InputError

app = typer.Typer()

Models = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A model to compare with PLS; repeat for several.")
]
SuiteFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A YAML file of several tables, each with its flags.")
]
Seeds = Annotated[int | None, typer.Option(metavar="N", help="Repeat with N seeds, for a mean and an SD.")]
Reuse = Annotated[
    list[Path] | None,
    typer.Option(metavar="RUN", help="An earlier suite, whose results need not be fitted again; repeatable."),
]


@app.command()
@flags.shared(flags.STUDY, flags.RUN)
def sweep(
    table: flags.TableFile, target: flags.Targets, overrides: flags.Overrides = None, **given: Any
) -> None:
    """Find a model's best settings, with a nested score.

    Give settings several values, such as model=mlp model.activation=relu,tanh 'model.dropout=interval(0,0.5)'.
    If a sweep is cut short, give the same command again and it resumes.
    """
    run_and_show("sweep", table=table, target=target, overrides=overrides, **given)


@app.command()
@flags.shared(flags.STUDY, flags.RUN)
def benchmark(
    table: Annotated[
        str | None, typer.Argument(metavar="TABLE", help="As for train; none with --suite.")
    ] = None,
    target: flags.Targets = [],  # noqa: B006
    overrides: flags.Overrides = None,
    model: Models = None,
    suite: SuiteFile = None,
    seeds: Seeds = None,
    reuse: Reuse = None,
    **given: Any,
) -> None:
    """Rank several models on the same folds, and test their differences."""
    if suite and table and "=" in table:
        overrides, table = [table, *(overrides or ())], None
    if not (suite or (table and target)):
        raise InputError("benchmark needs a TABLE and a --target, or a --suite.")
    given |= {"model": model, "suite": suite, "seeds": seeds, "reuse": reuse}
    run_and_show("benchmark", table=table and Path(table), target=target, overrides=overrides, **given)
