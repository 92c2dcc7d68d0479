"""The sweep and benchmark commands."""

from typing import Annotated, Any

import typer

from hsinet.cli import flags
from hsinet.cli.outcome import run_and_show

app = typer.Typer()

Models = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A model to compare with PLS; repeat for several.")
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
    table: flags.TableFile,
    target: flags.Targets,
    overrides: flags.Overrides = None,
    model: Models = None,
    **given: Any,
) -> None:
    """Rank several models on the same folds, and test their differences."""
    run_and_show("benchmark", table=table, target=target, overrides=overrides, model=model, **given)
