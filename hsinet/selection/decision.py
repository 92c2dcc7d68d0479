"""The decision: whom to keep, and what gain to expect of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.family_model import Estimates
from hsinet.breeding.mixed_model import TrialFit, mean_group_correlation, mean_relationship
from hsinet.breeding.relatives.pedigree import Pedigree
from hsinet.breeding.trial import Trial
from hsinet.errors import InputError, number, one_of, some, whole
from hsinet.formats.tables.matching import match
from hsinet.selection.index import Candidates, Index, ranking
from hsinet.selection.joint_model import (
    ERROR_OF_ASSUMED_SHARES,
    LEAST_SUPPORT,
    scaled_to_support,
    support_of_data,
)
from hsinet.selection.spectra_study import SpectraStudy


@dataclass(frozen=True)
class Policy:
    """The settings of the decision."""

    unit: str  # families, individuals, parents or crosses; auto, until the trial is known
    keep: float  # a share below 1, and a count from 1 up
    max_per_family: int | None
    index_sd: str  # phenotypic, or blups for the slash pine paper's scaling
    level: float  # of the intervals

    def __post_init__(self) -> None:
        one_of("unit", self.unit, ("auto", "families", "individuals", "parents", "crosses"))
        one_of("index_sd", self.index_sd, ("phenotypic", "blups"))
        number("level", self.level, least=0.5, below=1)
        if number("keep", self.keep, least=1e-6) > 1 and self.keep % 1:
            raise InputError(f"keep must be a share below 1, or a whole count, not {self.keep}.")
        if self.max_per_family is not None:
            whole("max_per_family", self.max_per_family)

    def resolve_unit(self, lab: TrialAnalysis) -> "Policy":
        """The policy with the unit that this trial has. A unit that it lacks is refused."""
        if lab.unit == "groups":
            if self.unit in ("parents", "crosses"):
                raise InputError(
                    f"unit={self.unit} needs the two parents of each cross. Name them with --parent."
                )
            return replace(self, unit="families") if self.unit == "auto" else self
        if self.unit == "individuals":
            raise InputError(
                "Plots of crosses hold no individuals to keep. Use unit=crosses or unit=parents."
            )
        return replace(self, unit={"auto": lab.unit, "families": "crosses"}.get(self.unit, self.unit))

    @property
    def keeps_groups(self) -> bool:
        """Whether the trial's own groups are kept, and not their members or their parents."""
        return self.unit in ("families", "crosses")

    def check(self, candidates: Candidates, index: Index) -> None:
        """Refuse to keep more than there are."""
        family = candidates.family[candidates.contenders]
        if not len(family):
            raise InputError("--check and --candidates leave nothing that can be kept. Check their values.")
        if self.keep > len(family):
            raise InputError(
                f"keep={self.keep:g} is more than the {len(family):,} {self.unit} that can be kept."
            )
        if self.max_per_family:
            most = np.bincount(family[family >= 0]).clip(max=self.max_per_family).sum() + (family < 0).sum()
            if (count := index.count(len(family))) > most:
                raise InputError(
                    f"keep={self.keep:g} asks for {count:,} individuals, and max_per_family={self.max_per_family} "
                    f"allows {most:,}. Lower the first, or raise the second."
                )

    def for_families(self, index: Index, candidates: Candidates) -> Index:
        """The index that validation and the saved model use. A count of others than the families becomes a share."""
        if self.keep < 1 or (self.keeps_groups and not len(candidates.untested)):
            return index
        return replace(index, keep=np.array(min(self.keep / candidates.contenders.sum(), 1 - 1e-9)))


