"""``hsinet predict --watch``: predict each file that arrives in a folder, and add its rows to a results file.

The results file is the only record of what was done. It is replaced atomically, and each row names the file that it
came from. So after a crash, a restart or an edit in Excel, exactly the files that have no rows are predicted.
"""

import datetime
import hashlib
import importlib
import io
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hsinet.errors import InputError
from hsinet.formats.arrivals import Arrival, Inbox
from hsinet.formats.atomic import atomic_write, lock_output, resolve_output_path
from hsinet.formats.cubes.files import is_cube
from hsinet.formats.numbers import parse_number
from hsinet.formats.scan_files import may_hold_spectra
from hsinet.formats.tables.delimited import guess_separator
from hsinet.formats.tables.write import escape_formulas, unescape_formulas
from hsinet.inference.predictor import Predictor
from hsinet.progress import log
from hsinet.runs.replacing import Output

if TYPE_CHECKING:
    from hsinet.commands.predict import Predicted

# These modules are imported when the watching starts, so that the first scan does not wait for them.
_READERS = ("hsinet.commands.extract", "hsinet.imaging.foreground", "scipy.ndimage", "scipy.sparse")
_SOURCE_COLUMNS = ["file", "modified", "model"]  # added to each row of predictions, to say where it came from
_DISTANCE_TOLERANCE = 1e-5  # relative; Excel saves no more digits than it shows
# A file that fails may only be incomplete, so its error is reported after this time.
_REPORT_DELAY_SECONDS = 3
_SAVING_SECONDS = 1  # between two tries to write a locked file, and between two writes while many files wait


