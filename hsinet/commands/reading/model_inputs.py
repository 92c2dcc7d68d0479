"""What ``validate`` and ``transfer`` read for a saved model: a table, or else the scans themselves."""

from dataclasses import dataclass
from pathlib import Path

from hsinet.extraction.method import method_behind
from hsinet.formats.cubes.files import is_cube
from hsinet.formats.pictures import PICTURE_SUFFIXES
from hsinet.formats.stored.scan_method import ScanMethod
from hsinet.formats.tables import Table
from hsinet.formats.tables.table_input import TableInput
from hsinet.models.inference.predictor import Predictor


@dataclass(frozen=True, eq=False)
class ModelInput:
    """A table that was read for a model, and how its spectra were extracted, if that can be told."""

    table: Table
    method: ScanMethod | None

    @classmethod
    def read(cls, model: Predictor, given: TableInput, config_dir: Path | str | None) -> "ModelInput":
        """A cube, a photograph or a folder is read as the model's training scans were."""
        if not (isinstance(given.table, str | Path) and _is_scans(Path(given.table))):
            return cls(table := given.read(), method_behind(given.sources, table))
        from hsinet.commands.reading.model_scans import scans_table
        from hsinet.commands.settings.scans import ScanFlags

        cure = "Scans are read with the model's settings here. For others, or for references, extract them first."
        table, extracted = scans_table(model, [given.table], ScanFlags(config_dir=config_dir), given, cure)
        table.notes[:0] = [*extracted.notes, *extracted.failures.values()]
        return cls(table, model.scan_method)


def _is_scans(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in PICTURE_SUFFIXES or (path.is_file() and is_cube(path))
