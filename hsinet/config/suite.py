"""Read a suite file, which lists the tables, models and seeds that a benchmark compares.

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
from hsinet.config.space import BenchmarkSpace, model_names
from hsinet.config.study import StudyInput
from hsinet.errors import InputError, check_integer, check_number, suggest_choice
from hsinet.formats.tables.read import TableInput

_SUITE_KEYS = ("tables", "models", "reference", "seeds", "overrides", "folder")
_FLAGS = ("group", "id", "join", "sheet", "where", "encoding", "fold", "test")
_TABLE_KEYS = ("name", "table", "target", *_FLAGS, "overrides", "published")
_MODEL_SETTINGS = ("model.", "preprocess", "augment", "trainer", "sweep.", "benchmark.inputs")
_TABLE_SETTINGS = (*_MODEL_SETTINGS, "split", "data", "task", "outliers", "experiment")
MAX_SEEDS = 1000  # a larger count is most likely a mistake


@dataclass(frozen=True)
class SuiteModel:
    """One model of a suite: its ``name`` in the results, its file in ``configs/model``, and its own settings."""

    name: str
    model: str
    overrides: Sequence[str] = ()


@dataclass(frozen=True)
class Published:
    """A published RMSE or accuracy for the same target and test rows, with its citation."""

    score: float
    citation: str


@dataclass(frozen=True, eq=False)
class SuiteTable:
    """One table of a suite, with its flags. Tables with the same name count as one in the test across tables."""

    name: str
    given: StudyInput
    overrides: Sequence[str] = ()
    published: Mapping[str, Published] = field(default_factory=dict)  # by target


@dataclass(frozen=True)
class Plan:
    """Everything that a suite compares: its tables, models, common settings and seeds."""

    tables: Sequence[SuiteTable]
    suite_models: Sequence[SuiteModel] = ()
    overrides: Sequence[str] = ()
    count: int = 1  # the number of seeds that the file asks for
    reference: str | None = None  # the model that the others are tested against; a file may say "null"
    seeds: Sequence[int] = ()  # the seeds themselves, which `suite_plan` fills in


def suite_plan(
    file: Path | str | None,
    given: StudyInput,
    named: Sequence[str],
    overrides: Sequence[str] | None,
    seeds: int | None,
    config_dir: Path | str | None,
) -> Plan:
    """Return the tables, models, settings and seeds of a suite: a benchmark over several tables or seeds.

    What the user typed takes precedence over the suite file.

    Args:
        file: The suite file. With None, the suite has only the table in ``given``.
        given: The table and its flags from the command line.
        named: The models from ``--model``: names in the suite file, or files of ``configs/model``.
        overrides: The typed settings.
        seeds: The number of seeds from ``--seeds``.
        config_dir: A folder of the user's own config files.
    """
    if file is None:
        source = given.table.table
        plan = Plan([SuiteTable(Path(source).name if isinstance(source, str | Path) else "table", given)])
    else:
        _refuse_table_flags(given, file)
        plan = read_plan(Path(file))
    reference = [f"benchmark.reference='{plan.reference}'"] if plan.reference else []
    lines = merge_overrides(reference, plan.overrides, as_list(overrides))
    lines.pop("model", None)
    if "logger" in lines:
        raise InputError(
            "A benchmark with --suite or --seeds keeps no learning curves. "
            "Leave out logger=, or run one table without --seeds."
        )
    space = BenchmarkSpace(list(lines.values()), config_dir)
    if space.seeds and seeds is not None:
        raise InputError("--seeds and a list after seed= both say which seeds to use. Keep one.")
    count = plan.count if seeds is None else seeds
    first = check_integer("seed", space.base["seed"], 0, 2**32 - 1)
    repeats = space.seeds or range(first, first + check_integer("seeds", count, most=MAX_SEEDS))
    settings = space.base["benchmark"]
    listed = {suite_model.name: suite_model for suite_model in plan.suite_models}
    if "benchmark.models" in lines and (named or listed):
        raise InputError("benchmark.models has no effect when --model or the suite names the models.")
    reference_name = None if settings["reference"] in (None, "null") else str(settings["reference"])
    names = [name.strip() for entry in named for name in entry.split(",")] or list(listed)
    names = names or model_names(space, settings["models"], None)
    suite_models = [
        listed.get(name, SuiteModel(name, name))
        for name in dict.fromkeys(filter(None, [reference_name, *names]))
    ]
    known = space.options("model")
    for suite_model in suite_models:
        if suite_model.model not in known:
            others = [name for name in listed if name != suite_model.name]
            raise InputError(
                f"There is no model {suite_model.model!r}. {suggest_choice(suite_model.model, [*known, *others])}"
            )
    for key in ("seed", "benchmark.reference", "benchmark.models"):
        lines.pop(key, None)
    return replace(
        plan,
        suite_models=suite_models,
        overrides=list(lines.values()),
        seeds=repeats,
        reference=reference_name,
    )


@contextmanager
def error_prefix(place: object) -> Iterator[None]:
    """Put ``place``, such as a file's name, before the message of any InputError that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def read_plan(file: Path) -> Plan:
    """Read and check a suite file: a YAML file that lists the tables, models and seeds of a benchmark.

    Paths in the file are relative to the file, or to its ``folder`` key.
    """
    if not file.is_file():
        raise InputError(f"There is no suite file {file}.")
    with error_prefix(file):
        try:
            content = yaml.load(file.read_bytes(), _TextLoader)
        except yaml.YAMLError as error:
            raise InputError(f"This is not valid YAML: {' '.join(str(error).split())[:300]}") from error
        suite = _check_keys(content, _SUITE_KEYS, needed=["tables"])
        folder = file.parent / Path(_get_text(suite, "folder") or "").expanduser()
        tables = []
        for place, (name, entry) in enumerate(_named_entries(suite["tables"]), 1):
            with error_prefix(f"table {name or place}"):
                tables.append(_parse_table(name, entry, folder))
        suite_models = []
        for place, (name, entry) in enumerate(_named_entries(suite.get("models") or []), 1):
            with error_prefix(f"model {name or place}"):
                suite_models.append(_parse_model(name, entry))
        _refuse_duplicates("The model", [suite_model.name for suite_model in suite_models])
        tasks = [f"{target} of {table.name}" for table in tables for target in table.given.target]
        _refuse_duplicates("The target", tasks)
        seeds = _get_text(suite, "seeds") or "1"
        if not seeds.isdecimal():
            raise InputError(f"seeds is a count, such as 5, not {seeds!r}.")
        overrides = _parse_overrides(suite, (*_TABLE_SETTINGS, "seed="))
        return Plan(tables, suite_models, overrides, int(seeds), _get_text(suite, "reference"))


