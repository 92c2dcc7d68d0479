"""``hsinet select``: from a trial's lab values, relatives and spectra to a list of what to keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import AnalysisSettings
from hsinet.breeding.elimination import TooLarge
from hsinet.breeding.from_table import trial_of
from hsinet.breeding.terms import Terms, groups_of_rows
from hsinet.breeding.trial import Trial
from hsinet.building import Config, build
from hsinet.commands.blup import (
    TRIAL_RULES,
    BlupResult,
    analysis_settings,
    change_of_analysis,
    screen_trial,
    trial_facts,
    trial_terms,
)
from hsinet.config import as_list
from hsinet.config.base_learners import library_of
from hsinet.config.compose import refuse_idle, settings
from hsinet.data.columns import with_yes_or_no_as_numbers
from hsinet.data.errors import screen_spectra
from hsinet.errors import InputError, number, one_of, some, suggest
from hsinet.evaluation.splits import Member
from hsinet.extraction.method import method_behind
from hsinet.formats.bands import empty_tissues, tissue_of
from hsinet.formats.stored.saved_model import ScanMethod
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.idle import IdleRule, Use
from hsinet.report.page import HasPage, Page
from hsinet.report.select import answer, selection_page
from hsinet.runs.call import repeatable
from hsinet.runs.folder import RunFolder, run_folder
from hsinet.selection.decision import Decision, Policy, candidates_of, note_on_untested, untested_of
from hsinet.selection.entries import advice_on_entries
from hsinet.selection.findings import Findings
from hsinet.selection.frcf import Gate, HeadSearch, Method
from hsinet.selection.index import Index
from hsinet.selection.joint_model import with_prior
from hsinet.selection.model import SelectionModel
from hsinet.selection.spectra_study import SpectraStudy
from hsinet.selection.validation import Sources, groups_are_related, relatedness
from hsinet.training.dispatch import dispatching
from hsinet.training.settings import FitSettings, TrainerSettings

_TABLES = (
    "ranking", "family_ranking", "gain", "genetic_signal", "sources", "predictions", "folds", "fold_targets", "gates",
    "sensitivity", "cross_block", "ablation", "covariances",
)  # fmt: skip

# When select's settings have no effect.
_IDLE_RULES = (
    IdleRule(
        "model model.* preprocess preprocess.* head.* gate.* blups stack library comparators learners.* "
        "data.* trainer.* launcher launcher.* split.inner_folds split.repeats",
        lambda use: use.lacks("spectra"),
        "without spectra.",
        unless="split.repeats=1 library=[] comparators=[] launcher=local",
    ),
    IdleRule(
        "split split.folds split.rotate",
        lambda use: use.lacks("folds"),
        "without spectra or related groups to validate.",
    ),
    IdleRule(
        "learners.*",
        lambda use: use.key.split(".")[1] != use.facts.get("learner"),
        "for a learner that is not used. Name it in library or comparators.",
    ),
    IdleRule(
        "model.* preprocess.*",
        lambda use: use.key in use.facts.get("pinned", ()),
        "since every learner has its own value. Change it under learners.",
    ),
    IdleRule(
        "max_per_family",
        lambda use: use["unit"] != "individuals",
        "unless individuals are kept. Add unit=individuals.",
        unless="max_per_family=null",
    ),
    IdleRule(
        "assumed_share", lambda use: use.lacks("unreplicated"), "where replicates or relatives show it."
    ),
    IdleRule("index_sd", lambda use: use.has("economic"), "with --economic, whose weights are per unit."),
    IdleRule(
        "head.* gate.trust gate.improved gate.gain",
        lambda use: use["gate.most"] == 0,
        "while the head has no weight. Raise gate.most.",
    ),
    IdleRule(
        "head.loss head.temperature",
        lambda use: use["head.etas"] == [0],
        "while the pair loss has no weight. Add 'head.etas=[0,0.5]'.",
    ),
    IdleRule(
        "head.temperature",
        lambda use: use["head.loss"] == "squared",
        "on the squared loss. Add head.loss=logistic.",
    ),
    IdleRule(
        "head.ranks", lambda use: use.single_traits, "without several numeric targets that share their bands."
    ),
    *TRIAL_RULES,
    *FitSettings.idle_rules,
)
Sets = Mapping[str, str | Sequence[str]]
_LEAST_FAMILIES = 5


@dataclass(repr=False)
class Selection(Findings, HasPage):
    """What ``select`` returns. Each of its tables is the file of the same name in the run folder."""

    lab: BlupResult
    scan_method: ScanMethod | None = None  # how the table was extracted

    @property
    def model(self) -> SelectionModel:
        return replace(super().model, scan_method=self.scan_method)

    def __repr__(self) -> str:
        return "\n\n".join(self.answer())

    def answer(self) -> list[str]:
        """Whom to keep, how sure that is and what it gains, in plain words."""
        return answer(self)

    def page(self) -> Page:
        return selection_page(self)

    def write(self, run: RunFolder) -> None:
        run.write_tables(self.lab.tables())
        run.write_tables({name: table for name in _TABLES if len(table := getattr(self, name))})
        run.write_json("metrics.json", self.metrics)
        if self.study:
            self.model.saved().write(run.path / "model")
        self.page().write(run.path / "report.html")


@repeatable
def select(
    table: Source,
    target: str | Sequence[str],
    group: str | None = None,
    block: str | Sequence[str] | None = None,
    *,
    lower: str | Sequence[str] | None = None,
    weight: Mapping[str, float] | None = None,
    economic: Mapping[str, float] | None = None,
    trait_set: Sets | None = None,
    auxiliary: Sets | None = None,
    site: str | None = None,
    fixed: str | Sequence[str] | None = None,
    covariate: str | Sequence[str] | None = None,
    random: str | Sequence[str] | None = None,
    population: str | None = None,
    subject: str | None = None,
    sire: str | None = None,
    pedigree: Source | None = None,
    markers: Source | None = None,
    kinship: Source | None = None,
    numbering: str | None = None,
    row: str | None = None,
    column: str | None = None,
    parent: Sequence[str] | None = None,
    check: Conditions | None = None,
    candidates: Conditions | None = None,
    ignore: str | Sequence[str] | None = None,
    id: str | None = None,
    join: Source | Sequence[Source] | None = None,
    sheet: str | None = None,
    where: Conditions | None = None,
    encoding: str | None = None,
    fold: str | None = None,
    overrides: Sequence[str] | None = None,
    config_dir: Path | str | None = None,
    out: Path | str | None = None,
    overwrite: bool = False,
) -> Selection:
    """Rank the families or trees, say which to keep and what gain to expect, and test any spectra on unseen families.

    Args:
        table: A file or a DataFrame with a row per tree or scan. It needs no spectra.
        target: The traits. Rows without a value are predicted from their spectra and relatives.
        group: The column of families, clones or lines. With ``parent`` it may be left out.
        lower: The traits of which less is better.
        weight: Weights in the index by trait, per phenotypic standard deviation; 1 for a trait not named.
        economic: Instead, the worth of one unit of each trait.
        trait_set: Named sets of traits whose weight is doubled in turn, to see whether the choice holds.
        auxiliary: Named sets of other columns, to try beside the spectra.
        check: The rows of checks, as ``COL=VALUE``. They are never kept, and the gain is stated over them too.
        candidates: Likewise, the rows of the only groups that may be kept.
        block, site, fixed, covariate, random, population, subject, row, column, parent, ignore: As for ``blup``.
        sire, pedigree, markers, kinship, numbering: The relatives, as for ``blup``.
        id, join, sheet, where, encoding, fold, overrides, config_dir, out, overwrite: As for ``train``.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> trees = simulate_trial(families=10, trees=8, tissues=(), h2=(2, 2)).table[["family", "lignin"]]
        >>> ranking = select(trees, "lignin", "family", lower="lignin").ranking
        >>> len(ranking), int(ranking.selected.sum())
        (10, 2)
    """
    config = settings("select", overrides, config_dir)
    analysis = with_prior(analysis_settings(config))
    assumed_share = number("assumed_share", config["assumed_share"], least=0.01, below=1)
    must_be_joint = "traits=joint" in (overrides or ())
    policy = Policy(**{field.name: config[field.name] for field in fields(Policy)})
    method = _frcf_method(config)
    device = TrainerSettings.of(config["trainer"]).device
    given = TableInput(table, id, join, sheet, where, encoding)
    terms = trial_terms(
        config, group, block, site=site, fixed=fixed, covariate=covariate, random=random, population=population,
        subject=subject, sire=sire, pedigree=pedigree, markers=markers, kinship=kinship, numbering=numbering,
        row=row, column=column, parent=parent, check=check, candidates=candidates, ignore=ignore, encoding=encoding,
    )  # fmt: skip
    with run_folder(out, overwrite) as run:
        rows = _with_usable_spectra(given.read(lab_only=as_list(target)), config)
        columns, sets = _auxiliary_sets(rows, auxiliary or {})
        traits = list(dict.fromkeys(map(rows.column, as_list(target))))
        weights = _trait_weights(rows, traits, as_list(lower), weight or {}, economic or {})
        rows = with_yes_or_no_as_numbers(rows, traits, lowered=weights.index[weights < 0])

        def analyse(rows: Table) -> tuple[BlupResult, Index, np.ndarray]:
            """The trial's analysis, the index, and the names of candidates without a row."""
            lab = _analysis(
                trial_of(rows, traits, terms, columns), rows, analysis, assumed_share, must_be_joint
            )
            fitted = _fitted_weights(weights, lab.trial)
            per = "unit" if economic else policy.index_sd
            index = Index.of(lab.trial, lab.effects, fitted, per, policy.keep)
            untested = untested_of(lab.trial, _names_before_where(given, lab.trial))
            return replace(lab, coefficients=index.coefficients), index, untested

        def without_spectra(rows: Table) -> Decision:
            lab, index, untested = analyse(rows)
            return Decision.of(lab, index, policy.resolve_unit(lab), untested, None)

        rows = screen_trial(
            rows, [*traits, *columns], terms, config, without_spectra, _change_of_decision, calibrates=True
        )
        lab, index, untested = analyse(rows)
        trial = lab.trial
        policy = policy.resolve_unit(lab)
        schemes = _weight_schemes(rows, trial, weights, trait_set or {}, config)
        if len(untested):
            rows.note(note_on_untested(trial, policy.unit, untested))
        ranked = candidates_of(lab, policy.unit, untested)
        policy.check(ranked, index)

        has_spectra, related = len(trial.bands) > 0, groups_are_related(trial)
        members = _outer_folds(trial, rows, fold, config) if has_spectra or related else []
        if fold and not members:
            raise InputError(
                "--fold has no effect without spectra or related groups to validate. Leave it out."
            )
        if sets and not has_spectra:
            raise InputError(f"--auxiliary has no effect, since {rows.source} has no spectra. Leave it out.")
        facts = trial_facts(lab) | {
            "fold": fold,
            "economic": economic,
            "spectra": has_spectra,
            "folds": members,
        }
        facts["unreplicated"] = trial.model.assumed_share
        use = Use("select", config, facts, rules=_IDLE_RULES)
        study = None
        if has_spectra:
            library, uses = library_of(use, trial, config_dir, rows.note)
            refuse_idle(overrides, uses)
            by_family = policy.for_families(index, ranked)
            with dispatching(config["launcher"], config_dir, None) as dispatcher:
                study = SpectraStudy.run(lab, by_family, members, library, sets, method, dispatcher)
            if study.joint.is_stepwise:
                rows.note(
                    "Each trait is regressed on the genetic part of its prediction from spectra, since this trial is "
                    "too large to fit the two together."
                )
            if stray := [rows.where(row) for row in trial.rows[np.flatnonzero(study.stray)]]:
                rows.note(
                    "The ranking leaves out these odd scans, whose predictions neither the lab nor relatives "
                    f"confirm: {some(stray)}. Scan them again, or assay them."
                )
        else:
            refuse_idle(overrides, [use])

        partition, sources = [member for member in members if member.repeat == 0], None
        if related:
            spectra = (study.joint, study.first_partition()) if study else ()
            sources = Sources.of(trial, lab.effects, partition, *spectra)
        decision = Decision.of(lab, index, policy, untested, study)
        advice = advice_on_entries(trial, rows, decision.selected) if policy.keeps_groups else []
        for text in advice:
            rows.note(text)
        result = Selection(
            lab,
            decision,
            study,
            sources,
            relatedness(trial, partition, lab.factor) if members else {},
            schemes,
            advice,
            scan_method=method_behind(given.sources, rows),
        )
        if run:
            result.write(run)
            index_flags = {
                "target": list(weights.index),
                "lower": lower,
                "weight": weight,
                "economic": economic,
            }
            checks = {"trait_set": trait_set, "auxiliary": auxiliary, "fold": fold}
            flags = {**index_flags, **terms.flags, **checks, **given.flags}
            run.record("select", config, flags, given.sources + terms.sources, device.type)
    return result


