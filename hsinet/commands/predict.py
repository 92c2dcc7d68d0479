"""``hsinet predict``: apply a saved model to tables, spectrometer files or cubes.

A prediction from a table is to start at once. So the code for scans, maps and GPUs is imported where it is used.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import pandas as pd

from hsinet.commands import model_of
from hsinet.config import as_list
from hsinet.data.names import name_columns, sample_names
from hsinet.errors import InputError, number
from hsinet.formats.scan_files import TABLE_SUFFIXES
from hsinet.formats.spectrometers import is_text_spectrum
from hsinet.formats.tables import Table, write_table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput, file_encodings
from hsinet.formats.tables.write import check_suffix
from hsinet.inference.predictor import Predictor
from hsinet.runs.replacing import Output

_MOST_PICTURES = 6
_ACCELERATOR = "trainer.accelerator="


@dataclass
class Predicted:
    """The result of ``predict``. ``failures`` says why a scan has no prediction; ``files`` were written."""

    predictions: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)

    def _repr_html_(self) -> str:
        if pictures := [file for file in self.files if file.suffix == ".png"]:
            from hsinet.report.plot import data_url

            urls = [data_url("image/png", file.read_bytes()) for file in pictures[:_MOST_PICTURES]]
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
    """Predict from new spectra.

    Args:
        run: A run folder, a run, or a loaded model.
        inputs: Tables, or else scans, which are read as those of the training table were.
        out: The table to write. A name that ends in ``.hdr`` asks for maps instead; for several cubes, put
            ``{scan}`` in it.
        watch: In place of ``inputs``, a folder. Each file in it, and each that arrives, adds its rows to ``out``.
        show: With ``watch``, a function that is given each file's rows, such as ``print``.
        stop: With ``watch``, an event that ends the watching, as Ctrl-C does.
        level: The share of new groups' rows that the intervals are to cover; by default 0.9.
        id, join, sheet, where, encoding: As for ``train``.
        group, block: For a ``select`` run, the columns that hold them, if not named as in training.
        white, dark, mask, centroids, plots, plot_id: For scans, as for ``extract``.
        overrides: Likewise; and for any input, ``trainer.accelerator=gpu`` to compute on a GPU.
        overwrite: Replace a file at ``out`` even if it is not exactly what ``predict`` wrote there.
        config_dir: The configs of your own model or ROI.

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
        raise InputError("Name the tables or scans to predict from, or else a folder with --watch.")
    if watch is None and (show or stop):
        raise InputError("show and stop are for watch. Leave them out.")
    model = model_of(run, config_dir)
    model, overrides = _on_device(model, as_list(overrides))
    given = TableInput(None, id, join, sheet, where, encoding)
    scan_files = {"white": white, "dark": dark, "mask": mask, "centroids": centroids, "plots": plots}
    scan_flags: dict[str, Any] = {
        **scan_files,
        "plot_id": plot_id,
        "overrides": overrides,
        "config_dir": config_dir,
    }
    tabular = [_is_table(source) for source in sources]
    if sources and all(tabular):
        _refuse_unused(scan_files | {"plot-id": plot_id}, "is for scans, and the input is a table")
    design = {"group": group, "block": block}
    if isinstance(model, Predictor):
        _refuse_unused(design, "is for a run of select, and this model predicts row by row")
        if all(part.model.task.classes for part in model.parts):
            _refuse_unused({"level": level}, "is for intervals, and this model predicts classes")
    if watch is not None:
        flags = scan_flags | given.flags | {"join": join, "level": level}
        return _watched(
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
    if not any(tabular):
        from hsinet.commands.extract import scans_table
        from hsinet.config.scans import ScanFlags

        scanned, extracted = scans_table(model, sources, ScanFlags(**scan_flags), given)
        result = Predicted(pd.DataFrame(), extracted.notes, extracted.failures)
        tables = [scanned]
    elif all(tabular) and not overrides:
        result = Predicted(pd.DataFrame())
        tables = _read_tables(model, sources, given, config_dir)
    else:
        raise InputError(
            "Give predict tables or scans, not both. Settings such as roi=disc are for scans alone."
        )
    result.predictions = _predictions(model, tables, 0.9 if level is None else level, design)
    result.notes += [note for table in tables for note in table.notes]
    if output:
        with output.writing() as draft:
            write_table(result.predictions, draft)
        result.files.append(output.path)
    return result


def _watched(
    model: Any,
    folder: Path | str,
    out: Path | str | None,
    flags: dict[str, Any],
    inputs: list[Any],
    show: Callable[[pd.DataFrame], None] | None,
    stop: Event | None,
    overwrite: bool,
) -> Predicted:
    """The rows that are added to ``out`` while the folder is watched. ``flags`` are those for each file."""
    from hsinet.commands.watching import Watcher

    if not isinstance(model, Predictor):
        raise InputError(
            "--watch takes a model of single spectra. A run of select ranks a whole table's families."
        )
    if out is None:
        raise InputError("--watch needs a file for its results. Add --out results.csv.")
    if flags["level"] is not None:
        number("--level", flags["level"], least=0.5, below=1)
    files = [Path(file) for file in inputs if isinstance(file, str | Path)]
    for file in filterfalse(Path.exists, files):
        raise InputError(f"There is no file {file}.")
    watcher = Watcher(model, folder, out, partial(predict, model, **flags), show or (lambda _: None), files)
    watcher.run(overwrite, stop)
    rows = pd.concat(watcher.rows, ignore_index=True) if watcher.rows else pd.DataFrame()
    return Predicted(rows, watcher.notes, watcher.failures, [Path(out)])


def _on_device(model: Any, overrides: list[str]) -> tuple[Any, list[str]]:
    """The model on the device that the overrides name, if they do; and the other overrides."""
    wanted = [setting for setting in overrides if str(setting).startswith(_ACCELERATOR)]
    if not wanted:
        return model, overrides
    from hsinet.training.settings import device_of

    if not isinstance(model, Predictor):
        raise InputError(
            f"{wanted[-1]} has no effect: a run of select ranks families on the CPU. Leave it out."
        )
    others = [setting for setting in overrides if setting not in wanted]
    return model.to(device_of(wanted[-1].removeprefix(_ACCELERATOR))), others


def _is_table(source: Source) -> bool:
    if not isinstance(source, str | Path):
        return True
    return Path(source).suffix.lower() in TABLE_SUFFIXES and not is_text_spectrum(Path(source))


def _read_tables(
    model: Any, sources: list[Source], given: TableInput, config_dir: Path | str | None
) -> list[Table]:
    file_encodings([*sources, *given.sources[1:]], given.encoding)  # refuses a mix that reads both ways
    tables = [replace(given, table=source).read(copy=False) for source in sources]
    if model.scan_method:
        from hsinet.extraction.method import method_behind, note_other_region

        for source, table in zip(sources, tables, strict=True):
            note_other_region(model.scan_method, method_behind([source], table), table)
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
    _refuse_unused(table_flags, f"is for tables, and --out {out} asks for maps")
    extraction, names, notes = scans_to_map(model, sources[0], ScanFlags(**scan_flags))
    return write_maps(model, extraction, names, notes, sources[0], out, overwrite)


def _refuse_unused(flags: dict[str, Any], reason: str) -> None:
    for name, value in flags.items():
        if value is not None:
            raise InputError(f"--{name} {reason}. Leave it out.")


def _predictions(
    model: Any, tables: Sequence[Table], level: float, design: dict[str, str | None]
) -> pd.DataFrame:
    if not isinstance(model, Predictor):
        if len(tables) > 1:
            raise InputError("Families are ranked within one table. Put all the spectra in one file.")
        return model.predict(tables[0], level, **design)
    predict_rows: Callable[[Predictor, Table, float], pd.DataFrame] = Predictor.predict
    if model.scan_method and model.scan_method.pixels:
        from hsinet.extraction.shares import predict_regions

        predict_rows = predict_regions
    frames = []
    for table in tables:
        predictions = predict_rows(model, _with_ids(table, len(tables) > 1), level)
        names = name_columns(table).drop(columns=predictions.columns, errors="ignore")
        frames.append(pd.concat([predictions[["id"]], names, predictions.iloc[:, 1:]], axis=1))
    return pd.concat(frames, ignore_index=True)


def _with_ids(table: Table, several: bool) -> Table:
    """Row numbers stand in for names. Those of several files would be alike, so they get the file's name."""
    if (names := sample_names(table)) is not None:
        return replace(table, ids=names)
    table.note(
        f"{table.source} has no column of sample names, so rows are numbered from 0. Name one with --id."
    )
    if several:
        return replace(table, ids=np.array([f"{table.source}:{row}" for row in table.rows], object))
    return table
