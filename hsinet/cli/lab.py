"""The flags and printed lines of the commands of a lab's daily work."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

import hsinet
from hsinet.cli import flags
from hsinet.cli.flags import files_and_settings, flag, with_flags
from hsinet.cli.running import run_and_show
from hsinet.cli.scans import PLOTS
from hsinet.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

app = Typer()
_MOST_FILES = 6  # that are named
_MOST_ROWS = 24  # that are printed


@app.command()
@with_flags(
    flags.SCANS,
    PLOTS,
    flags.TABLE,
    flags.OVERWRITE,
    flags.CONFIG_DIR,
    level=flag("SHARE", "The share of rows that the intervals are to cover (default: 0.9).", float),
    watch=flag("FOLDER", "Predict each file that arrives there, and add its rows to --out.", Path),
    group=flag("COL", "For a select run: the new families."),
    block=flag("COL", "For a select run: their blocks."),
)
def predict(
    run: flags.SavedRun,
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="INPUT... [KEY=VALUE]...", help="Tables, or scans with settings such as roi=disc."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="The table to write. For maps: NAME.hdr, or 'maps/{scan}.hdr'."),
    ] = None,
    **given: Any,
) -> None:
    """Apply a saved model to new tables, spectrometer files or cubes."""
    files, overrides = files_and_settings(inputs or [])
    if given["watch"]:
        hsinet.predict(run, files, out=out, overrides=overrides, show=_print_arrival, **given)
        return
    result = hsinet.predict(run, files, out=out, overrides=overrides, **given)
    rows = result.predictions
    if len(rows) and (out is None or len(rows) <= _MOST_ROWS):
        print(_as_text(rows.head(_MOST_ROWS)))
    if result.files:
        more = f" and {len(result.files) - _MOST_FILES:,} more" if len(result.files) > _MOST_FILES else ""
        print(f"Wrote {', '.join(map(str, result.files[:_MOST_FILES]))}{more}.")
    elif len(rows) > _MOST_ROWS:
        print(f"These are {_MOST_ROWS} of {len(rows):,} rows. For all, add --out predicted.csv.")
    # A row without a spectrum is marked too, but has no distance.
    measured = result.predictions.filter(regex="^(spectral_)?distance$").notna().all(axis=1)
    if "outside" in result.predictions and (count := result.predictions["outside"][measured].sum()):
        print(
            f"{count:,} of {len(result.predictions):,} rows are unlike the training spectra: see 'outside'."
        )
    if result.failures:
        raise InputError(f"{out or 'The result'} lacks the files named above.")


def _as_text(rows: "pd.DataFrame") -> str:
    """Predictions as a terminal shows them. Control characters in a user's names are not passed on."""
    text = rows.to_string(
        index=False,
        na_rep="",
        float_format=lambda value: f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}",
    )
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)


def _print_arrival(rows: "pd.DataFrame") -> None:
    more = f"\nand {len(rows) - _MOST_ROWS:,} more rows" if len(rows) > _MOST_ROWS else ""
    print(f"{_as_text(rows.head(_MOST_ROWS).drop(columns=['modified', 'model']))}{more}\n", flush=True)


@app.command()
@with_flags(
    flags.TABLE,
    flags.OUT,
    flags.OVERWRITE,
    by=flag("COL", "The groups to compare, such as the variety or the day of scanning."),
)
def inspect(table: flags.TableFile, **given: Any) -> None:
    """Look at spectra without lab values: by group, in principal components, and the odd scans."""
    run_and_show("inspect", table=table, **given)


@app.command()
@with_flags(
    flags.TABLE,
    flags.RUN,
    target=flag("COL", "A trait to check (default: all that the table has).", list[str]),
    level=flag("SHARE", "The level of the intervals to check (default: 0.9).", float),
    group=flag("COL", "Families or other groups, whose rows are not independent."),
)
def validate(
    run: flags.SavedRun,
    table: Annotated[Path, Argument(metavar="TABLE", help="New spectra, with their lab values.")],
    overrides: flags.Outliers = None,
    **given: Any,
) -> None:
    """Check a saved model against new lab values: does the calibration still hold?"""
    run_and_show("validate", run=run, table=table, overrides=overrides, **given)


@app.command()
@with_flags(
    flags.TABLE,
    flags.OVERWRITE,
    flags.CONFIG_DIR,
    model=flag("RUN", "Prefer what a run of train has not seen, or families that select is unsure of.", Path),
    target=flag("COL", "Pass over samples that have this lab value (default: the run's targets).", list[str]),
    group=flag("COL", "Groups to spread the picks over (default: named like family), or none."),
)
def sample(
    table: flags.TableFile,
    out: Annotated[Path, Option(metavar="FILE", help="The table of picks to write.")],
    n: Annotated[int, Option("-n", "--n", help="How many samples.")] = 20,
    **given: Any,
) -> None:
    """Choose the scans to send to the lab."""
    result = hsinet.sample(table, n, out=out, **given)
    print(f"{result.summary}\nWrote {out}.")


@app.command()
@with_flags(
    flags.TABLE,
    flags.RUN,
    old=flag("TABLE", "The same samples on the model's instrument, matched on --id.", Path),
    target=flag("COL", "Move only this trait; repeat for several.", list[str]),
    method=flag("NAME", "none, offset, pds, refit, bias or slope (default: the one that does best)."),
    training=flag("TABLE", "For a refit: the training table, if it has moved since.", Path),
    new_where=flag("COL=VALUE", "As --where, in --new alone.", list[str]),
    old_where=flag("COL=VALUE", "As --where, in --old alone.", list[str]),
)
def transfer(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that train, sweep or benchmark wrote.")],
    new: Annotated[
        Path,
        Option(
            metavar="TABLE", help="Standards scanned on the new instrument; with lab values, or with --old."
        ),
    ],
    overrides: flags.Outliers = None,
    **given: Any,
) -> None:
    """Move a saved model to another instrument."""
    run_and_show("transfer", run=run, new=new, overrides=overrides, **given)


@app.command()
@with_flags(flags.CONFIG_DIR, flags.OVERWRITE)
def export(
    run: flags.SavedRun,
    out: Annotated[Path, Option(metavar="FILE", help="The file to write, such as model.onnx.")],
    **given: Any,
) -> None:
    """Write a saved model as ONNX, for programs without Python."""
    exported = hsinet.export(run, out, **given)
    print(f"Wrote {out}.\n{exported.summary}")
