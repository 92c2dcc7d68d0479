"""The rule for replacing files: without ``--overwrite``, hsinet replaces only a file that it wrote, unchanged.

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

from hsinet.errors import InputError, first_few
from hsinet.formats.atomic import (
    atomic_write,
    checksum,
    flush_to_disk,
    lock_output,
    name_file_in_disk_errors,
    resolve_output_path,
    unused_backup_name,
)
from hsinet.formats.stored.extract_record import Record, record_file, write_record
from hsinet.progress import log

RECEIPT_VERSION = 1
PROVENANCE_VERSION = 2  # version 1 did not list the run's files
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
_COPY_SECONDS = 2  # copying a run may leave its files this many seconds newer than its provenance


def is_as_written(file: Path, checksums: Collection[str]) -> bool:
    """Whether ``file`` is a regular file (not a link) with one of the checksums that hsinet recorded for it."""
    return bool(checksums) and file.is_file() and not file.is_symlink() and checksum(file) in checksums


class Output:
    """A command's output file and its companion files, written atomically and under the rule for replacing.

    Create it before the work starts, so that a refusal comes early::

        output = Output(out, "sample", overwrite, inputs=[table])
        ...
        with output.writing() as draft:
            write_table(picks, draft)

    Args:
        out: The file that the user named.
        command: The command that writes it. Another command's file is replaced only with ``overwrite``.
        overwrite: Replace any file, except an input or a file of a run folder.
        inputs: What the command reads. Entries that are not paths are ignored.
    """

    def __init__(self, out: Path | str, command: str, overwrite: bool, inputs: Iterable[object] = ()) -> None:
        """Store where a command will write, and refuse now if an existing file there may not be replaced.

        The *receipt* is a hidden file beside the output, with the checksums of the files that the command wrote.
        """
        self.path = Path(out)
        self._command = command
        self._overwrite = overwrite
        self._inputs = [Path(file) for file in inputs if isinstance(file, str | Path) and Path(file).exists()]
        self._receipt = self.path.parent / f".{self.path.name}.hsinet"
        resolve_output_path(out)
        self.check([self.path])

    def check(self, files: Iterable[Path]) -> None:
        """Raise InputError if one of these files, which are in the output's folder, exists and may not be replaced.

        A file may be replaced if it is empty, if this command wrote it and nobody changed it, or with ``--overwrite``.
        An input or a file of a run folder is never replaced.
        """
        written = self._read_checksums()
        for file in filter(os.path.lexists, files):
            if file.is_dir():
                raise InputError(f"{file} is a folder. Name a file with --out.")
            if file.exists() and any(map(file.samefile, self._inputs)):
                raise InputError(f"{file} is an input of this command. Choose another --out.")
            self._check_outside_runs(file)
            is_empty = file.is_file() and not file.is_symlink() and not file.stat().st_size
            with _explain_permission_errors(file):
                if not (self._overwrite or is_empty or is_as_written(file, written.get(file.name, ()))):
                    raise self._refusal(file, was_recorded=file.name in written)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Lock the output, and yield a temporary path to write it to, in a hidden folder.

        If the block succeeds, all files in that folder move into the output's folder, the output itself last.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        drafts = self.path.with_name(f".{self.path.name}.partial")
        with name_file_in_disk_errors(self.path), self._claim():
            shutil.rmtree(drafts, ignore_errors=True)
            drafts.mkdir()
            try:
                yield drafts / self.path.name
                self._publish(sorted(drafts.iterdir(), key=lambda draft: draft.name == self.path.name))
            finally:
                shutil.rmtree(drafts, ignore_errors=True)

    def _publish(self, drafts: list[Path]) -> None:
        """Move finished temporary files (``drafts``) into the output's folder, and record their checksums.

        By these checksums, a later run recognises the files as unchanged, and so as safe to replace.
        """
        for draft in drafts:
            flush_to_disk(draft)
        old = self._read_checksums()
        new = {draft.name: [checksum(draft)] for draft in drafts}
        self.check(self.path.with_name(name) for name in new)  # they may have been edited meanwhile
        # Record old and new checksums first, so that all files are recognised if the process dies between moves.
        self._write_checksums(old | {name: old.get(name, []) + new[name] for name in new})
        for draft in drafts:
            file = self.path.with_name(draft.name)
            with _explain_permission_errors(file):
                draft.replace(file)
        self._write_checksums(old | new)

    def _read_checksums(self) -> dict[str, list[str]]:
        """Return the checksums by file name from the receipt, a hidden file that lists what this command wrote.

        The result is empty if the receipt is missing, damaged, of another version or from another command.
        """
        with suppress(AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError):
            receipt = json.loads(self._receipt.read_bytes())
            if (receipt["format_version"], receipt["command"]) == (RECEIPT_VERSION, self._command):
                return {name: list(checksums) for name, checksums in receipt["files"].items()}
        return {}

    def _write_checksums(self, files: dict[str, list[str]]) -> None:
        """Write the receipt: a hidden JSON file with the accepted checksums of each output file."""
        receipt = {"format_version": RECEIPT_VERSION, "command": self._command, "files": files}
        with atomic_write(self._receipt) as draft:
            draft.write_text(json.dumps(receipt, indent=1) + "\n", encoding="utf-8")

    def _claim(self) -> AbstractContextManager[None]:
        """Return the lock that keeps other processes from writing this output."""
        return lock_output(self.path)

    def _refusal(self, file: Path, was_recorded: bool) -> InputError:
        """Return the error for a file that may not be replaced. ``was_recorded`` says that this command wrote it."""
        reason = "was changed after" if was_recorded else "exists, with no record that"
        return InputError(
            f"{file} {reason} {self._command} wrote it. Choose another --out, or add --overwrite."
        )

    def _check_outside_runs(self, file: Path) -> None:
        """Raise InputError if a run folder owns this file: a run's report, model and scores must stay consistent."""
        place = file.parent.resolve() / file.name
        for folder in place.parents if place.is_file() else ():
            provenance = read_provenance(folder)
            name = place.relative_to(folder).as_posix()
            if provenance and (name == PROVENANCE or _is_run_file(name, provenance)):
                raise InputError(
                    f"{file} is part of a run of {provenance['command']}, and is never replaced. Choose another --out."
                )


