"""Write and read run folders. A run folder appears complete or not at all, and has one writer at a time."""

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
from hsinet.formats.atomic import (
    checksum,
    flush_to_disk,
    lock_output,
    name_file_in_disk_errors,
    resolve_output_path,
)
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
    """A run folder that is being written: ``path`` is a hidden draft, which is renamed to ``target`` at the end."""

    path: Path
    target: Path
    started: float = field(default_factory=time.perf_counter)

    @property
    def logs(self) -> Path:
        """The folder in which a logger writes learning curves."""
        return self.path / "logs"

    def write_json(self, name: str, content: Any) -> None:
        """Write ``content`` as standard JSON to the file ``name``. NaN and infinity become null."""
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
        """Write ``config.yaml`` and ``provenance.json``.

        Args:
            command: The command's name.
            config: The resolved settings.
            flags: The command's flags.
            inputs: What the command read. Each file among them gets a checksum.
            device: The type of device that fitted the models.
        """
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
        """Add the checksums of this run's files to ``provenance.json``, and flush all files to the disk."""
        files = dict(sorted(files_in(self.path)))
        provenance = json.loads((self.path / PROVENANCE).read_bytes())
        provenance["files"] = {name: checksum(file) for name, file in files.items()}
        self.write_json(PROVENANCE, provenance)
        for file in (*files.values(), self.path / PROVENANCE):
            flush_to_disk(file)


@contextmanager
def run_folder(out: Path | str | None, overwrite: bool = False) -> Iterator[RunFolder | None]:
    """Lock ``out`` and yield a temporary run folder, which is renamed to ``out`` if the block ends without an error.

    The block must end with :meth:`RunFolder.record`. ``overwrite`` replaces only the files that an earlier run wrote.
    With ``out=None``, this yields None and writes nothing.
    """
    if out is None:
        yield None
        return
    target = resolve_output_path(out)
    if Path.cwd().is_relative_to(target):
        raise InputError(f"--out {out} holds the current folder. Name a new folder for the run.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft, old = (target.with_name(f".{target.name}.{role}") for role in ("partial", "replaced"))
    with name_file_in_disk_errors(out), lock_output(target):
        _finish_replacing(old, target)  # an earlier process may have been killed while it replaced a run
        check_run_replaceable(target, out, overwrite)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            run = RunFolder(draft, target)
            yield run
            check_run_replaceable(target, out, overwrite)  # files may have been put there meanwhile
            run.seal()
            if target.exists():
                target.rename(old)
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            _finish_replacing(old, target)


def _finish_replacing(old: Path, target: Path) -> None:
    """Finish or undo the replacement of an earlier run, whose folder was renamed from ``target`` to ``old``.

    If a new run is at ``target``, the user's own files move into it. Otherwise the old run is put back.
    """
    if old.is_symlink():  # not ours, and following it would empty some other folder
        raise InputError(f"{old} is a link that hsinet did not make. Delete it, or choose another --out.")
    if old.exists() and target.exists():
        replace_run(old, target)
    elif old.exists():
        old.rename(target)


def run_files(run: Any) -> list[Path]:
    """Return the files of a run, given its folder or a command's result. An unsaved result has none."""
    folder = run if isinstance(run, str | Path) else getattr(run, "folder", None)
    return [file for _, file in files_in(Path(folder))] if folder else []


def read_ranking(folder: Path) -> pd.DataFrame | None:
    """Read each family's chance of selection and index interval from a run of ``select``. None for other runs."""
    if not (folder / "ranking.csv").is_file():
        return None
    families = folder / "family_ranking.csv"
    table = read_table(families if families.is_file() else folder / "ranking.csv")
    columns = {name: table.numbers(name) for name in ("chance_top", "index_lower", "index_upper")}
    return pd.DataFrame(columns, table.labels("group"))


def _nan_as_none(content: Any) -> Any:
    """Return nested dicts and lists with None in place of each NaN or infinite float."""
    if isinstance(content, Mapping):
        return {key: _nan_as_none(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_nan_as_none(value) for value in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content
