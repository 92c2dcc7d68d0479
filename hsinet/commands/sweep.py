"""``hsinet sweep``: search over settings, and validate the search itself on groups that it never saw."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from hsinet.commands.results.run import Run
from hsinet.commands.results.run_folder import RunFolder, run_folder
from hsinet.commands.settings.space import Space
from hsinet.errors import InputError
from hsinet.evaluation.comparison import against_guess
from hsinet.formats.tables import write_table
from hsinet.formats.tables.conditions import Conditions, spelt
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput
from hsinet.report.page import Page
from hsinet.report.sweep import sweep_page, verdict
from hsinet.training.cross_validation import read_study
from hsinet.tuning.nested import Tuned, Tuning
from hsinet.tuning.search import Search
from hsinet.tuning.ties import refuse_ties


@dataclass(eq=False, repr=False)
class Sweep(Run):
    """``predictions`` and ``metrics`` are nested. ``model`` is the best setting, refitted on all rows."""

    tuned: Tuned = field(kw_only=True)

    @property
    def best(self) -> list[str]:
        """The best setting's swept values, as overrides."""
        return self.tuned.winner.overrides

    @property
    def trials(self) -> pd.DataFrame:
        """A row per setting, with its scores on the folds that chose among them."""
        return self.tuned.trials

    @property
    def choices(self) -> pd.DataFrame:
        """A row per outer fold, with the setting that predicted it."""
        return self.tuned.choices

    def answer(self) -> list[str]:
        skilled = any(against_guess(held, self.study.groups) == "better" for held in self.held_out())
        return [verdict(self.trials, " ".join(self.best), len(self.choices), skilled)]

    def page(self) -> Page:
        counted = self.config["sweep"]["classes_by"] == "accuracy"
        classes = [bool(each.task.classes) for each in self.study.tasks]
        loss = "squared error / a guess's"
        if any(classes):
            loss = ("share wrong" if counted else "Brier score / a guess's") if all(classes) else "loss"
        return sweep_page(super().page(), self.trials, self.choices, self.answer()[0], loss)

    def write(self, folder: RunFolder, command: str, flags: Mapping[str, Any]) -> None:
        write_table(self.trials, folder.path / "trials.csv")
        write_table(self.choices, folder.path / "choices.csv")
        super().write(folder, command, flags)


def sweep(
    table: Source | None = None,
    target: str | Sequence[str] = (),
    *,
    group: str | None = None,
    id: str | None = None,
    join: Source | Sequence[Source] | None = None,
    sheet: str | None = None,
    where: Conditions | None = None,
    encoding: str | None = None,
    fold: str | None = None,
    test: Conditions | None = None,
    overrides: Sequence[str] | None = None,
    config_dir: Path | str | None = None,
    out: Path | str | None = None,
    overwrite: bool = False,
) -> Sweep:
    """Find the best setting, and report how well such a search does on groups that had no say in it.

    The arguments are those of :func:`hsinet.train`. ``overrides`` may use Hydra's sweep syntax, as in
    ``["model=mlp", "model.activation=relu,tanh"]``. With ``out``, a call that was cut short resumes when repeated.
    """
    given = TableInput(table, id, join, sheet, where, encoding)
    flags = {
        "table": given,
        "target": target,
        "group": group,
        "fold": fold,
        "test": spelt("--test", test) or None,
    }
    space = Space("sweep", overrides, config_dir)
    space.check(space.models)
    if len(space.models) == 1 and not space.dimensions(space.models[0]):
        raise InputError(
            "There is nothing to sweep. Give a setting several values: model=mlp model.lr=0.01,0.001."
        )
    with ExitStack() as until_published, run_folder(out, overwrite) as folder:
        config = space.base
        study = read_study(config, flags)
        space.refuse_idle(space.models, flags | {"out": out}, study.tasks)
        search = Search(space, space.models, study.tasks)
        if search.method == "grid" and len(search.first) == 1:
            raise InputError(f"There is nothing to sweep: {' '.join(search.lines)} comes to one setting.")
        tuning = Tuning(config, study, [search], config_dir)
        journal = until_published.enter_context(tuning.journal(out, flags))
        [tuned] = tuning.run(journal, folder.path / "logs" if folder else None)
        if tuned is None or (tuned.trials["status"] == "failed").all():
            journal.discard()
            raise InputError("Training diverged with every setting. Try a lower model.lr.")
        refuse_ties([tuned.trials], study.table.note, journal)
        config = tuned.winner.config | {"sweep": config["sweep"] | {"params": search.lines}}
        name = "sweep" if len(space.models) > 1 else config["model"]["name"]
        run = Sweep(config, study, {name: tuned.validated}, Path(out) if out else None, tuned=tuned)
        if folder:
            run.write(folder, "sweep", flags)
    return run