def _parse_table(name: str, entry: Any, folder: Path) -> SuiteTable:
    """Parse one entry under ``tables`` in a benchmark's suite file. Its paths are relative to ``folder``."""
    entry = _check_keys(entry, _TABLE_KEYS, needed=["table", "target"])
    file, *sheets = (
        folder / Path(path).expanduser()
        for path in [str(_get_text(entry, "table")), *_get_texts(entry, "join")]
    )
    id, sheet, encoding, group, fold = (
        _get_text(entry, key) for key in ("id", "sheet", "encoding", "group", "fold")
    )
    targets = _get_texts(entry, "target")
    published = {}
    for target, figure in _check_keys(entry.get("published") or {}, targets).items():
        with error_prefix(f"published {target}"):
            published[target] = _parse_published(figure)
    table = TableInput(file, id, sheets or None, sheet, _parse_conditions(entry, "where"), encoding)
    given = StudyInput(table, targets, group, fold, _parse_conditions(entry, "test"))
    name = _get_text(entry, "name") or name or str(entry["table"])
    return SuiteTable(name, given, _parse_overrides(entry, _TABLE_SETTINGS), published)


def _parse_model(name: str, entry: Any) -> SuiteModel:
    """Parse one entry under ``models`` in a benchmark's suite file: a name, or a mapping with settings."""
    if isinstance(entry, str):
        entry = {"model": entry}
    entry = _check_keys(entry, ("name", "model", "overrides"))
    name = _get_text(entry, "name") or name
    model = _get_text(entry, "model") or ""
    if not (name or model):
        raise InputError("This entry needs the key 'model'.")
    return SuiteModel(name or model, model or name, _parse_overrides(entry, _MODEL_SETTINGS))


def _parse_published(figure: Any) -> Published:
    """Parse a ``published`` entry of a benchmark's suite file: a score from the literature, and its citation."""
    figure = _check_keys(figure, ("score", "citation"), needed=["score", "citation"])
    try:
        score = float(str(figure["score"]))
    except ValueError:
        raise InputError(f"score must be a number, such as 0.36, not {figure['score']!r}.") from None
    return Published(check_number("score", score), str(_get_text(figure, "citation")))