class ExtractOutput(Output):
    """The output table of ``extract``. Its checksums are kept in its ``record`` instead of in a receipt.

    The caller holds the table's lock (:func:`~hsinet.formats.atomic.lock_output`) for as long as it works on the scans.
    """

    def __init__(
        self, table: Path, record: Record, overwrite: bool = False, inputs: Iterable[object] = ()
    ) -> None:
        self._record = record
        super().__init__(table, "extract", overwrite, inputs)

    def _read_checksums(self) -> dict[str, list[str]]:
        """Return the table's checksums from the record, the file in which ``extract`` stores how it made the table."""
        return {self.path.name: self._record.checksums}

    def _write_checksums(self, files: dict[str, list[str]]) -> None:
        """Store the table's checksums in the record, the file in which ``extract`` stores how it made the table."""
        self._record.checksums = files[self.path.name]
        write_record(self._record, self.path)

    def _claim(self) -> AbstractContextManager[None]:
        """Take no lock, since the caller holds the table's lock already."""
        return nullcontext()

    def _refusal(self, file: Path, was_recorded: bool) -> InputError:
        """Return the error for a table that was edited after ``extract`` wrote it."""
        return InputError(
            f"{file} is not as extract left it, and your changes would be lost. Move your own columns to a separate "
            "table, for --join. Then run extract with --overwrite, or with another --out."
        )

    def _check_outside_runs(self, file: Path) -> None:
        """Refuse to replace a file of a run folder, unless it is a table that ``extract`` wrote.

        Such a table is known by its record file, in which ``extract`` stores how it made the table.
        """
        if not record_file(file).is_file():  # the demo's table lies in a run, and can be reviewed there
            super()._check_outside_runs(file)


@contextmanager
def _explain_permission_errors(file: Path) -> Iterator[None]:
    """Turn a PermissionError in the block into advice to close the file in Excel or another program."""
    try:
        yield
    except PermissionError:
        raise InputError(
            f"{file} is locked or protected. If it is open in Excel or another program, close it there without "
            "saving, and try again."
        ) from None


