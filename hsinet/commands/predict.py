"""``hsinet predict``: apply a saved model to tables, spectrometer files or cubes.

Predicting from a table must start quickly, so the code for scans, maps and GPUs is imported only where it is used.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import pandas as pd

from hsinet.commands import get_model
from hsinet.config import as_list
from hsinet.data.names import name_columns, sample_names
from hsinet.errors import InputError, check_number
from hsinet.formats.scan_files import TABLE_SUFFIXES
from hsinet.formats.spectrometers import is_text_spectrum
from hsinet.formats.tables import Table, write_table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput, file_encodings
from hsinet.formats.tables.write import check_suffix
from hsinet.inference.predictor import Predictor
from hsinet.runs.replacing import Output

_MAX_PICTURES = 6  # maps that a notebook shows
_ACCELERATOR = "trainer.accelerator="


@dataclass
class Predicted:
    """The result of :func:`hsinet.predict`.

    Attributes:
        predictions: The table of predictions. It is empty if maps were written.
        notes: Messages about how the inputs were read or converted.
        failures: For each scan that got no prediction, the reason.
        files: The files that were written.
    """

    predictions: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)

    def _repr_html_(self) -> str:
        """Show the first maps, or else the predictions, in a notebook."""
        pictures = [file for file in self.files if file.suffix == ".png"]
        if pictures:
            from hsinet.report.plot import data_url

            urls = [data_url("image/png", file.read_bytes()) for file in pictures[:_MAX_PICTURES]]
            images = "".join(f'<img src="{url}" width="480">' for url in urls)
            return f"{images}<p>{len(self.files):,} files were written: see <code>.files</code>.</p>"
        return self.predictions.to_html(max_rows=20, index=False, show_dimensions=True)


def predict(
    run: Any,
    inputs: Source | Sequence[Source] = (),
    *,
    out: Path | str | None = None,
    watch: Path | str | None = None,
    show: Callable[[pd.DataFrame], None] | None = None,
    stop: Event | None = None,
    level: float | None = None,
    id: str | None = None,
    join: Source | Sequence[Source] | None = None,
    sheet: str | None = None,
    where: Conditions | None = None,
    encoding: str | None = None,
    group: str | None = None,
    block: str | None = None,
    white: Path | str | None = None,
    dark: Path | str | None = None,
    mask: Path | str | None = None,
    centroids: Path | str | None = None,
    plots: Path | str | None = None,
    plot_id: str | None = None,
    overrides: Sequence[str] | None = None,
    overwrite: bool = False,
    config_dir: Path | str | None = None,
) -> Predicted:
    """Predict values or classes from new spectra with a saved model, or draw maps of them from cubes.

    Args:
        run: A run folder, the result of ``train`` or a similar command, or a loaded model.
        inputs: One or more tables of spectra, or else scans. Scans are read as the training scans were.
        out: The table to write. A name that ends in ``.hdr`` asks for maps instead; for several cubes, put ``{scan}``
            in it.
        watch: A folder to watch, in place of ``inputs``. Each file in it, and each file that arrives, adds its rows to
            ``out``.
        show: With ``watch``, a function that is called with each file's rows, such as ``print``.
        stop: With ``watch``, an event that ends the watching, as Ctrl-C does.
        level: The share of new values that the prediction intervals should cover, by default 0.9.
        id, join, sheet, where, encoding: How tables are read, as for :func:`hsinet.train`.
        group, block: For a run of ``select``, the columns of families and blocks, if they are not named as in training.
        white, dark, mask, centroids, plots, plot_id: How scans are read, as for :func:`hsinet.extract`.
        overrides: Settings for scans, such as ``["roi=disc"]``. For any input, ``"trainer.accelerator=gpu"`` computes
            on a GPU.
        overwrite: Whether a file at ``out`` may be replaced even if it is not exactly what ``predict`` wrote.
        config_dir: A folder of your own Hydra configs, if the model or the ROI is your own.

    Returns:
        The result, whose ``.predictions`` has a row per sample: its id, each target with its interval or class
            probabilities, and whether its spectrum is ``outside`` those of training. For a run of ``select``, it has a
            row per family.

    Example:
        >>> import hsinet
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=6, trees=4, bands=20, tissues=()).table
        >>> run = hsinet.train(table, target="lignin", group="family", overrides=["model=pls"])
        >>> len(predict(run, table).predictions)
        24
    """
    sources: list[Any] = list(inputs) if isinstance(inputs, list | tuple | Iterator) else [inputs]
    if bool(sources) == (watch is not None):
        raise InputError(
            "Name the tables or scans to predict from, or else a folder with --watch FOLDER, but not both."
        )
    if watch is None and (show or stop):
        raise InputError("The arguments show and stop are for watch. Add watch, or leave them out.")
    model = get_model(run, config_dir)
    model, overrides = _move_to_device(model, as_list(overrides))
    given = TableInput(None, id, join, sheet, where, encoding)
    scan_files = {"white": white, "dark": dark, "mask": mask, "centroids": centroids, "plots": plots}
    scan_flags: dict[str, Any] = {
        **scan_files,
        "plot_id": plot_id,
        "overrides": overrides,
        "config_dir": config_dir,
    }
    is_table = [_is_table(source) for source in sources]
    if sources and all(is_table):
        _refuse_flags(scan_files | {"plot-id": plot_id}, "is for scans, and the input is a table")
    design_columns = {"group": group, "block": block}
    if isinstance(model, Predictor):  # any model except that of select
        _refuse_flags(design_columns, "is for a run of select, and this model predicts row by row")
        if all(part.model.task.classes for part in model.parts):
            _refuse_flags({"level": level}, "is for intervals, and this model predicts classes")
    if watch is not None:
        flags = scan_flags | given.flags | {"join": join, "level": level}
        return _watch_folder(
            model, watch, out, flags, [*given.sources, *scan_files.values()], show, stop, overwrite
        )
    if out is not None and Path(out).suffix.lower() == ".hdr":
        table_flags = given.flags | {"join": given.sources[1:] or None, "level": level}
        return Predicted(
            pd.DataFrame(), files=_write_maps(model, sources, out, scan_flags, table_flags, overwrite)
        )
    output = None
    if out is not None:
        check_suffix(out)
        output = Output(out, "predict", overwrite, [*sources, *given.sources, centroids])
    if not any(is_table):
        from hsinet.commands.extract import extract_for_model
        from hsinet.config.scans import ScanFlags

        scanned, extracted = extract_for_model(model, sources, ScanFlags(**scan_flags), given)
        result = Predicted(pd.DataFrame(), extracted.notes, extracted.failures)
        tables = [scanned]
    elif all(is_table) and not overrides:
        result = Predicted(pd.DataFrame())
        tables = _read_tables(model, sources, given, config_dir)
    else:
        raise InputError(
            "Give predict tables or scans, not both. Settings such as roi=disc are for scans alone."
        )
    result.predictions = _predict_tables(model, tables, 0.9 if level is None else level, design_columns)
    result.notes += [note for table in tables for note in table.notes]
    if output:
        with output.writing() as draft:
            write_table(result.predictions, draft)
        result.files.append(output.path)
    return result


def _watch_folder(
    model: Any,
    folder: Path | str,
    out: Path | str | None,
    flags: dict[str, Any],
    inputs: list[Any],
    show: Callable[[pd.DataFrame], None] | None,
    stop: Event | None,
    overwrite: bool,
) -> Predicted:
    """Predict each file of a folder as it arrives, until stopped, and return the rows that were added to ``out``.

    Args:
        model: The loaded model.
        folder: The folder to watch.
        out: The CSV file of results.
        flags: The arguments with which :func:`predict` is called for each file.
        inputs: Other files that each prediction reads, such as lab sheets and references. Items may be None.
        show: A function that is called with each file's new rows.
        stop: An event that ends the watching.
        overwrite: Whether to replace ``out`` instead of adding to it.
    """
    from hsinet.commands.watching import Watcher

    if not isinstance(model, Predictor):
        raise InputError(
            "--watch takes a model of single spectra, as hsinet train writes. A run of select ranks a whole table's "
            "families."
        )
    if out is None:
        raise InputError("--watch needs a file for its results. Add --out results.csv.")
    if flags["level"] is not None:
        check_number("--level", flags["level"], least=0.5, below=1)
    files = [Path(file) for file in inputs if isinstance(file, str | Path)]
    for file in files:
        if not file.exists():
            raise InputError(f"There is no file {file}.")
    watcher = Watcher(model, folder, out, partial(predict, model, **flags), show or (lambda _: None), files)
    watcher.run(overwrite, stop)
    rows = pd.concat(watcher.rows, ignore_index=True) if watcher.rows else pd.DataFrame()
    return Predicted(rows, watcher.notes, watcher.failures, [Path(out)])


def _move_to_device(model: Any, overrides: list[str]) -> tuple[Any, list[str]]:
    """Move the model to the device that ``trainer.accelerator=`` names, if ``overrides`` has that setting.

    Returns the model and the remaining overrides.
    """
    wanted = [setting for setting in overrides if str(setting).startswith(_ACCELERATOR)]
    if not wanted:
        return model, overrides
    from hsinet.training.settings import resolve_device

    if not isinstance(model, Predictor):
        raise InputError(
            f"{wanted[-1]} has no effect: a run of select ranks families on the CPU. Leave it out."
        )
    others = [setting for setting in overrides if setting not in wanted]
    return model.to(resolve_device(wanted[-1].removeprefix(_ACCELERATOR))), others


def _is_table(source: Source) -> bool:
    """Return whether an input is a table of spectra, and not a scan or a spectrometer's file."""
    if not isinstance(source, str | Path):
        return True
    return Path(source).suffix.lower() in TABLE_SUFFIXES and not is_text_spectrum(Path(source))


