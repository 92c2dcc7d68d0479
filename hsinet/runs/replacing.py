"""The one rule for replacing files: unasked, hsinet replaces a file only if it is exactly as hsinet wrote it.

A file is known by its checksum, which :func:`is_as_written` looks up. The checksums are kept in three places:

- for ``predict``, ``sample`` and ``export``, in a hidden receipt beside the file (:class:`Output`);
- for ``extract``, in the table's record (:class:`ExtractOutput`);
- for a run folder, in its ``provenance.json`` (:func:`replace_run`).

``--overwrite`` replaces other files too, but never an input, a folder, or a single file of a run.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hsinet.errors import InputError, some
from hsinet.formats.atomic import checksum, claim, destination, flush, kept_name, naming, replacing
from hsinet.formats.stored.extract_record import Record, record_file, write_record
from hsinet.progress import log

RECEIPT_VERSION = 1
PROVENANCE_VERSION = 2  # 1 did not list its files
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
_DEMO_INPUTS = {"spectra.csv", "lab.csv"}
_DEMO_CACHE = "spectra.csv.scans/rows/*.npz"
_COPY_SECONDS = 2  # the files of a copied run may be this much younger than its provenance


def is_as_written(file: Path, checksums: Collection[str]) -> bool:
    """Whether this is a plain file with one of the checksums that hsinet recorded for it."""
    return bool(checksums) and file.is_file() and not file.is_symlink() and checksum(file) in checksums


class Output:
    """The file that a command writes, with any that go beside it.

    Make it before the work starts, so that a refusal is quick::

        output = Output(out, "sample", overwrite, inputs=[table])
        ...
        with output.writing() as draft:
            write_table(picks, draft)

    Args:
        out: The file that the user named.
        command: What writes it. One command never replaces another's file unasked.
        overwrite: Replace any file but an input, or one that a run wrote.
        inputs: What the command reads. Those that are not paths are ignored.
    """

    def __init__(self, out: Path | str, command: str, overwrite: bool, inputs: Iterable[object] = ()) -> None:
        self.path = Path(out)
        self._command = command
        self._overwrite = overwrite
        self._inputs = [Path(file) for file in inputs if isinstance(file, str | Path) and Path(file).exists()]
        self._receipt = self.path.parent / f".{self.path.name}.hsinet"
        destination(out)
        self.check([self.path])

    def check(self, files: Iterable[Path]) -> None:
        """Refuse if one of these files, which lie beside ``out``, may not be replaced."""
        written = self._read_checksums()
        for file in filter(os.path.lexists, files):
            if file.is_dir():
                raise InputError(f"{file} is a folder. Name a file with --out.")
            if file.exists() and any(map(file.samefile, self._inputs)):
                raise InputError(f"{file} is an input of this command. Choose another --out.")
            self._check_outside_runs(file)
            is_empty = file.is_file() and not file.is_symlink() and not file.stat().st_size
            with _explaining_locks(file):
                if not (self._overwrite or is_empty or is_as_written(file, written.get(file.name, ()))):
                    raise self._refusal(file, was_ours=file.name in written)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield ``out``'s name in a hidden folder. What is written there moves out if the block ends well."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        drafts = self.path.with_name(f".{self.path.name}.partial")
        with naming(self.path), self._claim():
            shutil.rmtree(drafts, ignore_errors=True)
            drafts.mkdir()
            try:
                yield drafts / self.path.name
                self._publish(sorted(drafts.iterdir(), key=lambda draft: draft.name == self.path.name))
            finally:
                shutil.rmtree(drafts, ignore_errors=True)

    def _publish(self, drafts: list[Path]) -> None:
        for draft in drafts:
            flush(draft)
        old = self._read_checksums()
        new = {draft.name: [checksum(draft)] for draft in drafts}
        self.check(self.path.with_name(name) for name in new)  # they may have been edited meanwhile
        # Both are recorded first, so that after a kill between two moves every file is still known.
        self._write_checksums(old | {name: old.get(name, []) + new[name] for name in new})
        for draft in drafts:
            file = self.path.with_name(draft.name)
            with _explaining_locks(file):
                draft.replace(file)
        self._write_checksums(old | new)

    def _read_checksums(self) -> dict[str, list[str]]:
        """Checksums by file name. A receipt that is missing, damaged or newer gives none."""
        with suppress(AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError):
            receipt = json.loads(self._receipt.read_bytes())
            if (receipt["format_version"], receipt["command"]) == (RECEIPT_VERSION, self._command):
                return {name: list(checksums) for name, checksums in receipt["files"].items()}
        return {}

    def _write_checksums(self, files: dict[str, list[str]]) -> None:
        receipt = {"format_version": RECEIPT_VERSION, "command": self._command, "files": files}
        with replacing(self._receipt) as draft:
            draft.write_text(json.dumps(receipt, indent=1) + "\n", encoding="utf-8")

    def _claim(self) -> AbstractContextManager[None]:
        return claim(self.path)

    def _refusal(self, file: Path, was_ours: bool) -> InputError:
        reason = "was changed after" if was_ours else "exists, with no record that"
        return InputError(
            f"{file} {reason} {self._command} wrote it. Choose another --out, or add --overwrite."
        )

    def _check_outside_runs(self, file: Path) -> None:
        """Refuse a file that a run wrote: its report, its model and its scores belong together."""
        place = file.parent.resolve() / file.name
        for folder in place.parents if place.is_file() else ():
            provenance = read_provenance(folder)
            name = place.relative_to(folder).as_posix()
            if provenance and (name == PROVENANCE or _is_name_of_run(name, provenance)):
                raise InputError(
                    f"{file} is part of a run of {provenance['command']}, and is left alone. Choose another --out."
                )


class ExtractOutput(Output):
    """A table of ``extract``. Its checksums are those of ``record``, which is written with it.

    The caller holds the table's :func:`~hsinet.formats.atomic.claim`, for as long as it works on the scans.
    """

    def __init__(
        self, table: Path, record: Record, overwrite: bool = False, inputs: Iterable[object] = ()
    ) -> None:
        self._record = record
        super().__init__(table, "extract", overwrite, inputs)

    def _read_checksums(self) -> dict[str, list[str]]:
        return {self.path.name: self._record.checksums}

    def _write_checksums(self, files: dict[str, list[str]]) -> None:
        self._record.checksums = files[self.path.name]
        write_record(self._record, self.path)

    def _claim(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _refusal(self, file: Path, was_ours: bool) -> InputError:
        return InputError(
            f"{file} is not as extract left it, and the changes would be lost. Keep your own columns in a sheet "
            "for --join. Then run extract with --overwrite, or with another --out."
        )

    def _check_outside_runs(self, file: Path) -> None:
        if not record_file(file).is_file():  # the demo's table lies in a run, and can be reviewed there
            super()._check_outside_runs(file)


@contextmanager
def _explaining_locks(file: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise InputError(
            f"{file} is locked or protected. If it is open in Excel or another program, close it there without "
            "saving, and try again."
        ) from None


def check_run_replaceable(target: Path, out: Path | str, overwrite: bool) -> None:
    """Refuse unless the folder ``target``, which the user named ``out``, is empty or is a run to overwrite."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if (provenance := read_provenance(target)) is None:
        raise InputError(f"{out} exists and is not an hsinet run, so it is left alone. Choose another --out.")
    if provenance["format_version"] > PROVENANCE_VERSION:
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


