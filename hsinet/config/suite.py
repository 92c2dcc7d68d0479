"""What a suite compares, and the YAML file that says so.

The file is data: its values are read as text, and it can name no code to run.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from hsinet.config import as_list
from hsinet.config.compose import key_of, may_name_code
from hsinet.config.space import FairSpace, model_names
from hsinet.config.study import StudyInput
from hsinet.errors import InputError, number, suggest, whole
from hsinet.formats.tables.read import TableInput

_SUITE_KEYS = ("tables", "models", "reference", "seeds", "overrides", "folder")
_FLAGS = ("group", "id", "join", "sheet", "where", "encoding", "fold", "test")
_TABLE_KEYS = ("name", "table", "target", *_FLAGS, "overrides", "published")
_OF_A_MODEL = ("model.", "preprocess", "augment", "trainer", "sweep.", "benchmark.inputs")
_OF_A_TABLE = (*_OF_A_MODEL, "split", "data", "task", "outliers", "experiment")
MAX_SEEDS = 1000


@dataclass(frozen=True)
class Entrant:
    """A file of ``configs/model`` with settings, under the name that the results give it."""

    name: str
    model: str
    overrides: Sequence[str] = ()


@dataclass(frozen=True)
class Published:
    """Someone else's RMSE or accuracy for the same target and test rows."""

    score: float
    citation: str


@dataclass(frozen=True, eq=False)
class SuiteTable:
    """One table with its flags. Those that share a name count as one in the test across tables."""

    name: str
    given: StudyInput
    overrides: Sequence[str] = ()
    published: Mapping[str, Published] = field(default_factory=dict)  # by target


@dataclass(frozen=True)
class Plan:
    """A suite. What it leaves open comes from the command's flags and settings."""

    tables: Sequence[SuiteTable]
    entrants: Sequence[Entrant] = ()
    overrides: Sequence[str] = ()
    count: int = 1  # of seeds, as the file has it
    reference: str | None = None  # "null" for none
    seeds: Sequence[int] = ()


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
    reference = [f"benchmark.reference='{plan.reference}'"] if plan.reference else []
    lines = merged(reference, plan.overrides, as_list(overrides))
    lines.pop("model", None)
    if "logger" in lines:
        raise InputError(
            "A suite keeps no learning curves. Leave out logger=, or run one table without --seeds."
        )
    space = FairSpace(list(lines.values()), config_dir)
    if space.seeds and seeds is not None:
        raise InputError("--seeds and a list after seed= both say which seeds to use. Keep one.")
    count = plan.count if seeds is None else seeds
    first = whole("seed", space.base["seed"], 0, 2**32 - 1)
    repeats = space.seeds or range(first, first + whole("seeds", count, most=MAX_SEEDS))
    settings = space.base["benchmark"]
    listed = {entrant.name: entrant for entrant in plan.entrants}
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


