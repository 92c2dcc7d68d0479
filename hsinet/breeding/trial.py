"""A progeny trial, tree by tree."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from hsinet.breeding.family_model import Cells, Design
from hsinet.breeding.terms import Factors, Terms
from hsinet.data.columns import Words
from hsinet.formats.bands import Bands

if TYPE_CHECKING:  # a saved model takes a trial without fitting it, and starts faster without SciPy
    from hsinet.breeding.joint import Covariances, JointFit
    from hsinet.breeding.mixed_model import MixedModel, SeparateFit, TrialFit


@dataclass(frozen=True)
class Trial:
    """A "tree" is whatever was sampled once, such as a tree or a plot. Its repeat scans are averaged."""

    design: Design
    families: np.ndarray  # (families,) names
    blocks: np.ndarray  # (blocks,) names; one empty name in a trial without blocks
    traits: list[str]
    values: np.ndarray  # (trees, traits), NaN where not assayed
    spectra: np.ndarray  # (trees, bands), NaN where not scanned
    bands: Bands
    auxiliary: np.ndarray  # (trees, columns) other measurements, NaN where missing
    auxiliary_names: tuple[str, ...]
    ids: np.ndarray  # (trees,) the individual; with a subject, a "tree" is one of its records
    rows: np.ndarray  # (records,) positions in the table: of the trees, and then of the ``unplaced``
    unplaced: np.ndarray  # (records − trees, traits) values of trees with relatives but no family
    terms: Terms
    factors: Factors  # of the records
    get_model: Callable[[], "MixedModel"]  # makes it on the first call
    checks: np.ndarray  # (families,) those that are fitted and compared with, and never kept
    candidate_records: np.ndarray  # (records,) those that may be kept
    words: Words

    @property
    def model(self) -> "MixedModel":
        return self.get_model()

    @property
    def records(self) -> np.ndarray:
        """The values (records, traits) that the model is fitted to."""
        return np.vstack([self.values, self.unplaced])

    @property
    def candidates(self) -> np.ndarray:
        """Which families (families,) may be kept: those with a record that may."""
        family = self.design.family
        return np.isin(np.arange(len(self.families)), family[self.candidate_records[: len(family)]])

    @property
    def yes_or_no(self) -> np.ndarray:
        """Which traits (traits,) have only the values 1 and 0, so that a mean is a share."""
        return np.asarray((np.isnan(self.records) | (self.records == 0) | (self.records == 1)).all(0))

    def fit(self, values: np.ndarray | None = None, like: "TrialFit | None" = None) -> "SeparateFit":
        """Fit the traits, or other ``values`` (trees, batch). With ``like``, its variance ratios are kept."""
        return self.model.fit(self.records if values is None else values, like)

    def fit_jointly(
        self,
        values: np.ndarray | None = None,
        per_group: np.ndarray | None = None,
        shrinkage: float | str = "auto",
        like: "JointFit | None" = None,
        given: "Mapping[str, np.ndarray] | Covariances | None" = None,
    ) -> "JointFit":
        """Fit the traits, or other ``values`` (trees, traits), together. ``joint.fit_jointly`` has the arguments."""
        from hsinet.breeding.joint import fit_jointly

        return fit_jointly(
            self.model, self.records if values is None else values, per_group, shrinkage, like, given
        )

    def refits(self, train: np.ndarray, values: np.ndarray | None = None) -> list["SeparateFit"]:
        """For each row of ``train`` (folds, families), the fit to those families alone."""
        values = self.records if values is None else values
        kept = np.column_stack([train, np.ones(len(train), bool)])[:, self.model.design.family[: len(values)]]
        fits = self.model.fit(np.hstack(list(np.where(kept[..., None], values, np.nan))))
        batch = values.shape[1]
        return [fits[fold * batch : (fold + 1) * batch] for fold in range(len(train))]

    def with_model(self, model: "MixedModel") -> "Trial":
        return replace(self, get_model=lambda: model)

    def of_traits(self, kept: np.ndarray) -> "Trial":
        """The trial without the traits where ``kept`` is false."""
        traits = [trait for trait, keep in zip(self.traits, kept, strict=True) if keep]
        return replace(self, traits=traits, values=self.values[:, kept], unplaced=self.unplaced[:, kept])

    @cached_property
    def cells(self) -> Cells:
        return self.design.cells(self.values)

    @property
    def assays(self) -> np.ndarray:
        """How many trees of each family have a value (families, traits)."""
        return self.cells.count.sum(2).T.astype(int)

    @cached_property
    def scanned(self) -> np.ndarray:
        """Which trees (trees,) have a whole spectrum."""
        return np.asarray(np.isfinite(self.spectra).all(1) & (len(self.bands) > 0))

    @property
    def scans(self) -> np.ndarray:
        """How many trees of each family (families,) have a whole spectrum."""
        return np.bincount(self.design.family[self.scanned], minlength=len(self.families))
