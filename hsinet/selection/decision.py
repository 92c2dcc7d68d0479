"""The selection decision: which candidates to keep, and what genetic gain to expect from them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.mixed_model import mean_group_correlation, mean_relationship
from hsinet.errors import InputError, check_choice, check_integer, check_number
from hsinet.selection.assumptions import RELATIVE_ERROR_OF_ASSUMED_SHARES
from hsinet.selection.candidates import list_candidates
from hsinet.selection.index import Candidates, Index, normal_multiplier, ranking_table
from hsinet.selection.spectra_study import SpectraStudy
from hsinet.selection.support import MIN_SUPPORT, genetic_support


@dataclass(frozen=True)
class DecisionSettings:
    """The settings of ``select`` that say what to rank, and how many to keep."""

    unit: str  # families, individuals, parents or crosses; or auto, until ``resolve_unit`` replaces it
    keep: float  # below 1, the share to keep; from 1 up, the number
    max_per_family: int | None  # the most individuals to keep from one family
    index_sd: str  # the standard deviation that a weight refers to: phenotypic, or that of the blups
    level: float  # of the intervals, such as 0.95

    def __post_init__(self) -> None:
        check_choice("unit", self.unit, ("auto", "families", "individuals", "parents", "crosses"))
        check_choice("index_sd", self.index_sd, ("phenotypic", "blups"))
        check_number("level", self.level, least=0.5, below=1)
        if check_number("keep", self.keep, least=1e-6) > 1 and self.keep % 1:
            raise InputError(
                f"keep must be a share below 1, such as 0.2, or a whole number of candidates, not {self.keep}."
            )
        if self.max_per_family is not None:
            check_integer("max_per_family", self.max_per_family)

    def resolve_unit(self, lab: TrialAnalysis) -> "DecisionSettings":
        """Return these settings with ``unit`` (what is ranked) adapted to the trial.

        ``auto`` becomes families or, in a trial of crosses, what the ``lab`` analysis reports: parents or crosses. A
        unit that the trial cannot rank raises an ``InputError``.
        """
        is_trial_of_crosses = lab.unit != "groups"
        if not is_trial_of_crosses:
            if self.unit in ("parents", "crosses"):
                raise InputError(
                    f"unit={self.unit} needs the two parents of each cross. Name their columns, as in "
                    "--parent mother --parent father."
                )
            return replace(self, unit="families") if self.unit == "auto" else self
        if self.unit == "individuals":
            raise InputError(
                "unit=individuals needs a row for each individual, but these rows are plots of crosses. "
                "Use unit=crosses or unit=parents."
            )
        if self.unit == "auto":
            return replace(self, unit=lab.unit)
        return replace(self, unit="crosses") if self.unit == "families" else self

    @property
    def keeps_groups(self) -> bool:
        """Whether whole families or crosses are kept, and not individuals or parents."""
        return self.unit in ("families", "crosses")

    def check_keep(self, candidates: Candidates, index: Index) -> None:
        """Raise an ``InputError`` if ``keep`` asks for more candidates than can be kept."""
        family = candidates.family[candidates.is_selectable]
        if not len(family):
            raise InputError(
                "--check and --candidates exclude every candidate, so none can be kept. Correct the values of these "
                "two flags."
            )
        if self.keep > len(family):
            raise InputError(
                f"keep={self.keep:g} is more than the {len(family):,} {self.unit} that can be kept. Lower keep."
            )
        if self.max_per_family:
            from_known_families = np.bincount(family[family >= 0]).clip(max=self.max_per_family).sum()
            allowed = from_known_families + (family < 0).sum()
            wanted = index.number_to_keep(len(family))
            if wanted > allowed:
                raise InputError(
                    f"keep={self.keep:g} asks for {wanted:,} individuals, but max_per_family={self.max_per_family} "
                    f"allows {allowed:,}. Lower keep, or raise max_per_family."
                )

    def index_for_families(self, index: Index, candidates: Candidates) -> Index:
        """Return the selection index with its ``keep`` (how many to select) converted so that it applies to families.

        The validation and the saved model always rank the trial's families. If the user asked for a number of other
        candidates, such as 50 of 500 trees, that number becomes a share, here 0.1. A ``keep`` below 1 is a share
        already.
        """
        if self.keep < 1 or (self.keeps_groups and not len(candidates.untested)):
            return index
        share = min(self.keep / candidates.is_selectable.sum(), 1 - 1e-9)  # exactly 1 would mean one family
        return replace(index, keep=np.array(share))


@dataclass(frozen=True)
class Decision:
    """The ranking of a trial's candidates, the choice of the best, and the gain to expect from them."""

    lab: TrialAnalysis
    candidates: Candidates
    index: Index
    settings: DecisionSettings
    family_index: Index  # ranks the families, also when the candidates are individuals or parents
    # All relatives without a row (``find_untested``), whether or not they are candidates.
    untested: np.ndarray
    has_no_support: np.ndarray  # (traits,) whether all the trait's genetic variance comes from the prior

    @classmethod
    def from_analysis(
        cls,
        lab: TrialAnalysis,
        index: Index,
        settings: DecisionSettings,
        untested: np.ndarray,
        study: SpectraStudy | None,
    ) -> "Decision":
        """Make the decision from the analysis of the lab values, and from the ``study`` of the spectra if there is one.

        ``index`` is the families' selection index. The genetic variance of individuals or parents is a multiple of the
        families'. So ``index.hidden``, the error that comes from estimating that variance, is multiplied likewise.
        """
        candidates = list_candidates(lab, settings.unit, untested, study)
        family_index = settings.index_for_families(index, candidates)
        if not settings.keeps_groups:
            variance = candidates.effects.variance.mean(1)
            # The theoretical multiple, such as 4 for half-sibs, is used where the families have no variance.
            multiple = np.full(len(variance), lab.factor)
            np.divide(variance, index.variance, out=multiple, where=index.variance > 0)
            index = replace(index, hidden=index.hidden * multiple)
        # These traits have genetic variance only from the prior, and none from the data.
        has_no_support = genetic_support(lab, study.joint if study else None) == MIN_SUPPORT
        return cls(lab, candidates, index, settings, family_index, untested, has_no_support)

    @cached_property
    def selected(self) -> np.ndarray:
        """A mask (candidates,) of those to keep."""
        return self.select_with_weights(1.0)

    def select_with_weights(self, weight_factors: np.ndarray | float) -> np.ndarray:
        """A mask (candidates,) of those that would be kept if the traits' weights were multiplied by these factors."""
        score = (self.index.coefficients * weight_factors) @ self.candidates.effects.value
        count = self.index.number_to_keep(int(self.candidates.is_selectable.sum()))
        return self.candidates.choose_best(score, count, self.settings.max_per_family)

    def ranking(self) -> pd.DataFrame:
        """The table ``ranking.csv``. A ranking of individuals leaves out the ancestors that have no row."""
        trial = self.lab.trial
        settings = self.settings
        table = ranking_table(
            self.candidates, trial.traits, self.index, settings.level, settings.max_per_family
        )
        if settings.unit == "individuals":
            table = table[table.index.isin(np.r_[trial.model.individual_of, self.candidates.untested])]
        return table.reset_index(drop=True)

    def gain(self) -> pd.DataFrame:
        """The table ``gain.csv``: for each trait, the mean BLUP of those kept minus that of all selectable ones.

        If the trial has checks, further columns give the same difference from the mean of the checks.
        """
        trial = self.lab.trial
        # A percentage has no meaning for a trait with negative values, such as one that was centred.
        has_percent = (np.nanmin(trial.records, 0) >= 0) & (np.nanmax(trial.records, 0) > 0)
        gain, margin = self._gain_over(self.candidates.is_selectable)
        # No gain is promised for a trait whose genetic variance comes only from the prior.
        gain = np.where(self.has_no_support, 0, gain)
        columns = {
            "target": trial.traits,
            "gain": gain,
            "percent": 100 * gain / np.where(has_percent, self.index.mean, np.nan),
            "gain_lower": gain - margin,
            "gain_upper": gain + margin,
            "mean": self.index.mean,
        }
        checks = self.candidates.is_check & self.candidates.has_data
        if checks.any():
            gain, margin = self._gain_over(checks)
            checks_mean = self.index.mean + self.candidates.effects.value[:, checks].mean(1)
            columns |= {
                "over_checks": gain,
                "over_checks_percent": 100 * gain / np.where(has_percent, checks_mean, np.nan),
                "over_checks_lower": gain - margin,
                "over_checks_upper": gain + margin,
                "checks_mean": checks_mean,
            }
        return pd.DataFrame(columns)

    def status_number(self) -> float:
        """The number of unrelated individuals that would have as much genetic diversity as the individuals kept.

        It is NaN if families, crosses or parents are kept.
        """
        if self.settings.unit != "individuals" or not self.selected.any():
            return np.nan
        return 1 / mean_relationship(self.lab.trial.model, self.selected, self.lab.factor)

    def _gain_over(self, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The kept candidates' mean BLUP minus that of the ``reference`` ones, and the half-width of its interval.

        ``reference`` is a mask (candidates,), and both results are (traits,). The interval allows for the BLUPs'
        prediction errors, and for the error of the genetic variance, which scales all BLUPs together.
        """
        effects = self.candidates.effects
        kept = self.selected
        if not kept.any():
            return np.zeros(len(effects.value)), np.zeros(len(effects.value))
        gain = effects.value[:, kept].mean(1) - effects.value[:, reference].mean(1)

        error_variances = self.index.standard_errors(effects).of_traits ** 2
        kept_variance = error_variances[:, kept].mean(1)
        kept_correlation = self._mean_error_correlation(kept)
        reference_correlation = self._mean_error_correlation(reference)
        if (reference & kept).any():  # those kept are among the reference, so the shared error cancels
            variance = kept_variance * max(kept_correlation - reference_correlation, 0)
        else:
            reference_variance = error_variances[:, reference].mean(1)
            variance = kept_variance * kept_correlation + reference_variance * reference_correlation
        variance = variance + (gain * self._relative_error_of_blups()) ** 2
        return gain, normal_multiplier(self.settings.level) * np.sqrt(variance)

    def _relative_error_of_blups(self) -> np.ndarray | float:
        """The relative standard error (traits,) that the kept BLUPs share, since the genetic variance is uncertain."""
        if self.lab.trial.model.assumed_share:  # the genetic variance was assumed, and not estimated
            return RELATIVE_ERROR_OF_ASSUMED_SHARES
        fit = self.lab.effects
        # The standard error of the genetic variance (term 0), over that variance.
        relative_error = np.nan_to_num(fit.errors[:, 0] / fit.variances[:, 0].clip(1e-300)).clip(max=1)
        # A tree's own record is weighted by the heritability, so its BLUP has the full error. A family's BLUP depends
        # less on the variance the more reliable it is.
        if self.settings.unit != "individuals":
            relative_error *= 1 - self.candidates.effects.reliability[:, self.selected].mean(1)
        return np.asarray(relative_error)

    def _mean_error_correlation(self, mask: np.ndarray) -> float:
        """The mean correlation between the prediction errors of the masked candidates, each with itself included.

        Errors are taken to correlate as the candidates' genetic effects do. Parents are taken to be unrelated.
        """
        model = self.lab.trial.model
        if self.settings.unit == "individuals":
            return mean_relationship(model, mask, self.lab.factor)
        if self.settings.unit == "parents":
            return 1 / np.count_nonzero(mask)
        return mean_group_correlation(model, mask, self.candidates.untested)
