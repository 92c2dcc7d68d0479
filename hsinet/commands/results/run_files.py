"""Which files in a run folder the run wrote, and how all others outlive ``--overwrite``."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hsinet.errors import InputError, some
from hsinet.formats.atomic import checksum, kept_name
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
