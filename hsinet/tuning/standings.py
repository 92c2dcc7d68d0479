"""Rank models that were tuned on the same folds, and detect swept settings that make no difference."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import pandas as pd

from hsinet.errors import InputError
from hsinet.evaluation.comparison import sort_by_relative_loss
from hsinet.evaluation.held_out import HeldOut
from hsinet.tuning.journal import Journal
from hsinet.tuning.nested import Tuned
from hsinet.tuning.settings import INPUTS

_ROUNDING = 1e-13  # losses are near 1, so smaller differences are float64 rounding


def refuse_ties(searches: Iterable[pd.DataFrame], note: Callable[[str], None], journal: Journal) -> None:
    """Raise InputError if, in every search, all trials have the same loss.

    The ``journal`` (the fits saved for resuming) is then deleted. If only some swept settings make no difference,
    ``note`` names them. ``searches`` has each search's table of trials.
    """
    matters: dict[str, bool] = {}
    is_tied = []
    for table in map(_with_best_treatment, searches):
        if len(table) < 2:
            continue
        trials = table[table["status"] != "failed"]
        loss = trials["first_round_loss" if "first_round_loss" in trials else "loss"]
        swept = trials.iloc[:, 1 : trials.columns.get_loc("status")].astype(str).fillna("")
        is_tied.append(len(loss) > 1 and loss.max() - loss.min() < _ROUNDING)
        for key in swept:
            # Compare trials that differ only in this key.
            by_others = loss.groupby([swept[other] for other in swept if other != key] or (lambda _: 0))
            if is_tied[-1] or by_others.size().max() > 1:
                widest = (by_others.max() - by_others.min()).max()
                matters[key] = matters.get(key, False) or widest >= _ROUNDING
    idle = ", ".join(key for key in matters if not matters[key])
    if is_tied and all(is_tied):
        journal.discard()
        raise InputError(
            f"Sweeping {idle} has no effect on this table: every value gives the same predictions, so none is "
            "best. Try values further apart, or another setting."
        )
    if idle:
        note(f"The swept values of {idle} all gave the same predictions, so the first value is used.")


def _with_best_treatment(trials: pd.DataFrame) -> pd.DataFrame:
    """Return only the trials that use the same treatment (preprocessing) as the best trial.

    The user did not ask to sweep the treatments, so a tie between them is no mistake.
    """
    if INPUTS not in trials:
        return trials
    return trials[trials[INPUTS] == trials.loc[trials["best"], INPUTS].iloc[0]].drop(columns=INPUTS)


def rank_models(
    results: Mapping[str, Tuned | None],
    note: Callable[[str], None],
    journal: Journal,
    judged: Callable[[Sequence[HeldOut]], Sequence[HeldOut]],
) -> list[str]:
    """Return the names of the models that trained, best first over all targets. Note those that diverged.

    ``judged`` converts a model's held-out predictions to the ones by which it is ranked. If all models diverged, or no
    swept value makes a difference, delete the ``journal`` (the fits saved for resuming) and raise InputError.
    """
    trained = {name: tuned for name, tuned in results.items() if tuned}
    if not trained:
        journal.discard()
        raise InputError(f"Training {', '.join(results)} diverged. Lower model.lr, as in model.lr=0.001.")
    refuse_ties([tuned.trials for tuned in trained.values()], note, journal)
    for name in sorted(results.keys() - trained.keys()):
        note(
            f"{name} failed: its training diverged, so it is left out. Lower model.lr, as in model.lr=0.001."
        )
    return sort_by_relative_loss(
        {
            name: judged([held for task in tuned.validated for held in task.held_out])
            for name, tuned in trained.items()
        }
    )
