"""``hsinet train``: cross-validate a model on whole groups, then refit it on all rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.building import Config
from hsinet.config.compose import compose_settings, refuse_idle
from hsinet.config.given_modules import ModelChoice, add_model_override
from hsinet.config.study import StudyInput
from hsinet.data.names import lab_names
from hsinet.evaluation.domain import held_out_distances
from hsinet.evaluation.held_out import (
    HeldOut,
    averaging_units,
    prediction_rows,
    sample_columns,
    scores_and_tests,
)
from hsinet.evaluation.importance import importance_rows
from hsinet.evaluation.study import Study
from hsinet.evaluation.suspects import diagnose_samples, suspects_table
from hsinet.evaluation.within import Batches
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.idle import ConfigContext
from hsinet.inference.predictor import Predictor
from hsinet.inference.saving import serialise_predictor
from hsinet.report.bands import importance_plot
from hsinet.report.grades import Skill
from hsinet.report.page import DETAILED_TARGETS, HasPage, Page, format_value
from hsinet.report.plot import Plot
from hsinet.report.samples import Samples, suspects_sentence
from hsinet.report.training import Finding, summary_table, training_answer, training_page, underfit_warning
from hsinet.runs.call import repeatable
from hsinet.runs.folder import RunFolder, run_folder
from hsinet.training.cross_validation import CrossValidation, cross_validate
from hsinet.training.recipe import fit_summary, recipe_table
from hsinet.training.settings import FitSettings, TrainerSettings


@dataclass(eq=False, repr=False)
class Run(HasPage):
    """The result of :func:`hsinet.train`: held-out predictions, their scores, and the model refitted on all rows.

    A benchmark has several models. ``predictions`` and ``metrics`` then cover all of them, while ``model`` and the
    report are about the first.

    Attributes:
        config: The run's settings.
        study: The rows, tasks and folds that were used. A *task* is a set of targets that are fitted together.
        models: By model name, the cross-validation of each task.
        folder: The run folder, if one was written.
    """

    config: Config
    study: Study
    models: Mapping[str, Sequence[CrossValidation]]
    folder: Path | None = None

    def __post_init__(self) -> None:
        """Add a note if a PLS model has fewer components than were asked for."""
        for name, tasks in self.models.items():
            for task in tasks:
                asked = task.spec.model.get("components")
                for target, used in _component_counts(task).items():
                    if asked and used < asked:
                        self.study.table.note(
                            f"{name} uses {used} of the {asked} components asked for, since the spectra "
                            f"support no more for {target!r}."
                        )

    def __repr__(self) -> str:
        return self.summary().to_string(index=False)

    @property
    def notes(self) -> list[str]:
        """Messages about how the table was read, such as which rows were left out."""
        return self.study.table.notes

    def held_out(self, name: str | None = None) -> list[HeldOut]:
        """Return the held-out predictions of the named model, by default the first, with one item per target."""
        found = {held.target: held for task in self.models[name or self.name] for held in task.held_out}
        return [found[target] for target in self.study.targets]

    @property
    def name(self) -> str:
        """The name of the first model, which is the one that is saved and reported."""
        return next(iter(self.models))

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The held-out predictions, with a row per model, target, repeat and sample."""
        frames = [
            prediction_rows(self._samples, name, held) for name in self.models for held in self.held_out(name)
        ]
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The scores, as they are written to ``metrics.json``.

        These keys have a dict by model and then by target:

        - ``models``: the scores pooled over all held-out rows;
        - ``repeats``: the scores of each repeat of the cross-validation;
        - ``by_scan``: the scores after averaging the rows of one scan or sample, if those share their value;
        - ``counts``: the numbers of rows, of groups, and of PLS components.

        These keys are about the first model, by target:

        - ``baseline``: the scores of predicting the mean or the commonest class;
        - ``within``: for each batch column, such as the date, the scores within its batches;
        - ``verdicts``: whether the model beats the baseline;
        - ``confusion``: the confusion matrix, for a target with classes.
        """
        groups = self.study.groups
        pooled = {}
        repeats = {}
        by_scan = {}
        for name in self.models:
            targets = self.held_out(name)
            pooled[name] = {held.target: scores_and_tests(held, groups) for held in targets}
            repeats[name] = {
                held.target: [repeat.scores() for repeat in held.by(held.repeat)] for held in targets
            }
            by_scan[name] = {
                target: {"unit": unit, "count": len(set(held.rows))} | held.scores()
                for target, (unit, held) in self._by_scan[name].items()
            }
        targets = self.held_out()
        within: dict[str, dict[str, Any]] = {}
        for held in targets:
            batches = self.batches[held.target]
            for column in batches.levels:
                within.setdefault(column, {})[held.target] = batches.scores(held, column)
        return {
            "models": pooled,
            "repeats": repeats,
            "by_scan": by_scan,
            "baseline": {held.target: held.baseline.scores() for held in targets},
            "counts": {name: self._counts(name) for name in self.models},
            "within": within,
            "verdicts": {held.target: self.batches[held.target].verdict(held, groups) for held in targets},
            "confusion": {held.target: held.named_confusion() for held in targets if held.classes},
        }

    @cached_property
    def importance(self) -> pd.DataFrame:
        """Wavelength importance: a row per target and band, with its mean ``importance`` and ``sd`` over the folds."""
        frames = {
            target: importance_rows(target, task.model.preprocess.bands, task.importance[:, column])
            for task in self.models[self.name]
            for column, target in enumerate(task.samples.task.targets)
        }
        return pd.concat([frames[target] for target in self.study.targets], ignore_index=True)

    @cached_property
    def _by_scan(self) -> dict[str, dict[str, tuple[str, HeldOut]]]:
        """By model and target, the name of a unit such as ``"scan"``, and the predictions averaged within each unit.

        A target is listed only if several rows of one scan, sample or group share its observed value.
        """
        units = list(averaging_units(self.study))
        found: dict[str, dict[str, tuple[str, HeldOut]]] = {name: {} for name in self.models}
        for name, by_target in found.items():
            for held in self.held_out(name):
                for unit, codes in units:
                    averaged = held.average_by_unit(codes)
                    if averaged:
                        by_target[held.target] = unit, averaged
                        break
        return found

    @cached_property
    def batches(self) -> dict[str, Batches]:
        """By target, the columns such as date or site that predict it without any spectrum."""
        return Batches.find_by_target(self.study, self.held_out())

    @cached_property
    def outliers(self) -> pd.DataFrame:
        """The samples with a suspect lab value or a suspect scan, as ``outliers.csv`` lists them."""
        return suspects_table(self._diagnoses, self._samples.assign(id=lab_names(self.study.table)))

    @cached_property
    def _diagnoses(self) -> list[pd.DataFrame]:
        """For each target, a table of every sample's error under the first model, and of its spectral distance.

        The table also marks the samples whose lab value or scan looks wrong.
        """
        diagnoses = []
        for task in self.models[self.name]:
            known = task.samples.known  # the rows that have a lab value
            # T², Q and the larger of the two, each divided by its limit.
            distances = np.full((3, len(self.study.table)), np.nan)
            x = task.samples.known_spectra(task.model.preprocess.columns)
            distances[:, known] = held_out_distances(x, self.study.groups[known])
            diagnoses += [diagnose_samples(held, distances, self.study.table.ids) for held in task.held_out]
        return diagnoses

    @cached_property
    def _samples(self) -> pd.DataFrame:
        """The ``row``, ``id`` and ``group`` that identify each sample in the output tables."""
        return sample_columns(self.study.table, self.study.group_names)

    def _counts(self, name: str) -> dict[str, dict[str, int]]:
        """Return, by target, the numbers of rows and of groups that the named model held out.

        For PLS, the result also has the number of components in the final fit on all rows.
        """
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
        """The first model, refitted on all rows and ready to predict."""
        return Predictor(
            [task.part(self.study.table.ids) for task in self.models[self.name]],
            self.study.targets,
            self.study.scan_method,
        )

    def summary(self) -> pd.DataFrame:
        """Return a table of the main scores, with a row per target."""
        table = summary_table(self.held_out())
        counts = self._counts(self.name).values()
        if all("components" in count for count in counts):
            table.insert(2, "components", [count["components"] for count in counts])
        return table

    def page(self) -> Page:
        """Build the page that ``report.html`` shows."""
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

    def _importance_plot(self, task: CrossValidation, target: str) -> Plot | None:
        """Return the plot of a target's wavelength importance. Only the first few targets get one."""
        if target not in self.study.targets[:DETAILED_TARGETS]:
            return None
        used = task.model.preprocess
        # The mean spectrum of the rows that have a lab value.
        mean = task.samples.known @ task.samples.x / task.samples.known.sum()
        rows = self.importance[self.importance["target"] == target]
        beats_baseline = self.metrics["verdicts"][target]["vs_guess"] == "better"
        return importance_plot(rows, used.bands, mean[used.columns], beats_baseline)

    def _fold_diagnostics(self, name: str) -> Sequence[Sequence[dict[str, np.ndarray]]]:
        """Return the arrays that describe each outer fold's fit of the named model, such as its learning curve.

        They are listed by task (the targets that are fitted together), and then by fold. The final fit on all rows is
        left out.
        """
        return [task.diagnostics[:-1] for task in self.models[name]]

    def answer(self) -> list[str]:
        """Return the report's conclusions as paragraphs: how good the model is, and which samples are suspect."""
        return [*self._verdicts(), *self._scan_score_sentences(), *suspects_sentence(self.outliers)]

    def _verdicts(self) -> list[str]:
        """Return paragraphs on how well each target is predicted, with a warning if a network is underfitted."""
        summaries = self._fit_summaries(self.name)
        underfitted = [target for target, summary in summaries.items() if summary.get("underfitted")]
        return [*training_answer(self._skills, self.study.group_column), *underfit_warning(underfitted)]

    def _fit_summaries(self, name: str) -> dict[str, dict[str, Any]]:
        """Return, by target, a summary of how the named network was trained. It is empty for other models."""
        return {
            target: fit_summary(folds, column)
            for task, folds in zip(self.models[name], self._fold_diagnostics(name), strict=True)
            for column, target in enumerate(task.samples.task.targets)
        }

    @cached_property
    def _skills(self) -> list[Skill]:
        """For each target, the first model's held-out predictions and whether they beat the baseline."""
        verdicts = self.metrics["verdicts"]
        return [
            Skill(held, self.study.groups, self.batches[held.target], verdicts[held.target]["vs_guess"])
            for held in self.held_out()
        ]

    def _scan_score_sentences(self) -> list[str]:
        """Return a list with one paragraph on the scores of the predictions after averaging by scan or sample.

        The list is empty if no scan or sample has several rows to average.
        """
        sentences = []
        for target, scores in list(self.metrics["by_scan"][self.name].items())[:DETAILED_TARGETS]:
            if "accuracy" in scores:
                result = f"is right for {scores['accuracy']:.1%}"
            else:
                result = (
                    f"has an RMSE of {format_value(scores['rmse'])} and an R² of {format_value(scores['r2'])}"
                )
            sentences.append(
                f"For {target}, the mean prediction of each {scores['unit']} {result} "
                f"({self.name}, {scores['count']:,} held out)."
            )
        return [" ".join(sentences)] if sentences else []

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables to write into the run folder, by file name without ``.csv``."""
        tables = {"predictions": self.predictions, "outliers": self.outliers, "importance": self.importance}
        tables |= coefficients_table(self.model)
        if len(self.recipes):
            tables["recipes"] = self.recipes
        return tables

    @cached_property
    def recipes(self) -> pd.DataFrame:
        """The training settings that each network used, such as the learning rate that ``auto`` chose.

        There is a row per model, target and fold, and one for the final fit on all rows.
        """
        tables = [
            recipe_table(task.samples.task.targets, [*folds, task.diagnostics[-1]]).assign(model=name)
            for name, tasks in self.models.items()
            for task, folds in zip(tasks, self._fold_diagnostics(name), strict=True)
        ]
        return pd.concat(tables, ignore_index=True).set_index("model").reset_index()

    def write(self, folder: RunFolder, command: str, given: StudyInput, **flags: Any) -> None:
        """Write the scores, the model, the report, the tables and the record of the call into the run folder.

        Args:
            folder: The run folder.
            command: The name of the command that made the run.
            given: The table and the columns that the user named.
            flags: The command's other flags, which are stored with the run.
        """
        # The tables come last, to lower the peak memory: the predictions are large, and stay cached.
        folder.write_json("metrics.json", self.metrics)
        serialise_predictor(self.model).write(folder.path / "model")
        self.page().write(folder.path / "report.html")
        vars(self).pop("_diagnoses", None)  # frees the cached tables
        folder.write_tables(self.tables())
        device = TrainerSettings.from_config(self.config["trainer"]).device_type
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
    """Cross-validate a model on groups that it was not trained on, and then refit it on all rows.

    Args:
        table: A file or a DataFrame with a row per sample and a column per band.
        target: The column or columns to predict. Numbers give a regression, and words a classification.
        model: A model's name, such as ``"pls"``; or your own ``torch.nn.Module`` class, which is built as
            ``model(bands, outputs)``.
        group: The column of families or other groups. A group is always held out whole. By default it is a column named
            like family, clone or tree. ``"none"`` validates row by row.
        id: The column of sample names, by default ``id``. Rows with the same name are held out together.
        join: One or more lab sheets, whose columns are added to the table by matching ``id``.
        sheet: The sheet to read, if ``table`` is a workbook.
        where: The rows to use: ``"site=North"``, a list of such conditions, or ``{"site": "North", "year": [2020,
            2021]}``.
        encoding: The encoding of text tables, if it is not UTF-8.
        fold: A column that assigns each row to an outer fold, in place of random folds.
        test: The rows to hold out as a single test set, given as conditions like those of ``where``.
        overrides: Settings, such as ``["model=mlp", "split.folds=10"]``.
        config_dir: A folder of your own Hydra configs.
        out: The run folder to write. With None, nothing is written.
        overwrite: Whether a finished run at ``out`` may be replaced.

    Returns:
        The run. ``.metrics`` has the held-out scores, ``.predictions`` the held-out predictions, ``.outliers`` the
            suspect samples, and ``.model`` the refitted model.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=20).table
        >>> run = train(table, "heartwood_lignin", group="family", overrides=["model=pls", "model.components=3"])
        >>> run.metrics["counts"]["pls"]
        {'heartwood_lignin': {'rows': 40, 'groups': 10, 'components': 3}}
    """
    overrides = add_model_override(model, overrides, config_dir)
    config = compose_settings("train", overrides, config_dir)
    given = StudyInput(TableInput(table, id, join, sheet, where, encoding), target, group, fold, test)
    with run_folder(out, overwrite) as folder:
        study = given.read(config)
        use = ConfigContext("train", config, given.flags | {"out": out}, study.tasks, FitSettings.idle_rules)
        # Refuse any setting that the user gave and that has no effect on this model and table.
        refuse_idle(overrides, [use])
        validated = cross_validate(config, study, folder.logs if folder else None, config_dir)
        run = Run(config, study, {config["model"]["name"]: validated}, Path(out) if out else None)
        if folder:
            run.write(folder, "train", given)
    return run


def coefficients_table(model: Predictor) -> dict[str, pd.DataFrame]:
    """Return ``{"coefficients": table}`` for the run folder if the model is linear, and otherwise an empty dict."""
    if any(part.model.linear() is None for part in model.parts):
        return {}
    return {"coefficients": model.coefficients().reset_index(allow_duplicates=True)}


def _component_counts(task: CrossValidation) -> dict[str, int]:
    """Return, by target, the number of PLS components in the refitted model. It is empty for other models.

    ``task`` is the cross-validation of targets that were fitted together. Its last diagnostics are those of the refit,
    the final fit on all rows.
    """
    used = task.diagnostics[-1].get("components")
    if used is None:
        return {}
    if task.samples.task.classes:  # the classes share their components, but each has a count
        used = used.max(keepdims=True)
    return dict(zip(task.samples.task.targets, map(int, used), strict=True))
