"""``hsinet train``: validate a model on whole groups, then refit it on all rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.building import Config
from hsinet.config.compose import refuse_idle, settings
from hsinet.config.given_modules import ModelChoice, with_model
from hsinet.config.study import StudyInput
from hsinet.data.names import lab_names
from hsinet.evaluation.domain import held_out_distances
from hsinet.evaluation.held_out import HeldOut, held_out_figures, prediction_rows, sample_columns, scan_units
from hsinet.evaluation.importance import importance_rows
from hsinet.evaluation.study import Study
from hsinet.evaluation.suspects import diagnose, suspects
from hsinet.evaluation.within import Batches
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.idle import Use
from hsinet.inference.predictor import Predictor
from hsinet.inference.saving import saved_predictor
from hsinet.report.bands import importance_plot
from hsinet.report.grades import Skill
from hsinet.report.page import DETAILED_TARGETS, HasPage, Page, cell
from hsinet.report.plot import Plot
from hsinet.report.samples import Samples, suspects_sentence
from hsinet.report.training import Finding, summary_table, training_answer, training_page, underfit_warning
from hsinet.runs.call import repeatable
from hsinet.runs.folder import RunFolder, run_folder
from hsinet.training.cross_validation import Validated, validate
from hsinet.training.recipe import fit_summary, recipe_table
from hsinet.training.settings import FitSettings, TrainerSettings


@dataclass(eq=False, repr=False)
class Run(HasPage):
    """The result of validating models on one study, as :func:`hsinet.train` returns it.

    ``predictions`` and ``metrics`` cover every model. ``model`` and the report are about the first.
    """

    config: Config
    study: Study
    models: Mapping[str, Sequence[Validated]]  # by name, then by task
    folder: Path | None = None

    def __post_init__(self) -> None:
        for name, tasks in self.models.items():
            for task in tasks:
                asked = task.spec.model.get("components")
                for target, used in _component_counts(task).items():
                    if asked and used < asked:
                        self.study.table.note(
                            f"{name} uses {used} of the {asked} components asked for, since the spectra hold "
                            f"no more for {target!r}."
                        )

    def __repr__(self) -> str:
        return self.summary().to_string(index=False)

    @property
    def notes(self) -> list[str]:
        return self.study.table.notes

    def held_out(self, name: str | None = None) -> list[HeldOut]:
        """A model's held-out predictions, by target in the user's order."""
        found = {held.target: held for task in self.models[name or self.name] for held in task.held_out}
        return [found[target] for target in self.study.targets]

    @property
    def name(self) -> str:
        return next(iter(self.models))

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """Held-out predictions: a row per model, target, repeat and sample."""
        frames = [
            prediction_rows(self._samples, name, held) for name in self.models for held in self.held_out(name)
        ]
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """Scores pooled over all held-out rows, the same for each repeat, the naive guess's, and the counts.

        ``within``, ``verdicts`` and ``confusion`` are the first model's. ``by_scan`` has the targets whose values
        belong to whole scans or samples, with the scores of those.
        """
        groups = self.study.groups
        within = dict[str, dict[str, Any]]()
        for held in self.held_out():
            for column in self.batches[held.target].levels:
                within.setdefault(column, {})[held.target] = self.batches[held.target].scores(held, column)
        models = {name: self.held_out(name) for name in self.models}
        return {
            "models": {
                name: {held.target: held_out_figures(held, groups) for held in models[name]}
                for name in models
            },
            "repeats": {
                name: {
                    held.target: [repeat.scores() for repeat in held.by(held.repeat)] for held in models[name]
                }
                for name in models
            },
            "by_scan": {
                name: {
                    target: {"unit": unit, "count": len(set(held.rows))} | held.scores()
                    for target, (unit, held) in self._by_scan[name].items()
                }
                for name in models
            },
            "baseline": {held.target: held.baseline.scores() for held in self.held_out()},
            "counts": {name: self._counts(name) for name in models},
            "within": within,
            "verdicts": {
                held.target: self.batches[held.target].verdict(held, groups) for held in self.held_out()
            },
            "confusion": {held.target: held.named_confusion() for held in self.held_out() if held.classes},
        }

    @cached_property
    def importance(self) -> pd.DataFrame:
        """Which wavelengths matter: for each target and band, its ``importance`` and ``sd`` over the folds."""
        frames = {
            target: importance_rows(target, task.model.preprocess.bands, task.importance[:, column])
            for task in self.models[self.name]
            for column, target in enumerate(task.samples.task.targets)
        }
        return pd.concat([frames[target] for target in self.study.targets], ignore_index=True)

    @cached_property
    def _by_scan(self) -> dict[str, dict[str, tuple[str, HeldOut]]]:
        """By model and target: the unit that the target's values belong to, and those units' predictions."""
        units = list(scan_units(self.study))
        found: dict[str, dict[str, tuple[str, HeldOut]]] = {name: {} for name in self.models}
        for name, by_target in found.items():
            for held in self.held_out(name):
                for unit, codes in units:
                    if averaged := held.averaged(codes):
                        by_target[held.target] = unit, averaged
                        break
        return found

    @cached_property
    def batches(self) -> dict[str, Batches]:
        """By target, the columns that explain it without any spectrum."""
        return Batches.of(self.study, self.held_out())

    @cached_property
    def outliers(self) -> pd.DataFrame:
        """The doubtful lab values and scans."""
        return suspects(self._diagnoses, self._samples.assign(id=lab_names(self.study.table)))

    @cached_property
    def _diagnoses(self) -> list[pd.DataFrame]:
        diagnoses = []
        for task in self.models[self.name]:
            known = task.samples.known
            distances = np.full((3, len(self.study.table)), np.nan)
            x = task.samples.known_spectra(task.model.preprocess.columns)
            distances[:, known] = held_out_distances(x, self.study.groups[known])
            diagnoses += [diagnose(held, distances, self.study.table.ids) for held in task.held_out]
        return diagnoses

    @cached_property
    def _samples(self) -> pd.DataFrame:
        return sample_columns(self.study.table, self.study.group_names)

    def _counts(self, name: str) -> dict[str, dict[str, int]]:
        """By target: the rows and groups that were ever held out and, for PLS, the refit's components."""
        counts = {
            held.target: {
                "rows": len(np.unique(held.rows)),
                "groups": len(np.unique(self.study.groups[held.rows])),
            }
            for held in self.held_out(name)
        }
        for task in self.models[name]:
            for target, used in _component_counts(task).items():
                counts[target]["components"] = used
        return counts

    @cached_property
    def model(self) -> Predictor:
        """The model refitted on all rows."""
        return Predictor(
            [task.part(self.study.table.ids) for task in self.models[self.name]],
            self.study.targets,
            self.study.scan_method,
        )

    def summary(self) -> pd.DataFrame:
        """The short table of results."""
        table = summary_table(self.held_out())
        counts = self._counts(self.name).values()
        if all("components" in count for count in counts):
            table.insert(2, "components", [count["components"] for count in counts])
        return table

    def page(self) -> Page:
        findings = {}
        for task, folds in zip(self.models[self.name], self._fold_diagnostics(self.name), strict=True):
            model = task.model
            for column, held in enumerate(task.held_out):
                findings[held.target] = Finding(
                    held,
                    column,
                    model.preprocess.bands,
                    task.diagnostics,
                    self._importance_plot(task, held.target),
                    model.blend(column),
                    self.metrics["models"][self.name][held.target],
                    self.batches[held.target],
                    self.metrics["by_scan"][self.name].get(held.target),
                    all_folds=folds,
                )
        ordered = [findings[target] for target in self.study.targets]
        samples = Samples(lab_names(self.study.table), self.study.table.rows, self._diagnoses, self.outliers)
        groups = self.study.group_column, self.study.group_names
        return training_page(self.name, ordered, self.answer(), samples, *groups, self.notes)

    def _importance_plot(self, task: Validated, target: str) -> Plot | None:
        if target not in self.study.targets[:DETAILED_TARGETS]:
            return None
        used = task.model.preprocess
        mean = task.samples.known @ task.samples.x / task.samples.known.sum()
        rows = self.importance[self.importance["target"] == target]
        is_skilled = self.metrics["verdicts"][target]["vs_guess"] == "better"
        return importance_plot(rows, used.bands, mean[used.columns], is_skilled)

    def _fold_diagnostics(self, name: str) -> Sequence[Sequence[dict[str, np.ndarray]]]:
        """A model's, by task and then by outer fold."""
        return [task.diagnostics[:-1] for task in self.models[name]]

    def answer(self) -> list[str]:
        """The verdicts and the suspect samples, in paragraphs."""
        return [*self._verdicts(), *self._scan_scores(), *suspects_sentence(self.outliers)]

    def _verdicts(self) -> list[str]:
        summaries = self._fit_summaries(self.name)
        underfitted = [target for target, summary in summaries.items() if summary.get("underfitted")]
        return [*training_answer(self._skills, self.study.group_column), *underfit_warning(underfitted)]

    def _fit_summaries(self, name: str) -> dict[str, dict[str, Any]]:
        """By target, how a network's folds were trained; nothing for another model."""
        return {
            target: fit_summary(folds, column)
            for task, folds in zip(self.models[name], self._fold_diagnostics(name), strict=True)
            for column, target in enumerate(task.samples.task.targets)
        }

    @cached_property
    def _skills(self) -> list[Skill]:
        """The first model's, by target."""
        verdicts = self.metrics["verdicts"]
        return [
            Skill(held, self.study.groups, self.batches[held.target], verdicts[held.target]["vs_guess"])
            for held in self.held_out()
        ]

    def _scan_scores(self) -> list[str]:
        sentences = []
        for target, scores in list(self.metrics["by_scan"][self.name].items())[:DETAILED_TARGETS]:
            if "accuracy" in scores:
                result = f"is right for {scores['accuracy']:.1%}"
            else:
                result = f"has an RMSE of {cell(scores['rmse'])} and an R² of {cell(scores['r2'])}"
            sentences.append(
                f"For {target}, the mean prediction of each {scores['unit']} {result} "
                f"({self.name}, {scores['count']:,} held out)."
            )
        return [" ".join(sentences)] if sentences else []

    def tables(self) -> dict[str, pd.DataFrame]:
        """The run folder's tables, by name."""
        tables = {"predictions": self.predictions, "outliers": self.outliers, "importance": self.importance}
        tables |= coefficients_table(self.model)
        return tables | ({"recipes": self.recipes} if len(self.recipes) else {})

    @cached_property
    def recipes(self) -> pd.DataFrame:
        """A row for each network, target and fold, and for its refit: what each ``auto`` setting became."""
        tables = [
            recipe_table(task.samples.task.targets, [*folds, task.diagnostics[-1]]).assign(model=name)
            for name, tasks in self.models.items()
            for task, folds in zip(tasks, self._fold_diagnostics(name), strict=True)
        ]
        return pd.concat(tables, ignore_index=True).set_index("model").reset_index()

    def write(self, folder: RunFolder, command: str, given: StudyInput, **flags: Any) -> None:
        """Fill the run folder. ``flags`` are those of the command's that ``given`` lacks."""
        # In this order a large table's peak of memory is lowest: the predictions are large, and are kept.
        folder.write_json("metrics.json", self.metrics)
        saved_predictor(self.model).write(folder.path / "model")
        self.page().write(folder.path / "report.html")
        vars(self).pop("_diagnoses", None)
        folder.write_tables(self.tables())
        device = TrainerSettings.of(self.config["trainer"]).device_type
        folder.record(command, self.config, given.recorded | flags, given.table.sources, device)


