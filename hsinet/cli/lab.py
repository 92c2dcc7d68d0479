"""The command line of ``predict``, ``inspect``, ``validate``, ``sample``, ``transfer`` and ``export``."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

import hsinet
from hsinet.cli import flags
from hsinet.cli.flags import flag, split_files_and_settings, with_flags
from hsinet.cli.running import run_and_show
from hsinet.cli.scans import PLOTS
from hsinet.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

app = Typer()
_MAX_FILES_NAMED = 6  # more would not fit a line or two
_MAX_ROWS_PRINTED = 24  # about one screen


@app.command()
@with_flags(
    flags.SCANS,
    PLOTS,
    flags.TABLE,
    flags.OVERWRITE,
    flags.CONFIG_DIR,
    level=flag(
        "SHARE", "The share of true values that the prediction intervals should cover (default: 0.9).", float
    ),
    watch=flag(
        "FOLDER", "Keep watching this folder: predict each new file, and add its rows to --out.", Path
    ),
    group=flag("COL", "For a run of select: the column of the new families."),
    block=flag("COL", "For a run of select: the column of the new trees' field blocks."),
)
def predict(
    run: flags.SavedRun,
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="INPUT|KEY=VALUE",
            help="Tables or scans to predict, and settings such as roi=disc.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The table to write. For a map of pixels, write NAME.hdr, or 'maps/{scan}.hdr'.",
        ),
    ] = None,
    **given: Any,
) -> None:
    """Apply a saved model to new tables, spectrometer files or cubes."""
    files, overrides = split_files_and_settings(inputs or [])
    if given["watch"]:
        hsinet.predict(run, files, out=out, overrides=overrides, show=_print_new_rows, **given)
        return
    result = hsinet.predict(run, files, out=out, overrides=overrides, **given)
    _print_predictions(result, out)
    if result.failures:
        raise InputError(
            f"The files named above could not be read, so {out or 'the result'} has no rows for them. "
            "Correct them and try again."
        )


def _print_predictions(result: Any, out: Path | None) -> None:
    """Print the first predictions, the files that were written, and the count of unusual spectra."""
    rows = result.predictions
    if len(rows) and (out is None or len(rows) <= _MAX_ROWS_PRINTED):
        print(_format_predictions(rows.head(_MAX_ROWS_PRINTED)))
    if result.files:
        more = (
            f" and {len(result.files) - _MAX_FILES_NAMED:,} more"
            if len(result.files) > _MAX_FILES_NAMED
            else ""
        )
        print(f"Wrote {', '.join(map(str, result.files[:_MAX_FILES_NAMED]))}{more}.")
    elif len(rows) > _MAX_ROWS_PRINTED:
        print(
            f"Only {_MAX_ROWS_PRINTED} of {len(rows):,} rows are shown. To get all rows, add --out predicted.csv."
        )
    # A row without a spectrum is marked as outside too, but has no distance.
    has_spectrum = rows.filter(regex="^(spectral_)?distance$").notna().all(axis=1)
    outside = rows["outside"][has_spectrum].sum() if "outside" in rows else 0
    if outside:
        print(
            f"{outside:,} of {len(rows):,} rows are unlike the training spectra. The column 'outside' marks them."
        )


def _format_predictions(rows: "pd.DataFrame") -> str:
    """Format predictions for a terminal. Control characters in a user's names are replaced by ``?``."""
    text = rows.to_string(
        index=False,
        na_rep="",
        float_format=lambda value: f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}",
    )
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)


def _print_new_rows(rows: "pd.DataFrame") -> None:
    """Print the predictions for a file that has just arrived in a watched folder."""
    more = f"\nand {len(rows) - _MAX_ROWS_PRINTED:,} more rows" if len(rows) > _MAX_ROWS_PRINTED else ""
    print(
        f"{_format_predictions(rows.head(_MAX_ROWS_PRINTED).drop(columns=['modified', 'model']))}{more}\n",
        flush=True,
    )


@app.command()
@with_flags(
    flags.TABLE,
    flags.OUT,
    flags.OVERWRITE,
    by=flag("COL", "The column of groups to compare, such as the variety or the day of scanning."),
)
def inspect(table: flags.TableFile, **given: Any) -> None:
    """Plot spectra and find unusual scans. Needs no lab values.

    The report shows the spectra of each group and their principal components.
    """
    run_and_show("inspect", table=table, **given)


@app.command()
@with_flags(
    flags.TABLE,
    flags.RUN,
    target=flag("COL", "A trait to check (default: each of the model's traits in the table).", list[str]),
    level=flag(
        "SHARE", "The share of lab values that the prediction intervals should cover (default: 0.9).", float
    ),
    group=flag("COL", "The column of families or other groups, whose rows are not independent."),
)
def validate(
    run: flags.SavedRun,
    table: Annotated[Path, Argument(metavar="TABLE", help="New spectra, with their lab values.")],
    overrides: flags.Outliers = None,
    **given: Any,
) -> None:
    """Check a saved model's accuracy against new lab values."""
    run_and_show("validate", run=run, table=table, overrides=overrides, **given)


@app.command()
@with_flags(
    flags.TABLE,
    flags.OVERWRITE,
    flags.CONFIG_DIR,
    model=flag(
        "RUN",
        "An earlier run's folder. With a run of train, hsinet prefers samples unlike that run's training spectra. "
        "With a run of select, it prefers families whose rank is uncertain.",
        Path,
    ),
    target=flag(
        "COL",
        "Skip samples that already have a value in this column (default: the run's targets).",
        list[str],
    ),
    group=flag(
        "COL",
        "The column of groups to spread the samples over, or none (default: a column named like family).",
    ),
)
def sample(
    table: flags.TableFile,
    out: Annotated[Path, Option(metavar="FILE", help="The table of chosen samples to write.")],
    n: Annotated[int, Option("-n", "--n", help="How many samples to choose.")] = 20,
    **given: Any,
) -> None:
    """Choose which scanned samples to send to the lab."""
    result = hsinet.sample(table, n, out=out, **given)
    print(f"{result.summary}\nWrote {out}.")


@app.command()
@with_flags(
    flags.TABLE,
    flags.RUN,
    old=flag("TABLE", "The same samples scanned on the model's original instrument, matched by --id.", Path),
    target=flag("COL", "Transfer only this trait. Repeat for several.", list[str]),
    method=flag(
        "NAME",
        "The correction (default: the best). offset, pds and refit need --old. bias and slope need lab values. "
        "none keeps the model as it is.",
    ),
    training=flag("TABLE", "For a refit: the model's training table, if it has been moved.", Path),
    new_where=flag("COL=VALUE", "Use only the rows of --new in which COL has VALUE.", list[str]),
    old_where=flag("COL=VALUE", "Use only the rows of --old in which COL has VALUE.", list[str]),
)
def transfer(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that train, sweep or benchmark wrote.")],
    new: Annotated[
        Path,
        Option(
            metavar="TABLE", help="Samples scanned on the new instrument. They need lab values, or --old."
        ),
    ],
    overrides: flags.Outliers = None,
    **given: Any,
) -> None:
    """Adapt a saved model to another instrument."""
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
