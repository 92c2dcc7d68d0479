"""``hsinet select``: from a trial's lab values, relatives and spectra to a list of the candidates to keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import AnalysisSettings
from hsinet.breeding.elimination import TooLarge
from hsinet.breeding.from_table import build_trial
from hsinet.breeding.terms import Terms, groups_of_rows
from hsinet.breeding.trial import Trial
from hsinet.building import Config, build
from hsinet.commands.blup import (
    TRIAL_RULES,
    BlupResult,
    analysis_settings,
    describe_analysis_change,
    screen_trial,
    trial_facts,
    trial_terms,
)
from hsinet.config import as_list
from hsinet.config.base_learners import build_library
from hsinet.config.compose import compose_settings, refuse_idle
from hsinet.data.columns import encode_binary_traits
from hsinet.data.errors import screen_spectra
from hsinet.errors import InputError, check_choice, check_number, first_few, suggest_choice
from hsinet.evaluation.splits import Member
from hsinet.extraction.method import find_scan_method
from hsinet.formats.bands import empty_tissues, tissue_of_target
from hsinet.formats.stored.saved_model import ScanMethod
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.idle import ConfigContext, IdleRule
from hsinet.report.page import HasPage, Page
from hsinet.report.select import selection_answer, selection_page
from hsinet.runs.call import repeatable
from hsinet.runs.folder import RunFolder, run_folder
from hsinet.selection.advice import advise_on_checks_and_candidates
from hsinet.selection.candidates import find_untested, list_candidates, note_on_untested
from hsinet.selection.decision import Decision, DecisionSettings
from hsinet.selection.findings import Findings
from hsinet.selection.frcf import FrcfSettings, Gate
from hsinet.selection.head import HeadSearch
from hsinet.selection.index import Index
from hsinet.selection.joint_model import resolve_auto_shrinkage
from hsinet.selection.locations import locating_columns
from hsinet.selection.model import SelectionModel
from hsinet.selection.spectra_study import SpectraStudy
from hsinet.selection.validation import HeldOutBySource, groups_are_related, relatedness_to_training
from hsinet.training.dispatch import open_dispatcher
from hsinet.training.settings import FitSettings, TrainerSettings

# The attributes of the result that are written as NAME.csv, unless they are empty.
_TABLES = (
    "ranking", "family_ranking", "gain", "genetic_signal", "sources", "predictions", "folds", "fold_targets", "gates",
    "sensitivity", "cross_block", "ablation", "covariances",
)  # fmt: skip

# The cases in which a setting has no effect, and is refused. Each text follows the words "SETTING has no effect".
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
        "here, since cross-validation needs spectra or related groups.",
    ),
    IdleRule(
        "learners.*",
        lambda use: use.key.split(".")[1] != use.facts.get("learner"),
        "for a learner that is not used. Name it in library or comparators, which are the lists of models to fit.",
    ),
    IdleRule(
        "model.* preprocess.*",
        lambda use: use.key in use.facts.get("pinned", ()),
        "since every learner sets its own value. Change that value in the settings learners.NAME.",
    ),
    IdleRule(
        "max_per_family",
        lambda use: use["unit"] != "individuals",
        "unless individuals are kept. Add unit=individuals.",
        unless="max_per_family=null",
    ),
    IdleRule(
        "assumed_share",
        lambda use: use.lacks("unreplicated"),
        "here. It applies only to a trial with spectra, one row for each line and no relatives.",
    ),
    IdleRule(
        "index_sd",
        lambda use: use.has("economic"),
        "with --economic, whose weights are per unit of each trait.",
    ),
    IdleRule(
        "head.* gate.trust gate.improved gate.gain",
        lambda use: use["gate.most"] == 0,
        "with gate.most=0, which gives the head no weight, so that only plain PLS is used. Set gate.most=0.5 or so.",
    ),
    IdleRule(
        "head.loss head.temperature",
        lambda use: use["head.etas"] == [0],
        "with head.etas=[0], which gives the pair loss no weight. Add 'head.etas=[0,0.5]'.",
    ),
    IdleRule(
        "head.temperature",
        lambda use: use["head.loss"] == "squared",
        "on the squared loss. Add head.loss=logistic.",
    ),
    IdleRule(
        "head.ranks",
        lambda use: use.fits_traits_separately,
        "without several numeric targets that share their bands.",
    ),
    *TRIAL_RULES,
    *FitSettings.idle_rules,
)
_MIN_FAMILIES = 5  # with lab values of each trait, to cross-validate: one for each of the default five folds
_MIN_TRAINING_FAMILIES = 3  # in each fold: an inner fold holds one out, and a regression needs two

NamedSets = Mapping[str, str | Sequence[str]]  # by the name of a set, one column or several


@dataclass(repr=False)
class Selection(Findings, HasPage):
    """The result of ``select``. Each of its tables, such as ``ranking``, is the CSV file of that name in the run."""

    lab: BlupResult
    scan_method: ScanMethod | None = None  # how the table's spectra were extracted from scans

    @property
    def model(self) -> SelectionModel:
        """The model that ranks new families from their spectra. A trial without spectra has none."""
        return replace(super().model, scan_method=self.scan_method)

    def __repr__(self) -> str:
        return "\n\n".join(self.answer())

    def answer(self) -> list[str]:
        """The report's opening paragraphs: what to keep, how certain that is, and the gain to expect."""
        return selection_answer(self)

    def page(self) -> Page:
        """The report that is written as ``report.html``."""
        return selection_page(self)

    def write(self, run: RunFolder) -> None:
        """Write the tables, ``metrics.json``, the report and any model into a run folder."""
        run.write_tables(self.lab.tables())
        tables = {name: getattr(self, name) for name in _TABLES}
        run.write_tables({name: table for name, table in tables.items() if len(table)})
        run.write_json("metrics.json", self.metrics)
        if self.study:
            self.model.saved().write(run.path / "model")
        self.page().write(run.path / "report.html")