def _analysis(
    trial: Trial, rows: Table, settings: AnalysisSettings, assumed_share: float, must_be_joint: bool
) -> BlupResult:
    """The analysis of the lab values. Traits that are too many to fit together are fitted apart, unless asked for."""
    has_spectra = len(trial.bands) > 0
    fit = partial(BlupResult.fit, trial, rows, unreplicated=has_spectra, whole_value=has_spectra)
    try:
        lab = fit(settings)
    except TooLarge:
        if must_be_joint or settings.traits == "separate":
            raise
        lab = fit(replace(settings, traits="separate"))
        rows.note("The traits are fitted one by one, since this trial is too large to fit them together.")
    if lab.trial.model.assumed_share:
        trial = lab.trial.with_model(replace(lab.trial.model, assumed_share=assumed_share))
        return replace(lab, trial=trial).with_fit(trial.fit())
    if lab.effects is lab.separate:
        return lab
    # The prior gives every trait some genetic variance. That alone must not rank families, nor be a heritability.
    own = lab.with_fit(lab.separate)
    if not own.effects.merit.value.any():
        return own
    if settings.shrinkage == 0:
        return lab
    return replace(lab, components=own.components.assign(mean=lab.components["mean"]))


def _frcf_method(config: Config) -> Method:
    """FRCF-MTR's settings, checked before any work starts."""
    refit_blups = one_of("blups", config["blups"], ("refit", "fixed")) == "refit"
    for key in ("library", "comparators"):
        if not isinstance(config[key], list) or not all(isinstance(name, str) for name in config[key]):
            raise InputError(f"{key} must be a list of names, such as '{key}=[tt_pls,both_pls]'.")
    if (name := config["model"]["name"]) != "pls":
        raise InputError(
            f"select's anchor is PLS. To use {name} as well, set 'library=[tt_pls,both_pls,{name}]'."
        )
    on_trees = one_of("stack", config["stack"], ("trees", "families")) == "trees"
    search, gate = HeadSearch(**config["head"]), Gate(**config["gate"])
    return Method(on_trees, search, gate, build(config["split"]).inner_folds, refit_blups)