@contextmanager
def within(place: object) -> Iterator[None]:
    """Say where a mistake lies."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def read_plan(file: Path) -> Plan:
    if not file.is_file():
        raise InputError(f"There is no suite file {file}.")
    with within(file):
        try:
            content = yaml.load(file.read_bytes(), _TextLoader)
        except yaml.YAMLError as error:
            raise InputError(f"This is not valid YAML: {' '.join(str(error).split())[:300]}") from error
        suite = _keys(content, _SUITE_KEYS, needed=["tables"])
        folder = file.parent / Path(_text(suite, "folder") or "").expanduser()
        tables = []
        for place, (name, entry) in enumerate(_named(suite["tables"]), 1):
            with within(f"table {name or place}"):
                tables.append(_table(name, entry, folder))
        entrants = []
        for place, (name, entry) in enumerate(_named(suite.get("models") or []), 1):
            with within(f"model {name or place}"):
                entrants.append(_entrant(name, entry))
        _refuse_twice("The model", [entrant.name for entrant in entrants])
        tasks = [f"{target} of {table.name}" for table in tables for target in table.given.target]
        _refuse_twice("The target", tasks)
        if not (seeds := _text(suite, "seeds") or "1").isdecimal():
            raise InputError(f"seeds is a count, such as 5, not {seeds!r}.")
        overrides = _overrides(suite, (*_OF_A_TABLE, "seed="))
        return Plan(tables, entrants, overrides, int(seeds), _text(suite, "reference"))


def _table(name: str, entry: Any, folder: Path) -> SuiteTable:
    entry = _keys(entry, _TABLE_KEYS, needed=["table", "target"])
    file, *sheets = (
        folder / Path(path).expanduser() for path in [str(_text(entry, "table")), *_texts(entry, "join")]
    )
    id, sheet, encoding, group, fold = (
        _text(entry, key) for key in ("id", "sheet", "encoding", "group", "fold")
    )
    targets = _texts(entry, "target")
    published = {}
    for target, figure in _keys(entry.get("published") or {}, targets).items():
        with within(f"published {target}"):
            published[target] = _published(figure)
    table = TableInput(file, id, sheets or None, sheet, _conditions(entry, "where"), encoding)
    given = StudyInput(table, targets, group, fold, _conditions(entry, "test"))
    name = _text(entry, "name") or name or str(entry["table"])
    return SuiteTable(name, given, _overrides(entry, _OF_A_TABLE), published)


def _entrant(name: str, entry: Any) -> Entrant:
    if isinstance(entry, str):
        entry = {"model": entry}
    entry = _keys(entry, ("name", "model", "overrides"))
    name = _text(entry, "name") or name
    model = _text(entry, "model") or ""
    if not (name or model):
        raise InputError("It needs the key 'model'.")
    return Entrant(name or model, model or name, _overrides(entry, _OF_A_MODEL))


def _published(figure: Any) -> Published:
    figure = _keys(figure, ("score", "citation"), needed=["score", "citation"])
    try:
        score = float(str(figure["score"]))
    except ValueError:
        raise InputError(f"score must be a number, such as 0.36, not {figure['score']!r}.") from None
    return Published(number("score", score), str(_text(figure, "citation")))


def _overrides(entry: Mapping[str, Any], allowed: tuple[str, ...]) -> list[str]:
    for line in (lines := _texts(entry, "overrides")):
        if "=" not in line:
            raise InputError(
                f"{line!r} is not a setting: write key=value, in quotes if it holds a comma or a bracket."
            )
        if may_name_code(line):
            raise InputError(f"{line} could run code, which a suite file may not. Put it in a --config-dir.")
        if not line.lstrip("+").startswith(allowed):
            groups = ", ".join(name.rstrip(".=") for name in allowed)
            raise InputError(
                f"{line} does not belong here, where the settings of {groups} do. Models go under models, "
                "and a launcher on the command line."
            )
    return lines


def _named(entries: Any) -> list[tuple[str, Any]]:
    """A list of entries, or a mapping from their names."""
    if isinstance(entries, dict):
        return list(entries.items())
    return [("", entry) for entry in (entries if isinstance(entries, list) else [entries])]


def _keys(entry: Any, known: Sequence[str], needed: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise InputError(f"Expected keys with values, such as '{known[0]}: ...', not {str(entry)[:60]!r}.")
    for key in entry:
        if key not in known:
            raise InputError(f"There is no key {key!r}. {suggest(key, known)}")
    for key in needed:
        if not entry.get(key):
            raise InputError(f"It needs the key {key!r}.")
    return entry


def _text(entry: Mapping[str, Any], key: str) -> str | None:
    if not isinstance(value := entry.get(key, ""), str):
        raise InputError(f"{key} takes one value.")
    return value or None


def _texts(entry: Mapping[str, Any], key: str) -> list[str]:
    values = entry.get(key) or []
    values = values if isinstance(values, list) else [values]
    if not all(isinstance(value, str) for value in values):
        raise InputError(f"{key} takes a value or a list of values. Put one with a colon in quotes.")
    return values


def _conditions(entry: Mapping[str, Any], key: str) -> list[str] | None:
    if isinstance(columns := entry.get(key), dict):
        return [f"{column}={value}" for column in columns for value in _texts(columns, column) or [""]]
    return _texts(entry, key) or None


def _refuse_twice(what: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{what} {name} is listed {count} times. Give each a name of its own.")


class _TextLoader(yaml.BaseLoader):
    """Keeps ``no`` and ``007`` as they are written, and refuses a key that would silently replace another."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        _refuse_twice(f"Near line {node.start_mark.line + 1}, the key", keys)
        return super().construct_mapping(node, deep)


def merged(*layers: Sequence[str]) -> dict[str, str]:
    """Overrides by their keys. A later one takes an earlier one's place."""
    return {key_of(line): line for lines in layers for line in lines}


def _refuse_table_flags(given: StudyInput, file: Path | str) -> None:
    if given.table.table is not None:
        raise InputError(f"With --suite, the tables are named in {file}. Leave out the TABLE.")
    for flag, value in (given.flags | vars(given.table)).items():
        if value is not None and not (isinstance(value, Sequence) and not value):
            raise InputError(
                f"With --suite, each table has its own --{flag}. Put it in {file}, as {flag}: ..."
            )
