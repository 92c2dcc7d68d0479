"""``hsinet rerun``: repeat a run from its folder, and say what has changed since."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import yaml

from hsinet.building import dotted
from hsinet.config import as_list
from hsinet.config.compose import key_of
from hsinet.config.recorded import MACHINE_SECTIONS, RecordedRun
from hsinet.errors import InputError, some
from hsinet.formats.atomic import checksum
from hsinet.idle import repeating
from hsinet.progress import log
from hsinet.report.page import Mark, Verdict, listed
from hsinet.runs.call import INIT_FROM, TRAINING_ROWS_ERROR, input_checksum

_ROUNDING = 1e-6  # of a column's largest value


@dataclass(eq=False, repr=False)
class Rerun:
    """The result of :func:`hsinet.rerun`. The attributes of ``result``, such as ``predictions``, are its own too.

    Attributes:
        result: What the repeated command returned.
        changes: A sentence for each thing that has changed since the first run: data, code, settings or versions.
        differences: For each table of results that differs, by its file's name, how it differs.
    """

    result: Any
    changes: list[str]
    differences: dict[str, str]

    def __getattr__(self, name: str) -> Any:
        if name == "result":
            raise AttributeError(name)
        return getattr(self.result, name)

    def __repr__(self) -> str:
        return "\n".join([*self._comparison(), repr(self.result)])

    @property
    def same(self) -> bool:
        """Whether all results are the same as in the first run."""
        return not self.differences

    def answer(self) -> list[str]:
        """The comparison with the first run, and then the command's own answer."""
        return [*self._comparison(), "", *self.result.answer()]

    def summary(self) -> pd.DataFrame:
        """The command's short table of results. It is empty for ``select`` and ``blup``, which have none."""
        return self.result.summary() if hasattr(self.result, "summary") else pd.DataFrame()

    def _comparison(self) -> list[str]:
        if self.same:
            return [Verdict(Mark.YES, "The results are the same as in the first run.", *self.changes)]
        how = "; ".join(f"{name} {difference}" for name, difference in list(self.differences.items())[:3])
        unknown = ["No cause is on record. Another processor or count of threads may round differently."]
        return [
            Verdict(
                Mark.NO, "The results differ from the first run's.", *(self.changes or unknown), f"{how}."
            )
        ]


def rerun(
    run: Path | str,
    out: Path | str | None = None,
    *,
    overrides: Sequence[str] | None = None,
    config_dir: Path | str | None = None,
    overwrite: bool = False,
    **arguments: Any,
) -> Rerun:
    """Repeat the command that wrote a run folder, and compare the data, the code and the results.

    Args:
        run: A run folder.
        out: The new run folder. With None, nothing is kept.
        overrides: Settings to add or replace. A launcher, a logger and a ``_target_`` count only if they are here.
        config_dir: Your own configs, if the run had any.
        overwrite: Replace a finished run at ``out``.
        **arguments: Those of the command that the folder does not hold, such as a DataFrame as ``table`` or your
            class as ``model``, or that have moved.

    Example:
        >>> import tempfile, hsinet
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=20, tissues=()).table
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = hsinet.train(table, "lignin", model="pls", out=f"{folder}/run")
        ...     rerun(f"{folder}/run", table=table).same
        True
    """
    if out is not None and Path(out).resolve() == Path(run).resolve():
        raise InputError(
            f"--out {out} is the run to repeat, which is needed to compare. Choose another --out."
        )
    first = RecordedRun.read(run)
    given = arguments | {"overrides": overrides or None, "config_dir": config_dir}
    given = {name: value for name, value in given.items() if value is not None}
    with _reading(first):
        called = first.arguments(given)
        changes = _changed_data(first, given)
    for change in changes:  # now, since the run may take long
        log.warning(change)
    typed_keys = set(map(key_of, as_list(overrides)))
    recorded_keys = set(map(key_of, called.get("overrides", ()))) - typed_keys
    with ExitStack() as stack:
        folder = Path(out or Path(stack.enter_context(TemporaryDirectory()), "run"))
        with repeating(recorded_keys):
            result = first.command(**called, out=folder, overwrite=overwrite)
        second = RecordedRun.read(folder)
        differences = _different_tables(first.folder, folder)
        with _reading(first):
            changes += _changed_training_rows(first, second)
            changes += _changed_code(first, second)
            changes += _changed_method(first, second, typed_keys) if differences else []
    if out is None:
        result.folder = None
    return Rerun(result, changes, differences)


@contextmanager
def _reading(run: RecordedRun) -> Iterator[None]:
    """Turns any fault in a run's record, which may have been edited, into a message."""
    try:
        yield
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, yaml.YAMLError) as error:
        raise InputError(
            f"The provenance.json or config.yaml in {run.folder} is not as the run wrote it "
            f"({type(error).__name__}: {error}). Put the original back."
        ) from error


