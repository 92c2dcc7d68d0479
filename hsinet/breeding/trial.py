"""The data of a breeding trial, tree by tree: its design, lab values and spectra, and access to its mixed model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from hsinet.breeding.family_model import Cells, Design
from hsinet.breeding.terms import Factors, Terms
from hsinet.data.columns import TrialNouns
from hsinet.formats.bands import Bands

if TYPE_CHECKING:  # a saved model takes a trial without fitting it, and starts faster without SciPy
    from hsinet.breeding.joint import Covariances, JointFit
    from hsinet.breeding.mixed_model import MixedModel, SeparateFit, TrialFit


@dataclass(frozen=True)
class Trial:
    """A breeding trial's trees, with their design, lab values, spectra and mixed model.

    A *tree* is whatever was sampled once, such as a tree or a plot. Its repeat scans are averaged. The *records* are
    the trees, followed by any that have relatives but no family.
    """

    design: Design
    families: np.ndarray  # (families,) names
    blocks: np.ndarray  # (blocks,) names; one empty name in a trial without blocks
    traits: list[str]
    values: np.ndarray  # (trees, traits), NaN where not assayed
    spectra: np.ndarray  # (trees, bands), NaN where not scanned
    bands: Bands
    auxiliary: np.ndarray  # (trees, columns) other measurements, NaN where missing
    auxiliary_names: tuple[str, ...]
    # (trees,) the individuals' names; with --subject, each measurement of an individual is a "tree"
    ids: np.ndarray
    rows: np.ndarray  # (records,) each record's first row in the table
    values_without_family: np.ndarray  # (records − trees, traits) of the trees with relatives but no family
    terms: Terms
    factors: Factors  # the design columns of the records
    get_model: Callable[[], "MixedModel"]  # builds the model on the first call
    # (families,) true for check varieties, which are fitted and compared with, but never selected
    checks: np.ndarray
    candidate_records: np.ndarray  # (records,) true for those that may be selected
    words: TrialNouns  # what the user calls the groups and the records

    @property
    def model(self) -> "MixedModel":
        """The trial's mixed model, which is built when it is first needed."""
        return self.get_model()

    @property
    def records(self) -> np.ndarray:
        """The lab values (records, traits) that the model is fitted to: the trees', then those without a family."""
        return np.vstack([self.values, self.values_without_family])

    @property
    def candidates(self) -> np.ndarray:
        """(families,) which families may be selected: those with at least one tree or plot that is a candidate."""
        family = self.design.family
        return np.isin(np.arange(len(self.families)), family[self.candidate_records[: len(family)]])

    @property
    def is_binary(self) -> np.ndarray:
        """(traits,) which traits are binary: they have only the values 0 and 1, so that a mean is a proportion."""
        return np.asarray((np.isnan(self.records) | (self.records == 0) | (self.records == 1)).all(0))

    def fit(self, values: np.ndarray | None = None, like: "TrialFit | None" = None) -> "SeparateFit":
        """Fit each trait separately by REML, or each column of other ``values`` (trees, batch).

        With ``like``, that fit's variance ratios are kept and not estimated.
        """
        return self.model.fit(self.records if values is None else values, like)

    def fit_jointly(
        self,
        values: np.ndarray | None = None,
        per_group: np.ndarray | None = None,
        shrinkage: float | str = "auto",
        given: "Mapping[str, np.ndarray] | Covariances | None" = None,
    ) -> "JointFit":
        """Fit the traits together by REML, or the columns of other ``values`` (trees, traits).

        The other arguments are those of :func:`hsinet.breeding.joint.fit_jointly`.
        """
        from hsinet.breeding.joint import fit_jointly

        return fit_jointly(
            self.model, self.records if values is None else values, per_group, shrinkage, given
        )

    def fit_folds(self, train: np.ndarray, values: np.ndarray | None = None) -> list["SeparateFit"]:
        """Fit the traits once for each cross-validation fold, using only that fold's training families.

        Args:
            train: (folds, families) true for a fold's training families. Records without a family are in every fold.
            values: (records, batch) to fit in place of the traits.
        """
        values = self.records if values is None else values
        family = self.model.design.family[: len(values)]
        # The family code −1 (no family) picks the added last column, which is always true.
        is_training = np.column_stack([train, np.ones(len(train), bool)])[:, family]
        by_fold = np.where(is_training[..., None], values, np.nan)
        fits = self.model.fit(np.hstack(list(by_fold)))
        batch = values.shape[1]
        return [fits[fold * batch : (fold + 1) * batch] for fold in range(len(train))]

    def with_model(self, model: "MixedModel") -> "Trial":
        """A copy of the trial that has another mixed model."""
        return replace(self, get_model=lambda: model)

    def select_traits(self, kept: np.ndarray) -> "Trial":
        """A copy of the trial with only the traits where the mask ``kept`` (traits,) is true."""
        traits = [trait for trait, keep in zip(self.traits, kept, strict=True) if keep]
        return replace(
            self,
            traits=traits,
            values=self.values[:, kept],
            values_without_family=self.values_without_family[:, kept],
        )

    @cached_property
    def cells(self) -> Cells:
        """Each trait's count, mean and sum of squares in the family×block cells."""
        return self.design.cells(self.values)

    @property
    def assays(self) -> np.ndarray:
        """(families, traits) how many trees of each family have a lab value."""
        return self.cells.count.sum(2).T.astype(int)

    @cached_property
    def scanned(self) -> np.ndarray:
        """(trees,) which trees have a spectrum without missing bands."""
        return np.asarray(np.isfinite(self.spectra).all(1) & (len(self.bands) > 0))

    @property
    def scans(self) -> np.ndarray:
        """(families,) how many trees of each family have a spectrum without missing bands."""
        return np.bincount(self.design.family[self.scanned], minlength=len(self.families))