def _with_usable_spectra(rows: Table, config: Config) -> Table:
    """The kept bands. A row may lack a whole tissue, and then counts as unscanned; any other gap is refused."""
    if not len(rows.bands):
        return rows
    preprocess = build(config["preprocess"])
    preprocess.bind(rows.bands)
    if len(preprocess.columns) < len(rows.bands):
        rows = replace(rows, spectra=rows.spectra[:, preprocess.columns], bands=preprocess.bands)
    rows = screen_spectra(rows, config["outliers"])
    unscanned = np.any(list(empty_tissues(rows.spectra, rows.bands).values()), axis=0)
    rows.take(~unscanned | unscanned.all()).require_spectra()
    if unscanned.any():
        rows.note(
            f"{unscanned.sum():,} rows lack a spectrum, or one tissue's, so only their lab values are used."
        )
    return rows


def _outer_folds(trial: Trial, rows: Table, fold: str | None, config: Config) -> list[Member]:
    """Members over the families. Only a family with a tree that was assayed, and scanned if any were, is held out."""
    trees = trial.scanned if len(trial.bands) else slice(None)
    paired = trial.design[trees].cells(trial.values[trees]).count.any(2)
    for trait, families in zip(trial.traits, paired.sum(1), strict=True):
        if families < _LEAST_FAMILIES:
            having = f"both a spectrum and {trait!r}" if len(trial.bands) else repr(trait)
            raise InputError(
                f"{rows.source}: only {families} families have a tree with {having}, and select needs "
                f"{_LEAST_FAMILIES} to validate. hsinet blup ranks families from lab values alone."
            )
    families = np.flatnonzero(paired.any(0))
    given = None if fold is None else _given_folds(rows, trial.terms, fold, trial.families[families])
    members, partitions = [], dict[int, np.ndarray]()
    for member in build(config["split"]).members(families, config["seed"], own=given):
        train = np.ones(len(trial.families), bool)
        train[families] = member.train
        if (learning := (paired & train).sum(1)).min() < 3:
            raise InputError(
                f"One fold leaves {learning.min()} families with {trial.traits[learning.argmin()]!r} to learn from, "
                "and 3 are needed. Use more folds, or split=leave_group_out."
            )
        partition = partitions.setdefault(member.repeat, np.zeros(len(trial.families), int))
        partition[families] = member.outer
        members.append(replace(member, train=train, outer=partition))
    return members