class _LabResults(NamedTuple):
    """What follows from a trial's lab values and relatives, before its spectra are used."""

    lab: BlupResult
    selection_index: Index
    untested: np.ndarray  # the positions in the kinship of the relatives that have no row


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
    trait_set: NamedSets | None = None,
    auxiliary: NamedSets | None = None,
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
    """Rank a trial's families, lines or trees, and say which to keep and what genetic gain to expect.

    If the table has spectra, they are validated on held-out families, and then used in the ranking. Their weight
    depends on how well they predict the traits' genetic values.

    Args:
        table: A file or a DataFrame with a row for each tree, plot or scan. It needs no spectra.
        target: The traits. Rows without a value are predicted from their spectra and relatives.
        group: The column of families, clones or lines. With ``parent`` it may be left out.
        lower: The traits for which a lower value is better.
        weight: By trait, its weight in the index, per phenotypic standard deviation. A trait that is not named has 1.
        economic: By trait, the economic value of one unit. Give either this or ``weight``.
        trait_set: Named sets of traits. Each set's weights are doubled in turn, to see whether the choice changes.
        auxiliary: Named sets of other measured columns, to try as predictors beside the spectra.
        check: The rows of check varieties, as ``COL=VALUE``. They are never kept, and the gain over them is stated too.
        candidates: The rows of the only groups that may be kept, as ``COL=VALUE``.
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
    config = compose_settings("select", overrides, config_dir)
    analysis = resolve_auto_shrinkage(analysis_settings(config))
    assumed_share = check_number("assumed_share", config["assumed_share"], least=0.01, below=1)
    must_be_joint = "traits=joint" in (overrides or ())
    decision_settings = DecisionSettings(
        **{field.name: config[field.name] for field in fields(DecisionSettings)}
    )
    frcf_settings = _frcf_settings(config)
    device = TrainerSettings.from_config(config["trainer"]).device
    table_input = TableInput(table, id, join, sheet, where, encoding)
    terms = trial_terms(
        config, group, block, site=site, fixed=fixed, covariate=covariate, random=random, population=population,
        subject=subject, sire=sire, pedigree=pedigree, markers=markers, kinship=kinship, numbering=numbering,
        row=row, column=column, parent=parent, check=check, candidates=candidates, ignore=ignore, encoding=encoding,
    )  # fmt: skip
    with run_folder(out, overwrite) as run:
        rows = _keep_usable_spectra(table_input.read(lab_only=as_list(target)), config)
        auxiliary_columns, auxiliary_sets = _auxiliary_sets(rows, auxiliary or {})
        traits = list(dict.fromkeys(map(rows.column, as_list(target))))
        weights = _trait_weights(rows, traits, as_list(lower), weight or {}, economic or {})
        rows = encode_binary_traits(rows, traits, lowered=weights.index[weights < 0])

        def analyse_lab_values(rows: Table) -> _LabResults:
            """Fit the mixed model to a table's lab values, and make the selection index from that fit."""
            trial = build_trial(rows, traits, terms, auxiliary_columns)
            lab = _fit_lab_values(trial, rows, analysis, assumed_share, must_be_joint)
            fitted_weights = _weights_of_fitted_traits(weights, lab.trial)
            scale = "unit" if economic else decision_settings.index_sd
            index = Index.from_fit(lab.trial, lab.effects, fitted_weights, scale, decision_settings.keep)
            untested = find_untested(lab.trial, _names_before_where(table_input, lab.trial))
            return _LabResults(replace(lab, coefficients=index.coefficients), index, untested)

        def decide_without_spectra(rows: Table) -> Decision:
            """The selection from a table's lab values alone, to see whether suspect values would change it."""
            lab, index, untested = analyse_lab_values(rows)
            return Decision.from_analysis(lab, index, decision_settings.resolve_unit(lab), untested, None)

        # The lab values: check them for data errors, and fit the mixed model.
        measured = [*traits, *auxiliary_columns]
        rows = screen_trial(
            rows, measured, terms, config, decide_without_spectra, _describe_change, calibrates=True
        )
        lab, index, untested = analyse_lab_values(rows)
        trial = lab.trial
        decision_settings = decision_settings.resolve_unit(lab)
        weight_schemes = _weight_schemes(rows, trial, weights, trait_set or {}, config)
        if len(untested):
            rows.note(note_on_untested(trial, decision_settings.unit, untested))
        lab_candidates = list_candidates(lab, decision_settings.unit, untested)
        decision_settings.check_keep(lab_candidates, index)

        # Make the folds, and refuse the flags that have no effect on this trial.
        has_spectra = len(trial.bands) > 0
        has_related_groups = groups_are_related(trial)
        members = _outer_folds(trial, rows, fold, config) if has_spectra or has_related_groups else []
        if fold and not members:
            raise InputError(
                "--fold has no effect here, since cross-validation needs spectra or related groups. Leave it out."
            )
        if auxiliary_sets and not has_spectra:
            raise InputError(f"--auxiliary has no effect, since {rows.source} has no spectra. Leave it out.")
        # Collect what this trial has. ``refuse_idle`` then refuses any setting that the user gave and that has no
        # effect on such a trial.
        facts = trial_facts(lab) | {
            "fold": fold,
            "economic": economic,
            "spectra": has_spectra,
            "folds": members,
            "unreplicated": trial.model.assumed_share,
        }
        use = ConfigContext("select", config, facts, rules=_IDLE_RULES)

        # The spectra and the relatives: validate what they predict.
        study = None
        if has_spectra:
            library, uses = build_library(use, trial, config_dir, rows.note)
            refuse_idle(overrides, uses)
            family_index = decision_settings.index_for_families(index, lab_candidates)
            with open_dispatcher(config["launcher"], config_dir, None) as dispatcher:
                study = SpectraStudy.run(
                    lab, family_index, members, library, auxiliary_sets, frcf_settings, dispatcher
                )
            _add_notes_on_spectra(study, rows)
        else:
            refuse_idle(overrides, [use])
        first_repeat = [member for member in members if member.repeat == 0]
        by_source = None
        if has_related_groups:
            with_spectra = (study.joint, study.first_repeat_predictions()) if study else ()
            by_source = HeldOutBySource.cross_validate(trial, lab.effects, first_repeat, *with_spectra)

        # The decision.
        decision = Decision.from_analysis(lab, index, decision_settings, untested, study)
        advice = []
        if decision_settings.keeps_groups:
            advice = advise_on_checks_and_candidates(trial, rows, decision.selected)
        for paragraph in advice:
            rows.note(paragraph)
        result = Selection(
            lab=lab,
            decision=decision,
            study=study,
            held_out_sources=by_source,
            relatedness=relatedness_to_training(trial, first_repeat, lab.factor) if members else {},
            weight_schemes=weight_schemes,
            advice=advice,
            locations=locating_columns(trial, rows),
            scan_method=find_scan_method(table_input.sources, rows),
        )
        if run:
            result.write(run)
            index_flags = {
                "target": list(weights.index),
                "lower": lower,
                "weight": weight,
                "economic": economic,
            }
            validation_flags = {"trait_set": trait_set, "auxiliary": auxiliary, "fold": fold}
            flags = {**index_flags, **terms.flags, **validation_flags, **table_input.flags}
            run.record("select", config, flags, table_input.sources + terms.sources, device.type)
    return result


