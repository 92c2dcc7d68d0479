"""The model that ``select`` saves, which ranks the families of a new table from their spectra."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from hsinet.breeding.family_model import Design, Estimates
from hsinet.breeding.from_table import build_trial
from hsinet.breeding.terms import Terms, has_columns
from hsinet.breeding.trial import Trial
from hsinet.errors import InputError, check_number, first_few
from hsinet.formats.stored.saved_model import (
    SavedModel,
    ScanMethod,
    bands_from_json,
    bands_to_json,
    scan_method_from_json,
    scan_method_to_json,
)
from hsinet.formats.tables import Table, read_table
from hsinet.formats.tables.read import Source
from hsinet.inference.input_check import InputCheck
from hsinet.inference.saving import deserialise_model, serialise_model
from hsinet.inference.spec import ModelSpec
from hsinet.kinds import Kinds
from hsinet.selection.base_learners import FittedJob
from hsinet.selection.family_scale import Calibration, shrinkage_factors
from hsinet.selection.frcf import Stack
from hsinet.selection.head import MultiTaskHead
from hsinet.selection.index import Candidates, Index, ranking_table
from hsinet.selection.scans import Scans

_CHECK_SPECTRA = 16  # simulated spectra stored with a learner of the user's own code, to check it on loading


@dataclass(frozen=True)
class GeneticLink:
    """Turns trees' predictions from spectra into their families' genetic effects, as the ranking's mixed model does.

    The predictions are rotated into *variates* that are uncorrelated both between and within families. Each variate
    gets a single-trait BLUP, and a trait's genetic effect is a weighted sum of these BLUPs.
    """

    rotation: np.ndarray  # (traits, variates) from the predictions to the variates
    calibration: Calibration  # from the trees' variates to their families' BLUPs
    slopes: np.ndarray  # (variates, traits) the genetic regression of each trait on each variate
    # (variates, traits) the share of each trait's genetic variance that each variate explains
    explained: np.ndarray

    def __call__(self, predicted: np.ndarray, design: Design) -> tuple[np.ndarray, np.ndarray]:
        """New families' genetic effects and reliabilities, each (families, traits), from their trees' spectra.

        ``predicted`` (trees, traits) are the predictions from spectra. They are rotated into uncorrelated *variates*,
        each variate gets a BLUP for each family, and ``slopes`` turns these BLUPs into the traits' effects.

        The blocks of ``design`` are treated as new ones, not as those of the training trial.
        """
        variate_blups = self.calibration(predicted @ self.rotation, design, same_blocks=False)
        return variate_blups @ self.slopes, self.reliability(design)

    def reliability(self, design: Design) -> np.ndarray:
        """The reliability (families, traits) of effects that are predicted from the spectra of these trees alone.

        The predictions are rotated into uncorrelated variates. The result sums, over these, the reliability of the
        variate's BLUP times the share of the trait's genetic variance that the variate explains.
        """
        return np.asarray(shrinkage_factors(design, self.calibration.ratios) @ self.explained)


@dataclass(frozen=True, repr=False)
class SelectionModel:
    """A fitted model that ranks new families from their spectra, by the index of the ``select`` run that made it.

    Get one from ``hsinet.load(RUN)``, or as ``hsinet.select(...).model``.
    """

    targets: Sequence[str]
    # The training table's column of families, and its blocks: "block", "site:block" or None.
    columns: tuple[str, str | None]
    auxiliary: Sequence[str]  # the columns that it reads besides the spectra
    input_check: InputCheck
    library: Sequence[Sequence[FittedJob]]  # for each base learner, its fitted jobs
    stack: Stack
    index: Index
    link: GeneticLink | None  # None in a model saved by version 0.1
    scan_method: ScanMethod | None = None  # how its training table was extracted from scans

    def __repr__(self) -> str:
        return f"SelectionModel(families by {self.columns[0]!r}, for {first_few(self.targets)})"

    def predict(
        self, table: Table | Source, level: float = 0.9, group: str | None = None, block: str | None = None
    ) -> pd.DataFrame:
        """Rank the families of a table from their spectra alone. Any lab values in the table are ignored.

        Args:
            table: A file or a DataFrame with a row for each tree or scan.
            level: The coverage of the intervals.
            group: The column of families, if its name differs from the training table's.
            block: The column of blocks, if its name differs. Blocks are always treated as new ones, even if they have
                the names of training blocks.

        Returns:
            A row for each family, the best first, with the columns of ``ranking.csv``.
        """
        level = check_number("The intervals' level", level, least=0.5, below=1)
        table = table if isinstance(table, Table) else read_table(table)
        trial = self._read_trial(table, group or self.columns[0], block)
        scans = Scans.from_trial(trial)
        family_count = len(trial.families)
        candidates = Candidates(
            names={"group": trial.families},
            family=np.arange(family_count),
            is_assayed=np.zeros(family_count, bool),
            has_data=trial.scans > 0,
            effects=self._predict_effects(trial, scans),
            extra_columns={
                "trees_scanned": scans.count_per_family,
                "outside": self.has_unusual_spectra(trial),
            },
            is_eligible=np.ones(family_count, bool),
            is_check=np.zeros(family_count, bool),
        )
        ranking = ranking_table(candidates, self.targets, self.index, level).reset_index(drop=True)
        if ranking["rank"].isna().all():
            table.note(
                "These families cannot be ranked: in the trial that this model was trained on, the spectra predicted "
                "no genetic differences between families. Rank them by lab values, with hsinet select."
            )
        return ranking

    def has_unusual_spectra(self, trial: Trial) -> np.ndarray:
        """Which families (families,) have at least half of their spectra outside the range of the training spectra."""
        is_outside = self.input_check.outside(trial.spectra[trial.scanned])
        outside_counts = np.bincount(trial.design.family[trial.scanned], is_outside, len(trial.families))
        return 2 * outside_counts >= trial.scans.clip(1)

    def _read_trial(self, table: Table, group: str, block: str | None) -> Trial:
        """Make a trial without traits from a new table, with its spectra checked and on this model's bands."""
        if not len(table.bands):
            table.require_spectra()
        if not has_columns(table, group):
            raise InputError(
                f"{table.source} has no column {group!r}. Name the column of families with --group."
            )
        if block is None:
            block = self._find_block_columns(table)
        usable_spectra, rows = self.input_check.prepare_spectra(
            table, self.input_check.matching(table.bands, table.source)
        )
        spectra = np.full((len(table), usable_spectra.shape[1]), np.nan)
        spectra[rows] = usable_spectra
        on_model_bands = replace(table, spectra=spectra, bands=self.input_check.bands)
        trial = build_trial(on_model_bands, [], Terms.from_flags(group, block), self.auxiliary)
        if not trial.scanned.any():
            raise InputError(
                f"{table.source} has no row with both a family and a spectrum. Check that {group!r} is the column of "
                "families, or name that column with --group."
            )
        return trial

    def _find_block_columns(self, table: Table) -> str | None:
        """The training trial's site and block columns that a new table also has, joined by ":"; None if it has none.

        If the table lacks some of these columns, a note tells the user.
        """
        blocks = self.columns[1]  # such as "block" or "site:block"
        if not blocks or table.find(blocks):
            return blocks
        present = [name for name in blocks.split(":") if table.find(name)]
        absent = [name for name in blocks.split(":") if name not in present]
        if absent:
            effect = (
                f"{first_few(present)} alone defines the blocks"
                if present
                else "all its rows count as one block"
            )
            table.note(
                f"{table.source} has no column {first_few(absent)}, so {effect}. To name another column, use --block."
            )
        return ":".join(present) or None

    def _predict_effects(self, trial: Trial, scans: Scans) -> Estimates:
        """The genetic effects (traits, families) of a trial's families, predicted from their distinct scans.

        Each calibration in ``library`` predicts the trees' traits, with one or more fitted models (*jobs*). ``stack``
        combines these predictions, and ``link`` turns the result into genetic effects.
        """
        spectra = trial.spectra[scans.is_counted]
        base_predictions = np.empty((len(self.library), len(spectra), len(self.targets)))
        for predicted, jobs in zip(base_predictions, self.library, strict=True):
            for job in jobs:
                predicted[:, job.traits] = job(spectra)
        features = np.hstack([*base_predictions, trial.auxiliary[scans.is_counted]])
        design = scans.design(trial)
        if self.link:
            effects, reliability = self.link(self.stack.predict_trees(features, self.index.mean), design)
        else:  # a model that was saved by version 0.1
            effects, reliability = self.stack.effects_without_link(features, design)
        variance = np.tile(self.index.variance[:, None], design.families)
        return Estimates(effects.T, variance * (1 - reliability.T), variance)

    def saved(self) -> SavedModel:
        """This model as the description and the arrays of a model folder. :func:`load_selection` reads them back."""
        arrays = _flatten(
            {
                "intake": self.input_check.arrays(),
                "stack": asdict(self.stack),
                "index": asdict(self.index),
                "link": self.link and asdict(self.link),
            }
        )
        # The library holds the calibrations (learners). Each consists of fitted models (jobs) for some traits.
        library: list[list[dict[str, Any]]] = [[] for _ in self.library]
        for learner_number, jobs in enumerate(self.library):
            for job_number, job in enumerate(jobs):
                weights: Mapping[str, Any]
                if job.spec is None or isinstance(job.model, np.ndarray):  # plain linear coefficients
                    model = None
                    weights = {"line": job.model}
                else:
                    check_spectra = self.input_check.simulated(_CHECK_SPECTRA)[:, job.columns]
                    model, weights = serialise_model(job.spec, job.model, check_spectra)
                columns = [job.columns.start, job.columns.stop]
                library[learner_number].append({"columns": columns, "traits": job.traits, "model": model})
                arrays |= _flatten(weights, f"{learner_number}/{job_number}/")
        description = {
            "kind": "selection",
            "targets": list(self.targets),
            "columns": list(self.columns),
            "auxiliary": list(self.auxiliary),
            **bands_to_json(self.input_check.bands),
            "library": library,
        }
        return SavedModel(description | scan_method_to_json(self.scan_method), arrays)