@repeatable
def train(
    table: Source | None = None,
    target: str | Sequence[str] = (),
    *,
    model: ModelChoice | None = None,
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
) -> Run:
    """Validate a model on groups that it never saw, and refit it on all rows.

    Args:
        table: A file or a DataFrame with a row per sample and a column per band.
        target: The columns to predict. Numbers mean regression, words classification.
        model: A name, as after ``model=``, or your own ``torch.nn.Module`` class, called as ``model(bands, outputs)``.
        group: The column of families or other groups, which no fold ever cuts. By default it is a column
            named like family, clone or tree; ``"none"`` validates row by row.
        id: The column of sample names (default ``id``). Rows that share one stay together.
        join: Lab sheets, matched on ``id``.
        sheet: Which sheet of a workbook to read.
        where: The rows to use: ``"site=North"``, a list of such, or ``{"site": "North", "year": [2020, 2021]}``.
        encoding: That of text tables, if it is not UTF-8.
        fold: A column of your own outer folds.
        test: The rows that make the one held-out fold, named as for ``where``.
        overrides: Settings, such as ``["model=mlp", "split.folds=10"]``.
        config_dir: A folder of your own Hydra configs.
        out: The run folder. With None, nothing is written or drawn.
        overwrite: Replace a finished run at ``out``.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=20).table
        >>> run = train(table, "heartwood_lignin", group="family", overrides=["model=pls", "model.components=3"])
        >>> run.metrics["counts"]["pls"]
        {'heartwood_lignin': {'rows': 40, 'groups': 10, 'components': 3}}
    """
    overrides = with_model(model, overrides)
    config = settings("train", overrides, config_dir)
    given = StudyInput(TableInput(table, id, join, sheet, where, encoding), target, group, fold, test)
    with run_folder(out, overwrite) as folder:
        study = given.read(config)
        use = Use("train", config, given.flags | {"out": out}, study.tasks, FitSettings.idle_rules)
        refuse_idle(overrides, [use])
        validated = validate(config, study, folder.logs if folder else None, config_dir)
        run = Run(config, study, {config["model"]["name"]: validated}, Path(out) if out else None)
        if folder:
            run.write(folder, "train", given)
    return run


def coefficients_table(model: Predictor) -> dict[str, pd.DataFrame]:
    """The run folder's ``coefficients``, by that name. It is left out unless the model is linear."""
    if any(part.model.linear() is None for part in model.parts):
        return {}
    return {"coefficients": model.coefficients().reset_index(allow_duplicates=True)}


def _component_counts(task: Validated) -> dict[str, int]:
    """By target, how many components the refit really uses. Only PLS has any."""
    if (used := task.diagnostics[-1].get("components")) is None:
        return {}
    if task.samples.task.classes:  # one count for each class, of the components that they share
        used = used.max(keepdims=True)
    return dict(zip(task.samples.task.targets, map(int, used), strict=True))
