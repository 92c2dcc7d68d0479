"""What ``select`` makes of its flags and settings: the usable spectra, the outer folds and the breeder's goal."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

import numpy as np
import pandas as pd

from hsinet.breeding.design.factors import group_labels
from hsinet.breeding.trial import Trial
from hsinet.building import Config, build
from hsinet.commands.settings.trials import names
from hsinet.data.errors import screen_spectra
from hsinet.errors import InputError, number, one_of, some, suggest
from hsinet.evaluation.splits import Member
from hsinet.formats.tables import Table
from hsinet.formats.tissues import empty_tissues, tissue_of
from hsinet.selection.decision import Policy
from hsinet.selection.frcf.head import HeadSearch
from hsinet.selection.frcf.stack import Gate, Method

Sets = Mapping[str, str | Sequence[str]]
_LEAST_FAMILIES = 5


def policy_of(config: Config) -> Policy:
    """The decision's settings, checked before any work starts."""
    return Policy(**{field.name: config[field.name] for field in fields(Policy)})


def method_of(config: Config) -> Method:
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


def with_usable_spectra(rows: Table, config: Config) -> Table:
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


def outer_folds(trial: Trial, rows: Table, fold: str | None, config: Config) -> list[Member]:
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
    given = None if fold is None else _given_folds(rows, trial.terms.group, fold, trial.families[families])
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


def trait_weights(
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


def fitted_weights(weights: pd.Series, trial: Trial) -> np.ndarray:
    """The weights of the traits that could be fitted."""
    if not weights[trial.traits].any():
        raise InputError(
            f"The weight of {some(trial.traits)} is 0. Give at least one trait that can be fitted a weight."
        )
    return weights[trial.traits].to_numpy()


def weight_schemes(
    rows: Table, trial: Trial, weights: pd.Series, sets: Sets, config: Config
) -> dict[str, np.ndarray]:
    """Factors on the weights that double one set of traits each: the user's sets, or else tissues and directions."""
    named, traits, signs = list(weights.index), np.array(trial.traits), weights[trial.traits].to_numpy()
    masks = {
        name: np.isin(
            traits, [named[_position(rows, named, trait, "--trait-set")] for trait in names(members)]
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


def auxiliary_sets(rows: Table, sets: Sets) -> tuple[list[str], dict[str, list[int]]]:
    """The columns named, and each set's places among them; with several sets, all together are one more."""
    headers = {name: [rows.column(column) for column in names(columns)] for name, columns in sets.items()}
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


def _given_folds(rows: Table, group: str, fold: str, families: np.ndarray) -> np.ndarray:
    labels = pd.Series(rows.labels(fold)).groupby(group_labels(rows, group))
    counts = labels.nunique()[families]
    if (counts != 1).any():
        raise InputError(
            f"{rows.source}: each assayed family needs exactly one value of {fold!r}, since select never splits a "
            f"family. Correct {some(counts.index[counts != 1])}."
        )
    return pd.factorize(labels.first()[families], sort=True)[0]