def _fit_lab_values(
    trial: Trial, rows: Table, settings: AnalysisSettings, assumed_share: float, must_be_joint: bool
) -> BlupResult:
    """Fit the mixed model of a trial's lab values, as ``select`` uses it.

    Args:
        rows: The trial's table, which gets the notes.
        assumed_share: The genetic share of the variance, for a trial with one row for each line and no relatives.
        must_be_joint: Whether the user typed ``traits=joint``. If not, traits that are too many to fit together are
            fitted one by one.
    """
    has_spectra = len(trial.bands) > 0
    fit = partial(BlupResult.fit, trial, rows, unreplicated=has_spectra, whole_value=has_spectra)
    try:
        lab = fit(settings)
    except TooLarge:
        if must_be_joint or settings.traits == "separate":
            raise
        lab = fit(replace(settings, traits="separate"))
        rows.note("The traits are fitted one by one, since this trial is too large to fit them together.")
    # With one row for each line, the genetic share cannot be estimated, so fit again with the user's value.
    if lab.trial.model.assumed_share:
        trial = lab.trial.with_model(replace(lab.trial.model, assumed_share=assumed_share))
        return replace(lab, trial=trial).with_fit(trial.fit())
    if lab.effects is lab.separate:  # the traits were fitted one by one
        return lab
    # The prior of a joint fit gives every trait some genetic variance. That alone must not rank families, and must not
    # be reported as a heritability.
    separate = lab.with_fit(lab.separate)
    if not separate.effects.merit.value.any():  # fitted alone, every trait's BLUPs are 0
        return separate
    if settings.shrinkage == 0:  # there is no prior
        return lab
    return replace(lab, components=separate.components.assign(mean=lab.components["mean"]))


