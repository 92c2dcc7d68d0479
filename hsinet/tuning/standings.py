"""The order of models that were tuned and validated side by side."""

from collections.abc import Callable, Mapping, Sequence

from hsinet.errors import InputError
from hsinet.evaluation.comparison import overall_order
from hsinet.evaluation.held_out import HeldOut
from hsinet.tuning.journal import Journal
from hsinet.tuning.nested import Tuned
from hsinet.tuning.ties import refuse_ties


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
