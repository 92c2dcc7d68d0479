"""A suite's file, the command's flags and its settings, joined into one plan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hsinet.commands.settings.inputs import FairSpace
from hsinet.commands.settings.line_up import model_names
from hsinet.commands.settings.study import StudyInput
from hsinet.commands.suites.plan import Entrant, Plan, SuiteTable, read_plan
from hsinet.errors import InputError, suggest, whole

MAX_SEEDS = 1000


def suite_plan(
    file: Path | str | None,
    given: StudyInput,
    named: Sequence[str],
    overrides: Sequence[str] | None,
    seeds: int | None,
    config_dir: Path | str | None,
) -> Plan:
    """The file's plan, or that of the one table that is ``given``. What the user typed comes before the file.

    ``named`` picks models: those of the file by their names there, and any other as it is.
    """
    if file is None:
        source = given.table.table
        plan = Plan([SuiteTable(Path(source).name if isinstance(source, str | Path) else "table", given)])
    else:
        _refuse_table_flags(given, file)
        plan = read_plan(Path(file))
    typed = [overrides] if isinstance(overrides, str) else list(overrides or ())
    reference = [f"benchmark.reference='{plan.reference}'"] if plan.reference else []
    lines = merged(reference, plan.overrides, typed)
    lines.pop("model", None)
    if "logger" in lines:
        raise InputError(
            "A suite keeps no learning curves. Leave out logger=, or run one table without --seeds."
        )
    space = FairSpace(list(lines.values()), config_dir)
    if space.seeds and seeds is not None:
        raise InputError("--seeds and a list after seed= both say which seeds to use. Keep one.")
    count, first = plan.count if seeds is None else seeds, whole("seed", space.base["seed"], 0, 2**32 - 1)
    repeats = space.seeds or range(first, first + whole("seeds", count, most=MAX_SEEDS))
    settings, listed = space.base["benchmark"], {entrant.name: entrant for entrant in plan.entrants}
    if "benchmark.models" in lines and (named or listed):
        raise InputError("benchmark.models has no effect when --model or the suite names the models.")
    reference_name = None if settings["reference"] in (None, "null") else str(settings["reference"])
    names = [name.strip() for entry in named for name in entry.split(",")] or list(listed)
    names = names or model_names(space, settings["models"], None)
    entrants = [
        listed.get(name, Entrant(name, name))
        for name in dict.fromkeys(filter(None, [reference_name, *names]))
    ]
    for entrant in entrants:
        if entrant.model not in (known := space.options("model")):
            others = [name for name in listed if name != entrant.name]
            raise InputError(
                f"There is no model {entrant.model!r}. {suggest(entrant.model, [*known, *others])}"
            )
    for key in ("seed", "benchmark.reference", "benchmark.models"):
        lines.pop(key, None)
    return replace(
        plan, entrants=entrants, overrides=list(lines.values()), seeds=repeats, reference=reference_name
    )


def merged(*layers: Sequence[str]) -> dict[str, str]:
    """Overrides by their keys. A later one takes an earlier one's place."""
    return {line.lstrip("+~").partition("=")[0]: line for lines in layers for line in lines}


def _refuse_table_flags(given: StudyInput, file: Path | str) -> None:
    if given.table.table is not None:
        raise InputError(f"With --suite, the tables are named in {file}. Leave out the TABLE.")
    for flag, value in (given.flags | vars(given.table)).items():
        if value is not None and not (isinstance(value, Sequence) and not value):
            raise InputError(
                f"With --suite, each table has its own --{flag}. Put it in {file}, as {flag}: ..."
            )
