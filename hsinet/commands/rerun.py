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

from hsinet.building import flatten_config
from hsinet.config import as_list
from hsinet.config.compose import key_of
from hsinet.config.recorded import MACHINE_SECTIONS, RecordedRun
from hsinet.errors import InputError, first_few
from hsinet.formats.atomic import checksum
from hsinet.idle import allow_idle_settings
from hsinet.progress import log
from hsinet.report.page import Mark, Verdict, join_names
from hsinet.runs.call import INIT_FROM, TRAINING_ROWS_ERROR, input_checksum

_ROUNDING = 1e-6  # differences below this share of a column's largest value are rounding errors


@dataclass(eq=False, repr=False)
class Rerun:
    """The result of :func:`hsinet.rerun`. It also gives the attributes of ``result``, such as ``predictions``.

    Attributes:
        result: What the repeated command returned.
        changes: A sentence for each thing that has changed since the first run: data, code, settings or versions.
        differences: For each table of results that differs, by its file's name, how it differs.
    """

    result: Any
    changes: list[str]
    differences: dict[str, str]

    def __getattr__(self, name: str) -> Any:
        """Look up any other attribute on the repeated command's result."""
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
        """Return the comparison with the first run, followed by the repeated command's own conclusions."""
        return [*self._comparison(), "", *self.result.answer()]

    def summary(self) -> pd.DataFrame:
        """Return the repeated command's short table of results. It is empty for ``select`` and ``blup``."""
        return self.result.summary() if hasattr(self.result, "summary") else pd.DataFrame()

    def _comparison(self) -> list[str]:
        """Return the verdict on whether the results are the same, with the known changes."""
        if self.same:
            return [Verdict(Mark.YES, "The results are the same as in the first run.", *self.changes)]
        how = "; ".join(f"{name} {difference}" for name, difference in list(self.differences.items())[:3])
        unknown = ["No cause was found. A different processor or number of threads can change the rounding."]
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
        overrides: Settings to add or replace. A recorded launcher, logger or ``_target_`` must be given again here.
        config_dir: Your own configs, if the run had any.
        overwrite: Replace a finished run at ``out``.
        **arguments: Arguments of the command that the folder cannot store, such as a DataFrame as ``table`` or your
            class as ``model``; and the new paths of files that have moved.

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
            f"--out {out} is the run to repeat, and it is needed for the comparison. Choose another --out."
        )
    first = RecordedRun.read(run)
    given = arguments | {"overrides": overrides or None, "config_dir": config_dir}
    given = {name: value for name, value in given.items() if value is not None}
    with _explain_errors_in(first):
        called = first.arguments(given)
        changes = _changed_data(first, given)
    for change in changes:  # warn before the run, which may take long
        log.warning(change)
    typed_keys = set(map(key_of, as_list(overrides)))
    recorded_keys = set(map(key_of, called.get("overrides", ()))) - typed_keys
    with ExitStack() as stack:
        folder = Path(out or Path(stack.enter_context(TemporaryDirectory()), "run"))
        # Do not refuse a setting of the first run, even if it has no effect now.
        with allow_idle_settings(recorded_keys):
            result = first.command(**called, out=folder, overwrite=overwrite)
        second = RecordedRun.read(folder)
        differences = _different_tables(first.folder, folder)
        with _explain_errors_in(first):
            changes += _changed_training_rows(first, second)
            changes += _changed_code(first, second)
            changes += _changed_method(first, second, typed_keys) if differences else []
    if out is None:
        result.folder = None
    return Rerun(result, changes, differences)


@contextmanager
def _explain_errors_in(run: RecordedRun) -> Iterator[None]:
    """Turn an error in reading a run's provenance.json or config.yaml into an InputError.

    The user may have edited those files.
    """
    try:
        yield
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, yaml.YAMLError) as error:
        raise InputError(
            f"The provenance.json or config.yaml in {run.folder} is not as the run wrote it "
            f"({type(error).__name__}: {error}). Restore the original file."
        ) from error


