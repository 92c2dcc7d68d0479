"""The sweep and benchmark commands."""

from typing import Annotated, Any

import typer

import hsinet
from hsinet.cli import flags

app = typer.Typer()

Models = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A model to compare with PLS; repeat for several.")
]


@app.command()
def sweep(
    table: flags.TableFile,
    target: flags.Targets,
    overrides: flags.Overrides = None,
    group: flags.Group = None,
    id: flags.Id = None,
    join: flags.Join = None,
    sheet: flags.Sheet = None,
    where: flags.Where = None,
    encoding: flags.Encoding = None,
    fold: flags.Fold = None,
    test: flags.Test = None,
    out: flags.Out = None,
    overwrite: flags.Overwrite = False,
    config_dir: flags.ConfigDir = None,
) -> None:
    """Find a model's best settings, with a nested score.

    Give settings several values, such as model=mlp model.activation=relu,tanh 'model.dropout=interval(0,0.5)'.
    If a sweep is cut short, give the same command again and it resumes.
    """
    _run("sweep", dict(locals()))


@app.command()
def benchmark(
    table: flags.TableFile,
    target: flags.Targets,
    overrides: flags.Overrides = None,
    model: Models = None,
    group: flags.Group = None,
    id: flags.Id = None,
    join: flags.Join = None,
    sheet: flags.Sheet = None,
    where: flags.Where = None,
    encoding: flags.Encoding = None,
    fold: flags.Fold = None,
    test: flags.Test = None,
    out: flags.Out = None,
    overwrite: flags.Overwrite = False,
    config_dir: flags.ConfigDir = None,
) -> None:
    """Rank several models on the same folds, and test their differences."""
    _run("benchmark", dict(locals()))


def _run(command: str, given: dict[str, Any]) -> None:
    from hsinet.cli.outcome import show_run
    from hsinet.commands.results.run_folder import new_name

    run = getattr(hsinet, command)(**given | {"out": given["out"] or new_name(command)})
    print(*run.answer(), sep="\n", end="\n\n")
    show_run(run, given["config_dir"])
