"""The model that ``select`` saves: it ranks a new table's families from their spectra."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from hsinet.breeding.family_model import Design, Estimates
from hsinet.breeding.from_table import trial_of
from hsinet.breeding.terms import Terms, has_columns
from hsinet.breeding.trial import Trial
from hsinet.errors import InputError, number, some
from hsinet.formats.stored.saved_model import (
    SavedModel,
    ScanMethod,
    describe_bands,
    describe_method,
    described_bands,
    described_method,
)
from hsinet.formats.tables import Table, read_table
from hsinet.formats.tables.read import Source
from hsinet.inference.input_check import InputCheck
from hsinet.inference.saving import describe_model, described_model
from hsinet.inference.spec import ModelSpec
from hsinet.kinds import Kinds
from hsinet.selection.base_learners import FittedJob
from hsinet.selection.family_scale import Calibration, shrinkage
from hsinet.selection.frcf import MultiTaskHead, Stack
from hsinet.selection.index import Candidates, Index, ranking
from hsinet.selection.scans import Scans


@dataclass(frozen=True)
class GeneticLink:
    """From trees' predictions to their families' genetic effects, at the covariances of the fit that ranked.

    The predictions are rotated into *variates* that correlate neither between families nor within them. Each has
    its own BLUP, and a trait's effect is a weighted sum of those.
    """

    rotation: np.ndarray  # (traits, variates)
    calibration: Calibration  # gives the variates' BLUPs
    slopes: np.ndarray  # (variates, traits)
    explained: np.ndarray  # (variates, traits) the share of a trait's genetic variance that a variate's has

    def __call__(self, predicted: np.ndarray, design: Design) -> tuple[np.ndarray, np.ndarray]:
        """The effects and their reliabilities (families, traits), for trees in new blocks."""
        blups = self.calibration(predicted @ self.rotation, design, same_blocks=False)
        return blups @ self.slopes, self.reliability(design)

    def reliability(self, design: Design) -> np.ndarray:
        """(families, traits) of effects that rest on these trees' spectra alone."""
        return np.asarray(shrinkage(design, self.calibration.ratios) @ self.explained)


