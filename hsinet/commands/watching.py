"""``hsinet predict --watch``: predict each file that arrives in a folder, and add its rows to a results file.

The results file is the only record of what was done. It is replaced whole or not at all, and each row names its file.
So after a kill, a restart or an edit in Excel, the files that it lacks are predicted, and no others.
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
from hsinet.formats.atomic import claim, destination, replacing
from hsinet.formats.cubes.files import is_cube
from hsinet.formats.numbers import number
from hsinet.formats.scan_files import may_hold_spectra
from hsinet.formats.tables.delimited import separator_of
from hsinet.formats.tables.write import disarm, restore
from hsinet.inference.predictor import Predictor
from hsinet.progress import log
from hsinet.runs.replacing import Output

if TYPE_CHECKING:
    from hsinet.commands.predict import Predicted

# Imported at the start, so that the first scan does not wait for them.
_READERS = ("hsinet.commands.extract", "hsinet.imaging.foreground", "scipy.ndimage", "scipy.sparse")
_OWN_COLUMNS = ["file", "modified", "model"]
_SAME_DISTANCE = 1e-5  # relative; Excel saves no more digits than it shows
_PATIENCE_SECONDS = 3  # a file that is refused may be half written, so its fault is told only after this time
_SAVING_SECONDS = 1  # between two tries to write a locked file, and between two writes while many files wait


class Results:
    """The CSV file of a watched folder. What is in it stays as it is, in whichever way Excel has saved it.

    Args:
        path: The file.
        model: A name for the model, which must be that of the rows in the file.
        folder: The watched folder.
    """

    def __init__(self, path: Path, model: str, folder: Path) -> None:
        self.path = path
        self.folder = folder
        self.model = model
        self.unsaved: list[pd.DataFrame] = []
        self._state: object = ()
        self._text = b""
        self._separator = ","
        self._header: list[str] = []
        self._times: dict[str, set[str]] = defaultdict(set)  # by file, of each version that was predicted
        # By a file's name without its folders and by id: the file and the distance of each row.
        self._scans: dict[tuple[str, object], list[tuple[str, float]]] = defaultdict(list)

    @staticmethod
    def is_one(path: Path) -> bool:
        """Whether the file has the columns that ``--watch`` writes."""
        if not path.is_file():
            return False
        header, _ = _parsed(path.read_bytes().partition(b"\n")[0])
        return {"id", *_OWN_COLUMNS} <= set(header)

    def has(self, file: str, modified: str) -> bool:
        return modified in self._times.get(file, ())

    def add(self, predictions: pd.DataFrame, file: str, modified: str) -> pd.DataFrame:
        """Keep a file's rows for :meth:`save`, and return them. A file that grew or was moved gives only new rows."""
        scans = zip(predictions["id"].fillna(""), _distances_in(predictions), strict=True)
        is_new = np.array([not self._has_scan(file, name, distance) for name, distance in scans], bool)
        names = dict(zip(_OWN_COLUMNS, (file, modified, self.model), strict=True))
        rows = predictions.loc[is_new].rename(columns={name: f"{name}_1" for name in names}).assign(**names)
        self._times[file].add(modified)
        if len(rows):
            self.unsaved.append(rows)
            self._remember(rows)
        return rows

    def reload(self) -> bool:
        """Read the file again if another program has changed it, and say whether one has."""
        if (state := self._present_state()) == self._state:
            return False
        text = self.path.read_bytes() if state else b""
        rows, self._separator = _parsed(text)
        if text.strip() and not {"id", *_OWN_COLUMNS} <= set(rows):
            raise InputError(
                f"{self.path} has lost one of the columns id, file, modified and model. Put it back."
            )
        if text.strip() and not set(rows["model"]) <= {self.model, ""}:
            raise InputError(f"{self.path} holds the results of another model. Choose another --out.")
        self._state = state
        self._text = text if text.endswith(b"\n") or not text else text + b"\n"
        self._header = list(rows)
        self._times.clear()
        self._scans.clear()
        for part in [rows, *self.unsaved] if self._header else self.unsaved:
            self._remember(part)
        return True

    def save(self) -> None:
        """Add the unsaved rows to the file. They stay unsaved if that raises ``OSError``."""
        rows = pd.concat(self.unsaved, ignore_index=True)
        decimal = "," if self._separator == ";" else "."
        options = {"sep": self._separator, "decimal": decimal, "index": False, "lineterminator": "\n"}
        for name in rows.select_dtypes(exclude=["number", "bool"]):
            rows[name] = disarm(rows[name].astype("str"))
        rows.columns = pd.Index(disarm(pd.Series(rows.columns, dtype="str")))
        text = self._text
        header = [*self._header, *(name for name in rows if name not in self._header)]
        if header != self._header:
            text = _parsed(text)[0].reindex(columns=header).to_csv(**options).encode(errors="surrogateescape")
        text += rows.reindex(columns=header).to_csv(header=False, **options).encode(errors="surrogateescape")
        with replacing(self.path) as draft:
            draft.write_bytes(text)
        self._state = self._present_state()
        self._text = text
        self._header = header
        self.unsaved = []

    def _has_scan(self, file: str, name: str, distance: float) -> bool:
        """Whether a row has this id and this spectrum, and came from this file or from where the file was before."""
        earlier = [
            known
            for source, known in self._scans.get(_scan_key(file, name), ())
            if source == file or not (self.folder / source).exists()
        ]
        return bool(earlier and np.isclose(distance, earlier, _SAME_DISTANCE, 0, equal_nan=True).any())

    def _remember(self, rows: pd.DataFrame) -> None:
        files, ids = (restore(rows[name].fillna("").astype(object)) for name in ("file", "id"))
        for file, modified, name, distance in zip(
            files, rows["modified"], ids, _distances_in(rows), strict=True
        ):
            self._times[file].add(modified)
            self._scans[_scan_key(file, name)].append((file, distance))

    def _present_state(self) -> object:
        with suppress(FileNotFoundError):
            found = self.path.stat()
            return found.st_size, found.st_mtime_ns
        return None