def _trait_weights(
    rows: Table,
    traits: Sequence[str],
    lower: Sequence[str],
    weight: Mapping[str, float],
    economic: Mapping[str, float],
) -> pd.Series:
    """Each trait's weight in the index, negative where less is better."""
    if weight and economic:
        raise InputError(
            "--weight is per standard deviation, and --economic per unit. Give one or the other."
        )
    weights = np.full(len(traits), np.nan if economic else 1.0)
    for name, value in weight.items():
        weights[_position(rows, traits, name, "--weight")] = number(f"The weight of {name!r}", value)
    for name, value in economic.items():
        weights[_position(rows, traits, name, "--economic")] = number(
            f"The worth of {name!r}", value, least=-1e12
        )
    if unpriced := [trait for trait, value in zip(traits, weights, strict=True) if np.isnan(value)]:
        raise InputError(
            f"--economic lacks {some(unpriced)}. Give each --target its worth per unit; 0 keeps one out."
        )
    lowered = [_position(rows, traits, name, "--lower") for name in lower]
    weights[lowered] = -np.abs(weights[lowered])
    return pd.Series(weights, traits)


def _fitted_weights(weights: pd.Series, trial: Trial) -> np.ndarray:
    """The weights of the traits that could be fitted."""
    if not weights[trial.traits].any():
        raise InputError(
            f"The weight of {some(trial.traits)} is 0. Give at least one trait that can be fitted a weight."
        )
    return weights[trial.traits].to_numpy()


