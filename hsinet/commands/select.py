"""``hsinet select``: from a trial's spectra and lab values to a ranked list of families."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from hsinet.breeding.diagnostics import cross_block_accuracy
from hsinet.breeding.from_table import trial_of
from hsinet.breeding.terms import Terms
from hsinet.commands.results.blup import BlupResult
from hsinet.commands.results.run_folder import run_folder
from hsinet.commands.results.selection import Selection
from hsinet.commands.settings import selection as inputs
from hsinet.commands.settings.base_learners import library_of
from hsinet.commands.settings.compose import settings
from hsinet.commands.settings.idle import refuse_idle
from hsinet.commands.settings.trials import analysis_settings, names
from hsinet.datamodules.outliers import screen_values
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput
from hsinet.selection.decision import ablate, final_model, rank_families
from hsinet.selection.outer_folds import run_folds
from hsinet.selection.ranking import Index
from hsinet.selection.validation import Validation
from hsinet.training.dispatch import dispatching
from hsinet.training.settings import TrainerSettings


def select(
    table: Source,
    target: str | Sequence[str],
    group: str,
    block: str | None = None,
    *,
    lower: str | Sequence[str] | None = None,
    weight: Mapping[str, float] | None = None,
    trait_set: inputs.Sets | None = None,
    auxiliary: inputs.Sets | None = None,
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
    """Rank every family, and measure on held-out families how far the spectra can be trusted.

    Args:
        table: A file or a DataFrame with a row per tree or scan.
        target: The traits. Rows without a value are predicted from their spectra.
        group: The column of families.
        block: The column of field blocks.
        lower: The traits of which less is better.
        weight: Weights in the index by trait; 1 for a trait not named.
        trait_set: Named sets of traits whose weight is doubled in turn, to see whether the choice holds.
        auxiliary: Named sets of other columns, to try beside the spectra.
        id, join, sheet, where, encoding, fold, overrides, config_dir, out, overwrite: As for ``train``.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> trees = simulate_trial(families=10, trees=4, bands=20, tissues=(), seed=1).table
        >>> quick = ["split.repeats=1", "library=[]", "comparators=[]"]
        >>> ranking = select(trees, "lignin", "family", lower="lignin", overrides=quick).ranking
        >>> len(ranking), int(ranking.selected.sum())
        (10, 2)
    """
    config = settings("select", overrides, config_dir)
    analysis, method = analysis_settings(config), inputs.method_of(config)
    device = TrainerSettings.of(config["trainer"]).device
    given = TableInput(table, id, join, sheet, where, encoding)
    with run_folder(out, overwrite) as run:
        rows = inputs.with_usable_spectra(given.read(), config)
        columns, sets = inputs.auxiliary_sets(rows, auxiliary or {})
        rows = screen_values(rows, [*names(target), *columns], config["outliers"])
        trial = trial_of(rows, names(target), Terms.of(group, block, plots=config["plots"]), columns)
        lab = BlupResult.fit(trial, rows, analysis)
        trial, effects = lab.trial, lab.effects.plain
        assert effects is not None
        if not len(rows.bands):
            rows.require_spectra()
        weights = inputs.trait_weights(rows, trial.traits, names(lower), weight or {})
        schemes = inputs.weight_schemes(rows, trial, weights, trait_set or {}, config)
        index = Index.of(effects, trial.cells.count, weights, config["keep"])
        members = inputs.outer_folds(trial, rows, group, fold, config)
        facts = {"fold": fold, "several_traits": len(trial.traits) > 1, "tissue_pairs": lab.tissue_pairs}
        library, uses = library_of(config, trial, config_dir, rows.note, facts)
        refuse_idle(overrides, uses)

        with dispatching(config["launcher"], config_dir, None) as dispatcher:
            folds, refit = run_folds(trial, effects, members, library, sets, method, dispatcher)
        validation = Validation.of(trial, effects, members, folds, index)
        ablation = ablate(validation, list(sets), analysis.seed)
        kept = [place for name in ablation.inputs[ablation.kept] for place in sets[name]]
        headers = rows.column(group), block and rows.column(block)
        model, features = final_model(trial, refit, method, index, headers, kept)
        result = Selection(
            ranking=rank_families(trial, effects, model, features, folds, config["level"]),
            level=config["level"],
            model=model,
            lab=lab,
            validation=validation,
            models=[name for name in folds.held_out if name not in sets],
            schemes=schemes,
            ablation=ablation,
            cross_block=cross_block_accuracy(trial, folds.by_block),
            gates=pd.concat(folds.gates, ignore_index=True),
            fold_targets=pd.concat(folds.targets, ignore_index=True),
        )
        if run:
            result.write(run)
            flags = {"target": trial.traits, "group": group, "block": block, "lower": lower, "weight": weight}
            more = {"trait_set": trait_set, "auxiliary": auxiliary, "fold": fold}
            run.record("select", config, flags | more | given.flags, given.sources, device.type)
    return result