def load_selection(saved: SavedModel, kinds: Kinds) -> SelectionModel:
    """Rebuild the model that ``select`` saved, in this or an earlier version. ``kinds`` has the classes it may name.

    Its ``library`` holds the calibrations from spectra, its ``stack`` combines their predictions, and its ``link``
    turns the result into genetic effects.
    """
    description = saved.description
    library = []
    for learner_number, entries in enumerate(description["library"]):
        jobs = []
        for job_number, entry in enumerate(entries):
            jobs.append(_load_job(entry, saved.arrays_with_prefix(f"{learner_number}/{job_number}/"), kinds))
        library.append(jobs)
    has_after_head = bool(saved.arrays_with_prefix("stack/after_head/"))
    stack = Stack(
        anchor=_load_calibration(saved, "stack/anchor/"),
        head=MultiTaskHead(**saved.arrays_with_prefix("stack/head/")),
        after_head=_load_calibration(saved, "stack/after_head/") if has_after_head else None,
        blocks=saved.arrays["stack/blocks"],
        gate=saved.arrays["stack/gate"],
        usual_shrinkage=saved.arrays["stack/usual_shrinkage"],
    )
    return SelectionModel(
        targets=description["targets"],
        columns=tuple(description["columns"]),
        auxiliary=description["auxiliary"],
        input_check=InputCheck.from_arrays(bands_from_json(description), saved.arrays_with_prefix("intake/")),
        library=library,
        stack=stack,
        index=Index(**saved.arrays_with_prefix("index/")),
        link=_load_link(saved),
        scan_method=scan_method_from_json(description),
    )


