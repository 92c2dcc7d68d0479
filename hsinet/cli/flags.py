"""The flags that several commands share. Each has the name of the Python function's argument that it fills."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

TableFile = Annotated[
    Path, Argument(metavar="TABLE", help="A CSV, TSV, Excel or Parquet file, one row per sample.")
]
SavedRun = Annotated[
    Path, Argument(metavar="RUN", help="The run folder of a trained model, or a checkpoint.")
]
Overrides = Annotated[
    list[str] | None, Argument(metavar="KEY=VALUE", help="Settings, such as model=pls split.folds=10.")
]
Outliers = Annotated[
    list[str] | None,
    Argument(metavar="outliers=drop|keep", help="Leave out data errors, or use them (default: stop)."),
]
Targets = Annotated[
    list[str], Option("--target", metavar="COL", help="A trait's column. Repeat for several.")
]
Family = Annotated[
    str | None,
    Option(
        metavar="COL", help="The column of families, clones or lines to compare. Needed without --parent."
    ),
]


def flag(metavar: str, text: str, kind: Any = str) -> Any:
    """Return the type annotation of an optional flag with help ``text``. A ``list`` as ``kind`` makes it repeatable."""
    return Annotated[kind | None, Option(metavar=metavar, help=text)]


def with_flags(*sets: dict[str, Any], **more: Any) -> Callable[[Any], Any]:
    """Return a decorator that adds optional flags to a command. Their values arrive in its ``**given``.

    A flag's default is None, and an on/off switch's is False.

    Args:
        *sets: Dicts of shared flags, such as ``TABLE``.
        **more: The command's own flags, each made by :func:`flag`.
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


def split_files_and_settings(words: list[str]) -> tuple[list[str], list[str]]:
    """Split arguments into file names and ``key=value`` settings. An existing path is a file even with ``=`` in it."""
    settings = [word for word in words if re.match(r"[+~]*[\w.@]+=", word) and not Path(word).exists()]
    return [word for word in words if word not in settings], settings


# Sets of flags. One that is added here reaches every command with the set.
CONFIG_DIR = {"config_dir": flag("DIR", "A folder with your own config files (YAML) and model code.", Path)}
OVERWRITE = {"overwrite": Annotated[bool, Option("--overwrite", help="Replace an existing result at --out.")]}
OUT = {"out": flag("DIR", "The folder for the results (default: a new one in runs/).", Path)}
RUN = OUT | OVERWRITE | CONFIG_DIR
FOLD = {"fold": flag("COL", "A column with your own folds. The rows of each value are held out in turn.")}
TABLE = {
    "id": flag(
        "COL",
        "The column of sample names (default: id). Rows with the same name are repeat scans. Write A:B if two "
        "columns name a sample. Write COL=SHEET_COL if the column has another header in the --join sheet.",
    ),
    "join": flag("SHEET", "A table of lab values to add, matched by --id. Repeat for several.", list[Path]),
    "sheet": flag("NAME", "The sheet to read from an Excel workbook."),
    "where": flag("COL=VALUE", "Use only the rows in which COL has VALUE. Repeat for several.", list[str]),
    "encoding": flag("NAME", "The encoding of text tables, such as cp1252 or gbk (default: UTF-8)."),
}
STUDY = {
    "group": flag(
        "COL",
        "The column of families or other groups. Validation holds out whole groups (default: a column named "
        "like family, clone or tree). "
        "--group none validates row by row.",
    ),
    **TABLE,
    **FOLD,
    "test": flag(
        "COL=VALUE",
        "Test only on the rows in which COL has VALUE, and train on the rest. Repeat for several.",
        list[str],
    ),
}
SCANS = {
    "white": flag("FILE", "The scan of the white reference (default: found by its file name).", Path),
    "dark": flag("FILE", "The scan of the dark reference (default: found by its file name).", Path),
    "mask": flag("PATH", "An image that labels the regions to read, or a folder with one per scan.", Path),
    "centroids": flag(
        "FILE", "For roi=seedlings: cluster centres that are labelled as plant or background.", Path
    ),
}
DESIGN = {
    "block": flag(
        "COL", "The column of field blocks, nested in --site. Repeat for blocks within replicates.", list[str]
    ),
    "site": flag("COL", "The column of sites. Adds a family×site effect, and gives values for each site."),
    "fixed": flag(
        "COL", "Another fixed factor, such as month. A:B is an interaction. Repeat for several.", list[str]
    ),
    "covariate": flag(
        "COL", "A numeric column to adjust for by linear regression. Repeat for several.", list[str]
    ),
    "random": flag("COL", "Another random factor, such as rep:row. Repeat for several.", list[str]),
    "population": flag(
        "COL", "The column of provenances. Their effect counts in a family's rank, but not in heritability."
    ),
    "subject": flag("COL", "The column that names the individual, if each was measured several times."),
    "sire": flag("COL", "The column of fathers, where they are known. --group then names the mothers."),
    "pedigree": flag("FILE", "A table with the columns id, dam and sire.", Path),
    "markers": flag(
        "FILE", "Marker genotypes of the groups or individuals: a table, VCF or HapMap file.", Path
    ),
    "kinship": flag("FILE", "A matrix of the relationships among the groups or the individuals.", Path),
    "numbering": flag(
        "WORD",
        "shared or separate. Use shared if a number means the same plant in every column (tree 7 is parent 7, "
        "female 7 is male 7).",
    ),
    "ignore": flag(
        "COL",
        "Ignore a column whose name suggests that it is part of the design. Repeat for several.",
        list[str],
    ),
}
LAYOUT = {
    "row": flag(
        "COL",
        "The column of field rows, to fit a spatial trend (default: a column named row, if it improves the fit).",
    ),
    "column": flag("COL", "The column of field columns, used with --row to fit a spatial trend."),
    "parent": flag(
        "COL",
        "For crosses: give it twice, once for each parent's column. Fits general and specific combining ability.",
        list[str],
    ),
    "check": flag(
        "COL=VALUE",
        "The rows of check varieties, which are compared but never selected. Repeat for several.",
        list[str],
    ),
    "candidates": flag(
        "COL=VALUE",
        "Select only among groups that have a row in which COL has VALUE. Repeat for several.",
        list[str],
    ),
}