def _changed_data(run: RecordedRun, given: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each input file whose checksum has changed since the first run.

    ``given`` has the arguments that the user gave to ``rerun``. A file there is checked in place of the recorded file.
    """
    recorded = run.call.get("arguments", {"table": next(iter(run.checksums), None)})
    replaced = {
        name: source
        for key, value in given.items()
        if key in ("table", "join") or isinstance(recorded.get(key), str)
        for name, source in zip(_as_sequence(recorded.get(key)), _as_sequence(value), strict=False)
    }
    changes = []
    for name, digest in run.checksums.items():
        # A missing file was either replaced by the user or has been refused already.
        with suppress(InputError):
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

    One method of transfer is a *refit*, which trains the model again on those rows. It is tried only if the rows are
    unchanged, so the two runs may choose different methods.
    """
    first_error, second_error = (run.call.get(TRAINING_ROWS_ERROR) for run in (first, second))
    if first_error is None or second_error is None or bool(first_error) == bool(second_error):
        return []
    reason = (second_error or first_error).partition(". ")[0].rstrip(".")
    if second_error:
        return [f"The first run could try a refit, and this run could not. {reason}."]
    return [f"This run could try a refit, and the first run could not. The reason was: {reason}."]


def _changed_code(first: RecordedRun, second: RecordedRun) -> list[str]:
    """Return a sentence if the user's configs or Python code differ between two runs, or were not recorded."""
    old, new = (run.call.get("code", {}) for run in (first, second))
    if new and not first.call:
        return [
            "The first run is from an older hsinet that kept no record of your code, so it was not compared."
        ]
    changed = [name for name in new if name in old and old[name] != new[name]]
    return [f"Your code has changed since the first run: {first_few(changed)}."] if changed else []


def _changed_method(first: RecordedRun, second: RecordedRun, typed_keys: set[str]) -> list[str]:
    """Return sentences on other possible causes of different results: settings, library versions, the device.

    ``typed_keys`` names the settings that the user gave to ``rerun``. The launcher and the logger are not compared.
    """
    old, new = (dict(flatten_config(run.config())) for run in (first, second))
    settings = [
        key
        for key in new
        if key in old and old[key] != new[key]
        if not key.endswith("_target_") and key.partition(".")[0] not in MACHINE_SECTIONS
        if key != INIT_FROM or key in typed_keys  # the same file has another path from another folder
    ]
    changes = [f"These settings have other values now: {first_few(settings)}."] if settings else []
    old, new = (
        run.provenance["versions"] | {"the device": run.provenance["device"]} for run in (first, second)
    )
    others = [
        f"{name} was {old[name]} and is {new[name]}" for name in new if old.get(name, new[name]) != new[name]
    ]
    changes += [f"In the software, {join_names(others)}."] if others else []
    if not first.call:
        changes.append(
            "The first run is from an older hsinet that did not record the call, so some settings may differ."
        )
    in_memory = second.call["in_memory"]
    if in_memory:
        changes.append(
            f"These arguments were passed as Python objects, and may have changed: {join_names(in_memory)}."
        )
    return changes


def _different_tables(first: Path, second: Path) -> dict[str, str]:
    """Return, by file name, how each CSV table in two run folders differs. Predictions and rankings come first."""
    names = sorted({file.name for file in first.glob("*.csv")} & {file.name for file in second.glob("*.csv")})
    if not names:
        return {"the first run": "has no table of results left to compare"}
    differences = {}
    for name in sorted(names, key=lambda name: name not in ("predictions.csv", "ranking.csv")):
        if checksum(first / name) != checksum(second / name):
            differences[name] = _describe_difference(first / name, second / name)
    return {name: difference for name, difference in differences.items() if difference}


def _describe_difference(first: Path, second: Path) -> str:
    """Describe how two CSV tables differ in their shared columns, ignoring timings. Empty if only by rounding."""
    try:
        old, new = (pd.read_csv(file, low_memory=False) for file in (first, second))
    except ValueError:
        return "cannot be read"
    shared = [name for name in new if name in old and "seconds" not in name]
    if len(old) != len(new):
        return f"had {len(old):,} rows and has {len(new):,}"
    for name in shared:
        if all(pd.api.types.is_float_dtype(table[name]) for table in (old, new)):
            tolerance = _ROUNDING * np.nan_to_num(new[name].abs().max(), posinf=0)
            if not np.allclose(old[name], new[name], rtol=0, atol=tolerance, equal_nan=True):
                largest = (old[name] - new[name]).abs().max()
                return f"differs in {name!r}" + (f" by up to {largest:.3g}" if largest > tolerance else "")
        elif not old[name].equals(new[name]):
            return f"differs in {name!r}"
    return "" if shared else "has other columns"
