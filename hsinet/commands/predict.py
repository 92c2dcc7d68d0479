"""``hsinet predict``: apply a saved model to tables, spectrometer files or cubes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.commands.results.outputs import Output
from hsinet.errors import InputError
from hsinet.formats.stored.extract_record import record_folder
from hsinet.formats.tables import Table, write_table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput
from hsinet.formats.tables.write import check_suffix
from hsinet.models.inference.predictor import Predictor
from hsinet.report.plot import Plot
from hsinet.training.saving import load

_MOST_PICTURES = 6
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".gz", ".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".pq"}


@dataclass
class Predicted:
    """``failures`` holds the reason for each scan that has no prediction, and ``files`` what was written."""

    predictions: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)

    def _repr_html_(self) -> str:
        if pictures := [file for file in self.files if file.suffix == ".png"]:
            shown = (Plot(file.name, png=file.read_bytes()) for file in pictures[:_MOST_PICTURES])
            images = "".join(f'<img src="{each.data_url}" width="480">' for each in shown)
            return f"{images}<p>{len(self.files):,} files were written: see <code>.files</code>.</p>"
        return self.predictions.to_html(max_rows=20, index=False, show_dimensions=True)


def predict(
    run: Any,
    inputs: Source | Sequence[Source],
    *,
    out: Path | str | None = None,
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
    overrides: Sequence[str] | None = None,
    overwrite: bool = False,
    config_dir: Path | str | None = None,
) -> Predicted:
    """Predict from new spectra.

    Args:
        run: A run folder, a run, or a loaded model.
        inputs: Tables, or else scans, which are read as ``extract`` reads them.
        out: The table to write. A name that ends in ``.hdr`` asks for maps instead; for several cubes, put
            ``{scan}`` in it.
        level: The share of new groups' rows that the intervals are to cover; by default 0.9.
        id, join, sheet, where, encoding: As for ``train``.
        group, block: For a ``select`` run, the columns that hold them, if not named as in training.
        white, dark, mask, centroids, overrides: For scans, as for ``extract``.
        overwrite: Replace a file at ``out`` even if it is not exactly what ``predict`` wrote there.
        config_dir: The configs of your own model or ROI.
    """
    sources: list[Any] = list(inputs) if isinstance(inputs, list | tuple | Iterator) else [inputs]
    named = sources
    if not sources:
        raise InputError("Name at least one table or scan to predict from.")
    model = load(run, config_dir) if isinstance(run, str | Path) else getattr(run, "model", run)
    given = TableInput(None, id, join, sheet, where, encoding)
    scanning: dict[str, Any] = {"white": white, "dark": dark, "mask": mask, "centroids": centroids}
    tabular = [
        not isinstance(each, str | Path) or Path(each).suffix.lower() in _TABLE_SUFFIXES for each in sources
    ]
    if all(tabular):
        _refuse_unused(scanning, "is for scans, and the input is a table")
    scanning |= {"overrides": overrides, "config_dir": config_dir}
    design = {"group": group, "block": block}
    if isinstance(model, Predictor):
        _refuse_unused(design, "is for a run of select, and this model predicts row by row")
        if all(part.model.task.classes for part in model.parts):
            _refuse_unused({"level": level}, "is for intervals, and this model predicts classes")
    if out is not None and Path(out).suffix.lower() == ".hdr":
        from_scans = not tabular[0] or (
            isinstance(sources[0], str | Path) and record_folder(Path(sources[0])).is_dir()
        )
        if len(sources) > 1 or not from_scans or not isinstance(model, Predictor):
            raise InputError(
                f"--out {out} asks for a map, which takes a model of single spectra, and one cube, one folder "
                "or one table that extract wrote."
            )
        of_tables = given.flags | {"join": given.sources[1:] or None, "level": level}
        _refuse_unused(of_tables, f"is for tables, and --out {out} asks for maps")
        from hsinet.commands.results.maps import write_maps

        return Predicted(
            pd.DataFrame(), files=write_maps(model, sources[0], out, overwrite=overwrite, **scanning)
        )
    output = None
    if out is not None:
        check_suffix(out)
        output = Output(out, "predict", overwrite, [*sources, *given.sources, centroids])
    result = Predicted(pd.DataFrame())
    if not any(tabular):
        from hsinet.commands.extract import extract, with_implied_roi
        from hsinet.formats.scan_files import find_scans

        if all(each.kind == "cube" for each in find_scans(sources, white, dark, mask)[0].values()):
            tissues = model.tissues if isinstance(model, Predictor) else model.input_check.bands.tissues
            scanning["overrides"] = with_implied_roi(tissues, overrides, mask, centroids)
        extracted = extract(sources, **scanning)
        sources, result.notes, result.failures = [extracted.table], extracted.notes, extracted.failures
    elif not all(tabular) or overrides:
        raise InputError(
            "Give predict tables or scans, not both. Settings such as roi=disc are for scans alone."
        )
    tables = [replace(given, table=each).read(quiet=not any(tabular)) for each in sources]
    if not any(tabular):  # extract has told what it read, and the user knows of no DataFrame
        name = str(named[0]) if len(named) == 1 else "the set of scans"
        tables = [
            replace(each, origin=replace(each.origin, source=name), notes=each.notes[1:]) for each in tables
        ]
    result.predictions = _predictions(model, tables, 0.9 if level is None else level, design)
    result.notes += [note for table in tables for note in table.notes]
    if output:
        with output.writing() as draft:
            write_table(result.predictions, draft)
        result.files.append(output.path)
    return result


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
    return pd.concat(
        [model.predict(_identified(table, len(tables) > 1), level) for table in tables], ignore_index=True
    )


def _identified(table: Table, several: bool) -> Table:
    """Row numbers stand in for ids. Those of several files would be alike, so they get the file's name."""
    if table.ids is not None:
        return table
    table.note(f"{table.source} has no column named 'id', so rows are numbered from 0. Name one with --id.")
    return (
        replace(table, ids=np.array([f"{table.source}:{row}" for row in table.rows], object))
        if several
        else table
    )
