"""The order of models that were tuned side by side, and the swept values that make no difference."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import pandas as pd

from hsinet.errors import InputError
from hsinet.evaluation.comparison import overall_order
from hsinet.evaluation.held_out import HeldOut
from hsinet.tuning.journal import Journal
from hsinet.tuning.nested import Tuned
from hsinet.tuning.settings import INPUTS

_ROUNDING = 1e-13


def refuse_ties(searches: Iterable[pd.DataFrame], note: Callable[[str], None], journal: Journal) -> None:
    """Refuse searches whose trials all score alike. If only some swept settings change nothing, name them."""
    matters: dict[str, bool] = {}
    alike = []
    for table in filter(lambda table: len(table) > 1, map(_on_one_input, searches)):
        trials = table[table["status"] != "failed"]
        loss = trials["first_round_loss" if "first_round_loss" in trials else "loss"]
        points = trials.iloc[:, 1 : trials.columns.get_loc("status")].astype(str).fillna("")
        alike.append(len(loss) > 1 and loss.max() - loss.min() < _ROUNDING)
        for key in points:
            by_others = loss.groupby([points[other] for other in points if other != key] or (lambda _: 0))
            if alike[-1] or by_others.size().max() > 1:
                widest = (by_others.max() - by_others.min()).max()
                matters[key] = matters.get(key, False) or widest >= _ROUNDING
    idle = ", ".join(key for key in matters if not matters[key])
    if alike and all(alike):
        journal.discard()
        raise InputError(
            f"Sweeping {idle} has no effect on this table: every value gives the same predictions, so none is "
            "best. Try values further apart, or another setting."
        )
    if idle:
        note(f"The swept values of {idle} all gave the same predictions, so the first stands for them.")


def _on_one_input(trials: pd.DataFrame) -> pd.DataFrame:
    """The trials with the winner's treatment. The user did not ask for the others, which may well tie."""
    if INPUTS not in trials:
        return trials
    return trials[trials[INPUTS] == trials.loc[trials["best"], INPUTS].iloc[0]].drop(columns=INPUTS)


def standings(
    results: Mapping[str, Tuned | None],
    note: Callable[[str], None],
    journal: Journal,
    judged: Callable[[Sequence[HeldOut]], Sequence[HeldOut]],
) -> list[str]:
    """The models that trained, best first over all targets. Those that diverged are named in a note.

    ``judged`` turns a model's held-out predictions into those by which it is ranked.
    """
    if not (trained := {name: tuned for name, tuned in results.items() if tuned}):
        journal.discard()
        raise InputError(f"Training {', '.join(results)} diverged. Lower model.lr.")
    refuse_ties([tuned.trials for tuned in trained.values()], note, journal)
    for name in sorted(results.keys() - trained.keys()):
        note(f"{name} failed: its training diverged, so it is left out. Lower model.lr.")
    return overall_order(
        {
            name: judged([held for task in tuned.validated for held in task.held_out])
            for name, tuned in trained.items()
        }
    )
