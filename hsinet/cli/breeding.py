"""The blup and select commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

import hsinet
from hsinet.cli import flags
from hsinet.cli.flags import new_folder
from hsinet.errors import InputError

app = typer.Typer()

Family = Annotated[str, typer.Option(metavar="COL", help="The families, clones or lines to compare.")]
Lower = Annotated[
    list[str] | None, typer.Option(metavar="COL", help="A trait of which less is better; repeatable.")
]
Weight = Annotated[
    list[str] | None, typer.Option(metavar="COL=N", help="A trait's weight per phenotypic SD (default 1).")
]
Economic = Annotated[
    list[str] | None,
    typer.Option(metavar="COL=N", help="Instead of weights, the worth of one unit of a trait."),
]
TraitSet = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=COL", help="Put a trait in a set whose weight is doubled as a check."),
]
Auxiliary = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=COL", help="Put a column in a set to try beside the spectra."),
]


def _design_flag(kind: Any, text: str, metavar: str = "COL") -> Any:
    return Annotated[
        kind | None, typer.Option(metavar=metavar, help=text, rich_help_panel="The trial's design")
    ]


DESIGN = {
    "block": _design_flag(
        list[str], "Field blocks; repeat for blocks within replicates. They nest in --site."
    ),
    "site": _design_flag(str, "Sites. Adds family×site, and gives values by site."),
    "fixed": _design_flag(
        list[str], "Another fixed factor, such as month; repeatable. a:b is an interaction."
    ),
    "covariate": _design_flag(list[str], "A measurement to allow for by a slope; repeatable."),
    "random": _design_flag(list[str], "Another random factor, such as rep:row; repeatable."),
    "population": _design_flag(str, "Provenances. They count in a family's rank, and not in heritability."),
    "subject": _design_flag(str, "The individual, where each was measured repeatedly."),
    "sire": _design_flag(str, "Fathers, where known; --group is then the mother."),
    "pedigree": _design_flag(Path, "A table with the columns id, dam and sire.", "FILE"),
    "markers": _design_flag(Path, "Marker calls, with a row per group or id.", "FILE"),
    "kinship": _design_flag(Path, "A matrix of the relationships among the groups or the ids.", "FILE"),
    "numbering": _design_flag(
        str, "Is tree 7 also parent 7 (shared), or not (separate)? Only if asked.", "WORD"
    ),
    "ignore": _design_flag(list[str], "Keep out a column that looks like part of the design; repeatable."),
}


@app.command()
@flags.shared(DESIGN, flags.TABLE, flags.RUN)
def blup(
    table: flags.TableFile,
    target: flags.Targets,
    group: Family,
    overrides: flags.Overrides = None,
    **given: Any,
) -> None:
    """Estimate heritabilities and family effects (BLUPs) from lab values. Needs no spectra."""
    from hsinet import progress
    from hsinet.report.blup import blup_answer, sites_answer

    out = given.pop("out") or new_folder("blup")
    result = hsinet.blup(table, target, group, overrides=overrides, out=out, **given)
    shown = result.components[["target", "h2", "h2_lower", "h2_upper", "reliability", "groups", "trees"]]
    progress.print_table(list(shown), list(shown.itertuples(index=False)))
    answer = [result.model_in_words, "", *blup_answer(result.components), *sites_answer(result)]
    print("", *answer, f"Report: {out / 'report.html'}", sep="\n")


@app.command()
@flags.shared(DESIGN, flags.TABLE, flags.RUN)
def select(
    table: flags.TableFile,
    target: flags.Targets,
    group: Family,
    overrides: flags.Overrides = None,
    lower: Lower = None,
    weight: Weight = None,
    economic: Economic = None,
    trait_set: TraitSet = None,
    auxiliary: Auxiliary = None,
    fold: flags.Fold = None,
    **given: Any,
) -> None:
    """Rank families or trees from lab values, relatives and any spectra; say which to keep, and the gain."""
    weights, worths = _numbers("--weight", weight), _numbers("--economic", economic)
    from hsinet import progress

    out = given.pop("out") or new_folder("select")
    result = hsinet.select(
        table, target, group, lower=lower, weight=weights, economic=worths, trait_set=_sets(trait_set),
        auxiliary=_sets(auxiliary), fold=fold, overrides=overrides, out=out, **given,
    )  # fmt: skip
    print(*result.answer(), result.lab.model_in_words, f"Report: {out / 'report.html'}", sep="\n\n")
    if result.study:
        predict = progress.command_line("predict", out, "NEW_TABLE", "--out", "new_ranking.csv")
        print(f"To rank new families: {predict}")


def _numbers(flag: str, texts: list[str] | None) -> dict[str, float]:
    """Gather COL=N by column."""
    numbers: dict[str, float] = {}
    for text in texts or ():
        column, _, value = text.rpartition("=")
        if column in numbers:
            raise InputError(f"{flag} names {column!r} twice. Give it once.")
        try:
            numbers[column] = float(value)
        except ValueError:
            raise InputError(
                f"{flag} {text} needs a trait and a number, such as {flag} lignin=2.5."
            ) from None
    return numbers


def _sets(texts: list[str] | None) -> dict[str, list[str]]:
    """Gather NAME=COL by name. A bare COL is a set of its own."""
    sets: dict[str, list[str]] = {}
    for text in texts or ():
        name, _, column = text.partition("=")
        sets.setdefault(name, []).append(column or name)
    return sets
