"""What several commands share: flags, whose values are taken as typed, and how a result is shown."""

import inspect
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import hsinet

TableFile = Annotated[Path, Argument(metavar="TABLE", help="CSV, TSV, Excel or Parquet; one row per sample.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, such as model=pls split.folds=10.")
]
Targets = Annotated[list[str], Option("--target", metavar="COL", help="A trait; repeat for several.")]
Group = Annotated[
    str | None,
    Option(
        metavar="COL",
        help="Families or other groups, which are never split (default: a column named like family, clone or "
        "tree). --group none validates row by row.",
    ),
]
Id = Annotated[
    str | None,
    Option(
        metavar="COL",
        help="Sample names (default: id). Rows sharing one are repeat scans. "
        "If a --join sheet calls them otherwise, write COL=ITS_COL.",
    ),
]
Join = Annotated[list[Path] | None, Option(metavar="SHEET", help="A lab sheet, matched on --id; repeatable.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="Which sheet of a workbook to read.")]
Where = Annotated[
    list[str] | None, Option(metavar="COL=VALUE", help="Use only the rows with this value; repeatable.")
]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="The encoding of text tables, such as cp1252 or gbk (default: UTF-8)."),
]
Test = Annotated[
    list[str] | None, Option(metavar="COL=VALUE", help="Hold out just the rows with this value; repeatable.")
]
Fold = Annotated[str | None, Option(metavar="COL", help="Your own folds: each value is held out in turn.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The run folder (default: a new one in runs/).")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished result at --out.")]
ConfigDir = Annotated[Path | None, Option(metavar="DIR", help="A folder of your own Hydra configs.")]

# Sets of flags, by the name that the Python function gives each. One added here reaches every command with the set.
TABLE = {"id": Id, "join": Join, "sheet": Sheet, "where": Where, "encoding": Encoding}
STUDY = {"group": Group, **TABLE, "fold": Fold, "test": Test}
RUN = {"out": Out, "overwrite": Overwrite, "config_dir": ConfigDir}


def shared(*sets: dict[str, Any]) -> Callable[[Any], Any]:
    """A decorator that gives a command these sets of flags, after its own. They arrive in its ``**given``.

    A flag's default is None, and a switch's False.
    """
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            annotation=flag,
            default=False if flag.__origin__ is bool else None,
        )
        for flags in sets
        for name, flag in flags.items()
    ]

    def decorate(command: Any) -> Any:
        *declared, _given = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*declared, *added])
        return command

    return decorate


def new_folder(command: str) -> Path:
    """A folder under ``runs/`` that no other run will choose."""
    return Path("runs") / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def show(result: Any, out: Path) -> None:
    """Print a result's answer and scores, and where its report is."""
    from hsinet.progress import print_table

    print(*result.answer(), sep="\n", end="\n\n")
    summary = result.summary()
    print_table(list(summary.columns), list(summary.itertuples(index=False)))
    print(f"\nReport: {out / 'report.html'}")


def run_and_show(command: str, out: Path | None, **given: Any) -> None:
    """Call a command that returns a ``Run``, and print its answer, its scores and the next step."""
    from hsinet.progress import command_line

    out = out or new_folder(command)
    show(getattr(hsinet, command)(out=out, **given), out)
    if not (out / "model").is_dir():  # a suite saves none
        return
    configs = ["--config-dir", given["config_dir"]] if given["config_dir"] else []
    print("Next:  ", command_line("predict", out, "NEW_SCANS", "--out", "predicted.csv", *configs))