def _frcf_settings(config: Config) -> FrcfSettings:
    """Read and check the settings of FRCF-MTR, the model that combines several calibrations to predict families."""
    refit_blups = check_choice("blups", config["blups"], ("refit", "fixed")) == "refit"
    for key in ("library", "comparators"):
        if not isinstance(config[key], list) or not all(isinstance(name, str) for name in config[key]):
            raise InputError(f"{key} must be a list of names, such as '{key}=[tt_pls,both_pls]'.")
    model = config["model"]["name"]
    if model != "pls":
        raise InputError(
            f"select cannot use model={model}, because its main calibration is always PLS. To combine {model} with "
            f"PLS, set 'library=[tt_pls,both_pls,{model}]' instead."
        )
    return FrcfSettings(
        on_trees=check_choice("stack", config["stack"], ("trees", "families")) == "trees",
        search=HeadSearch(**config["head"]),
        gate=Gate(**config["gate"]),
        inner_folds=build(config["split"]).inner_folds,
        refit_blups=refit_blups,
    )


def _keep_usable_spectra(rows: Table, config: Config) -> Table:
    """The table with only the bands that the preprocessing keeps, and with its spectra checked for data errors.

    A row that lacks a whole tissue counts as not scanned. Any other gap in a spectrum is refused.
    """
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
            f"{unscanned.sum():,} rows lack a spectrum, or the spectrum of one tissue, so only their lab values are "
            "used."
        )
    return rows


def _add_notes_on_spectra(study: SpectraStudy, rows: Table) -> None:
    """Add notes to the table if the spectra were fitted by an approximation, or if outlying scans were left out."""
    if study.joint.is_stepwise:
        rows.note(
            "This trial is too large to fit a trait together with its prediction from spectra. So the ranking uses an "
            "approximation: each trait is regressed on the genetic part of its prediction."
        )
    outliers = [rows.where(row) for row in study.trial.rows[np.flatnonzero(study.is_outlier)]]
    if outliers:
        rows.note(
            "The ranking leaves out these odd scans, because they predict extreme values that neither lab values nor "
            f"the family's other scans confirm: {first_few(outliers)}. Scan these samples again, or measure them "
            "in the lab."
        )


