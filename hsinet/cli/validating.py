"""The validate command."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import hsinet
from hsinet.cli import flags
from hsinet.cli.outcome import new_folder, show

app = typer.Typer()


@app.command()
@flags.shared(flags.TABLE, flags.RUN)
def validate(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that holds a saved model.")],
    table: Annotated[Path, Argument(metavar="TABLE", help="New spectra, with their lab values.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[outliers=drop|keep]", help="What to do with data errors.")
    ] = None,
    target: Annotated[
        list[str] | None, Option(metavar="COL", help="A trait to check (default: all that the table has).")
    ] = None,
    level: Annotated[float | None, Option(help="The level of the intervals to check (default: 0.9).")] = None,
    group: Annotated[
        str | None, Option(metavar="COL", help="Families or other groups, whose rows are not independent.")
    ] = None,
    **given: Any,
) -> None:
    """Check a saved model against new lab values: does the calibration still hold?"""
    out = given.pop("out") or new_folder("validate")
    show(
        hsinet.validate(run, table, target, level=level, group=group, overrides=overrides, out=out, **given),
        out,
    )
