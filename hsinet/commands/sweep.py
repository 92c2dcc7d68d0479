"""``hsinet sweep``: search for the best settings, and validate the search on groups that it never saw."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from hsinet.commands.train import Run
from hsinet.config.given_modules import ModelChoice, add_model_override
from hsinet.config.space import Space
from hsinet.config.study import StudyInput, band_choices
from hsinet.errors import InputError
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.report.page import Page
from hsinet.report.sweep import sweep_page, sweep_verdict
from hsinet.runs.call import repeatable
from hsinet.runs.folder import run_folder
from hsinet.tuning.nested import Tuned, Tuning
from hsinet.tuning.search import Search
from hsinet.tuning.standings import refuse_ties


@dataclass(eq=False, repr=False)
class Sweep(Run):
    """The result of a search over settings, as :func:`hsinet.sweep` returns it.

    ``predictions`` and ``metrics`` are nested: each outer fold is predicted with settings that were chosen without
    it. ``model`` has the best settings, and is refitted on all rows.
    """

    tuned: Tuned = field(kw_only=True)

    @property
    def best(self) -> list[str]:
        """The best values of the settings that were varied, as overrides such as ``["model.lr=0.01"]``."""
        return self.tuned.winner.overrides

    @property
    def trials(self) -> pd.DataFrame:
        """A table with one row for each combination of settings, and its scores on the inner folds."""
        return self.tuned.trials

    @property
    def choices(self) -> pd.DataFrame:
        """A table with one row for each outer fold, and the settings that were chosen for it."""
        return self.tuned.choices

    def _verdicts(self) -> list[str]:
        """Return the report's opening statements: the outcome of the search, then the model's quality."""
        verdict = sweep_verdict(self.trials, " ".join(self.best), len(self.choices), self._skills)
        return [verdict, *super()._verdicts()]

    def _fold_diagnostics(self, name: str) -> Sequence[Sequence[dict[str, np.ndarray]]]:
        """Return the arrays that describe each outer fold's fit, such as its learning curve.

        They are listed by task (the targets that are fitted together), and then by fold.
        """
        return self.tuned.fold_diagnostics

    def page(self) -> Page:
        """Return the report of ``train``, with the trials and each fold's choice added."""
        return sweep_page(super().page(), self.trials, self.choices, self._loss_label())

    def _loss_label(self) -> str:
        """Return the report's name for the loss by which the settings were compared.

        "/ a guess's" means: divided by the same loss of a baseline that ignores the spectra.
        """
        has_classes = [bool(samples.task.classes) for samples in self.study.tasks]
        if not any(has_classes):
            return "squared error / a guess's"
        if not all(has_classes):
            return "mean over the targets"
        return (
            "share wrong" if self.config["sweep"]["classes_by"] == "accuracy" else "Brier score / a guess's"
        )

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that are written as CSV files, by name."""
        return super().tables() | {"trials": self.trials, "choices": self.choices}


@repeatable
def sweep(
    table: Source | None = None,
    target: str | Sequence[str] = (),
    *,
    model: ModelChoice | Sequence[ModelChoice] | None = None,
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
    """Find the best settings, and score the search on groups that were not used to choose them.

    Args:
        table: A file or a DataFrame with a row per sample and a column per band.
        target: The columns to predict.
        model: A model's name or your own ``torch.nn.Module`` class, or a list of them to choose among.
        overrides: Settings, some with several values in Hydra's sweep syntax, as in ``["model=mlp",
            "model.activation=relu,tanh"]``.
        group, id, join, sheet, where, encoding, fold, test, config_dir, overwrite: As for :func:`hsinet.train`.
        out: The run folder. If one is given, repeating an interrupted call resumes the search.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=20).table
        >>> run = sweep(table, "heartwood_lignin", group="family", overrides=["model=pls", "model.components=1,3"])
        >>> len(run.trials), len(run.choices)
        (2, 5)
    """
    given = StudyInput(TableInput(table, id, join, sheet, where, encoding), target, group, fold, test)
    space = Space("sweep", add_model_override(model, overrides, config_dir), config_dir)
    space.check(space.models)
    if len(space.models) == 1 and not space.dimensions(space.models[0]):
        message = "There is nothing to sweep. Give a setting several values: model=mlp model.lr=0.01,0.001."
        if space.seeds:
            message += " Seeds are repeats, not a setting. For a score's mean and SD over seeds, use benchmark --seeds."
        raise InputError(message)
    with ExitStack() as until_published, run_folder(out, overwrite) as folder:
        config = space.base
        study = given.read(config, band_choices(space, space.models))
        # Refuse any setting that the user gave and that has no effect on these models.
        space.refuse_idle(space.models, given.flags | {"out": out}, study.tasks)
        search = Search(space, space.models, study.tasks)
        if not search.has_choice:
            raise InputError(
                f"There is nothing to sweep: {' '.join(search.lines)} gives only one distinct model."
            )
        tuning = Tuning(space.sweep, study, [search], config_dir)
        # The journal stores finished fits, so that an interrupted call can resume. It is deleted after the run folder
        # is complete.
        journal = until_published.enter_context(tuning.journal(out, given.flags))
        [tuned] = tuning.run(journal, folder.logs if folder else None)
        if tuned is None or (tuned.trials["status"] == "failed").all():
            journal.discard()
            raise InputError(
                "Training diverged with every setting. Try a lower learning rate, such as model.lr=0.0001."
            )
        # Raise InputError if all settings gave the same loss.
        refuse_ties([tuned.trials], study.table.note, journal)
        config = tuned.winner.config | {"sweep": config["sweep"] | {"params": search.lines}}
        name = "sweep" if len(space.models) > 1 else config["model"]["name"]
        run = Sweep(config, study, {name: tuned.validated}, Path(out) if out else None, tuned=tuned)
        if folder:
            run.write(folder, "sweep", given)
    return run
