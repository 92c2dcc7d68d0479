"""The flags of the commands, each under the name of the Python function's argument. Values are taken as typed."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

TableFile = Annotated[Path, Argument(metavar="TABLE", help="CSV, TSV, Excel or Parquet; one row per sample.")]
SavedRun = Annotated[Path, Argument(metavar="RUN", help="A run folder or a checkpoint.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, such as model=pls split.folds=10.")
]
Outliers = Annotated[
    list[str] | None, Argument(metavar="[outliers=drop|keep]", help="What to do with data errors.")
]
Targets = Annotated[list[str], Option("--target", metavar="COL", help="A trait; repeat for several.")]
Family = Annotated[
    str | None,
    Option(metavar="COL", help="The families, clones or lines to compare. Needed unless --parent is given."),
]


def flag(metavar: str, text: str, kind: Any = str) -> Any:
    """The annotation of an optional flag. With a ``list`` as its ``kind``, it may be repeated."""
    return Annotated[kind | None, Option(metavar=metavar, help=text)]


def with_flags(*sets: dict[str, Any], **more: Any) -> Callable[[Any], Any]:
    """A decorator that gives a command optional flags, after its own parameters. They arrive in its ``**given``.

    A flag's default is None, and a switch's is False.
    """
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            annotation=kind,
            default=False if kind.__origin__ is bool else None,
        )
        for flags in (more, *sets)
        for name, kind in flags.items()
    ]

    def decorate(command: Any) -> Any:
        *declared, _given = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*declared, *added])
        return command

    return decorate


def files_and_settings(words: list[str]) -> tuple[list[str], list[str]]:
    """Split the arguments in two. One that names a file is a file, even with ``=`` in its name."""
    settings = [word for word in words if re.match(r"[+~]*[\w.@]+=", word) and not Path(word).exists()]
    return [word for word in words if word not in settings], settings


# Sets of flags. One that is added here reaches every command with the set.
CONFIG_DIR = {"config_dir": flag("DIR", "A folder of your own Hydra configs.", Path)}
OVERWRITE = {"overwrite": Annotated[bool, Option("--overwrite", help="Replace a finished result at --out.")]}
OUT = {"out": flag("DIR", "The run folder (default: a new one in runs/).", Path)}
RUN = OUT | OVERWRITE | CONFIG_DIR
FOLD = {"fold": flag("COL", "Your own folds: each value is held out in turn.")}
TABLE = {
    "id": flag(
        "COL",
        "Sample names (default: id). Rows sharing one are repeat scans. A:B names a sample by two columns. "
        "If a --join sheet calls them otherwise, write COL=ITS_COL.",
    ),
    "join": flag("SHEET", "A lab sheet, matched on --id; repeatable.", list[Path]),
    "sheet": flag("NAME", "Which sheet of a workbook to read."),
    "where": flag("COL=VALUE", "Use only the rows with this value; repeatable.", list[str]),
    "encoding": flag("NAME", "The encoding of text tables, such as cp1252 or gbk (default: UTF-8)."),
}
STUDY = {
    "group": flag(
        "COL",
        "Families or other groups, which are never split (default: a column named like family, clone or tree). "
        "--group none validates row by row.",
    ),
    **TABLE,
    **FOLD,
    "test": flag("COL=VALUE", "Hold out just the rows with this value; repeatable.", list[str]),
}
SCANS = {
    "white": flag("FILE", "The white reference (default: found by name).", Path),
    "dark": flag("FILE", "The dark reference (default: found by name).", Path),
    "mask": flag("PATH", "A label image, or a folder with one per scan.", Path),
    "centroids": flag("FILE", "Labelled centroids for roi=seedlings.", Path),
}
DESIGN = {
    "block": flag(
        "COL", "Field blocks; repeat for blocks within replicates. They nest in --site.", list[str]
    ),
    "site": flag("COL", "Sites. Adds family×site, and gives values by site."),
    "fixed": flag(
        "COL", "Another fixed factor, such as month; repeatable. a:b is an interaction.", list[str]
    ),
    "covariate": flag("COL", "A measurement to allow for by a slope; repeatable.", list[str]),
    "random": flag("COL", "Another random factor, such as rep:row; repeatable.", list[str]),
    "population": flag("COL", "Provenances. They count in a family's rank, and not in heritability."),
    "subject": flag("COL", "The individual, where each was measured repeatedly."),
    "sire": flag("COL", "Fathers, where known; --group is then the mother."),
    "pedigree": flag("FILE", "A table with the columns id, dam and sire.", Path),
    "markers": flag("FILE", "Marker calls of the groups or ids: a table, VCF or HapMap.", Path),
    "kinship": flag("FILE", "A matrix of the relationships among the groups or the ids.", Path),
    "numbering": flag("WORD", "Is tree 7 also parent 7, or female 7 also male 7? shared or separate."),
    "ignore": flag("COL", "Keep out a column that looks like part of the design; repeatable.", list[str]),
}
LAYOUT = {
    "row": flag("COL", "Rows of the field, for its trend (default: a column so named, if that fits better)."),
    "column": flag("COL", "Columns of the field, likewise."),
    "parent": flag("COL", "Give it twice, for plots of crosses: GCA over both parents, and SCA.", list[str]),
    "check": flag("COL=VALUE", "Checks, which are compared with and never kept; repeatable.", list[str]),
    "candidates": flag("COL=VALUE", "Only groups with such a row may be kept; repeatable.", list[str]),
}
