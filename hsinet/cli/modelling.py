"""The train, sweep, benchmark, predict, export and demo commands."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import hsinet
from hsinet.cli import flags, scans
from hsinet.cli.flags import new_folder, run_and_show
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
    from hsinet.progress import command_line

    out = out or new_folder("demo")
    print("", *hsinet.demo(out, overwrite).answer(), sep="\n\n")
    print(f"\nReport: {out / 'report.html'}\nMasks:  {command_line('review', out / 'spectra.csv')}")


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


@app.command()
def export(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that holds a saved model.")],
    out: Annotated[Path, Option(metavar="FILE", help="The file to write, such as model.onnx.")],
    config_dir: flags.ConfigDir = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Write a saved model as ONNX, for programs without Python."""
    exported = hsinet.export(run, out, config_dir=config_dir, overwrite=overwrite)
    print(f"Wrote {out}.\n{exported.summary}")
