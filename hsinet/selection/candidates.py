"""List what a trial can rank (its families, parents or individuals), with the BLUPs of each."""

from dataclasses import replace

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.family_model import Estimates
from hsinet.breeding.mixed_model import TrialFit
from hsinet.breeding.relatives.pedigree import Pedigree
from hsinet.breeding.trial import Trial
from hsinet.errors import first_few
from hsinet.formats.tables.matching import match_ids
from hsinet.selection.index import Candidates
from hsinet.selection.joint_model import EffectsGetter
from hsinet.selection.spectra_study import SpectraStudy
from hsinet.selection.support import genetic_support, scale_by_support

_MIN_RELIABILITY = 1e-6  # a lower one is rounding error: relatives then give no information on a candidate


def list_candidates(
    lab: TrialAnalysis, unit: str, untested: np.ndarray, study: SpectraStudy | None = None
) -> Candidates:
    """List the families, parents or individuals that a trial can rank, with the BLUPs that they are ranked by.

    Args:
        lab: The analysis of the lab values.
        unit: ``families``, ``crosses``, ``parents`` or ``individuals``.
        untested: The relatives without a row, from :func:`find_untested`. They are listed if they are of this unit.
        study: The analysis of the spectra. If it is given, the BLUPs come from the model that includes the spectra.
    """
    trial = lab.trial
    if not _untested_are_ranked(trial, unit):
        untested = untested[:0]

    if unit == "individuals":
        effects = _ranking_effects(lab, study, lambda fit: fit.individuals(lab.factor))
        return _individual_candidates(trial, effects, untested)
    if unit == "parents":
        return _parent_candidates(trial, _ranking_effects(lab, study, lambda fit: fit.parents))

    def get_family_effects(fit: TrialFit) -> Estimates:
        """A fit's genetic values of the families, followed by those of the untested relatives."""
        return Estimates.concatenate([fit.merit, fit.relatives(untested)]) if len(untested) else fit.merit

    effects = _ranking_effects(lab, study, get_family_effects)
    if study and lab.settings.traits == "separate" and not trial.model.related:
        effects = _keep_lab_blups_where_assayed(lab, effects)
    families = _family_candidates(trial, effects, untested)
    return study.add_spectra_columns(families) if study else families


def _ranking_effects(lab: TrialAnalysis, study: SpectraStudy | None, get_effects: EffectsGetter) -> Estimates:
    """The BLUPs (traits, candidates) that are ranked, from the model with spectra if there is a ``study`` of them.

    Each trait's BLUPs are multiplied by its *support*: a factor below 1 if its genetic variance comes from the prior
    rather than from the data. ``get_effects`` picks the candidates' effects from a fit.
    """
    if study is None:
        return scale_by_support(get_effects(lab.effects), genetic_support(lab, None))
    effects = scale_by_support(study.joint.estimates(get_effects), genetic_support(lab, study.joint))
    # The index counts from the mean of the lab values. The joint model's mean includes the unassayed families too.
    return replace(effects, value=effects.value + (study.joint.mean - lab.effects.mean)[:, None])


def _keep_lab_blups_where_assayed(lab: TrialAnalysis, effects: Estimates) -> Estimates:
    """Replace a family's ``effects`` by its BLUP from lab values alone, if all its scanned trees have lab values.

    This is decided for each trait. Spectra then affect only the families that have trees without lab values.
    """
    trial = lab.trial
    lab_blups = lab.effects.merit
    has_only_spectrum = trial.scanned[:, None] & np.isnan(trial.values)
    uses_spectra = _count_by_group(trial.design.family, has_only_spectrum, len(trial.families)).T > 0
    return Estimates(
        np.where(uses_spectra, effects.value, lab_blups.value),
        np.where(uses_spectra, effects.pev, lab_blups.pev),
        effects.variance,
    )


def _family_candidates(trial: Trial, effects: Estimates, untested: np.ndarray) -> Candidates:
    """The trial's families as candidates, followed by ``untested``: the relatives that have no row in the table.

    ``untested`` holds positions in the kinship. These relatives may be selected, unless ``--candidates`` was given.
    """
    names = trial.families
    if len(untested):
        assert trial.model.kinship is not None
        names = np.r_[names, trial.model.kinship.names[untested]]
    padding = (0, len(untested))
    assays = np.pad(trial.assays, [padding, (0, 0)])
    scans = np.pad(trial.scans, padding)
    return Candidates(
        names={"group": names},
        family=np.arange(len(names)),
        is_assayed=assays.min(1) > 0,
        has_data=assays.any(1) | (scans > 0) | (effects.reliability > _MIN_RELIABILITY).any(0),
        effects=effects,
        extra_columns=_assay_columns(trial, assays)
        | {"trees_assayed": assays.min(1), "trees_scanned": scans},
        is_eligible=np.pad(trial.candidates, padding, constant_values=not trial.terms.candidates),
        is_check=np.pad(trial.checks, padding),
        untested=untested,
    )