class ResultsFile:
    """The CSV file that collects a watched folder's predictions. Existing rows stay as Excel or hsinet saved them.

    Args:
        path: The file.
        model: A short hash that identifies the model. Rows that are already in the file must have the same hash.
        folder: The watched folder.
    """

    def __init__(self, path: Path, model: str, folder: Path) -> None:
        self.path = path
        self.folder = folder
        self.model = model
        self.unsaved: list[pd.DataFrame] = []
        self._last_size_and_time: object = ()
        self._text = b""
        self._separator = ","
        self._header: list[str] = []
        # By file, the modification times that were predicted.
        self._times: dict[str, set[str]] = defaultdict(set)
        # By a file's name without its folders and by id: the file and the distance of each row.
        self._scans: dict[tuple[str, object], list[tuple[str, float]]] = defaultdict(list)

    @staticmethod
    def is_results_file(path: Path) -> bool:
        """Return whether a file exists and has the columns that ``--watch`` writes."""
        if not path.is_file():
            return False
        header, _ = _parse_results(path.read_bytes().partition(b"\n")[0])
        return {"id", *_SOURCE_COLUMNS} <= set(header)

    def has_version(self, file: str, modified: str) -> bool:
        """Return whether the version of ``file`` with this modification time has been predicted."""
        return modified in self._times.get(file, ())

    def add(self, predictions: pd.DataFrame, file: str, modified: str) -> pd.DataFrame:
        """Queue one file's predictions for :meth:`save`, and return the queued rows.

        Rows that are already in the results are skipped, so a file that has grown or was moved adds only its new rows.
        """
        scans = zip(predictions["id"].fillna(""), _scan_signatures(predictions), strict=True)
        is_new = np.array([not self._has_scan(file, name, distance) for name, distance in scans], bool)
        names = dict(zip(_SOURCE_COLUMNS, (file, modified, self.model), strict=True))
        rows = predictions.loc[is_new].rename(columns={name: f"{name}_1" for name in names}).assign(**names)
        self._times[file].add(modified)
        if len(rows):
            self.unsaved.append(rows)
            self._index_rows(rows)
        return rows

    def reload(self) -> bool:
        """Read the results file again if another program has changed it. Returns whether it had changed.

        Raises ``InputError`` if the file has lost a needed column, or contains another model's results.
        """
        state = self._size_and_time()
        if state == self._last_size_and_time:
            return False
        text = self.path.read_bytes() if state else b""
        rows, self._separator = _parse_results(text)
        if text.strip() and not {"id", *_SOURCE_COLUMNS} <= set(rows):
            raise InputError(
                f"{self.path} has lost one of the columns id, file, modified and model. Restore that column."
            )
        if text.strip() and not set(rows["model"]) <= {self.model, ""}:
            raise InputError(f"{self.path} contains the results of another model. Choose another --out.")
        self._last_size_and_time = state
        self._text = text if text.endswith(b"\n") or not text else text + b"\n"
        self._header = list(rows)
        self._times.clear()
        self._scans.clear()
        if self._header:
            self._index_rows(rows)
        for unsaved in self.unsaved:
            self._index_rows(unsaved)
        return True

    def save(self) -> None:
        """Append the queued rows to the file, with its own separator. They stay queued if that raises ``OSError``."""
        rows = pd.concat(self.unsaved, ignore_index=True)
        decimal = "," if self._separator == ";" else "."
        options = {"sep": self._separator, "decimal": decimal, "index": False, "lineterminator": "\n"}
        for name in rows.select_dtypes(exclude=["number", "bool"]):
            rows[name] = escape_formulas(rows[name].astype("str"))
        rows.columns = pd.Index(escape_formulas(pd.Series(rows.columns, dtype="str")))
        text = self._text
        header = [*self._header, *(name for name in rows if name not in self._header)]
        if header != self._header:
            text = (
                _parse_results(text)[0]
                .reindex(columns=header)
                .to_csv(**options)
                .encode(errors="surrogateescape")
            )
        text += rows.reindex(columns=header).to_csv(header=False, **options).encode(errors="surrogateescape")
        with atomic_write(self.path) as draft:
            draft.write_bytes(text)
        self._last_size_and_time = self._size_and_time()
        self._text = text
        self._header = header
        self.unsaved = []

    def _has_scan(self, file: str, name: str, distance: float) -> bool:
        """Return whether the results already contain a scan with this id (``name``) and this ``distance``.

        ``distance`` is from the training spectra, and distinguishes scans with the same id. The row must come from the
        same file, or from a file of the same name that no longer exists and so was moved.
        """
        earlier = [
            known
            for source, known in self._scans.get(_scan_key(file, name), ())
            if source == file or not (self.folder / source).exists()
        ]
        return bool(earlier and np.isclose(distance, earlier, _DISTANCE_TOLERANCE, 0, equal_nan=True).any())

    def _index_rows(self, rows: pd.DataFrame) -> None:
        """Add rows of results to the look-up tables of the file versions and the scans that have been predicted."""
        files, ids = (unescape_formulas(rows[name].fillna("").astype(object)) for name in ("file", "id"))
        for file, modified, name, distance in zip(
            files, rows["modified"], ids, _scan_signatures(rows), strict=True
        ):
            self._times[file].add(modified)
            self._scans[_scan_key(file, name)].append((file, distance))

    def _size_and_time(self) -> object:
        """Return the file's size and modification time, or None if it does not exist."""
        with suppress(FileNotFoundError):
            found = self.path.stat()
            return found.st_size, found.st_mtime_ns
        return None


def _parse_results(text: bytes) -> tuple[pd.DataFrame, str]:
    """Parse the bytes of a results file. Returns its cells as text, and its separator.

    A file that is empty or is no valid CSV gives an empty table.
    """
    decoded = text.decode("utf-8-sig", "surrogateescape")
    if not decoded.strip():
        return pd.DataFrame(), ","
    separator = guess_separator([decoded.partition("\n")[0]])
    try:
        return pd.read_csv(io.StringIO(decoded), sep=separator, dtype=object, na_filter=False), separator
    except ValueError:
        return pd.DataFrame(), separator