def _weight_schemes(
    rows: Table, trial: Trial, weights: pd.Series, sets: Sets, config: Config
) -> dict[str, np.ndarray]:
    """Factors on the weights that double one set of traits each: the user's sets, or else tissues and directions."""
    named, traits, signs = list(weights.index), np.array(trial.traits), weights[trial.traits].to_numpy()
    masks = {
        name: np.isin(
            traits, [named[_position(rows, named, trait, "--trait-set")] for trait in as_list(members)]
        )
        for name, members in sets.items()
    }
    if not masks:
        tissues = np.array(
            [tissue_of(trait, trial.bands, config["data"]["tissues"]) for trait in trial.traits]
        )
        masks = {f"{tissue} traits": tissues == tissue for tissue in trial.bands.tissues}
        masks |= {"traits to lower": signs < 0, "traits to raise": signs > 0}
        masks = {name: mask for name, mask in masks.items() if mask.any() and not mask.all()}
    if not masks and len(traits) > 1:
        masks = {trait: traits == trait for trait in trial.traits}
    return {name: 1.0 + mask for name, mask in masks.items()}


def _auxiliary_sets(rows: Table, sets: Sets) -> tuple[list[str], dict[str, list[int]]]:
    """The columns named, and each set's places among them; with several sets, all together are one more."""
    headers = {name: [rows.column(column) for column in as_list(columns)] for name, columns in sets.items()}
    columns = list(dict.fromkeys(header for members in headers.values() for header in members))
    if len(headers) > 1:
        headers[" + ".join(headers)] = columns
    return columns, {
        f"spectra + {name}": [columns.index(header) for header in members]
        for name, members in headers.items()
    }


def _position(rows: Table, traits: Sequence[str], name: str, flag: str) -> int:
    if (header := rows.find(name)) not in traits:
        raise InputError(f"{flag} names {name!r}, which is not a --target. {suggest(name, traits)}")
    return traits.index(header)


def _given_folds(rows: Table, terms: Terms, fold: str, families: np.ndarray) -> np.ndarray:
    labels = pd.Series(rows.labels(fold)).groupby(groups_of_rows(rows, terms))
    counts = labels.nunique()[families]
    if (counts != 1).any():
        raise InputError(
            f"{rows.source}: each assayed family needs exactly one value of {fold!r}, since select never splits a "
            f"family. Correct {some(counts.index[counts != 1])}."
        )
    return pd.factorize(labels.first()[families], sort=True)[0]


def _change_of_decision(given: Decision, without: Decision) -> str | None:
    """How some values change who is kept, or else the analysis."""
    name = "id" if given.policy.unit == "individuals" else "group"
    kept, otherwise = (set(decision.ranking().query("selected")[name]) for decision in (given, without))
    if kept - otherwise:
        return f"{some(sorted(kept - otherwise), 3)} would be kept"
    if otherwise - kept:
        return f"{some(sorted(otherwise - kept), 3)} would not be kept"
    return change_of_analysis(given.lab, without.lab)


def _names_before_where(given: TableInput, trial: Trial) -> np.ndarray:
    """With ``--where``, the whole table's groups, or its ids if the file of relatives names those."""
    names = None
    if given.where and trial.terms.sources:
        table = replace(given, where=None).read(quiet=True)
        by_group = trial.model.group_is in ("genotype", "family")
        names = groups_of_rows(table, trial.terms) if by_group else table.ids
    return np.zeros(0, object) if names is None else pd.unique(names[pd.notna(names)])