def replace_run(earlier: Path, run: Path) -> None:
    """Delete what the ``earlier`` run wrote, and move all else into ``run``. After a kill, call it again."""
    if provenance := read_provenance(earlier):
        for file in list(_unedited_files(earlier, provenance)):
            file.unlink()
            with suppress(OSError):  # stops at the first folder that holds more
                os.removedirs(file.parent)
        (earlier / PROVENANCE).unlink()
    if kept := [file.relative_to(run).as_posix() for file in _move_into(earlier, run)]:
        log.warning(
            f"Files in {run} that you may have made or edited are kept under new names: {some(kept)}."
        )


def read_provenance(folder: Path) -> dict[str, Any] | None:
    """A run's ``provenance.json``. None unless hsinet wrote it: other programs use the file's name too."""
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


def files_in(folder: Path) -> Iterator[tuple[str, Path]]:
    """Every plain file but the provenance, with its name within the folder. Links are not followed."""
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names):
            if file != folder / PROVENANCE and file.is_file() and not file.is_symlink():
                yield file.relative_to(folder).as_posix(), file


def _is_name_of_run(name: str, provenance: dict[str, Any]) -> bool:
    """Whether the run wrote a file of this name."""
    if "files" in provenance:
        return name in provenance["files"]
    patterns = _FORMAT_1_NAMES.get(provenance["command"], "").split()
    if provenance.get("inputs", {}).keys() == _DEMO_INPUTS:  # the demo is recorded as a run of select
        patterns.append(_DEMO_CACHE)
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _unedited_files(folder: Path, provenance: dict[str, Any]) -> Iterator[Path]:
    """The run's files that nobody has edited. Format 1 has no checksums, so there a file's age tells."""
    finished = (folder / PROVENANCE).stat().st_mtime + _COPY_SECONDS
    for name, file in files_in(folder):
        if not _is_name_of_run(name, provenance):
            continue
        if "files" in provenance:
            if is_as_written(file, [provenance["files"][name]]):
                yield file
        elif file.stat().st_mtime <= finished:
            yield file


def _move_into(folder: Path, destination: Path) -> list[Path]:
    """Move a folder's content into another. Returns the files that needed another name."""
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