@dataclass(frozen=True)
class Decision:
    """The ranking of a trial's candidates, and what follows from keeping the best."""

    lab: TrialAnalysis
    candidates: Candidates
    index: Index
    policy: Policy
    family_index: Index  # what ranks the families, whatever the unit
    untested: np.ndarray  # as untested_of gives them, whether or not they are candidates of this unit
    has_no_support: np.ndarray  # (traits,) whether only the prior gives the trait any genetic variance

    @classmethod
    def of(
        cls,
        lab: TrialAnalysis,
        index: Index,
        policy: Policy,
        untested: np.ndarray,
        study: SpectraStudy | None,
    ) -> "Decision":
        """``index`` is the families'. Other units' variance is a multiple of theirs, and so is its doubt."""
        candidates = candidates_of(lab, policy.unit, untested, study)
        family_index = policy.for_families(index, candidates)
        if not policy.keeps_groups:
            variance = candidates.effects.variance.mean(1)
            times = np.divide(
                variance, index.variance, np.full(len(variance), lab.factor), where=index.variance > 0
            )
            index = replace(index, hidden=index.hidden * times)
        has_no_support = support_of_data(lab, study.joint if study else None) == LEAST_SUPPORT
        return cls(lab, candidates, index, policy, family_index, untested, has_no_support)

    @cached_property
    def selected(self) -> np.ndarray:
        return self.chosen()

    def chosen(self, emphasis: np.ndarray | float = 1.0) -> np.ndarray:
        """(candidates,) those kept, with the traits' weights times ``emphasis``."""
        score = (self.index.coefficients * emphasis) @ self.candidates.effects.value
        count = self.index.count(int(self.candidates.contenders.sum()))
        return self.candidates.chosen(score, count, self.policy.max_per_family)

    def ranking(self) -> pd.DataFrame:
        """``ranking.csv``. Of individuals, it lists the trial's own and the untested, and not their ancestors."""
        trial = self.lab.trial
        policy = self.policy
        table = ranking(self.candidates, trial.traits, self.index, policy.level, policy.max_per_family)
        if policy.unit == "individuals":
            table = table[table.index.isin(np.r_[trial.model.individual_of, self.candidates.untested])]
        return table.reset_index(drop=True)

    def gain(self) -> pd.DataFrame:
        """``gain.csv``: how far the true mean of those kept is expected to lie above that of all candidates.

        With checks, the same over their mean.
        """
        trial = self.lab.trial
        gain, margin = self._difference_from(self.candidates.contenders)
        gain = np.where(self.has_no_support, 0, gain)
        mean = self.index.mean
        percent = 100 * gain / np.where(_has_a_zero_point(trial), mean, np.nan)
        columns = {"target": trial.traits, "gain": gain, "percent": percent}
        columns |= {"gain_lower": gain - margin, "gain_upper": gain + margin, "mean": mean}
        checks = self.candidates.check & self.candidates.known
        if checks.any():
            gain, margin = self._difference_from(checks)
            mean = mean + self.candidates.effects.value[:, checks].mean(1)
            columns["over_checks"] = gain
            columns["over_checks_percent"] = 100 * gain / np.where(_has_a_zero_point(trial), mean, np.nan)
            columns |= {
                "over_checks_lower": gain - margin,
                "over_checks_upper": gain + margin,
                "checks_mean": mean,
            }
        return pd.DataFrame(columns)

    def _difference_from(self, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean of those kept less that of the ``others`` (traits,), and half the width of its interval.

        That allows for their own errors, and for the error of the genetic variance, which scales all BLUPs alike.
        """
        fit, effects, kept = self.lab.effects, self.candidates.effects, self.selected
        if not kept.any():
            return np.zeros(len(effects.value)), np.zeros(len(effects.value))
        difference = effects.value[:, kept].mean(1) - effects.value[:, others].mean(1)
        squares = self.index.errors(effects)[0] ** 2
        if (others & kept).any():  # they are part of the others
            variance = squares[:, kept].mean(1) * max(self._overlap(kept) - self._overlap(others), 0)
        else:
            variance = sum(squares[:, side].mean(1) * self._overlap(side) for side in (kept, others))
        rough = np.nan_to_num(fit.errors[:, 0] / fit.variances[:, 0].clip(1e-300)).clip(max=1)
        # A tree's own record is weighed by the heritability itself, so its value moves more than a family's.
        if self.policy.unit != "individuals":
            rough *= 1 - effects.reliability[:, kept].mean(1)
        if self.lab.trial.model.assumed_share:
            rough = ERROR_OF_ASSUMED_SHARES
        reach = NormalDist().inv_cdf((1 + self.policy.level) / 2)
        return difference, reach * np.sqrt(variance + (difference * rough) ** 2)

    def status_number(self) -> float:
        """How many unrelated individuals hold as much diversity as the individuals kept; NaN for other units."""
        if self.policy.unit != "individuals" or not self.selected.any():
            return np.nan
        return 1 / mean_relationship(self.lab.trial.model, self.selected, self.lab.factor)

    def _overlap(self, chosen: np.ndarray) -> float:
        """The mean correlation of these candidates' errors, selves included: taken to be that of their effects."""
        model = self.lab.trial.model
        if self.policy.unit == "individuals":
            return mean_relationship(model, chosen, self.lab.factor)
        if self.policy.unit == "parents":
            return 1 / np.count_nonzero(chosen)
        return mean_group_correlation(model, chosen, self.candidates.untested)


def _has_a_zero_point(trial: Trial) -> np.ndarray:
    """(traits,) whether a percentage means anything: it does not for values that are centred."""
    return np.asarray((np.nanmin(trial.records, 0) >= 0) & (np.nanmax(trial.records, 0) > 0))


# The candidates


def untested_of(trial: Trial, in_table: np.ndarray) -> np.ndarray:
    """The kinship's individuals that have no row and are no ancestors.

    ``in_table`` holds the names in the rows that ``--where`` may have left out. The user does not want those.
    """
    kinship = trial.model.kinship
    if kinship is None or trial.model.group_is == "cross":
        return np.zeros(0, int)
    untested = np.ones(len(kinship.names) + 1, bool)  # the last stands for −1, which is nobody
    untested[trial.model.random[0].incidence.indices] = False
    if isinstance(kinship, Pedigree):
        untested[kinship.parents] = False
    elif trial.model.group_is == "members":  # mothers that were genotyped with their offspring
        untested[:-1] &= ~pd.Index(kinship.names).isin(trial.families)
    else:  # trees that were genotyped with their mothers; a number may be any mother's
        untested[:-1] &= ~pd.Index(kinship.names).isin([name for name in trial.ids if not name.isdecimal()])
    if len(in_table):
        untested[match(in_table, kinship.names).rows] = False
    return np.flatnonzero(untested[:-1])


def note_on_untested(trial: Trial, unit: str, untested: np.ndarray) -> str:
    """What becomes of the individuals that only the file of relatives has."""
    assert trial.model.kinship is not None
    names = some(trial.model.kinship.names[untested], 3)
    who = f"{len(untested):,} individuals in --{trial.terms.relatives_from} have no row ({names})"
    if _ranks_untested(trial, unit):
        return f"{who}. They are ranked from their relatives. To keep one out, delete it from that file."
    if _ranks_untested(trial, "individuals"):
        return f"{who}, and so no family. unit=individuals ranks them."
    return f"{who}. They are not ranked, and individuals.csv has their values."


def _ranks_untested(trial: Trial, unit: str) -> bool:
    """Whether the file's individuals are of the kind that is ranked. A tree that only a pedigree has may be dead."""
    model = trial.model
    if model.group_is == "genotype":
        return True
    is_genotyped = trial.terms.relatives_from != "pedigree"
    return is_genotyped and unit == ("families" if model.group_is == "family" else "individuals")


def candidates_of(
    lab: TrialAnalysis, unit: str, untested: np.ndarray, study: SpectraStudy | None = None
) -> Candidates:
    """What is ranked for this ``unit``, with its effects in the model that has the spectra too, if there are any."""
    untested = untested if _ranks_untested(lab.trial, unit) else untested[:0]
    support = support_of_data(lab, study.joint if study else None)

    def estimates(effects_of: Callable[[TrialFit], Estimates]) -> Estimates:
        if study is None:
            return scaled_to_support(effects_of(lab.effects), support)
        found = scaled_to_support(study.joint.estimates(effects_of), support)
        # The index starts from the lab's mean, and the model from that of the unassayed families too.
        return replace(found, value=found.value + (study.joint.mean - lab.effects.mean)[:, None])

    if unit == "individuals":
        return _individuals(lab.trial, estimates(lambda fit: fit.individuals(lab.factor)), untested)
    if unit == "parents":
        return _parents(lab.trial, estimates(lambda fit: fit.parents))

    def of_families(fit: TrialFit) -> Estimates:
        return Estimates.joined([fit.merit, fit.relatives(untested)]) if len(untested) else fit.merit

    effects = estimates(of_families)
    if study and lab.settings.traits == "separate" and not lab.trial.model.related:
        effects = _own_blups_if_assayed(lab, effects)
    families = _families(lab.trial, effects, untested)
    return study.described(families) if study else families


def _own_blups_if_assayed(lab: TrialAnalysis, effects: Estimates) -> Estimates:
    """As in the slash pine paper, a family keeps its lab BLUP unless some of its trees have only a spectrum."""
    trial, own = lab.trial, lab.effects.merit
    unassayed = _counts(
        trial.design.family, trial.scanned[:, None] & np.isnan(trial.values), len(trial.families)
    )
    value = np.where(unassayed.T > 0, effects.value, own.value)
    return Estimates(value, np.where(unassayed.T > 0, effects.pev, own.pev), effects.variance)


def _families(trial: Trial, effects: Estimates, untested: np.ndarray) -> Candidates:
    """The families, then the ``untested``, which may be kept unless ``--candidates`` names others."""
    names = trial.families
    if len(untested):
        assert trial.model.kinship is not None
        names = np.r_[names, trial.model.kinship.names[untested]]
    added = (0, len(untested))
    assays = np.pad(trial.assays, [added, (0, 0)])
    scans = np.pad(trial.scans, added)
    known = assays.any(1) | (scans > 0) | (effects.reliability > 1e-6).any(0)
    facts = {f"{trait}_assays": counts for trait, counts in zip(trial.traits, assays.T, strict=True)}
    facts |= {"trees_assayed": assays.min(1), "trees_scanned": scans}
    eligible = np.pad(trial.candidates, added, constant_values=not trial.terms.candidates)
    check = np.pad(trial.checks, added)
    family = np.arange(len(known))
    return Candidates(
        {"group": names}, family, assays.min(1) > 0, known, effects, facts, eligible, check, untested
    )


def _parents(trial: Trial, effects: Estimates) -> Candidates:
    """The parents of the crosses. One may be kept if any of its crosses may."""
    crosses = (trial.model.group_weights != 0).T.astype(int)  # (parents, crosses)
    assays = crosses @ trial.assays
    known = assays.any(1) | (crosses @ trial.scans > 0) | (effects.reliability > 1e-6).any(0)
    facts = {f"{trait}_assays": counts for trait, counts in zip(trial.traits, assays.T, strict=True)}
    facts["crosses"] = crosses.sum(1)
    eligible = crosses @ trial.candidates > 0
    check = ~eligible & (crosses @ trial.checks > 0)
    eligible |= (crosses.sum(1) == 0) & (not trial.terms.candidates)  # one that only its relatives speak for
    assert trial.model.parents is not None
    names = {"group": trial.model.parents}
    return Candidates(names, np.arange(len(known)), assays.min(1) > 0, known, effects, facts, eligible, check)


def _individuals(trial: Trial, effects: Estimates, untested: np.ndarray) -> Candidates:
    """The model's individuals. A tree with no lab value, spectrum or markers may well be dead, so it is not ranked."""
    model = trial.model
    count = len(model.individuals)
    assays = _counts(model.individual_of, ~np.isnan(trial.records), count)
    scans = _counts(model.individual_of[: len(trial.scanned)], trial.scanned[:, None], count)[:, 0]
    known = assays.sum(1) + scans > 0
    if _ranks_untested(trial, "individuals"):
        listed = np.r_[model.individual_of, untested]
        known[listed] |= effects.reliability.max(0)[listed] > 1e-6
    eligible = np.full(count, not trial.terms.candidates)
    eligible[model.individual_of] = False
    eligible[model.individual_of[trial.candidate_records]] = True
    check = np.append(trial.checks, False)[model.individual_group]
    names = {"id": model.individuals, "group": np.append(trial.families, "")[model.individual_group]}
    return Candidates(
        names, model.individual_group, assays.min(1) > 0, known, effects, {}, eligible, check, untested
    )


def _counts(owner: np.ndarray, present: np.ndarray, owners: int) -> np.ndarray:
    """How many of each owner's rows are ``present`` (rows, columns), as (owners, columns)."""
    return np.column_stack([np.bincount(owner[column], minlength=owners) for column in present.T])