def _read_tables(
    model: Any, sources: list[Source], given: TableInput, config_dir: Path | str | None
) -> list[Table]:
    """Read the tables to predict from, and add a note to each that has another kind of ROI than the training table.

    For a classifier of pixels, a table that ``extract`` wrote gets each class's share of the pixels in its scans.
    """
    file_encodings([*sources, *given.sources[1:]], given.encoding)  # checks --encoding against all the files
    tables = [replace(given, table=source).read(copy=False) for source in sources]
    if model.scan_method:
        from hsinet.extraction.method import find_scan_method, note_other_region

        for source, table in zip(sources, tables, strict=True):
            note_other_region(model.scan_method, find_scan_method([source], table), table)
    if model.scan_method and model.scan_method.pixels:
        from hsinet.commands.extract import table_with_shares

        pairs = zip(sources, tables, strict=True)
        tables = [table_with_shares(model, source, table, given, config_dir) for source, table in pairs]
    return tables


def _write_maps(
    model: Any,
    sources: list[Any],
    out: Path | str,
    scan_flags: dict[str, Any],
    table_flags: dict[str, Any],
    overwrite: bool,
) -> list[Path]:
    """Predict each pixel of the cubes in ``sources``, write the maps at ``out``, and return the files' paths.

    ``scan_flags`` say how the cubes are read. ``table_flags`` do not apply to maps, and any that is set is refused.
    """
    from hsinet.commands.extract import scans_to_map
    from hsinet.config.scans import ScanFlags
    from hsinet.formats.stored.extract_record import record_folder
    from hsinet.report.maps import write_maps

    extracted = isinstance(sources[0], str | Path) and record_folder(Path(sources[0])).is_dir()
    if len(sources) > 1 or (_is_table(sources[0]) and not extracted) or not isinstance(model, Predictor):
        raise InputError(
            f"--out {out} asks for a map, which takes a model of single spectra, and one cube, one folder "
            "or one table that extract wrote."
        )
    _refuse_flags(table_flags, f"is for tables, and --out {out} asks for maps")
    extraction, names, notes = scans_to_map(model, sources[0], ScanFlags(**scan_flags))
    return write_maps(model, extraction, names, notes, sources[0], out, overwrite)