def _load_job(entry: Mapping[str, Any], arrays: dict[str, np.ndarray], kinds: Kinds) -> FittedJob:
    """Rebuild one fitted calibration, which predicts some traits from a range of bands, from a saved model.

    ``entry`` is its part of the saved description, and ``arrays`` are its weights.
    """
    columns = slice(*entry["columns"])
    model = entry["model"]
    if not model:  # a linear model, whose coefficients are stored as "line"
        return FittedJob(columns, entry["traits"], None, arrays["line"])
    fitted = deserialise_model(model, arrays, kinds)
    return FittedJob(columns, entry["traits"], ModelSpec.from_config(model["settings"]), fitted)


def _load_calibration(saved: SavedModel, prefix: str) -> Calibration:
    """Rebuild the calibration whose arrays are saved under ``prefix``. Its block effects may be absent."""
    arrays: dict[str, Any] = {"block_effects": None, **saved.arrays_with_prefix(prefix)}
    return Calibration(**arrays)


def _load_link(saved: SavedModel) -> GeneticLink | None:
    """Rebuild a saved model's link from spectral predictions to genetic effects. Version 0.1 saved none."""
    arrays = saved.arrays_with_prefix("link/")
    if not arrays:
        return None
    calibration = _load_calibration(saved, "link/calibration/")
    # Version 0.2 linked each trait only to its own prediction, and stored their genetic correlation as "weight".
    if "weight" in arrays:
        identity = np.eye(len(arrays["weight"]))
        return GeneticLink(identity, calibration, identity, np.diag(arrays["weight"] ** 2))
    return GeneticLink(arrays["rotation"], calibration, arrays["slopes"], arrays["explained"])


def _flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, np.ndarray]:
    """Turn nested dictionaries of arrays into one, with keys such as ``stack/head/centre``. None is left out."""
    arrays: dict[str, np.ndarray] = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            arrays |= _flatten(value, f"{prefix}{name}/")
        elif value is not None:
            arrays[prefix + name] = value
    return arrays
