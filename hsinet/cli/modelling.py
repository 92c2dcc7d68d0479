"""The train, predict and demo commands."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import hsinet
from hsinet.cli import flags, scans
from hsinet.cli.outcome import new_folder, run_and_show
from hsinet.errors import InputError

app = typer.Typer()


@app.command()
@flags.shared(flags.STUDY, flags.RUN)
def train(
    table: flags.TableFile, target: flags.Targets, overrides: flags.Overrides = None, **given: Any
) -> None:
    """Validate a model on unseen groups, then refit and save it."""
    run_and_show("train", table=table, target=target, overrides=overrides, **given)


@app.command()
@flags.shared(flags.TABLE)
def predict(
    run: Annotated[
        Path, Argument(metavar="RUN", help="A folder that train, sweep, benchmark or select wrote.")
    ],
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT... [KEY=VALUE]...", help="Tables, or scans with settings such as roi=disc."),
    ],
    out: Annotated[
        Path, Option(metavar="FILE", help="The table to write. For maps: NAME.hdr, or 'maps/{scan}.hdr'.")
    ],
    level: Annotated[
        float | None, Option(help="The share of rows that the intervals are to cover (default: 0.9).")
    ] = None,
    group: Annotated[str | None, Option(metavar="COL", help="For a select run: the new families.")] = None,
    block: Annotated[str | None, Option(metavar="COL", help="For a select run: their blocks.")] = None,
    white: scans.White = None,
    dark: scans.Dark = None,
    mask: scans.MaskFile = None,
    centroids: scans.CentroidFile = None,
    overwrite: flags.Overwrite = False,
    config_dir: flags.ConfigDir = None,
    **given: Any,
) -> None:
    """Apply a saved model to new tables, spectrometer files or cubes."""
    files, overrides = scans.files_and_settings(inputs)
    result = hsinet.predict(
        run, files, out=out, level=level, group=group, block=block, white=white, dark=dark, mask=mask,
        centroids=centroids, overrides=overrides, overwrite=overwrite, config_dir=config_dir, **given,
    )  # fmt: skip
    more = f" and {len(result.files) - 6:,} more" if len(result.files) > 6 else ""
    print(f"Wrote {', '.join(map(str, result.files[:6]))}{more}.")
    # A row without a spectrum is marked too, but has no distance.
    measured = result.predictions.filter(regex="^(spectral_)?distance$").notna().all(axis=1)
    if "outside" in result.predictions and (count := result.predictions["outside"][measured].sum()):
        print(
            f"{count:,} of {len(result.predictions):,} rows are unlike the training spectra: see 'outside'."
        )
    if result.failures:
        raise InputError(f"{out} lacks the files named above.")


@app.command()
def demo(out: flags.Out = None, overwrite: flags.Overwrite = False) -> None:
    """Try the whole job on a simulated trial: scans in, ranked families out."""
    from hsinet.commands.results.terminal import command_line

    out = out or new_folder("demo")
    print("", *hsinet.demo(out, overwrite).answer(), sep="\n\n")
    print(f"\nReport: {out / 'report.html'}\nMasks:  {command_line('review', out / 'spectra.csv')}")
