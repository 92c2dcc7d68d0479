"""Watch a folder for new files, and tell when each has been written completely.

Nothing in a file says that it is complete. So a file is taken once it has stopped changing and no program has it open
for writing. If it is still incomplete, its reader refuses it, and it is taken again when it next changes.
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

from hsinet.formats.cubes.files import DATA_SUFFIXES, find_header, is_cube
from hsinet.formats.cubes.tiff import TIFF_SUFFIXES
from hsinet.formats.scan_files import is_mask, reference_role, scan_name
from hsinet.formats.tables.delimited import guess_separator

_DATA_SUFFIXES = (*DATA_SUFFIXES, *TIFF_SUFFIXES)
_QUIET_SECONDS = 0.15  # a file must stay unchanged for this long
_CUT_SECONDS = 3  # the longer wait for text that seems to stop within its last line
_OPEN_SECONDS = 10  # the longest wait for a file to be closed: some programs never close theirs
_STEP_MILLISECONDS = 30  # between checks
_LISTING_SECONDS = 2  # a network drive reports no changes, so the folder is also listed this often
_TAIL_BYTES = 2**21  # enough for two lines of the widest spectra
_UNFINISHED_TEXT = re.compile(rb"[\t\r\n -~]*[0-9.,;\teE+-]")  # ends within a number or after a separator
_CELLS_COMPARED = 20  # other cells, whose length is compared with that of a file's last cell
_State = tuple[int, int]  # a file's size in bytes, and its modification time in ns


@dataclass(frozen=True)
class Arrival:
    """A file that seems to be completely written, with its references."""

    file: Path  # for a cube, its header
    modified: int  # ns; for a cube, the later time of its header and its data
    size: int  # bytes; for a cube, of its header and its data together
    references: tuple[Path, ...]  # the white and dark references beside it


class Inbox:
    """A watched folder, with its subfolders, that yields each file once it is completely written.

    Args:
        folder: An absolute path without links.
        is_wanted: Whether a file may hold spectra, judged by its name.
        ignored: Files and folders that are never yielded.
    """

    def __init__(self, folder: Path, is_wanted: Callable[[Path], bool], ignored: Collection[Path]) -> None:
        self.folder = folder
        self._is_wanted = is_wanted
        self._ignored = set(map(str, ignored))
        self._states: dict[str, _State] = {}
        self._changed: dict[Path, float] = {}  # files that wait to be yielded, and when each last changed
        self._references: set[Path] = set()
        self._refused: set[Path] = set()

    def watch(self, stop: Event | None) -> Iterator[Iterator[Arrival]]:
        """Yield the newly completed files, oldest first, every few hundredths of a second until ``stop`` is set.

        Each item is an iterator of files, and is usually empty. Files that are already in the folder are treated as
        new.
        """
        listing_due = 0.0
        for changed in self._notifications(stop):
            self._record_changes(changed)
            started = time.monotonic()
            if started > listing_due:
                self._record_changes([str(self.folder)])
                # A large folder is listed less often, so that listing takes at most a twentieth of the time.
                listing_due = started + max(_LISTING_SECONDS, 20 * (time.monotonic() - started))
            yield self._completed_files()

    def refuse(self, arrival: Arrival) -> None:
        """Remember that a file could not be read, so that it is yielded again when a reference or a mask arrives."""
        self._refused.add(arrival.file)

    def retry(self, files: Iterable[Path] | None = None) -> None:
        """Queue ``files`` to be yielded again; by default, all files in the folder."""
        for file in map(Path, self._states) if files is None else files:
            self._changed.setdefault(file, time.monotonic())

    def retry_refused(self) -> None:
        """Queue the files that failed earlier to be yielded again."""
        self.retry(self._refused)
        self._refused.clear()

    def _notifications(self, stop: Event | None) -> Iterator[set[str]]:
        """Yield the paths that the operating system reports as changed, every few hundredths of a second."""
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

    def _record_changes(self, names: Iterable[str]) -> None:
        """Queue each file in ``names`` whose size or modification time has changed, searching any folder in ``names``.

        Hidden and ignored files are skipped. A file that no longer exists is forgotten.
        """
        for name in names:
            within = name[len(str(self.folder)) :]
            is_hidden = f"{os.sep}." in within or f"{os.sep}~$" in within  # ~$ is Excel's lock file
            if is_hidden or name in self._ignored:
                continue
            try:
                if os.path.isdir(name):  # noqa: PTH112  (a Path for each of 100,000 files would be slow)
                    if name == str(self.folder) or not Path(name).is_symlink():
                        self._record_changes([entry.path for entry in os.scandir(name)])
                    continue
                state = _size_and_time(name)
            except OSError:
                self._states.pop(name, None)
                continue
            if self._states.get(name) != state:
                self._states[name] = state
                self._changed[Path(name)] = time.monotonic()

    def _completed_files(self) -> Iterator[Arrival]:
        """Yield the changed files that are now completely written, oldest first, and take them off the queue.

        References and masks are not yielded. When one of them is complete, the files that failed are queued again.
        """
        scans: dict[Path, list[Path]] = {}
        for file in list(self._changed):
            if str(file) not in self._states or not (self._is_wanted(file) or self._is_companion(file)):
                del self._changed[file]
            elif not self._is_companion(file):
                scans.setdefault(find_header(file) or file, []).append(file)
            elif self._is_finished([file]):
                del self._changed[file]
                self.retry_refused()
        # Scans wait while a reference or mask in their folder is still being written.
        waiting_companions = {file.parent for file in self._changed if self._is_companion(file)}
        for scan, changed in sorted(scans.items(), key=lambda item: self._states[str(item[1][0])][1]):
            files = self._scan_parts(scan)
            if scan.parent in waiting_companions or not self._is_finished(files):
                continue
            if self._seconds_since_change(files) < _CUT_SECONDS and _seems_truncated(scan):
                continue
            for file in changed:
                del self._changed[file]
            sizes, times = zip(*(self._states[str(file)] for file in files), strict=True)
            references = [file for file in self._references if file.parent == scan.parent and file.is_file()]
            yield Arrival(scan, max(times), sum(sizes), tuple(sorted(references)))

    def _is_companion(self, file: Path) -> bool:
        """Whether a file is a white or dark reference or a mask, and not a sample.

        A reference cube is also added to ``self._references``.
        """
        if file.suffix.lower() in (".hdr", *_DATA_SUFFIXES) and reference_role(scan_name(file)):
            if file not in self._references and is_cube(file):
                self._references.add(file)
            return True
        return is_mask(file)

    def _scan_parts(self, scan: Path) -> list[Path]:
        """Return the files that make up a scan: the file itself, and for a cube's header also its data file."""
        if scan.suffix.lower() != ".hdr":
            return [scan]
        stem = str(scan.with_suffix(""))
        names = (stem + spelling for suffix in _DATA_SUFFIXES for spelling in (suffix, suffix.upper()))
        return [scan, *(Path(name) for name in names if name in self._states)]

    def _seconds_since_change(self, files: list[Path]) -> float:
        """Return the seconds since any of ``files`` was last seen to change."""
        # A file that is not in the queue is given a time long ago.
        return time.monotonic() - max(self._changed.get(file, -_OPEN_SECONDS) for file in files)

    def _is_finished(self, files: list[Path]) -> bool:
        """Whether ``files`` have stopped changing, and no program is still writing them."""
        age = self._seconds_since_change(files)
        if age < _QUIET_SECONDS:
            return False
        try:
            if any(_size_and_time(str(file)) != self._states.get(str(file)) for file in files):
                return False
        except OSError:
            return False
        # Some programs never close their files, so the wait for that is limited.
        return age > _OPEN_SECONDS or not any(map(_is_being_written, files))


