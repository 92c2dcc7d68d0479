"""What a run tells ``sample``: which spectra its model has not seen, or which families' places are in doubt."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hsinet.breeding.terms import has_columns, headers
from hsinet.data.columns import assay_columns, lenient_numbers, relatives_column, target_values
from hsinet.errors import InputError, some
from hsinet.formats.tables import Table, read_table
from hsinet.formats.tables.join import is_blank
from hsinet.formats.tables.labels import label_key
from hsinet.runs.replacing import files_in, read_provenance

if TYPE_CHECKING:
    from hsinet.inference.predictor import Predictor

_RANKING = ("chance_top", "index_lower", "index_upper")


@dataclass(frozen=True, eq=False)
class Guide:
    """The run of ``--model``: a ``predictor``, or a ``ranking`` of the groups in a column. Without a run, neither."""

    predictor: "Predictor | None" = None
    ranking: pd.DataFrame | None = None  # indexed by group
    column: str | None = None
    targets: Sequence[str] = ()

    @classmethod
    def of(cls, run: Any, config_dir: Path | str | None) -> "Guide":
        is_folder = isinstance(run, str | Path)
        if config_dir is not None and not is_folder:
            raise InputError("--config-dir is for the run folder of --model. Leave it out.")
        if run is None:
            return cls()
        if is_folder and (file := Path(run, "ranking.csv")).is_file():
            if (families := Path(run, "family_ranking.csv")).is_file():
                file = families
            table, flags = read_table(file), (read_provenance(Path(run)) or {}).get("flags", {})
            ranking = pd.DataFrame({name: table.numbers(name) for name in _RANKING}, table.labels("group"))
            return cls(None, ranking, flags.get("group"), _listed(flags.get("target")))
        if hasattr(run, "ranking"):
            ranking, trial = run.family_ranking if len(run.family_ranking) else run.ranking, run.lab.trial
            return cls(None, ranking.set_index("group"), trial.factors.group, trial.traits)
        from hsinet.inference.predictor import Predictor
        from hsinet.runs.loading import load

        model = load(run, config_dir) if is_folder else getattr(run, "model", run)
        if not isinstance(model, Predictor):
            raise InputError(
                "This model of select comes without its ranking.csv. Give --model the whole run folder."
            )
        return cls(model, targets=model.targets)

    @staticmethod
    def files(run: Any) -> list[Path]:
        """A run folder's files that are read, and so are not to be replaced."""
        folder = run if isinstance(run, str | Path) else getattr(run, "folder", None)
        return [file for _, file in files_in(Path(folder))] if folder else []

    def group_column(self, table: Table, asked: str | None) -> str | None:
        if asked is not None and asked.casefold() != "none":
            return ":".join(headers(table, asked))
        if self.ranking is None:
            return None
        if asked is None and self.column and has_columns(table, self.column):
            return ":".join(headers(table, self.column))
        if asked is None and (found := relatives_column(table)):
            return found
        raise InputError(f"A run of select ranks families. Name their column in {table.source} with --group.")

    def assayed(self, table: Table, asked: str | Sequence[str] | None) -> tuple[np.ndarray, list[np.ndarray]]:
        """Which rows (rows,) have been assayed, and the columns of their lab values.

        A row needs all the targets that were asked for, or else all those of the run's that the table has. Without
        either, it needs any one value that seems to be a lab's.
        """
        if names := _listed(asked) or [name for name in self.targets if table.find(name)]:
            values = [target_values(table, name) for name in names]
            return np.all([pd.notna(column) for column in values], 0), values
        names = assay_columns(table)
        blank = table.facts[names].map(is_blank).to_numpy(bool)
        if (assayed := ~blank.all(1)).any():
            table.note(
                f"{assayed.sum():,} rows have a value in {some(names)}, so they count as assayed. If other columns "
                "hold the lab values, name those with --target."
            )
        return assayed, [lenient_numbers(table.facts[name]) for name in names]

    def novelty(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Each row's distance from the training spectra, and whether it is one of them."""
        assert self.predictor is not None
        distance, seen = np.zeros(len(table)), np.ones(len(table), bool)
        for part in self.predictor.parts:
            check = part.input_check
            x = check.admit(table, part.matching(table.bands, table.source))[0]
            distance = np.maximum(distance, check.distance(x))
            if record := part.record:
                seen &= record.holds(x[:, check.used]) | record.holds_on_other_bands(
                    table.spectra, table.bands
                )
            else:
                seen[:] = False
        return distance, seen

    def doubt(self, table: Table, groups: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """For each of ``groups``, its chance of belonging among those kept, and what another assay stands to gain.

        That is the variance of the decision, times the width of the interval that the assay would narrow. A family
        without a rank is as much in doubt as any.
        """
        assert self.ranking is not None
        keys = groups.map(label_key, na_action="ignore")
        ranking = self.ranking.rename(label_key)
        if not (found := keys.isin(ranking.index)).any():
            raise InputError(
                f"{table.source} has none of the run's families: it has {some(groups.dropna().unique(), 3)}, and the "
                f"run {some(self.ranking.index, 3)}. Name their column with --group."
            )
        if len(strangers := groups[~found].dropna().unique()):
            table.note(f"The run does not rank {some(strangers)}, so their place counts as wide open.")
        rows = ranking.reindex(keys)
        chance = rows["chance_top"].to_numpy(float)
        doubt = (chance * (1 - chance) + 1e-4) * (rows["index_upper"] - rows["index_lower"]).to_numpy(float)
        doubt = np.where(np.isnan(doubt), np.nan_to_num(doubt).max() or 1, doubt)
        return chance, np.where(groups.isna(), 0, doubt)


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
