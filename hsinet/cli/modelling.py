"""The train, predict and demo commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import hsinet
from hsinet.cli import flags, scans
from hsinet.errors import InputError

app = typer.Typer()


@app.command()
def train(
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
    """Validate a model on unseen groups, then refit and save it."""
    given = dict(locals())
    from hsinet.cli.outcome import show_run
    from hsinet.commands.results.run_folder import new_name

    show_run(hsinet.train(**given | {"out": out or new_name("train")}), config_dir)


@app.command()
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
    id: flags.Id = None,
    join: flags.Join = None,
    sheet: flags.Sheet = None,
    where: flags.Where = None,
    encoding: flags.Encoding = None,
    group: Annotated[str | None, Option(metavar="COL", help="For a select run: the new families.")] = None,
    block: Annotated[str | None, Option(metavar="COL", help="For a select run: their blocks.")] = None,
    white: scans.White = None,
    dark: scans.Dark = None,
    mask: scans.MaskFile = None,
    centroids: scans.CentroidFile = None,
    overwrite: flags.Overwrite = False,
    config_dir: flags.ConfigDir = None,
) -> None:
    """Apply a saved model to new tables, spectrometer files or cubes."""
    given = dict(locals())
    given["inputs"], given["overrides"] = scans.files_and_settings(inputs)
    result = hsinet.predict(**given)
    more = f" and {len(result.files) - 6:,} more" if len(result.files) > 6 else ""
    print(f"Wrote {', '.join(map(str, result.files[:6]))}{more}.")
    if "outside" in result.predictions and (count := result.predictions["outside"].sum()):
        print(
            f"{count:,} of {len(result.predictions):,} rows are unlike the training spectra: see 'outside'."
        )
    if result.failures:
        raise InputError(f"{out} lacks the files named above.")


@app.command()
def demo(out: flags.Out = None, overwrite: flags.Overwrite = False) -> None:
    """Try the whole job on a simulated trial: scans in, ranked families out."""
    from hsinet.commands.results.run_folder import new_name
    from hsinet.commands.results.terminal import command_line

    out = out or new_name("demo")
    print("", *hsinet.demo(out, overwrite).answer(), sep="\n\n")
    print(f"\nReport: {out / 'report.html'}\nMasks:  {command_line('review', out / 'spectra.csv')}")