def _outer_folds(trial: Trial, rows: Table, fold: str | None, config: Config) -> list[Member]:
    """The folds of the cross-validation by family. Each is a ``Member``, whose ``train`` mask is over the families.

    A family is held out only if one of its trees has a lab value, and also a spectrum if the table has spectra. All
    other families are in every training set. ``fold`` names the user's own column of folds, if there is one.
    """
    has_spectra = len(trial.bands) > 0
    trees = trial.scanned if has_spectra else slice(None)
    is_usable = trial.design[trees].cells(trial.values[trees]).count.any(2)  # (traits, families)
    for trait, family_count in zip(trial.traits, is_usable.sum(1), strict=True):
        if family_count < _MIN_FAMILIES:
            having = f"both a spectrum and a value of {trait!r}" if has_spectra else f"a value of {trait!r}"
            raise InputError(
                f"{rows.source}: only {family_count} families have a tree with {having}, and select needs "
                f"{_MIN_FAMILIES} for its cross-validation. Measure more families, or use hsinet blup, which ranks "
                "families from lab values alone."
            )
    families = np.flatnonzero(is_usable.any(0))
    user_folds = (
        None if fold is None else _folds_from_column(rows, trial.terms, fold, trial.families[families])
    )
    members = []
    partitions: dict[int, np.ndarray] = {}  # the members of a repeat share one array
    for member in build(config["split"]).members(families, config["seed"], own=user_folds):
        train = np.ones(len(trial.families), bool)
        train[families] = member.train
        training_counts = (is_usable & train).sum(1)
        if training_counts.min() < _MIN_TRAINING_FAMILIES:
            raise InputError(
                f"One fold of the cross-validation leaves only {training_counts.min()} training families with values "
                f"of {trial.traits[training_counts.argmin()]!r}, and {_MIN_TRAINING_FAMILIES} are needed. Use more "
                "folds, or set split=leave_group_out."
            )
        partition = partitions.setdefault(member.repeat, np.zeros(len(trial.families), int))
        partition[families] = member.outer
        members.append(replace(member, train=train, outer=partition))
    return members


def _folds_from_column(rows: Table, terms: Terms, column: str, families: np.ndarray) -> np.ndarray:
    """A fold code for each of the named ``families``, from the user's column. A family in two folds is refused."""
    labels = pd.Series(rows.labels(column)).groupby(groups_of_rows(rows, terms))
    fold_counts = labels.nunique()[families]
    if (fold_counts != 1).any():
        raise InputError(
            f"{rows.source}: each family with lab values needs exactly one value of {column!r}, since select never "
            f"splits a family between folds. Correct that column for {first_few(fold_counts.index[fold_counts != 1])}."
        )
    return pd.factorize(labels.first()[families], sort=True)[0]


def _trait_weights(
    rows: Table,
    traits: Sequence[str],
    lower: Sequence[str],
    weight: Mapping[str, float],
    economic: Mapping[str, float],
) -> pd.Series:
    """Each trait's weight in the index, from ``--weight`` or ``--economic``. It is negative for ``--lower`` traits."""
    if weight and economic:
        raise InputError(
            "--weight and --economic cannot be combined: the first is per standard deviation of a trait, and the "
            "second per unit. Give one or the other."
        )
    weights = np.full(len(traits), np.nan if economic else 1.0)
    for name, value in weight.items():
        weights[_trait_position(rows, traits, name, "--weight")] = check_number(
            f"The weight of {name!r}", value
        )
    for name, value in economic.items():
        economic_value = check_number(f"The economic value of {name!r}", value, least=-1e12)
        weights[_trait_position(rows, traits, name, "--economic")] = economic_value
    missing = [trait for trait, value in zip(traits, weights, strict=True) if np.isnan(value)]
    if missing:
        raise InputError(
            f"--economic lacks {first_few(missing)}. Give every --target its economic value per unit. A value of 0 "
            "keeps a trait out of the index."
        )
    lowered = [_trait_position(rows, traits, name, "--lower") for name in lower]
    weights[lowered] = -np.abs(weights[lowered])
    return pd.Series(weights, traits)


