"""The validate, sample and transfer commands."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import hsinet
from hsinet.cli import flags
from hsinet.cli.flags import new_folder, run_and_show, show

app = typer.Typer()


@app.command()
@flags.shared(flags.TABLE)
def sample(
    table: flags.TableFile,
    out: Annotated[Path, Option(metavar="FILE", help="The table of picks to write.")],
    n: Annotated[int, Option("-n", "--n", help="How many samples.")] = 20,
    model: Annotated[
        Path | None,
        Option(
            metavar="RUN",
            help="Prefer what a run of train has not seen, or families that select is unsure of.",
        ),
    ] = None,
    target: Annotated[
        list[str] | None,
        Option(
            metavar="COL", help="Pass over samples that have this lab value (default: the run's targets)."
        ),
    ] = None,
    group: Annotated[
        str | None,
        Option(metavar="COL", help="Groups to spread the picks over (default: named like family), or none."),
    ] = None,
    overwrite: flags.Overwrite = False,
    config_dir: flags.ConfigDir = None,
    **given: Any,
) -> None:
    """Choose the scans to send to the lab."""
    result = hsinet.sample(
        table,
        n,
        model=model,
        target=target,
        group=group,
        out=out,
        overwrite=overwrite,
        config_dir=config_dir,
        **given,
    )
    print(f"{result.summary}\nWrote {out}.")


@app.command()
@flags.shared(flags.TABLE, flags.RUN)
def transfer(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that train, sweep or benchmark wrote.")],
    new: Annotated[
        Path,
        Option(
            metavar="TABLE", help="Standards scanned on the new instrument; with lab values, or with --old."
        ),
    ],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[outliers=drop|keep]", show_default=False)
    ] = None,
    old: Annotated[
        Path | None,
        Option(metavar="TABLE", help="The same samples on the model's instrument, matched on --id."),
    ] = None,
    target: Annotated[
        list[str] | None, Option(metavar="COL", help="Move only this trait; repeat for several.")
    ] = None,
    method: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="none, offset, pds, refit, bias or slope (default: the one that does best).",
        ),
    ] = None,
    training: Annotated[
        Path | None, Option(metavar="TABLE", help="For a refit: the training table, if it has moved since.")
    ] = None,
    new_where: Annotated[
        list[str] | None, Option(metavar="COL=VALUE", help="As --where, in --new alone.")
    ] = None,
    old_where: Annotated[
        list[str] | None, Option(metavar="COL=VALUE", help="As --where, in --old alone.")
    ] = None,
    **given: Any,
) -> None:
    """Move a saved model to another instrument."""
    run_and_show(
        "transfer", run=run, new=new, old=old, target=target, method=method, training=training, new_where=new_where,
        old_where=old_where, overrides=overrides, **given,
    )  # fmt: skip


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