def _changed_data(run: RecordedRun, given: Mapping[str, Any]) -> list[str]:
    """A sentence for each input file that is not as the run found it."""
    recorded = run.call.get("arguments", {"table": next(iter(run.checksums), None)})
    replaced = {
        name: source
        for key, value in given.items()
        if key in ("table", "join") or isinstance(recorded.get(key), str)
        for name, source in zip(_as_sequence(recorded.get(key)), _as_sequence(value), strict=False)
    }
    changes = []
    for name, digest in run.checksums.items():
        with suppress(
            InputError
        ):  # what is no longer there was either replaced by the user, or refused already
            source = replaced[name] if name in replaced else run.locate(name)
            if (
                isinstance(source, str | Path)
                and Path(source).exists()
                and input_checksum(Path(source)) != digest
            ):
                changes.append(f"The data have changed: {source} is not as it was in the first run.")
    return changes


def _as_sequence(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _changed_training_rows(first: RecordedRun, second: RecordedRun) -> list[str]:
    """Return a sentence if only one of two ``transfer`` runs could read the source model's training rows.

    A refit is among the methods only if those rows are unchanged, so the two runs may choose different methods.
    """
    first_error, second_error = (run.call.get(TRAINING_ROWS_ERROR) for run in (first, second))
    if first_error is None or second_error is None or bool(first_error) == bool(second_error):
        return []
    reason = (second_error or first_error).partition(". ")[0].rstrip(".")
    if second_error:
        return [f"The first run could try a refit, and this run could not. {reason}."]
    return [f"This run could try a refit, and the first run could not. Its reason was: {reason}."]


def _changed_code(first: RecordedRun, second: RecordedRun) -> list[str]:
    then, now = (run.call.get("code", {}) for run in (first, second))
    if now and not first.call:
        return ["The first run's hsinet kept no record of your code, so that was not compared."]
    changed = [name for name in now if name in then and then[name] != now[name]]
    return [f"Your code has changed since the first run: {some(changed)}."] if changed else []


def _changed_method(first: RecordedRun, second: RecordedRun, typed_keys: set[str]) -> list[str]:
    """What else may explain other results: settings, the versions of libraries, and the device."""
    then, now = (dict(dotted(run.config())) for run in (first, second))
    settings = [
        key
        for key in now
        if key in then and then[key] != now[key]
        if not key.endswith("_target_") and key.partition(".")[0] not in MACHINE_SECTIONS
        if key != INIT_FROM or key in typed_keys  # the same file has another path from another folder
    ]
    changes = [f"These settings have other values now: {some(settings)}."] if settings else []
    then, now = (
        run.provenance["versions"] | {"the device": run.provenance["device"]} for run in (first, second)
    )
    others = [
        f"{name} was {then[name]} and is {now[name]}"
        for name in now
        if then.get(name, now[name]) != now[name]
    ]
    changes += [f"In the software, {listed(others)}."] if others else []
    if not first.call:
        changes.append("The first run's hsinet did not record the call, so some of its settings may be lost.")
    if in_memory := second.call["in_memory"]:
        changes.append(f"What was handed over in Python may have changed: {listed(in_memory)}.")
    return changes


def _different_tables(first: Path, second: Path) -> dict[str, str]:
    """Compare the tables that both folders have, the predictions first."""
    names = sorted({file.name for file in first.glob("*.csv")} & {file.name for file in second.glob("*.csv")})
    if not names:
        return {"the first run": "has no table of results left to compare"}
    differences = {}
    for name in sorted(names, key=lambda name: name not in ("predictions.csv", "ranking.csv")):
        if checksum(first / name) != checksum(second / name):
            differences[name] = _difference(first / name, second / name)
    return {name: difference for name, difference in differences.items() if difference}


def _difference(first: Path, second: Path) -> str:
    """How two tables differ in the columns that they share, but for times. Empty if it is only by rounding."""
    try:
        then, now = (pd.read_csv(file, low_memory=False) for file in (first, second))
    except ValueError:
        return "cannot be read"
    shared = [name for name in now if name in then and "seconds" not in name]
    if len(then) != len(now):
        return f"had {len(then):,} rows and has {len(now):,}"
    for name in shared:
        if all(pd.api.types.is_float_dtype(table[name]) for table in (then, now)):
            tolerance = _ROUNDING * np.nan_to_num(now[name].abs().max(), posinf=0)
            if not np.allclose(then[name], now[name], rtol=0, atol=tolerance, equal_nan=True):
                largest = (then[name] - now[name]).abs().max()
                return f"differs in {name!r}" + (f" by up to {largest:.3g}" if largest > tolerance else "")
        elif not then[name].equals(now[name]):
            return f"differs in {name!r}"
    return "" if shared else "has other columns"