def check_run_replaceable(target: Path, out: Path | str, overwrite: bool) -> None:
    """Raise InputError unless ``target`` is missing, empty, or a run that ``overwrite`` allows to be replaced.

    ``out`` is the folder as the user wrote it, for messages.
    """
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if (provenance := read_provenance(target)) is None:
        raise InputError(
            f"{out} exists and is not an hsinet run, so it is never replaced. Choose another --out."
        )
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
    """Delete the unedited files of the ``earlier`` run, and move all its other files into the new ``run``.

    If the process is killed, a second call finishes the work.
    """
    if provenance := read_provenance(earlier):
        for file in list(_unedited_files(earlier, provenance)):
            file.unlink()
            with suppress(OSError):  # stops at the first folder that holds more
                os.removedirs(file.parent)
        (earlier / PROVENANCE).unlink()
    kept = [file.relative_to(run).as_posix() for file in _move_into(earlier, run)]
    if kept:
        log.warning(
            f"Files in {run} that you may have made or edited are kept under new names: {first_few(kept)}."
        )


def read_provenance(folder: Path) -> dict[str, Any] | None:
    """Read a run's ``provenance.json``. Return None if it is missing, damaged, or written by another program."""
    with suppress(KeyError, OSError, RecursionError, TypeError, ValueError):
        provenance = json.loads((folder / PROVENANCE).read_bytes())
        required_types = {"format_version": int, "command": str, "versions": dict}
        has_required = all(
            isinstance(provenance[key], required_type) for key, required_type in required_types.items()
        )
        has_valid_lists = all(isinstance(provenance.get(key, {}), dict) for key in ("inputs", "files"))
        if has_required and has_valid_lists and "hsinet" in provenance["versions"]:
            return dict(provenance, flags=_valid_flags(provenance.get("flags")))
    return None


def _valid_flags(flags: Any) -> dict[str, Any]:
    """Return the recorded flags, without any column flag whose value is not text (as after an edit by hand)."""
    valid = dict(flags) if isinstance(flags, dict) else {}
    for name in valid.keys() & {"group", "id", "fold", "target", "where", "test"}:
        is_list = name in ("target", "where", "test") and isinstance(valid[name], list)
        values = valid[name] if is_list else [valid[name]]
        if not all(isinstance(value, str | None) for value in values):
            del valid[name]
    return valid


def files_in(folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield the relative name and the path of each regular file in a run folder, except ``provenance.json``."""
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names):
            if file != folder / PROVENANCE and file.is_file() and not file.is_symlink():
                yield file.relative_to(folder).as_posix(), file


def _is_run_file(name: str, provenance: dict[str, Any]) -> bool:
    """Whether the run with this provenance wrote a file with this relative name."""
    if "files" in provenance:
        return name in provenance["files"]
    # The oldest format lists no files, so compare with the names that each command wrote in that format.
    patterns = _FORMAT_1_NAMES.get(provenance["command"], "").split()
    if provenance.get("inputs", {}).keys() == _DEMO_INPUTS:  # the demo is recorded as a run of select
        patterns.append(_DEMO_CACHE)
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _unedited_files(folder: Path, provenance: dict[str, Any]) -> Iterator[Path]:
    """Yield the files that a run wrote and nobody has edited.

    A run in the oldest format has no checksums. Its file counts as edited if it is newer than ``provenance.json``.
    """
    finished = (folder / PROVENANCE).stat().st_mtime + _COPY_SECONDS
    for name, file in files_in(folder):
        if not _is_run_file(name, provenance):
            continue
        if "files" in provenance:
            if is_as_written(file, [provenance["files"][name]]):
                yield file
        elif file.stat().st_mtime <= finished:
            yield file


def _move_into(folder: Path, destination: Path) -> list[Path]:
    """Merge a folder into ``destination`` and remove it. Return the files that were renamed to avoid a clash."""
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
            renamed.append(entry.rename(unused_backup_name(place)))
    folder.rmdir()
    return renamed
