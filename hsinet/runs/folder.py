"""The run folder: it appears whole or not at all, and one run at a time may write it."""

import json
import math
import os
import platform
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from hsinet.errors import InputError, some
from hsinet.formats.atomic import checksum, claim, destination, flush, kept_name, naming
from hsinet.progress import log

PROVENANCE = "provenance.json"

# A folder of format 1 lists no files, so these are the names that each command wrote then.
_ANY_RUN = "config.yaml report.html"
_FITTED = "predictions.csv metrics.json model/model.json model/weights.safetensors"
_TRAIN = f"{_ANY_RUN} {_FITTED} coefficients.csv logs/*/metrics.csv logs/*/hparams.yaml logs/*/events.out.*"
_SWEEP = f"{_TRAIN} trials.csv choices.csv"
_BLUP = f"{_ANY_RUN} components.csv blups.csv concordance.csv tissue_contrasts.csv band_heritability.csv"
_FORMAT_1_NAMES = {
    "train": _TRAIN,
    "sweep": _SWEEP,
    "benchmark": f"{_SWEEP} leaderboard.csv models/*/model.json models/*/weights.safetensors",
    "blup": _BLUP,
    "select": f"{_BLUP} {_FITTED} "
    "ranking.csv folds.csv fold_targets.csv gates.csv sensitivity.csv cross_block.csv ablation.csv",
}
_DEMO_INPUTS, _DEMO_CACHE = {"spectra.csv", "lab.csv"}, "spectra.csv.scans/rows/*.npz"
_COPY_SECONDS = 2  # the files of a copied run may be this much younger than its provenance


def read_provenance(folder: Path) -> dict[str, Any] | None:
    """None unless hsinet wrote it: other programs use the file's name too."""
    with suppress(KeyError, OSError, RecursionError, TypeError, ValueError):
        provenance = json.loads((folder / PROVENANCE).read_bytes())
        kinds = {"format_version": int, "command": str, "versions": dict}
        whole = all(isinstance(provenance[key], kind) for key, kind in kinds.items())
        lists = all(isinstance(provenance.get(key, {}), dict) for key in ("inputs", "files"))
        if whole and lists and "hsinet" in provenance["versions"]:
            return dict(provenance, flags=_readable_flags(provenance.get("flags")))
    return None


def _readable_flags(flags: Any) -> dict[str, Any]:
    """The flags that name columns, less any that an edit has left with another type than text."""
    readable = dict(flags) if isinstance(flags, dict) else {}
    for name in readable.keys() & {"group", "id", "fold", "target", "where", "test"}:
        is_list = name in ("target", "where", "test") and isinstance(readable[name], list)
        if not all(
            isinstance(value, str | None) for value in (readable[name] if is_list else [readable[name]])
        ):
            del readable[name]
    return readable


def check_outside_runs(file: Path) -> None:
    """Refuse a file that a run wrote: its report, its model and its scores belong together."""
    place = file.parent.resolve() / file.name
    for folder in place.parents if place.is_file() else ():
        if provenance := read_provenance(folder):
            name, listed = place.relative_to(folder).as_posix(), provenance.get("files")
            patterns = _FORMAT_1_NAMES.get(provenance["command"], "").split() if listed is None else []
            if name in (PROVENANCE, *(listed or ())) or any(fnmatchcase(name, known) for known in patterns):
                raise InputError(
                    f"{file} is part of a run of {provenance['command']}, and is left alone. Choose another --out."
                )


def files_in(folder: Path) -> Iterator[tuple[str, Path]]:
    """Every plain file but the provenance, with its name within the folder. Links are not followed."""
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names):
            if file != folder / PROVENANCE and file.is_file() and not file.is_symlink():
                yield file.relative_to(folder).as_posix(), file


