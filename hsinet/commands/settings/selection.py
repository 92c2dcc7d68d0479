"""What ``select`` makes of its flags and settings: the usable spectra, the outer folds and the breeder's goal."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hsinet.breeding.trial import Trial
from hsinet.building import Config, build
from hsinet.commands.settings.trials import names
from hsinet.datamodules.outliers import screen_spectra
from hsinet.errors import InputError, number, one_of, some, suggest
from hsinet.evaluation.splits import Member
from hsinet.formats.tables import Table
from hsinet.formats.tissues import empty_tissues, tissue_of
from hsinet.selection.frcf import Gate, Method
from hsinet.selection.head import HeadSearch

Sets = Mapping[str, str | Sequence[str]]
_LEAST_FAMILIES = 5


def method_of(config: Config) -> Method:
    """FRCF-MTR's settings, checked with the others before any work starts."""
    number("keep", config["keep"], least=1e-6, below=1)
    number("level", config["level"], least=0.5, below=1)
    refit_blups = one_of("blups", config["blups"], ("refit", "fixed")) == "refit"
    for key in ("library", "comparators"):
        if not isinstance(config[key], list) or not all(isinstance(each, str) for each in config[key]):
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


def outer_folds(trial: Trial, rows: Table, group: str, fold: str | None, config: Config) -> list[Member]:
    """Members over the families. Only a family with a tree that was both scanned and assayed is ever held out."""
    paired = trial.design[trial.scanned].cells(trial.values[trial.scanned]).count.any(2)
    for trait, families in zip(trial.traits, paired.sum(1), strict=True):
        if families < _LEAST_FAMILIES:
            raise InputError(
                f"{rows.source}: only {families} families have a tree with both a spectrum and {trait!r}, and "
                f"select needs {_LEAST_FAMILIES}. hsinet blup ranks families from lab values alone."
            )
    families = np.flatnonzero(paired.any(0))
    own = None if fold is None else _own_folds(rows, group, fold, trial.families[families])
    members, partitions = [], dict[int, np.ndarray]()
    for member in build(config["split"]).members(families, config["seed"], own=own):
        train = np.ones(len(trial.families), bool)
        train[families] = member.train
        if (taught := (paired & train).sum(1)).min() < 3:
            raise InputError(
                f"One fold leaves {taught.min()} families with {trial.traits[taught.argmin()]!r} to learn from, "
                "and 3 are needed. Use more folds, or split=leave_group_out."
            )
        partition = partitions.setdefault(member.repeat, np.zeros(len(trial.families), int))
        partition[families] = member.outer
        members.append(replace(member, train=train, outer=partition))
    return members


def trait_weights(
    rows: Table, traits: Sequence[str], lower: Sequence[str], weight: Mapping[str, float]
) -> np.ndarray:
    """Each trait's weight in the index, negative where less is better."""
    weights = np.ones(len(traits))
    for name, value in weight.items():
        weights[_position(rows, traits, name, "--weight")] = number(f"The weight of {name!r}", value)
    if not weights.any():
        raise InputError("Every --weight is 0. Give at least one trait a weight.")
    weights[list({_position(rows, traits, name, "--lower") for name in lower})] *= -1
    return weights


def weight_schemes(
    rows: Table, trial: Trial, weights: np.ndarray, sets: Sets, config: Config
) -> dict[str, np.ndarray]:
    """Factors on the weights that double one set of traits each: the user's sets, or else tissues and directions."""
    places = np.arange(len(weights))
    masks = {
        name: np.isin(places, [_position(rows, trial.traits, each, "--trait-set") for each in names(columns)])
        for name, columns in sets.items()
    }
    if not masks:
        tissues = np.array(
            [tissue_of(trait, trial.bands, config["data"]["tissues"]) for trait in trial.traits]
        )
        masks = {f"{tissue} traits": tissues == tissue for tissue in trial.bands.tissues}
        masks |= {"traits to lower": weights < 0, "traits to raise": weights > 0}
        masks = {name: mask for name, mask in masks.items() if mask.any() and not mask.all()}
    if not masks and len(weights) > 1:
        masks = {trait: places == place for place, trait in enumerate(trial.traits)}
    return {name: 1.0 + mask for name, mask in masks.items()}


def auxiliary_sets(rows: Table, sets: Sets) -> tuple[list[str], dict[str, list[int]]]:
    """The columns named, and each set's places among them; with several sets, all together are one more."""
    headers = {name: [rows.column(each) for each in names(columns)] for name, columns in sets.items()}
    columns = list(dict.fromkeys(each for own in headers.values() for each in own))
    if len(headers) > 1:
        headers[" + ".join(headers)] = columns
    return columns, {
        f"spectra + {name}": [columns.index(each) for each in own] for name, own in headers.items()
    }


def _position(rows: Table, traits: Sequence[str], name: str, flag: str) -> int:
    if (header := rows.find(name)) not in traits:
        raise InputError(f"{flag} names {name!r}, which is not a --target. {suggest(name, traits)}")
    return traits.index(header)


def _own_folds(rows: Table, group: str, fold: str, families: np.ndarray) -> np.ndarray:
    labels = pd.Series(rows.labels(fold)).groupby(rows.groups(group))
    counts = labels.nunique()[families]
    if (counts != 1).any():
        raise InputError(
            f"{rows.source}: each assayed family needs exactly one value of {fold!r}, since select never splits a "
            f"family. Correct {some(counts.index[counts != 1])}."
        )
    return pd.factorize(labels.first()[families], sort=True)[0]
