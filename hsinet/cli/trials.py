"""The flags and printed lines of the commands that analyse trials."""

from typing import Any

from typer import Typer

import hsinet
from hsinet.cli import flags
from hsinet.cli.flags import flag, with_flags
from hsinet.cli.running import new_folder, print_answer
from hsinet.errors import InputError
from hsinet.progress import command_line, print_table

app = Typer()


@app.command()
@with_flags(flags.DESIGN, flags.LAYOUT, flags.TABLE, flags.RUN)
def blup(
    table: flags.TableFile,
    target: flags.Targets,
    group: flags.Family = None,
    overrides: flags.Overrides = None,
    **given: Any,
) -> None:
    """Estimate heritabilities and family effects (BLUPs) from lab values. Needs no spectra."""
    out = given.pop("out") or new_folder("blup")
    result = hsinet.blup(table, target, group, overrides=overrides, out=out, **given)
    print_answer([*result.answer(), ""], sep="\n")
    shown = result.components[["target", "h2", "h2_lower", "h2_upper", "reliability", "groups", "trees"]]
    print_table(list(shown), list(shown.itertuples(index=False)))
    print("", result.model_in_words, f"Report: {out / 'report.html'}", sep="\n")


@app.command()
@with_flags(
    flags.FOLD,
    flags.DESIGN,
    flags.LAYOUT,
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
    group: flags.Family = None,
    overrides: flags.Overrides = None,
    **given: Any,
) -> None:
    """Rank families or trees from lab values, relatives and any spectra; say which to keep, and the gain."""
    given |= {name: _numbers(f"--{name}", given[name]) for name in ("weight", "economic")}
    given |= {name: _sets(given[name]) for name in ("trait_set", "auxiliary")}
    out = given.pop("out") or new_folder("select")
    result = hsinet.select(table, target, group, overrides=overrides, out=out, **given)
    print_answer([*result.answer(), result.lab.model_in_words, f"Report: {out / 'report.html'}"], sep="\n\n")
    if result.study:
        predict = command_line("predict", out, "NEW_TABLE", "--out", "new_ranking.csv")
        print(f"To rank new families: {predict}")


@app.command()
@with_flags(flags.OUT, flags.OVERWRITE)
def demo(**given: Any) -> None:
    """Try the whole job on a simulated trial: scans in, ranked families out."""
    out = given.pop("out") or new_folder("demo")
    print_answer(["", *hsinet.demo(out, **given).answer()], sep="\n\n")
    print(f"\nReport: {out / 'report.html'}\nMasks:  {command_line('review', out / 'spectra.csv')}")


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