def _parent_candidates(trial: Trial, effects: Estimates) -> Candidates:
    """The parents of the trial's crosses as candidates. A parent may be selected if any of its crosses may."""
    assert trial.model.parents is not None
    is_parent_of = (trial.model.group_weights != 0).T.astype(int)  # (parents, crosses)
    cross_counts = is_parent_of.sum(1)
    assays = is_parent_of @ trial.assays
    has_scans = is_parent_of @ trial.scans > 0
    has_eligible_cross = is_parent_of @ trial.candidates > 0
    # An individual that is only in the file of relatives may be kept too, unless --candidates was given.
    is_eligible_relative = (cross_counts == 0) & (not trial.terms.candidates)
    return Candidates(
        names={"group": trial.model.parents},
        family=np.arange(len(assays)),
        is_assayed=assays.min(1) > 0,
        has_data=assays.any(1) | has_scans | (effects.reliability > _MIN_RELIABILITY).any(0),
        effects=effects,
        extra_columns=_assay_columns(trial, assays) | {"crosses": cross_counts},
        is_eligible=has_eligible_cross | is_eligible_relative,
        is_check=~has_eligible_cross & (is_parent_of @ trial.checks > 0),
    )


def _individual_candidates(trial: Trial, effects: Estimates, untested: np.ndarray) -> Candidates:
    """All individuals of the mixed model as candidates, ancestors included.

    A tree without a lab value, a spectrum or markers may be dead, so it counts as having no data, and gets no rank.

    ``untested`` holds the positions of the relatives that have no row in the table.
    """
    model = trial.model
    count = len(model.individuals)
    assays = _count_by_group(model.individual_of, ~np.isnan(trial.records), count)
    scans = _count_by_group(model.individual_of[: len(trial.scanned)], trial.scanned[:, None], count)[:, 0]
    has_data = assays.sum(1) + scans > 0
    if _untested_are_ranked(trial, "individuals"):
        listed = np.r_[model.individual_of, untested]
        has_data[listed] |= effects.reliability.max(0)[listed] > _MIN_RELIABILITY
    is_eligible = np.full(count, not trial.terms.candidates)
    is_eligible[model.individual_of] = False
    is_eligible[model.individual_of[trial.candidate_records]] = True
    family = model.individual_group  # −1, for no family, picks the values that are appended below
    return Candidates(
        names={"id": model.individuals, "group": np.append(trial.families, "")[family]},
        family=family,
        is_assayed=assays.min(1) > 0,
        has_data=has_data,
        effects=effects,
        extra_columns={},
        is_eligible=is_eligible,
        is_check=np.append(trial.checks, False)[family],
        untested=untested,
    )


def _assay_columns(trial: Trial, assays: np.ndarray) -> dict[str, np.ndarray]:
    """The ranking's columns ``TRAIT_assays``, from the counts of lab values (candidates, traits)."""
    return {f"{trait}_assays": counts for trait, counts in zip(trial.traits, assays.T, strict=True)}


def _count_by_group(group: np.ndarray, mask: np.ndarray, group_count: int) -> np.ndarray:
    """Count the true cells of ``mask`` (rows, columns) by each row's ``group`` code, giving (groups, columns)."""
    return np.column_stack([np.bincount(group[column], minlength=group_count) for column in mask.T])


# Untested individuals: those in the file of relatives that have no row in the table


def find_untested(trial: Trial, excluded_names: np.ndarray) -> np.ndarray:
    """The positions in the kinship of the individuals that have no row in the table, and are not ancestors.

    Args:
        excluded_names: Names never to return. They are those of the whole table before ``--where``, so that a row
            which the user left out does not come back as an untested candidate.
    """
    kinship = trial.model.kinship
    if kinship is None or trial.model.group_is == "cross":
        return np.zeros(0, int)
    is_untested = np.ones(len(kinship.names) + 1, bool)  # the extra cell takes the position −1, for "unknown"
    is_untested[trial.model.random[0].incidence.indices] = False
    if isinstance(kinship, Pedigree):
        is_untested[kinship.parents] = False
    elif trial.model.group_is == "members":  # the trees are the genotyped units, so leave out their mothers
        is_untested[:-1] &= ~pd.Index(kinship.names).isin(trial.families)
    else:  # the groups are the genotyped units, so leave out their trees; a plain number may also name a group
        tree_ids = [name for name in trial.ids if not name.isdecimal()]
        is_untested[:-1] &= ~pd.Index(kinship.names).isin(tree_ids)
    if len(excluded_names):
        is_untested[match_ids(excluded_names, kinship.names).rows] = False
    return np.flatnonzero(is_untested[:-1])


def note_on_untested(trial: Trial, unit: str, untested: np.ndarray) -> str:
    """The note that tells the user whether the individuals that are only in the file of relatives are ranked."""
    assert trial.model.kinship is not None
    examples = first_few(trial.model.kinship.names[untested], 3)
    flag = f"--{trial.terms.relatives_from}"
    opening = f"{len(untested):,} individuals in the {flag} file have no row in the table ({examples})."
    if _untested_are_ranked(trial, unit):
        return (
            f"{opening} They are ranked by their relatives' values. To leave one out of the ranking, delete it from "
            f"the {flag} file."
        )
    if _untested_are_ranked(trial, "individuals"):
        return (
            f"{opening} They belong to no family, so they are not ranked. To rank them, set unit=individuals."
        )
    return f"{opening} They are not ranked, but individuals.csv has their breeding values."


def _untested_are_ranked(trial: Trial, unit: str) -> bool:
    """Whether individuals that are only in the file of relatives are candidates when this ``unit`` is ranked.

    Lines and clones always are. Trees and mothers are only if they were genotyped: a tree that is only in a pedigree
    may be dead.
    """
    model = trial.model
    if model.group_is == "genotype":  # the groups are lines or clones
        return True
    is_genotyped = trial.terms.relatives_from != "pedigree"
    # A file that lists the mothers can add families to the ranking. A file that lists trees can add individuals.
    unit_in_file = "families" if model.group_is == "family" else "individuals"
    return is_genotyped and unit == unit_in_file
