"""The blup and select commands."""

from typing import Annotated

import typer

from hsinet.cli import flags
from hsinet.errors import InputError

app = typer.Typer()

Family = Annotated[str, typer.Option(metavar="COL", help="The families, clones or lines to compare.")]
Block = Annotated[str | None, typer.Option(metavar="COL", help="Field blocks, named apart across sites.")]
Lower = Annotated[
    list[str] | None, typer.Option(metavar="COL", help="A trait of which less is better; repeatable.")
]
Weight = Annotated[
    list[str] | None, typer.Option(metavar="COL=N", help="A trait's weight in the index (default 1).")
]
TraitSet = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=COL", help="Put a trait in a set whose weight is doubled as a check."),
]
Auxiliary = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=COL", help="Put a column in a set to try beside the spectra."),
]


@app.command()
def blup(
    table: flags.TableFile,
    target: flags.Targets,
    group: Family,
    overrides: flags.Overrides = None,
    block: Block = None,
    id: flags.Id = None,
    join: flags.Join = None,
    sheet: flags.Sheet = None,
    where: flags.Where = None,
    encoding: flags.Encoding = None,
    out: flags.Out = None,
    overwrite: flags.Overwrite = False,
    config_dir: flags.ConfigDir = None,
) -> None:
    """Estimate heritabilities and family effects (BLUPs) from lab values. Needs no spectra."""
    from hsinet.commands import blup as workflow
    from hsinet.commands.results import run_folder, terminal
    from hsinet.report.blup import blup_answer

    out = out or run_folder.new_name("blup")
    result = workflow.blup(
        table, target, group, block, id=id, join=join, sheet=sheet, where=where, encoding=encoding,
        overrides=overrides, config_dir=config_dir, out=out, overwrite=overwrite,
    )  # fmt: skip
    shown = result.components[["target", "h2", "h2_lower", "h2_upper", "reliability", "groups", "trees"]]
    terminal.print_table(list(shown), list(shown.itertuples(index=False)))
    print("", *blup_answer(result.components), f"Report: {out / 'report.html'}", sep="\n")


@app.command()
def select(
    table: flags.TableFile,
    target: flags.Targets,
    group: Family,
    overrides: flags.Overrides = None,
    block: Block = None,
    lower: Lower = None,
    weight: Weight = None,
    trait_set: TraitSet = None,
    auxiliary: Auxiliary = None,
    id: flags.Id = None,
    join: flags.Join = None,
    sheet: flags.Sheet = None,
    where: flags.Where = None,
    encoding: flags.Encoding = None,
    fold: flags.Fold = None,
    out: flags.Out = None,
    overwrite: flags.Overwrite = False,
    config_dir: flags.ConfigDir = None,
) -> None:
    """Rank all families from lab values and spectra, and say which to keep."""
    weights = dict(map(_weight, weight or ()))
    from hsinet.commands import select as workflow
    from hsinet.commands.results import run_folder, terminal

    out = out or run_folder.new_name("select")
    result = workflow.select(
        table, target, group, block, lower=lower, weight=weights, trait_set=_sets(trait_set),
        auxiliary=_sets(auxiliary), id=id, join=join, sheet=sheet, where=where, encoding=encoding, fold=fold,
        overrides=overrides, config_dir=config_dir, out=out, overwrite=overwrite,
    )  # fmt: skip
    predict = terminal.command_line("predict", out, "NEW_TABLE", "--out", "new_ranking.csv")
    print(*result.answer(), f"Report: {out / 'report.html'}\nTo rank new families: {predict}", sep="\n\n")


def _weight(text: str) -> tuple[str, float]:
    column, _, value = text.rpartition("=")
    try:
        return column, float(value)
    except ValueError:
        raise InputError(
            f"--weight {text} needs a trait and a number, such as --weight lignin=2.5."
        ) from None


def _sets(texts: list[str] | None) -> dict[str, list[str]]:
    """Gather NAME=COL by name. A bare COL is a set of its own."""
    sets: dict[str, list[str]] = {}
    for text in texts or ():
        name, _, column = text.partition("=")
        sets.setdefault(name, []).append(column or name)
    return sets