def retire(earlier: Path, run: Path) -> None:
    """Delete what the ``earlier`` run wrote, and move all else into ``run``. After a kill, call it again."""
    if provenance := read_provenance(earlier):
        for file in list(_as_written(earlier, provenance)):
            file.unlink()
            with suppress(OSError):  # stops at the first folder that holds more
                os.removedirs(file.parent)
        (earlier / PROVENANCE).unlink()
    if kept := [file.relative_to(run).as_posix() for file in _move_into(earlier, run)]:
        log.warning(
            f"Files in {run} that you may have made or edited are kept under new names: {some(kept)}."
        )


def _as_written(folder: Path, provenance: dict[str, Any]) -> Iterator[Path]:
    """The run's files that nobody has edited."""
    listed, patterns = provenance.get("files"), _FORMAT_1_NAMES.get(provenance["command"], "").split()
    if provenance.get("inputs", {}).keys() == _DEMO_INPUTS:  # the demo is recorded as a run of select
        patterns.append(_DEMO_CACHE)
    finished = (folder / PROVENANCE).stat().st_mtime + _COPY_SECONDS
    for name, file in files_in(folder):
        if listed is not None:
            if name in listed and checksum(file) == listed[name]:
                yield file
        elif any(fnmatchcase(name, pattern) for pattern in patterns) and file.stat().st_mtime <= finished:
            yield file


def _move_into(folder: Path, destination: Path) -> list[Path]:
    """Returns the files that needed another name."""
    renamed = []
    for entry in sorted(folder.iterdir()):
        place = destination / entry.name
        linked = entry.is_symlink() or place.is_symlink()
        if not os.path.lexists(place):
            entry.rename(place)
        elif not linked and entry.is_dir() and place.is_dir():
            renamed += _move_into(entry, place)
        elif not linked and entry.is_file() and place.is_file() and checksum(entry) == checksum(place):
            entry.unlink()
        else:
            renamed.append(entry.rename(kept_name(place)))
    folder.rmdir()
    return renamed


FORMAT_VERSION = 2  # 1 did not list its files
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
        text = json.dumps(_defined(content), indent=1, ensure_ascii=False)
        (self.path / name).write_text(text + "\n", encoding="utf-8")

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
            "format_version": FORMAT_VERSION,
            "command": command,
            "flags": json.loads(json.dumps(dict(flags), default=str)),
            "inputs": {str(file): checksum(file) for file in files if Path(file).is_file()},
            "versions": {"hsinet": version("hsinet"), "python": platform.python_version(), **used},
            "device": device,
            "seconds": round(time.perf_counter() - self.started, 2),
        }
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
        _settle(old, target)  # a kill may have cut the last lines of this block short
        _check_free(target, out, overwrite)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            yield (run := RunFolder(draft, target))
            _check_free(target, out, overwrite)  # files may have been put there meanwhile
            run.seal()
            if target.exists():
                target.rename(old)
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            _settle(old, target)


def _settle(old: Path, target: Path) -> None:
    """Put the earlier run back if no other took its place, and else hand the user's files over."""
    if old.is_symlink():  # not ours, and following it would empty some other folder
        raise InputError(f"{old} is a link that hsinet did not make. Delete it, or choose another --out.")
    if old.exists() and target.exists():
        retire(old, target)
    elif old.exists():
        old.rename(target)


def _check_free(target: Path, out: Path | str, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if (provenance := read_provenance(target)) is None:
        raise InputError(f"{out} exists and is not an hsinet run, so it is left alone. Choose another --out.")
    if provenance["format_version"] > FORMAT_VERSION:
        raise InputError(f"{out} was written by a newer hsinet. Upgrade hsinet, or choose another --out.")
    if not overwrite:
        raise InputError(f"{out} holds a finished run. Choose another --out, or add --overwrite.")
    for entry in target.iterdir():
        if (
            entry.is_dir()
            and not entry.is_symlink()
            and (os.path.ismount(entry) or not os.access(entry, os.W_OK))
        ):
            raise InputError(
                f"{entry} is read-only or on another disk, so it cannot move to the new run. Choose another --out."
            )


def _defined(content: Any) -> Any:
    if isinstance(content, Mapping):
        return {key: _defined(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_defined(value) for value in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content
