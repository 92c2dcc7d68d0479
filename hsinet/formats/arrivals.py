"""The files that arrive in a folder, and when each is whole.

No file says that it is whole. So one is taken once it has stopped changing and no program has it open for writing. A
reader then refuses what is still cut short, and the file is taken again when it changes.
"""

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from hsinet.formats.cubes.files import DATA_SUFFIXES, header_of, is_cube
from hsinet.formats.cubes.tiff import TIFF_SUFFIXES
from hsinet.formats.scan_files import is_mask, reference_role, scan_name
from hsinet.formats.tables.delimited import separator_of

_DATA_SUFFIXES = (*DATA_SUFFIXES, *TIFF_SUFFIXES)
_QUIET_SECONDS = 0.15
_CUT_SECONDS = 3  # for text that seems to be cut within its last line
_OPEN_SECONDS = 10  # some programs never close their file
_STEP_MILLISECONDS = 30
_LISTING_SECONDS = 2  # a network drive tells of no change, so the folder is also listed
_TAIL_BYTES = 2**21  # hold two lines of the widest spectra
_UNENDED = re.compile(rb"[\t\r\n -~]*[0-9.,;\teE+-]")
_CELLS_COMPARED = 20
_State = tuple[int, int]  # a file's size, and its time in ns


@dataclass(frozen=True)
class Arrival:
    """A file that seems whole, with the files that belong to it."""

    file: Path  # of a cube, the header
    modified: int  # ns, the latest of its own files
    size: int  # bytes, of all its own files
    references: tuple[Path, ...]  # the white and dark references beside it


class Inbox:
    """A folder and its subfolders, whose files are handed out as they become whole.

    Args:
        folder: An absolute path without links.
        is_wanted: Whether a file may hold spectra, by its name.
        ignored: Files and folders that are never handed out.
    """

    def __init__(self, folder: Path, is_wanted: Callable[[Path], bool], ignored: Collection[Path]) -> None:
        self.folder = folder
        self._is_wanted = is_wanted
        self._ignored = set(map(str, ignored))
        self._states: dict[str, _State] = {}
        self._changed: dict[Path, float] = {}  # since they were handed out; by the monotonic clock
        self._references: set[Path] = set()
        self._refused: set[Path] = set()

    def watch(self, stop: Event | None) -> Iterator[Iterator[Arrival]]:
        """Yield the arrivals every few hundredths of a second, oldest first, and at first all that is there."""
        listing_due = 0.0
        for changed in self._notifications(stop):
            self._look_at(changed)
            if (started := time.monotonic()) > listing_due:
                self._look_at([str(self.folder)])
                listing_due = started + max(_LISTING_SECONDS, 20 * (time.monotonic() - started))
            yield self._arrivals()

    def refuse(self, arrival: Arrival) -> None:
        """Hand a file out again when a reference or a mask arrives, which it may have lacked."""
        self._refused.add(arrival.file)

    def retry(self, files: Iterable[Path] | None = None) -> None:
        """Hand these files out again; by default all."""
        for file in map(Path, self._states) if files is None else files:
            self._changed.setdefault(file, time.monotonic())

    def retry_refused(self) -> None:
        self.retry(self._refused)
        self._refused.clear()

    def _notifications(self, stop: Event | None) -> Iterator[set[str]]:
        """The names that the system reports as changed, every few hundredths of a second."""
        from watchfiles import watch
        from watchfiles._rust_notify import WatchfilesRustInternalError

        while not (stop and stop.is_set()):
            try:
                for changes in watch(
                    self.folder,
                    watch_filter=None,
                    debounce=_STEP_MILLISECONDS,
                    step=_STEP_MILLISECONDS // 3,
                    rust_timeout=_STEP_MILLISECONDS,
                    yield_on_timeout=True,
                    stop_event=stop,
                    ignore_permission_denied=True,
                ):
                    yield {name for _, name in changes}
                return
            except WatchfilesRustInternalError:  # a name that is not UTF-8 ends the reports
                time.sleep(_STEP_MILLISECONDS / 1000)
                yield {str(self.folder)}

    def _look_at(self, names: Iterable[str]) -> None:
        """Note which of these files, and of the files in these folders, have changed."""
        for name in names:
            within = name[len(str(self.folder)) :]
            is_hidden = f"{os.sep}." in within or f"{os.sep}~$" in within  # ~$ is Excel's lock file
            if is_hidden or name in self._ignored:
                continue
            try:
                if os.path.isdir(name):  # noqa: PTH112  (a Path for each of 100,000 files would be slow)
                    if name == str(self.folder) or not Path(name).is_symlink():
                        self._look_at([entry.path for entry in os.scandir(name)])
                    continue
                state = _state(name)
            except OSError:
                self._states.pop(name, None)
                continue
            if self._states.get(name) != state:
                self._states[name] = state
                self._changed[Path(name)] = time.monotonic()

    def _arrivals(self) -> Iterator[Arrival]:
        """The changed files that are whole now."""
        scans: dict[Path, list[Path]] = {}
        for file in list(self._changed):
            if str(file) not in self._states or not (self._is_wanted(file) or self._is_companion(file)):
                del self._changed[file]
            elif not self._is_companion(file):
                scans.setdefault(header_of(file) or file, []).append(file)
            elif self._is_still([file]):
                del self._changed[file]
                self.retry_refused()
        waiting_companions = {file.parent for file in self._changed if self._is_companion(file)}
        for scan, changed in sorted(scans.items(), key=lambda item: self._states[str(item[1][0])][1]):
            files = self._own_files(scan)
            if scan.parent in waiting_companions or not self._is_still(files):
                continue
            if self._age(files) < _CUT_SECONDS and _seems_cut(scan):
                continue
            for file in changed:
                del self._changed[file]
            sizes, times = zip(*(self._states[str(file)] for file in files), strict=True)
            references = [file for file in self._references if file.parent == scan.parent and file.is_file()]
            yield Arrival(scan, max(times), sum(sizes), tuple(sorted(references)))

    def _is_companion(self, file: Path) -> bool:
        """Whether a file is a reference or a mask, which serves other scans."""
        if file.suffix.lower() in (".hdr", *_DATA_SUFFIXES) and reference_role(scan_name(file)):
            if file not in self._references and is_cube(file):
                self._references.add(file)
            return True
        return is_mask(file)

    def _own_files(self, scan: Path) -> list[Path]:
        """A file, with its data if it is a header."""
        if scan.suffix.lower() != ".hdr":
            return [scan]
        stem = str(scan.with_suffix(""))
        names = (stem + spelling for suffix in _DATA_SUFFIXES for spelling in (suffix, suffix.upper()))
        return [scan, *(Path(name) for name in names if name in self._states)]

    def _age(self, files: list[Path]) -> float:
        """The seconds since one of these files was seen to change."""
        return time.monotonic() - max(self._changed.get(file, -_OPEN_SECONDS) for file in files)

    def _is_still(self, files: list[Path]) -> bool:
        age = self._age(files)
        try:
            if age < _QUIET_SECONDS or any(
                _state(str(file)) != self._states.get(str(file)) for file in files
            ):
                return False
        except OSError:
            return False
        return age > _OPEN_SECONDS or not any(map(_is_being_written, files))