def _scan_key(file: str, name: str) -> tuple[str, object]:
    """Return a look-up key for a row of results: the file's name without its folders, and the sample's id.

    The key stays the same if the file is moved to a subfolder, or if Excel turns the id ``007`` into ``7``.
    """
    value = parse_number(name)
    return file.rpartition("/")[2], name if value is None or np.isnan(value) else value


def _scan_signatures(rows: pd.DataFrame) -> list[float]:
    """Return a number for each row of results that distinguishes different scans with the same id.

    It is the distance from the training spectra, or else the share of the region's pixels in one class, or else NaN.
    """
    headers = ["spectral_distance", "distance", *rows.filter(regex="^share_")]
    cells = next((rows[header] for header in headers if header in rows), pd.Series(np.nan, rows.index))
    return [np.nan if value is None else value for value in map(parse_number, cells.tolist())]


class Watcher:
    """Predicts each file of a folder as it arrives, and adds its rows to a CSV file.

    Args:
        model: The fitted model.
        folder: The folder to watch.
        out: The CSV file of results.
        predict: Predicts from a list of paths: one file, followed by its white and dark references.
        show: Is called with each file's new rows.
        inputs: Other files that the command reads, such as lab sheets. They are not predicted.
    """

    def __init__(
        self,
        model: Predictor,
        folder: Path | str,
        out: Path | str,
        predict: Callable[[list[Path]], "Predicted"],
        show: Callable[[pd.DataFrame], None],
        inputs: Collection[Path],
    ) -> None:
        if not Path(folder).is_dir():
            raise InputError(f"--watch {folder} is not a folder. Create the folder first.")
        if Path(out).suffix.lower() != ".csv":
            raise InputError(
                f"--watch adds rows to a CSV file, but --out {out} is not one. End its name in .csv."
            )
        self.rows: list[pd.DataFrame] = []
        self.notes: list[str] = []
        self.failures: dict[str, str] = {}
        self._predict = predict
        self._show = show
        self._inputs = [file.resolve() for file in inputs]
        self._results = ResultsFile(resolve_output_path(out), _fingerprint(model), Path(folder).resolve())
        # Photographs are predicted only by a model of at most three wavelengths, such as red, green and blue.
        takes_pictures = all(len(set(part.input_check.bands.wavelengths)) <= 3 for part in model.parts)
        self._inbox = Inbox(
            self._results.folder,
            lambda file: may_hold_spectra(file, takes_pictures),
            [self._results.path, *self._inputs],
        )
        self._unreported: dict[str, tuple[Path, float]] = {}  # by name, each failed file and when it failed
        self._sizes: dict[str, int] = {}  # by file, when it was last seen
        self._next_save = 0.0
        self._write_error = ""  # why the results cannot be written; empty if they can

    def run(self, overwrite: bool, stop: Event | None) -> None:
        """Watch the folder until Ctrl-C, or until ``stop`` is set. With ``overwrite``, earlier results are deleted."""
        out = self._results.path
        out.parent.mkdir(parents=True, exist_ok=True)
        with lock_output(out):
            if overwrite or not ResultsFile.is_results_file(out):
                Output(out, "predict", overwrite, self._inputs)  # refuses a file that must not be replaced
                out.unlink(missing_ok=True)
            self._results.reload()
            for module in _READERS:
                importlib.import_module(module)
            input_times = self._input_times()
            log.info(f"Watching {self._inbox.folder}. Press Ctrl-C to stop.")
            with suppress(KeyboardInterrupt):
                for arrivals in self._inbox.watch(stop):
                    # If a lab sheet or a reference was changed, try the failed files again.
                    if input_times != self._input_times():
                        input_times = self._input_times()
                        self._inbox.retry_refused()
                    for arrival in arrivals:
                        self._predict_file(arrival)
                        self._save()
                        if stop and stop.is_set():
                            break
                    self._save(at_once=not self._write_error)
                    self._report_failures()
            self._save(at_once=True)
        if self._results.unsaved:
            log.warning(
                f"The last rows could not be written to {out}. Run the same command again to add them."
            )

    def _predict_file(self, arrival: Arrival) -> None:
        """Predict one file, show its new rows and queue them for saving. A file that is in the results is skipped.

        An error is not raised, but stored in ``self.failures``. Each note is logged only the first time that it occurs.
        """
        name = arrival.file.relative_to(self._inbox.folder).as_posix()
        name = name.encode(errors="backslashreplace").decode()  # it may be in another encoding than UTF-8
        moment = datetime.datetime.fromtimestamp(arrival.modified / 1e9).astimezone()
        modified = moment.isoformat(timespec="milliseconds")
        # Some disks keep times only to the second, so a file can grow without a new time.
        has_grown = self._sizes.get(name, arrival.size) != arrival.size
        self._sizes[name] = arrival.size
        if self._results.has_version(name, modified) and not has_grown and name not in self.failures:
            return
        try:
            with _without_logging():
                references = arrival.references if is_cube(arrival.file) else ()
                result = self._predict([arrival.file, *references])
        except Exception as error:  # an error in one file must not stop the watching
            reason = (
                str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"
            )
            if self.failures.get(name) != reason or name in self._unreported:
                self._unreported[name] = arrival.file, time.monotonic()
            self.failures[name] = reason
            self._inbox.refuse(arrival)
            return
        self.failures.pop(name, None)
        self._unreported.pop(name, None)
        for note in result.notes:
            note = note.replace(str(arrival.file), "the file")
            if not note.startswith(("Read ", "References ")) and note not in self.notes:
                self.notes.append(note)
                log.info(f"{name}: {note}")
        rows = self._results.add(result.predictions, name, modified)
        if len(rows):
            self.rows.append(rows)
            self._show(rows)

    def _save(self, at_once: bool = False) -> None:
        """Write the queued rows, at most once a second unless ``at_once``. If the file is locked, they stay queued."""
        if not at_once and time.monotonic() < self._next_save:
            return
        self._next_save = time.monotonic() + _SAVING_SECONDS
        try:
            if self._results.reload():
                self._inbox.retry()
            if self._results.unsaved:
                self._results.save()
        except (InputError, OSError) as error:
            reason = (
                "It may be open in Excel: close it." if isinstance(error, PermissionError) else str(error)
            )
            if not self._write_error:
                log.warning(f"{self._results.path} cannot be written, so new rows wait. {reason}")
            self._write_error = reason
        else:
            if self._write_error:
                log.info(f"{self._results.path} is up to date again.")
            self._write_error = ""

    def _report_failures(self) -> None:
        """Warn about each file that has been failing for a few seconds. Forget those that no longer exist."""
        for name, (file, since) in list(self._unreported.items()):
            if time.monotonic() - since > _REPORT_DELAY_SECONDS:
                del self._unreported[name]
                if file.exists():
                    log.warning(
                        f"No result for {name}. It is tried again when it changes. {self.failures[name]}"
                    )
                else:
                    del self.failures[name]

    def _input_times(self) -> list[int]:
        """Return the modification times of the lab sheets and references, to notice when the user corrects one."""
        with suppress(OSError):
            return [file.stat().st_mtime_ns for file in self._inputs]
        return []


def _fingerprint(model: Predictor) -> str:
    """Return a short hash that identifies a fitted model. It starts with a letter, so that Excel keeps it as text."""
    digest = hashlib.sha256("".join(model.targets).encode())
    for part in model.parts:
        # The half-widths of the prediction intervals and the mean training spectrum differ between fitted models.
        digest.update(part.margins.tobytes() + part.input_check.domain.mean.tobytes())
        if part.model.task.classes:  # a classifier has no margins
            digest.update(repr((type(part.model).__name__, list(part.model.task.classes))).encode())
    return f"m{digest.hexdigest()[:7]}"


@contextmanager
def _without_logging() -> Iterator[None]:
    """Turn hsinet's log off while one file is predicted, because every file would repeat the same notes."""
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = was_disabled