def _parse_overrides(entry: Mapping[str, Any], allowed: tuple[str, ...]) -> list[str]:
    """Return an entry's ``overrides``. Refuse any that could run code or does not start with an ``allowed`` key."""
    lines = _get_texts(entry, "overrides")
    for line in lines:
        if "=" not in line:
            raise InputError(
                f"{line!r} is not a setting: write key=value, in quotes if it has a comma or a bracket."
            )
        if may_name_code(line):
            raise InputError(
                f"{line} could run code, and a suite file may not do that. Put the setting in a file in --config-dir."
            )
        if not line.lstrip("+").startswith(allowed):
            groups = ", ".join(name.rstrip(".=") for name in allowed)
            raise InputError(
                f"{line} does not belong here. Only settings of {groups} do. List models under the key 'models', "
                "and give a launcher on the command line."
            )
    return lines


def _named_entries(entries: Any) -> list[tuple[str, Any]]:
    """Return (name, entry) pairs from a YAML mapping, list or single entry. Only a mapping gives names."""
    if isinstance(entries, dict):
        return list(entries.items())
    return [("", entry) for entry in (entries if isinstance(entries, list) else [entries])]


def _check_keys(entry: Any, known: Sequence[str], needed: Sequence[str] = ()) -> dict[str, Any]:
    """Return a YAML entry, after checking that it is a mapping with only ``known`` and all ``needed`` keys."""
    if not isinstance(entry, dict):
        raise InputError(f"Expected keys with values, such as '{known[0]}: ...', not {str(entry)[:60]!r}.")
    for key in entry:
        if key not in known:
            raise InputError(f"There is no key {key!r}. {suggest_choice(key, known)}")
    for key in needed:
        if not entry.get(key):
            raise InputError(f"This entry needs the key {key!r}.")
    return entry


def _get_text(entry: Mapping[str, Any], key: str) -> str | None:
    """Return the single text value of a key, or None if the key is missing or empty."""
    value = entry.get(key, "")
    if not isinstance(value, str):
        raise InputError(f"{key} takes one value.")
    return value or None


def _get_texts(entry: Mapping[str, Any], key: str) -> list[str]:
    """Return a key's one or several text values as a list."""
    values = entry.get(key) or []
    values = values if isinstance(values, list) else [values]
    if not all(isinstance(value, str) for value in values):
        raise InputError(
            f"{key} takes a value or a list of values. If a value has a colon, put it in quotes."
        )
    return values


def _parse_conditions(entry: Mapping[str, Any], key: str) -> list[str] | None:
    """Return a ``where`` or ``test`` entry as ``COL=VALUE`` texts. It may be a mapping from columns to values."""
    columns = entry.get(key)
    if isinstance(columns, dict):
        return [f"{column}={value}" for column in columns for value in _get_texts(columns, column) or [""]]
    return _get_texts(entry, key) or None


def _refuse_duplicates(what: str, names: Sequence[str]) -> None:
    """Raise InputError if a name occurs more than once. The message starts with ``what``."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{what} {name} is listed {count} times. Give each a name of its own.")


class _TextLoader(yaml.BaseLoader):
    """A YAML loader that reads every value as text (so ``no`` and ``007`` stay), and refuses duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a YAML mapping, and raise InputError if it has a key twice."""
        keys = [str(key.value) for key, _ in node.value]
        _refuse_duplicates(f"Near line {node.start_mark.line + 1}, the key", keys)
        return super().construct_mapping(node, deep)


def merge_overrides(*layers: Sequence[str]) -> dict[str, str]:
    """Merge lists of overrides into a dict by key. A later override replaces an earlier one with its key."""
    return {key_of(line): line for lines in layers for line in lines}


def _refuse_table_flags(given: StudyInput, file: Path | str) -> None:
    """Raise InputError if a table or a table's flag is typed with ``--suite``, since the suite file gives them."""
    if given.table.table is not None:
        raise InputError(f"With --suite, the tables are named in {file}. Leave out the TABLE.")
    for flag, value in (given.flags | vars(given.table)).items():
        if value is not None and not (isinstance(value, Sequence) and not value):
            raise InputError(
                f"With --suite, each table has its own --{flag}. Put it in {file}, as {flag}: ..."
            )