def _state(name: str) -> _State:
    found = os.stat(name)  # noqa: PTH116
    return found.st_size, found.st_mtime_ns


def _seems_cut(file: Path) -> bool:
    """Whether a file is text that stops within a line.

    Many programs write no line break after the last line. That line is whole if it has as many cells as the one
    before, and if its last number is as long as one of those above it, or in a short table those beside it.
    """
    try:
        with file.open("rb") as handle:
            size = handle.seek(0, os.SEEK_END)
            handle.seek(max(0, size - 200))
            if file.suffix.lower() == ".hdr" or not _UNENDED.fullmatch(handle.read()):
                return False
            handle.seek(max(0, size - _TAIL_BYTES))
            lines = handle.read().splitlines()[-_CELLS_COMPARED:]
    except OSError:
        return False
    separator = separator_of([line[:2000].decode(errors="ignore") for line in lines[-2:-1]])
    rows = [line.split(None if separator == " " else separator.encode()) for line in lines if line.strip()]
    if len(rows) < 2 or len(rows[-1]) < len(rows[-2]):
        return True
    others = [row[-1] for row in rows[1:-1]]  # the first line may be the header
    if not others and re.search(rb"[0-9]", rows[0][-1]):  # one row, which ends in a band
        others = rows[-1][1:-1][-_CELLS_COMPARED:]
    return len(rows[-1][-1]) < min(map(len, others), default=0)


def _is_being_written(file: Path) -> bool:
    """Whether a program has the file open for writing, where the system can tell."""
    try:
        with file.open("rb") as handle:  # Windows refuses this while most programs write
            if sys.platform == "linux":
                import fcntl

                # Linux grants no read lease then. If a writer comes meanwhile, this signal does no harm.
                fcntl.fcntl(handle, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(handle, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except PermissionError:
        return sys.platform == "win32"
    except OSError:
        pass
    return False
