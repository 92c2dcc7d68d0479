"""The command line of ``blup``, ``select`` and ``demo``."""

from typing import Any

from typer import Typer

import hsinet
from hsinet.cli import flags
from hsinet.cli.flags import flag, with_flags
from hsinet.cli.running import new_run_path, print_answer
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
    """Estimate heritabilities and family effects from lab values.

    The effects are best linear unbiased predictions (BLUPs). No spectra are needed.
    """
    out = given.pop("out") or new_run_path("blup")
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
    lower=flag("COL", "A trait for which lower values are better. Repeat for several.", list[str]),
    weight=flag(
        "COL=N", "A trait's weight in the ranking, per phenotypic standard deviation (default: 1).", list[str]
    ),
    economic=flag(
        "COL=N", "The economic value of one unit of a trait. Use it instead of --weight.", list[str]
    ),
    trait_set=flag(
        "NAME=COL",
        "Add a trait to the set NAME. The report shows how the ranking changes if a set's weights are doubled.",
        list[str],
    ),
    auxiliary=flag(
        "NAME=COL",
        "Add a column to the set NAME. Each set is tested as extra predictors beside the spectra.",
        list[str],
    ),
)
def select(
    table: flags.TableFile,
    target: flags.Targets,
    group: flags.Family = None,
    overrides: flags.Overrides = None,
    **given: Any,
) -> None:
    """Rank families or trees, and say which to keep.

    The ranking uses lab values, relatives and any spectra. The report gives the expected genetic gain.
    """
    given |= {name: _parse_numbers(f"--{name}", given[name]) for name in ("weight", "economic")}
    given |= {name: _parse_sets(given[name]) for name in ("trait_set", "auxiliary")}
    out = given.pop("out") or new_run_path("select")
    result = hsinet.select(table, target, group, overrides=overrides, out=out, **given)
    print_answer([*result.answer(), result.lab.model_in_words, f"Report: {out / 'report.html'}"], sep="\n\n")
    if result.study:
        predict = command_line("predict", out, "NEW_TABLE", "--out", "new_ranking.csv")
        print(f"To rank new families: {predict}")


@app.command()
@with_flags(flags.OUT, flags.OVERWRITE)
def demo(**given: Any) -> None:
    """Try hsinet on a simulated trial, from scans to a ranking."""
    out = given.pop("out") or new_run_path("demo")
    print_answer(["", *hsinet.demo(out, **given).answer()], sep="\n\n")
    print(f"\nReport: {out / 'report.html'}\nMasks:  {command_line('review', out / 'spectra.csv')}")


def _parse_numbers(name: str, texts: list[str] | None) -> dict[str, float]:
    """Parse the ``COL=N`` values of the flag ``name`` into a number for each column."""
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


def _parse_sets(texts: list[str] | None) -> dict[str, list[str]]:
    """Parse ``NAME=COL`` values into the columns of each named set. A bare ``COL`` is a set of one column."""
    sets: dict[str, list[str]] = {}
    for text in texts or ():
        name, _, column = text.partition("=")
        sets.setdefault(name, []).append(column or name)
    return sets