def _refuse_flags(flags: dict[str, Any], reason: str) -> None:
    """Refuse the first of ``flags`` whose value is not None, with the message "--NAME ``reason``"."""
    for name, value in flags.items():
        if value is not None:
            raise InputError(f"--{name} {reason}. Leave it out.")


def _predict_tables(
    model: Any, tables: Sequence[Table], level: float, design_columns: dict[str, str | None]
) -> pd.DataFrame:
    """Predict from each table, and return all rows together with the columns that name the samples.

    A model of ``select`` ranks the families of one table, and ``design_columns`` names its group and block columns.
    """
    if not isinstance(model, Predictor):
        if len(tables) > 1:
            raise InputError("Families are ranked within one table. Put all the spectra in one file.")
        return model.predict(tables[0], level, **design_columns)
    predict_rows: Callable[[Predictor, Table, float], pd.DataFrame] = Predictor.predict
    if model.scan_method and model.scan_method.pixels:  # the model was trained on single pixels
        from hsinet.extraction.shares import predict_regions

        predict_rows = predict_regions
    frames = []
    for table in tables:
        predictions = predict_rows(model, _with_ids(table, len(tables) > 1), level)
        names = name_columns(table).drop(columns=predictions.columns, errors="ignore")
        frames.append(pd.concat([predictions[["id"]], names, predictions.iloc[:, 1:]], axis=1))
    return pd.concat(frames, ignore_index=True)


def _with_ids(table: Table, several: bool) -> Table:
    """Return the table with an id for each row: its sample name, or else its row number.

    If there are no sample names, ``table`` gets a note. If there are ``several`` tables, a row number gets the file's
    name as a prefix, so that the ids stay distinct.
    """
    names = sample_names(table)
    if names is not None:
        return replace(table, ids=names)
    table.note(
        f"{table.source} has no column of sample names, so rows are numbered from 0. If a column has the names, "
        "add --id COLUMN."
    )
    if several:
        return replace(table, ids=np.array([f"{table.source}:{row}" for row in table.rows], object))
    return table
