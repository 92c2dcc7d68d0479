"""Each command's flags, and what it prints. The work is done by the Python function of the same name.

``hsinet --help`` lists the commands in this order.
"""

import os
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import hsinet
from hsinet.cli import flags
from hsinet.cli.flags import files_and_settings, flag, with_flags
from hsinet.errors import InputError
from hsinet.progress import command_line, print_table

app = Typer()
_MOST_FILES = 6  # that are named


@app.command()
@with_flags(
    flags.SCANS,
    flags.OVERWRITE,
    flags.CONFIG_DIR,
    id_pattern=flag("TEXT", "Columns from file names, such as '{family}_{id}_*'."),
)
def extract(
    scans: Annotated[
        list[str],
        Argument(
            metavar="SCAN... [KEY=VALUE]...",
            help="Cubes, photographs, spectrometer files or folders; roi=whole, mask, seedlings, disc and so on.",
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The table to write: CSV, TSV, Excel or Parquet.")],
    **given: Any,
) -> None:
    """Turn scans into a table of spectra. Run it again to read only what is left."""
    files, overrides = files_and_settings(scans)
    if not files:
        raise InputError("Name at least one scan, or a folder of them.")
    result = hsinet.extract(files, out=out, overrides=overrides, **given)
    print(f"Wrote {out}.")
    if result.contact_sheet:
        print(f"Check the masks in {result.contact_sheet}, and correct them with:")
        print(f"  {command_line('review', out)}")
    if result.failures:
        raise InputError(f"{out} lacks the files named above. Correct them and run the same command again.")


@app.command()
@with_flags(flags.CONFIG_DIR)
def review(
    file: Annotated[Path, Argument(metavar="FILE", help="The table that extract wrote.")],
    port: Annotated[int, Option(min=0, max=65535, help="The local port (default: a free one).")] = 0,
    browser: Annotated[bool, Option(help="Open the page in your browser.")] = True,
    **given: Any,
) -> None:
    """Check and correct the masks in a local page. The table changes as you work."""
    hsinet.review(file, port=port, browser=browser, **given)


@app.command()
@with_flags(flags.OVERWRITE)
def convert(
    scan: Annotated[Path, Argument(metavar="SCAN", help="A PSI cube: its header or its data file.")],
    out: Annotated[Path, Option(metavar="FILE.hdr", help="The ENVI header; the data go to FILE.img.")],
    **given: Any,
) -> None:
    """Copy a PSI, TIFF or MATLAB cube to ENVI, for other programs. hsinet itself reads them all."""
    hsinet.convert(scan, out=out, **given)
    print(f"Wrote {out} and {out.with_suffix('.img')}.")


@app.command()
@with_flags(flags.STUDY, flags.RUN)
def train(
    table: flags.TableFile, target: flags.Targets, overrides: flags.Overrides = None, **given: Any
) -> None:
    """Validate a model on unseen groups, then refit and save it."""
    _run_and_show("train", table=table, target=target, overrides=overrides, **given)


@app.command()
@with_flags(
    flags.SCANS,
    flags.TABLE,
    flags.OVERWRITE,
    flags.CONFIG_DIR,
    level=flag("SHARE", "The share of rows that the intervals are to cover (default: 0.9).", float),
    group=flag("COL", "For a select run: the new families."),
    block=flag("COL", "For a select run: their blocks."),
)
def predict(
    run: flags.SavedRun,
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT... [KEY=VALUE]...", help="Tables, or scans with settings such as roi=disc."),
    ],
    out: Annotated[
        Path, Option(metavar="FILE", help="The table to write. For maps: NAME.hdr, or 'maps/{scan}.hdr'.")
    ],
    **given: Any,
) -> None:
    """Apply a saved model to new tables, spectrometer files or cubes."""
    files, overrides = files_and_settings(inputs)
    result = hsinet.predict(run, files, out=out, overrides=overrides, **given)
    more = f" and {len(result.files) - _MOST_FILES:,} more" if len(result.files) > _MOST_FILES else ""
    print(f"Wrote {', '.join(map(str, result.files[:_MOST_FILES]))}{more}.")
    # A row without a spectrum is marked too, but has no distance.
    measured = result.predictions.filter(regex="^(spectral_)?distance$").notna().all(axis=1)
    if "outside" in result.predictions and (count := result.predictions["outside"][measured].sum()):
        print(
            f"{count:,} of {len(result.predictions):,} rows are unlike the training spectra: see 'outside'."
        )
    if result.failures:
        raise InputError(f"{out} lacks the files named above.")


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
    _run_and_show("validate", run=run, table=table, overrides=overrides, **given)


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
    _run_and_show("transfer", run=run, new=new, overrides=overrides, **given)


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


@app.command()
@with_flags(flags.OUT, flags.OVERWRITE)
def demo(**given: Any) -> None:
    """Try the whole job on a simulated trial: scans in, ranked families out."""
    out = given.pop("out") or _new_folder("demo")
    print("", *hsinet.demo(out, **given).answer(), sep="\n\n")
    print(f"\nReport: {out / 'report.html'}\nMasks:  {command_line('review', out / 'spectra.csv')}")


@app.command()
@with_flags(flags.STUDY, flags.RUN)
def sweep(
    table: flags.TableFile, target: flags.Targets, overrides: flags.Overrides = None, **given: Any
) -> None:
    """Find a model's best settings, with a nested score.

    Give settings several values, such as model=mlp model.activation=relu,tanh 'model.dropout=interval(0,0.5)'.
    If a sweep is cut short, give the same command again and it resumes.
    """
    _run_and_show("sweep", table=table, target=target, overrides=overrides, **given)


@app.command()
@with_flags(
    flags.STUDY,
    flags.RUN,
    model=flag("NAME", "A model to compare with PLS; repeat for several.", list[str]),
    suite=flag("FILE", "A YAML file of several tables, each with its flags.", Path),
    seeds=flag("N", "Repeat with N seeds, for a mean and an SD.", int),
    reuse=flag("RUN", "An earlier suite, whose results need not be fitted again; repeatable.", list[Path]),
)
def benchmark(
    table: Annotated[str | None, Argument(metavar="TABLE", help="As for train; none with --suite.")] = None,
    target: flags.Targets = [],  # noqa: B006
    overrides: flags.Overrides = None,
    **given: Any,
) -> None:
    """Rank several models on the same folds, and test their differences."""
    if given["suite"] and table and "=" in table:
        overrides = [table, *(overrides or ())]
        table = None
    if not (given["suite"] or (table and target)):
        raise InputError("benchmark needs a TABLE and a --target, or a --suite.")
    _run_and_show("benchmark", table=table and Path(table), target=target, overrides=overrides, **given)


@app.command()
@with_flags(flags.DESIGN, flags.TABLE, flags.RUN)
def blup(
    table: flags.TableFile,
    target: flags.Targets,
    group: flags.Family,
    overrides: flags.Overrides = None,
    **given: Any,
) -> None:
    """Estimate heritabilities and family effects (BLUPs) from lab values. Needs no spectra."""
    out = given.pop("out") or _new_folder("blup")
    result = hsinet.blup(table, target, group, overrides=overrides, out=out, **given)
    shown = result.components[["target", "h2", "h2_lower", "h2_upper", "reliability", "groups", "trees"]]
    print_table(list(shown), list(shown.itertuples(index=False)))
    print("", result.model_in_words, "", *result.answer(), f"Report: {out / 'report.html'}", sep="\n")


@app.command()
@with_flags(
    flags.FOLD,
    flags.DESIGN,
    flags.TABLE,
    flags.RUN,
    lower=flag("COL", "A trait of which less is better; repeatable.", list[str]),
    weight=flag("COL=N", "A trait's weight per phenotypic SD (default 1).", list[str]),
    economic=flag("COL=N", "Instead of weights, the worth of one unit of a trait.", list[str]),
    trait_set=flag("NAME=COL", "Put a trait in a set whose weight is doubled as a check.", list[str]),
    auxiliary=flag("NAME=COL", "Put a column in a set to try beside the spectra.", list[str]),
)
def select(
    table: flags.TableFile,
    target: flags.Targets,
    group: flags.Family,
    overrides: flags.Overrides = None,
    **given: Any,
) -> None:
    """Rank families or trees from lab values, relatives and any spectra; say which to keep, and the gain."""
    given |= {name: _numbers(f"--{name}", given[name]) for name in ("weight", "economic")}
    given |= {name: _sets(given[name]) for name in ("trait_set", "auxiliary")}
    out = given.pop("out") or _new_folder("select")
    result = hsinet.select(table, target, group, overrides=overrides, out=out, **given)
    print(*result.answer(), result.lab.model_in_words, f"Report: {out / 'report.html'}", sep="\n\n")
    if result.study:
        predict = command_line("predict", out, "NEW_TABLE", "--out", "new_ranking.csv")
        print(f"To rank new families: {predict}")


def _run_and_show(command: str, out: Path | None, **given: Any) -> None:
    """Call a command that writes a run folder, and print its answer, its scores and the next step."""
    out = out or _new_folder(command)
    result = getattr(hsinet, command)(out=out, **given)
    print(*result.answer(), sep="\n", end="\n\n")
    summary = result.summary()
    print_table(list(summary.columns), list(summary.itertuples(index=False)))
    print(f"\nReport: {out / 'report.html'}")
    if (out / "model").is_dir():
        configs = ["--config-dir", given["config_dir"]] if given["config_dir"] else []
        print("Next:  ", command_line("predict", out, "NEW_SCANS", "--out", "predicted.csv", *configs))


def _new_folder(command: str) -> Path:
    """A folder under ``runs/`` that no other run will choose."""
    return Path("runs") / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def _numbers(name: str, texts: list[str] | None) -> dict[str, float]:
    """Gather COL=N by column."""
    numbers: dict[str, float] = {}
    for text in texts or ():
        column, _, value = text.rpartition("=")
        if column in numbers:
            raise InputError(f"{name} names {column!r} twice. Give it once.")
        try:
            numbers[column] = float(value)
        except ValueError:
            raise InputError(
                f"{name} {text} needs a trait and a number, such as {name} lignin=2.5."
            ) from None
    return numbers


def _sets(texts: list[str] | None) -> dict[str, list[str]]:
    """Gather NAME=COL by name. A bare COL is a set of its own."""
    sets: dict[str, list[str]] = {}
    for text in texts or ():
        name, _, column = text.partition("=")
        sets.setdefault(name, []).append(column or name)
    return sets