def _size_and_time(name: str) -> _State:
    """Return a file's size in bytes and its modification time in ns."""
    found = os.stat(name)  # noqa: PTH116
    return found.st_size, found.st_mtime_ns


def _seems_truncated(file: Path) -> bool:
    """Whether a text file seems to stop in the middle of its last line.

    Many programs write no line break after the last line. Such a line is taken as complete if it has as many cells as
    the line before, and its last cell is at least as long as the shortest cell above it. In a table of one row, the
    last cell is compared with the cells beside it.
    """
    try:
        with file.open("rb") as handle:
            size = handle.seek(0, os.SEEK_END)
            handle.seek(max(0, size - 200))
            if file.suffix.lower() == ".hdr" or not _UNFINISHED_TEXT.fullmatch(handle.read()):
                return False
            handle.seek(max(0, size - _TAIL_BYTES))
            lines = handle.read().splitlines()[-_CELLS_COMPARED:]
    except OSError:
        return False
    separator = guess_separator([line[:2000].decode(errors="ignore") for line in lines[-2:-1]])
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

                # Linux refuses a read lease on a file that is open for writing. If a writer opens the file during
                # the lease, this process gets a signal; SIGURG is ignored by default.
                fcntl.fcntl(handle, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(handle, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except PermissionError:
        return sys.platform == "win32"
    except OSError:
        pass
    return False