def _weights_of_fitted_traits(weights: pd.Series, trial: Trial) -> np.ndarray:
    """The index weights of the traits that remain in ``trial`` after the fit. They must not all be 0."""
    if not weights[trial.traits].any():
        raise InputError(
            "The index is empty, because every trait that could be fitted has the weight 0: "
            f"{first_few(trial.traits)}. Give at least one of them another weight."
        )
    return weights[trial.traits].to_numpy()


def _weight_schemes(
    rows: Table, trial: Trial, weights: pd.Series, trait_sets: NamedSets, config: Config
) -> dict[str, np.ndarray]:
    """The alternative weightings for the sensitivity check: by name, factors (traits,) that are 2 in a set, else 1.

    The sets are the user's ``trait_sets``. Without those, they are each tissue's traits, the traits to lower and the
    traits to raise. If none of these divides the traits, each trait is a set of its own.
    """
    targets = list(weights.index)
    traits = np.array(trial.traits)
    masks = {}
    for name, members in trait_sets.items():
        headers = [
            targets[_trait_position(rows, targets, trait, "--trait-set")] for trait in as_list(members)
        ]
        masks[name] = np.isin(traits, headers)
    if not masks:
        tissues = np.array(
            [tissue_of_target(trait, trial.bands, config["data"]["tissues"]) for trait in trial.traits]
        )
        fitted_weights = weights[trial.traits].to_numpy()
        masks = {f"{tissue} traits": tissues == tissue for tissue in trial.bands.tissues}
        masks |= {"traits to lower": fitted_weights < 0, "traits to raise": fitted_weights > 0}
        masks = {name: mask for name, mask in masks.items() if mask.any() and not mask.all()}
    if not masks and len(traits) > 1:
        masks = {trait: traits == trait for trait in trial.traits}
    return {name: 1.0 + mask for name, mask in masks.items()}


def _auxiliary_sets(rows: Table, sets: NamedSets) -> tuple[list[str], dict[str, list[int]]]:
    """Resolve the sets of ``--auxiliary``. If there are several, their union is added as one more set.

    Returns:
        The headers of all auxiliary columns; and, under the name ``spectra + SET``, each set's positions among them.
    """
    headers = {name: [rows.column(column) for column in as_list(columns)] for name, columns in sets.items()}
    all_headers = list(dict.fromkeys(header for of_set in headers.values() for header in of_set))
    if len(headers) > 1:
        headers[" + ".join(headers)] = all_headers
    positions = {
        f"spectra + {name}": list(map(all_headers.index, of_set)) for name, of_set in headers.items()
    }
    return all_headers, positions


def _trait_position(rows: Table, traits: Sequence[str], name: str, flag: str) -> int:
    """The position among ``traits`` of the column that the user called ``name`` in ``flag``. It must be a target."""
    header = rows.find(name)
    if header not in traits:
        raise InputError(f"{flag} names {name!r}, which is not a --target. {suggest_choice(name, traits)}")
    return traits.index(header)


def _describe_change(with_values: Decision, without_values: Decision) -> str | None:
    """A clause that says how suspect lab values change the selection, or else the heritabilities or the BLUPs.

    The two decisions were made with those values and without them. The result is None if nothing of note changes.
    """
    name_column = "id" if with_values.settings.unit == "individuals" else "group"
    kept_with = set(with_values.ranking().query("selected")[name_column])
    kept_without = set(without_values.ranking().query("selected")[name_column])
    if kept_with - kept_without:
        return f"{first_few(sorted(kept_with - kept_without), 3)} would be kept"
    if kept_without - kept_with:
        return f"{first_few(sorted(kept_without - kept_with), 3)} would not be kept"
    return describe_analysis_change(with_values.lab, without_values.lab)


def _names_before_where(table_input: TableInput, trial: Trial) -> np.ndarray:
    """The names in the whole table, including the rows that ``--where`` leaves out.

    The result is empty unless both ``--where`` and a file of relatives were given.

    The names are those of the groups or the ids of the trees, whichever the file of relatives uses.
    """
    if not (table_input.where and trial.terms.sources):
        return np.zeros(0, object)
    whole_table = replace(table_input, where=None).read(quiet=True)
    file_names_groups = trial.model.group_is in ("genotype", "family")
    names = groups_of_rows(whole_table, trial.terms) if file_names_groups else whole_table.ids
    return np.zeros(0, object) if names is None else pd.unique(names[pd.notna(names)])