def _parsed(text: bytes) -> tuple[pd.DataFrame, str]:
    """A results file's cells as text, and its separator."""
    decoded = text.decode("utf-8-sig", "surrogateescape")
    if not decoded.strip():
        return pd.DataFrame(), ","
    separator = separator_of([decoded.partition("\n")[0]])
    try:
        return pd.read_csv(io.StringIO(decoded), sep=separator, dtype=object, na_filter=False), separator
    except ValueError:
        return pd.DataFrame(), separator


def _scan_key(file: str, name: str) -> tuple[str, object]:
    """What stays of a row's file and id if the file is moved to a subfolder, or if Excel turns ``007`` into ``7``."""
    value = number(name)
    return file.rpartition("/")[2], name if value is None or np.isnan(value) else value


def _distances_in(rows: pd.DataFrame) -> list[float]:
    """A number for each row that tells one scan from another: its distance, or a region's share of a class."""
    headers = ["spectral_distance", "distance", *rows.filter(regex="^share_")]
    cells = next((rows[header] for header in headers if header in rows), pd.Series(np.nan, rows.index))
    return [np.nan if value is None else value for value in map(number, cells.tolist())]


class Watcher:
    """Predicts the files of a folder as they arrive.

    Args:
        predict: Gives the result for a file, followed by its references.
        show: Is given each file's new rows.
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
            raise InputError(f"--watch {folder} is not a folder. Make it first.")
        if Path(out).suffix.lower() != ".csv":
            raise InputError(
                f"--watch adds rows to a CSV file, and --out {out} is none. End its name in .csv."
            )
        self.rows: list[pd.DataFrame] = []
        self.notes: list[str] = []
        self.failures: dict[str, str] = {}
        self._predict = predict
        self._show = show
        self._inputs = [file.resolve() for file in inputs]
        self._results = Results(destination(out), _fingerprint(model), Path(folder).resolve())
        takes_pictures = all(len(set(part.input_check.bands.wavelengths)) <= 3 for part in model.parts)
        self._inbox = Inbox(
            self._results.folder,
            lambda file: may_hold_spectra(file, takes_pictures),
            [self._results.path, *self._inputs],
        )
        self._untold: dict[str, tuple[Path, float]] = {}  # failures not yet told: the file, and the time
        self._sizes: dict[str, int] = {}  # by file, when it was last seen
        self._saving_due = 0.0
        self._obstacle = ""  # why the results cannot be written

    def run(self, overwrite: bool, stop: Event | None) -> None:
        """Watch until Ctrl-C, or until ``stop`` is set."""
        out = self._results.path
        out.parent.mkdir(parents=True, exist_ok=True)
        with claim(out):
            if overwrite or not Results.is_one(out):
                Output(out, "predict", overwrite, self._inputs)
                out.unlink(missing_ok=True)
            self._results.reload()
            for module in _READERS:
                importlib.import_module(module)
            sheet_times = self._sheet_times()
            log.info(f"Watching {self._inbox.folder}. Press Ctrl-C to stop.")
            with suppress(KeyboardInterrupt):
                for arrivals in self._inbox.watch(stop):
                    if sheet_times != self._sheet_times():
                        sheet_times = self._sheet_times()
                        self._inbox.retry_refused()
                    for arrival in arrivals:
                        self._answer(arrival)
                        self._save()
                        if stop and stop.is_set():
                            break
                    self._save(at_once=not self._obstacle)
                    self._tell_failures()
            self._save(at_once=True)
        if self._results.unsaved:
            log.warning(f"{out} lacks the last rows. The same command will add them.")

    def _answer(self, arrival: Arrival) -> None:
        name = arrival.file.relative_to(self._inbox.folder).as_posix()
        name = name.encode(errors="backslashreplace").decode()  # it may be in another encoding than UTF-8
        moment = datetime.datetime.fromtimestamp(arrival.modified / 1e9).astimezone()
        modified = moment.isoformat(timespec="milliseconds")
        # Some disks keep times only to the second, so a file can grow without a new time.
        has_grown = self._sizes.get(name, arrival.size) != arrival.size
        self._sizes[name] = arrival.size
        if self._results.has(name, modified) and not has_grown and name not in self.failures:
            return
        try:
            with _without_logging():
                references = arrival.references if is_cube(arrival.file) else ()
                result = self._predict([arrival.file, *references])
        except Exception as error:  # whatever goes wrong in one file must not cost the later ones
            reason = (
                str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"
            )
            if self.failures.get(name) != reason or name in self._untold:
                self._untold[name] = arrival.file, time.monotonic()
            self.failures[name] = reason
            self._inbox.refuse(arrival)
            return
        self.failures.pop(name, None)
        self._untold.pop(name, None)
        for note in result.notes:
            note = note.replace(str(arrival.file), "the file")
            if not note.startswith(("Read ", "References ")) and note not in self.notes:
                self.notes.append(note)
                log.info(f"{name}: {note}")
        if len(rows := self._results.add(result.predictions, name, modified)):
            self.rows.append(rows)
            self._show(rows)

    def _save(self, at_once: bool = False) -> None:
        """Write the new rows, or keep them until the file can be written."""
        if not at_once and time.monotonic() < self._saving_due:
            return
        self._saving_due = time.monotonic() + _SAVING_SECONDS
        try:
            if self._results.reload():
                self._inbox.retry()
            if self._results.unsaved:
                self._results.save()
        except (InputError, OSError) as error:
            obstacle = (
                "It may be open in Excel: close it." if isinstance(error, PermissionError) else str(error)
            )
            if not self._obstacle:
                log.warning(f"{self._results.path} cannot be written, so new rows wait. {obstacle}")
            self._obstacle = obstacle
        else:
            if self._obstacle:
                log.info(f"{self._results.path} is up to date again.")
            self._obstacle = ""

    def _tell_failures(self) -> None:
        for name, (file, since) in list(self._untold.items()):
            if time.monotonic() - since > _PATIENCE_SECONDS:
                del self._untold[name]
                if file.exists():
                    log.warning(f"No result for {name}, until it changes: {self.failures[name]}")
                else:
                    del self.failures[name]

    def _sheet_times(self) -> list[int]:
        with suppress(OSError):
            return [file.stat().st_mtime_ns for file in self._inputs]
        return []


def _fingerprint(model: Predictor) -> str:
    """A short name for a fitted model. It starts with a letter, so that Excel keeps it as text."""
    digest = hashlib.sha256("".join(model.targets).encode())
    for part in model.parts:
        digest.update(part.margins.tobytes() + part.input_check.domain.mean.tobytes())
        if part.model.task.classes:  # a classifier has no margins
            digest.update(repr((type(part.model).__name__, list(part.model.task.classes))).encode())
    return f"m{digest.hexdigest()[:7]}"


@contextmanager
def _without_logging() -> Iterator[None]:
    """Each file would repeat the same notes."""
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = was_disabled
