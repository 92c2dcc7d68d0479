"""The decision: whom to keep, and what gain to expect of them."""

from dataclasses import astuple, dataclass, replace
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
from hsinet.selection.genetic_signal import GeneticSignal
from hsinet.selection.index import Candidates, Index, ranking
from hsinet.selection.spectra_study import SpectraStudy


@dataclass(frozen=True)
class Policy:
    """The settings of the decision."""

    unit: str  # families or individuals
    keep: float  # a share below 1, and a count from 1 up
    max_per_family: int | None
    index_sd: str  # phenotypic, or blups for the slash pine paper's scaling
    level: float  # of the intervals

    def __post_init__(self) -> None:
        one_of("unit", self.unit, ("families", "individuals"))
        one_of("index_sd", self.index_sd, ("phenotypic", "blups"))
        number("level", self.level, least=0.5, below=1)
        if number("keep", self.keep, least=1e-6) > 1 and self.keep % 1:
            raise InputError(f"keep must be a share below 1, or a whole count, not {self.keep}.")
        if self.max_per_family is not None:
            whole("max_per_family", self.max_per_family)

    def check(self, candidates: Candidates, index: Index) -> None:
        """Refuse to keep more than there are."""
        family = candidates.family[candidates.known]
        if self.keep > len(family):
            raise InputError(
                f"keep={self.keep:g} is more than the {len(family):,} {self.unit} that can be ranked."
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
        if self.keep < 1 or (self.unit == "families" and not len(candidates.untested)):
            return index
        return replace(index, keep=np.array(min(self.keep / candidates.known.sum(), 1 - 1e-9)))


@dataclass(frozen=True)
class Decision:
    """The ranking of a trial's candidates, and what follows from keeping the best."""

    lab: TrialAnalysis
    candidates: Candidates
    index: Index
    policy: Policy
    family_index: Index  # what ranks the families, whatever the unit
    untested: np.ndarray  # as untested_of gives them, whether or not they are candidates of this unit

    @classmethod
    def of(
        cls,
        lab: TrialAnalysis,
        index: Index,
        policy: Policy,
        untested: np.ndarray,
        study: SpectraStudy | None,
    ) -> "Decision":
        """``index`` is the families'. An individual's genetic variance is a multiple of theirs, and so is its doubt."""
        candidates = candidates_of(lab, policy.unit, untested, study)
        family_index = policy.for_families(index, candidates)
        if policy.unit == "individuals":
            variance = candidates.effects.variance.mean(1)
            times = np.divide(
                variance, index.variance, np.full(len(variance), lab.factor), where=index.variance > 0
            )
            index = replace(index, hidden=index.hidden * times)
        return cls(lab, candidates, index, policy, family_index, untested)

    @cached_property
    def selected(self) -> np.ndarray:
        return self.chosen()

    def chosen(self, emphasis: np.ndarray | float = 1.0) -> np.ndarray:
        """(candidates,) those kept, with the traits' weights times ``emphasis``."""
        score = (self.index.coefficients * emphasis) @ self.candidates.effects.value
        count = self.index.count(int(self.candidates.known.sum()))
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

        Its interval allows for their own errors, and for that of the genetic variance, which scales all BLUPs alike.
        """
        trial, fit, effects, kept = self.lab.trial, self.lab.effects, self.candidates.effects, self.selected
        gain, margin = np.zeros((2, len(trial.traits)))
        if kept.any():
            known = self.candidates.known
            gain = effects.value[:, kept].mean(1) - effects.value[:, known].mean(1)
            overlap = max(self._overlap(kept) - self._overlap(known), 0)
            independent = (self.index.errors(effects)[0][:, kept] ** 2).mean(1) * overlap
            rough = np.nan_to_num(fit.errors[:, 0] / fit.variances[:, 0].clip(1e-300))
            # A tree's own record is weighed by the heritability itself, so its value moves more than a family's.
            settled = effects.reliability[:, kept].mean(1) if self.policy.unit == "families" else 0
            shared = gain * (1 - settled) * rough
            margin = NormalDist().inv_cdf((1 + self.policy.level) / 2) * np.sqrt(independent + shared**2)
        percent = 100 * gain / np.where(_has_a_zero_point(trial), self.index.mean, np.nan)
        bounds = {"gain_lower": gain - margin, "gain_upper": gain + margin}
        return pd.DataFrame(
            {"target": trial.traits, "gain": gain, "percent": percent, **bounds, "mean": self.index.mean}
        )

    def status_number(self) -> float:
        """How many unrelated individuals hold as much diversity as the individuals kept; NaN for families."""
        if self.policy.unit == "families" or not self.selected.any():
            return np.nan
        return 1 / mean_relationship(self.lab.trial.model, self.selected, self.lab.factor)

    def _overlap(self, chosen: np.ndarray) -> float:
        """The mean correlation of these candidates' errors, selves included: taken to be that of their effects."""
        model = self.lab.trial.model
        if self.policy.unit == "individuals":
            return mean_relationship(model, chosen, self.lab.factor)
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
    if kinship is None:
        return np.zeros(0, int)
    untested = np.ones(len(kinship.names) + 1, bool)  # the last stands for −1, which is nobody
    untested[trial.model.random[0].level] = False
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
    """The ``families`` or ``individuals``, with what the spectra add to the lab's values."""
    signal = study.signal if study else None
    untested = untested if _ranks_untested(lab.trial, unit) else untested[:0]
    if unit == "individuals":
        return _individuals(lab, signal, untested)
    families = _families(lab, signal, untested)
    return study.described(families) if study else families


def _families(lab: TrialAnalysis, signal: GeneticSignal | None, untested: np.ndarray) -> Candidates:
    """The families, then the ``untested``. Without relatives, one with only assayed trees keeps the lab's BLUP."""
    trial = lab.trial

    def effects_of(fit: TrialFit) -> Estimates:
        if not len(untested):
            return fit.merit
        parts = zip(astuple(fit.merit), astuple(fit.relatives(untested)), strict=True)
        return Estimates(*map(np.hstack, parts))

    names = trial.families
    if trial.model.kinship:
        names = np.r_[names, trial.model.kinship.names[untested]]
    assays = np.pad(trial.assays, [(0, len(untested)), (0, 0)])
    scans = np.pad(trial.scans, (0, len(untested)))
    effects = effects_of(lab.effects)
    if signal:
        joined = signal.added_to(effects, assays.T > 0, effects_of)
        more = _counts(trial.design.family, trial.scanned[:, None] & np.isnan(trial.values), len(names))
        changed = (more.T > 0) | trial.model.related
        value, pev = np.where(changed, (joined.value, joined.pev), (effects.value, effects.pev))
        effects = Estimates(value, pev, effects.variance)
    known = assays.any(1) | (scans > 0) | (effects.reliability > 1e-6).any(0)
    facts = {f"{trait}_assays": counts for trait, counts in zip(trial.traits, assays.T, strict=True)}
    facts |= {"trees_assayed": assays.min(1), "trees_scanned": scans}
    family = np.arange(len(known))
    return Candidates({"group": names}, family, assays.min(1) > 0, known, effects, facts, untested)


def _individuals(lab: TrialAnalysis, signal: GeneticSignal | None, untested: np.ndarray) -> Candidates:
    """The model's individuals. A tree with no lab value, spectrum or markers may well be dead, so it is not ranked."""
    trial, model = lab.trial, lab.trial.model
    count, effects = len(model.individuals), lab.effects.individuals(lab.factor)
    assays = _counts(model.individual_of, ~np.isnan(trial.records), count)
    scans = _counts(model.individual_of[: len(trial.scanned)], trial.scanned[:, None], count)[:, 0]
    if signal:
        effects = signal.added_to(effects, assays.T > 0, lambda fit: fit.individuals(lab.factor))
    known = assays.sum(1) + scans > 0
    if _ranks_untested(trial, "individuals"):
        listed = np.r_[model.individual_of, untested]
        known[listed] |= effects.reliability.max(0)[listed] > 1e-6
    names = {"id": model.individuals, "group": np.append(trial.families, "")[model.individual_group]}
    return Candidates(names, model.individual_group, assays.min(1) > 0, known, effects, {}, untested)


def _counts(owner: np.ndarray, present: np.ndarray, owners: int) -> np.ndarray:
    """How many of each owner's rows are ``present`` (rows, columns), as (owners, columns)."""
    return np.column_stack([np.bincount(owner[column], minlength=owners) for column in present.T])
