"""The run folder: writing one, and reading one back. It appears whole or not at all, and has one writer at a time."""

import json
import math
import platform
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from hsinet.errors import InputError
from hsinet.formats.atomic import checksum, claim, destination, flush, naming
from hsinet.formats.tables import read_table, write_table
from hsinet.runs.call import CURRENT_CALL
from hsinet.runs.replacing import (
    PROVENANCE,
    PROVENANCE_VERSION,
    check_run_replaceable,
    files_in,
    replace_run,
)

_LIBRARIES = ("numpy", "pandas", "scipy", "torch", "lightning")


@dataclass
class RunFolder:
    """A run being written. ``path`` is a hidden draft beside ``target``, the folder that the user asked for."""

    path: Path
    target: Path
    started: float = field(default_factory=time.perf_counter)

    @property
    def logs(self) -> Path:
        """Where a logger writes."""
        return self.path / "logs"

    def write_json(self, name: str, content: Any) -> None:
        """Write strict JSON: an undefined number becomes null."""
        text = json.dumps(_nan_as_none(content), indent=1, ensure_ascii=False)
        (self.path / name).write_text(text + "\n", encoding="utf-8")

    def write_tables(self, tables: Mapping[str, pd.DataFrame]) -> None:
        """Write each table as ``NAME.csv``."""
        for name, table in tables.items():
            write_table(table, self.path / f"{name}.csv")

    def record(
        self,
        command: str,
        config: Mapping[str, Any],
        flags: Mapping[str, Any],
        inputs: Sequence[object],
        device: str = "cpu",
    ) -> None:
        """Write ``config.yaml`` and ``provenance.json``. Those ``inputs`` that are files get a checksum."""
        files = [source for source in inputs if isinstance(source, str | Path)]
        for file in files:
            if Path(file).resolve().is_relative_to(self.target):
                raise InputError(f"--out {self.target} holds the input {file}. Choose another --out.")
        text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
        (self.path / "config.yaml").write_text(text, encoding="utf-8")
        used = {name: version(name) for name in _LIBRARIES if name in sys.modules}
        provenance = {
            "format_version": PROVENANCE_VERSION,
            "command": command,
            "flags": json.loads(json.dumps(dict(flags), default=str)),
            "inputs": {str(file): checksum(file) for file in files if Path(file).is_file()},
            "versions": {"hsinet": version("hsinet"), "python": platform.python_version(), **used},
            "device": device,
            "seconds": round(time.perf_counter() - self.started, 2),
        }
        if call := CURRENT_CALL.get():
            provenance["call"] = call.describe(self.target, config, files)
        self.write_json(PROVENANCE, provenance)

    def seal(self) -> None:
        """List the draft's files in its provenance, and wait until all are on the disk."""
        files = dict(sorted(files_in(self.path)))
        provenance = json.loads((self.path / PROVENANCE).read_bytes())
        provenance["files"] = {name: checksum(file) for name, file in files.items()}
        self.write_json(PROVENANCE, provenance)
        for file in (*files.values(), self.path / PROVENANCE):
            flush(file)


@contextmanager
def run_folder(out: Path | str | None, overwrite: bool = False) -> Iterator[RunFolder | None]:
    """Claim ``out`` before the work starts, and publish the draft there once the block ends well.

    The block ends with :meth:`RunFolder.record`. ``overwrite`` replaces only what an earlier run wrote.
    """
    if out is None:
        yield None
        return
    target = destination(out)
    if Path.cwd().is_relative_to(target):
        raise InputError(f"--out {out} holds the current folder. Name a new folder for the run.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft, old = (target.with_name(f".{target.name}.{role}") for role in ("partial", "replaced"))
    with naming(out), claim(target):
        _finish_replacing(old, target)  # a kill may have cut the last lines of this block short
        check_run_replaceable(target, out, overwrite)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            yield (run := RunFolder(draft, target))
            check_run_replaceable(target, out, overwrite)  # files may have been put there meanwhile
            run.seal()
            if target.exists():
                target.rename(old)
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            _finish_replacing(old, target)


def _finish_replacing(old: Path, target: Path) -> None:
    """Put the earlier run back if no other took its place, and else hand the user's files over."""
    if old.is_symlink():  # not ours, and following it would empty some other folder
        raise InputError(f"{old} is a link that hsinet did not make. Delete it, or choose another --out.")
    if old.exists() and target.exists():
        replace_run(old, target)
    elif old.exists():
        old.rename(target)


def run_files(run: Any) -> list[Path]:
    """The files of a run, which is a folder or a command's result. A result that was not saved has none."""
    folder = run if isinstance(run, str | Path) else getattr(run, "folder", None)
    return [file for _, file in files_in(Path(folder))] if folder else []


def read_ranking(folder: Path) -> pd.DataFrame | None:
    """By family, the chance of being kept and the index's interval. None unless ``select`` wrote the folder."""
    if not (folder / "ranking.csv").is_file():
        return None
    families = folder / "family_ranking.csv"
    table = read_table(families if families.is_file() else folder / "ranking.csv")
    columns = {name: table.numbers(name) for name in ("chance_top", "index_lower", "index_upper")}
    return pd.DataFrame(columns, table.labels("group"))


def _nan_as_none(content: Any) -> Any:
    if isinstance(content, Mapping):
        return {key: _nan_as_none(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_nan_as_none(value) for value in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content