@dataclass(frozen=True, repr=False)
class SelectionModel:
    """What ``hsinet.load`` and a ``select`` result's ``.model`` give."""

    targets: Sequence[str]
    columns: tuple[str, str | None]  # the training table's family column, and its blocks: block or site:block
    auxiliary: Sequence[str]  # other columns that it reads
    input_check: InputCheck
    library: Sequence[Sequence[FittedJob]]
    stack: Stack
    index: Index
    link: GeneticLink | None  # None in a model of version 0.1
    scan_method: ScanMethod | None = None  # how its training table was extracted

    def __repr__(self) -> str:
        return f"SelectionModel(families by {self.columns[0]!r}, for {some(self.targets)})"

    def predict(
        self, table: Table | Source, level: float = 0.9, group: str | None = None, block: str | None = None
    ) -> pd.DataFrame:
        """One row per family, the best first. Lab values in ``table`` are not read.

        Its blocks are taken to be new ones, whatever their names.
        """
        level = number("The intervals' level", level, least=0.5, below=1)
        table = table if isinstance(table, Table) else read_table(table)
        if not len(table.bands):
            table.require_spectra()
        if not has_columns(table, group := group or self.columns[0]):
            raise InputError(
                f"{table.source} has no column {group!r}. Name the families' column with --group."
            )
        block = self._blocks_in(table) if block is None else block
        admitted, rows = self.input_check.admit(table, self.input_check.matching(table.bands, table.source))
        spectra = np.full((len(table), admitted.shape[1]), np.nan)
        spectra[rows] = admitted
        trial = trial_of(
            replace(table, spectra=spectra, bands=self.input_check.bands),
            [],
            Terms.of(group, block),
            self.auxiliary,
        )
        if not trial.scanned.any():
            raise InputError(f"{table.source} has no row with both a family and a spectrum.")
        scans = Scans.of(trial)
        x, design = trial.spectra[scans.counted], scans.design(trial)

        base = np.empty((len(self.library), len(x), len(self.targets)))
        for predicted, jobs in zip(base, self.library, strict=True):
            for job in jobs:
                predicted[:, job.traits] = job(x)
        features = np.hstack([*base, trial.auxiliary[scans.counted]])
        if self.link:
            effects, reliability = self.link(self.stack.for_trees(features, self.index.mean), design)
        else:
            effects, reliability = self.stack.effects(features, design, same_blocks=False)
        variance, families = self.index.variance[:, None] + 0 * effects.T, np.arange(design.families)
        candidates = Candidates(
            {"group": trial.families},
            families,
            np.zeros(len(families), bool),
            trial.scans > 0,
            Estimates(effects.T, variance * (1 - reliability.T), variance),
            {"trees_scanned": scans.per_family, "outside": self.outside(trial)},
            eligible=np.ones(len(families), bool),
            check=np.zeros(len(families), bool),
        )
        ranked = ranking(candidates, self.targets, self.index, level).reset_index(drop=True)
        if ranked["rank"].isna().all():
            table.note(
                "These families cannot be ranked: the model found no family differences that spectra predict."
            )
        return ranked

    def _blocks_in(self, table: Table) -> str | None:
        """Those of the training table's site and block columns that ``table`` has."""
        if not (places := self.columns[1]) or table.find(places):
            return places
        found = [name for name in places.split(":") if table.find(name)]
        if absent := [name for name in places.split(":") if name not in found]:
            blocks = f"its blocks are those of {some(found)}" if found else "its trees count as one block"
            table.note(f"{table.source} has no column {some(absent)}, so {blocks}.")
        return ":".join(found) or None

    def outside(self, trial: Trial) -> np.ndarray:
        """(families,) whether half of a family's spectra or more are unlike the training set."""
        unlike = self.input_check.outside(trial.spectra[trial.scanned])
        return 2 * np.bincount(
            trial.design.family[trial.scanned], unlike, len(trial.families)
        ) >= trial.scans.clip(1)

    def saved(self) -> SavedModel:
        parts = {
            "stack": asdict(self.stack),
            "index": asdict(self.index),
            "link": self.link and asdict(self.link),
        }
        arrays = _flat({"intake": self.input_check.arrays(), **parts})
        library: list[list[dict[str, Any]]] = [[] for _ in self.library]
        for position, jobs in enumerate(self.library):
            for place, job in enumerate(jobs):
                model, weights = (
                    (None, {"line": job.model})
                    if job.spec is None or isinstance(job.model, np.ndarray)
                    else describe_model(job.spec, job.model, self.input_check.simulated(16)[:, job.columns])
                )
                columns = [job.columns.start, job.columns.stop]
                library[position].append({"columns": columns, "traits": job.traits, "model": model})
                arrays |= _flat(weights, f"{position}/{place}/")
        names = {
            "targets": list(self.targets),
            "columns": list(self.columns),
            "auxiliary": list(self.auxiliary),
        }
        description = {
            "kind": "selection",
            **names,
            **describe_bands(self.input_check.bands),
            "library": library,
        }
        return SavedModel(description | describe_method(self.scan_method), arrays)


def load_selection(saved: SavedModel, kinds: Kinds) -> SelectionModel:
    described = saved.description

    def job(entry: Mapping[str, Any], prefix: str) -> FittedJob:
        arrays, model = saved.under(prefix), entry["model"]
        fitted = described_model(model, arrays, kinds) if model else arrays["line"]
        spec = ModelSpec.of(model["settings"]) if model else None
        return FittedJob(slice(*entry["columns"]), entry["traits"], spec, fitted)

    def calibration(prefix: str) -> Calibration:
        arrays: dict[str, Any] = {"block_effects": None, **saved.under(prefix)}
        return Calibration(**arrays)

    stack = Stack(
        calibration("stack/anchor/"),
        MultiTaskHead(**saved.under("stack/head/")),
        calibration("stack/after_head/") if saved.under("stack/after_head/") else None,
        *(saved.arrays[f"stack/{name}"] for name in ("blocks", "gate", "usual_shrinkage")),
    )
    link = None
    if arrays := saved.under("link/"):
        if (
            "weight" in arrays
        ):  # version 0.2 linked each trait to its own prediction, by a genetic correlation
            identity = np.eye(len(arrays["weight"]))
            arrays = {"rotation": identity, "slopes": identity, "explained": np.diag(arrays["weight"] ** 2)}
        link = GeneticLink(
            arrays["rotation"], calibration("link/calibration/"), arrays["slopes"], arrays["explained"]
        )
    return SelectionModel(
        described["targets"],
        tuple(described["columns"]),
        described["auxiliary"],
        InputCheck.restored(described_bands(described), saved.under("intake/")),
        [
            [job(entry, f"{i}/{j}/") for j, entry in enumerate(jobs)]
            for i, jobs in enumerate(described["library"])
        ],
        stack,
        Index(**saved.under("index/")),
        link,
        described_method(saved.description),
    )


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for name, node in tree.items():
        if isinstance(node, Mapping):
            arrays |= _flat(node, f"{prefix}{name}/")
        elif node is not None:
            arrays[prefix + name] = node
    return arrays
