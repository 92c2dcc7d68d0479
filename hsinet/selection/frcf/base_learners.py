"""FRCF-MTR's base learners, and which bands each of them reads for which traits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hsinet.formats.bands import Bands
from hsinet.formats.tissues import tissue_of
from hsinet.models.base import Model, as_tensor
from hsinet.models.spec import ModelSpec
from hsinet.selection.frcf.family_spectra import FamilySpectra
from hsinet.training.settings import FitSettings

ANCHOR = "tt_pls"

TraitBands = tuple[slice, list[int]]  # columns of the spectra, and the traits that they predict


@dataclass(frozen=True, eq=False)
class BaseLearner:
    """A model whose predictions feed FRCF-MTR's head, or are compared with it."""

    name: str  # the model's
    model: FitSettings | FamilySpectra
    jobs: Sequence[Sequence[TraitBands]]  # a job's parts are stacked as rows, and share one fit


@dataclass(frozen=True)
class Library:
    """The base learners of a run, by their role. The anchor is first in both, and others may have both too."""

    stacked: Sequence[BaseLearner]  # those that feed the head
    comparators: Mapping[str, BaseLearner]


@dataclass(frozen=True)
class FittedJob:
    """One part of a base learner, fitted to all assayed families."""

    columns: slice
    traits: list[int]
    spec: ModelSpec | None
    model: Model | np.ndarray  # the family-spectrum learner is a bare line, and has no spec

    def __call__(self, spectra: np.ndarray) -> np.ndarray:
        x = spectra[:, self.columns]
        if isinstance(self.model, np.ndarray):
            return self.model[0] + x @ self.model[1:]
        return self.model.predict(as_tensor(x))[0].numpy()


def tissue_jobs(
    traits: Sequence[str], bands: Bands, mapped: Mapping[str, Sequence[str]]
) -> dict[str, list[list[TraitBands]]]:
    """The jobs of a base learner that sees each trait's ``own`` tissue, ``all`` tissues, or the tissues ``pooled``.

    Pooling gives one calibration to traits that differ only in their tissue, if the tissues have the same bands.
    ``pooled_only`` is the same, but has no jobs where nothing can be pooled.
    """
    tissues, everything = [tissue_of(trait, bands, mapped) or "" for trait in traits], slice(0, len(bands))
    columns = {tissue: bands.tissues[tissue] if tissue else everything for tissue in tissues}

    def by_tissue(places: Sequence[int]) -> list[list[TraitBands]]:
        parts = [(columns[tissue], [i for i in places if tissues[i] == tissue]) for tissue in columns]
        return [[part] for part in parts if part[1]]

    compounds: dict[str, dict[str, int]] = {tissue: {} for tissue in tissues if tissue}
    for place, (trait, tissue) in enumerate(zip(traits, tissues, strict=True)):
        if tissue:
            compounds[tissue][trait.casefold().removeprefix(tissue.casefold())] = place
    axes = {bands.wavelengths[columns[tissue]].tobytes() for tissue in compounds}
    separate = pooled = by_tissue(range(len(traits)))
    shared = sorted(set.intersection(*map(set, compounds.values()))) if len(compounds) > 1 else []
    if shared and len(axes) == 1:
        job = [(columns[tissue], [places[name] for name in shared]) for tissue, places in compounds.items()]
        pooled = [job, *by_tissue([i for i in range(len(traits)) if not any(i in part[1] for part in job)])]
    return {
        "own": separate,
        "all": [[(everything, list(range(len(traits))))]],
        "pooled": pooled,
        "pooled_only": [] if pooled is separate else pooled,
    }
