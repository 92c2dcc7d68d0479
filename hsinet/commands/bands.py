"""``hsinet bands``: choose the few bands that a cheap sensor needs, and score the choice on held-out groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.building import Config
from hsinet.calibration.few_bands import BandSet, validate_bands
from hsinet.config import as_list
from hsinet.config.compose import compose_settings, key_of, refuse_idle
from hsinet.config.study import StudyInput, bands_in_use
from hsinet.errors import InputError, check_integer, check_number, first_few
from hsinet.evaluation.held_out import HeldOut, prediction_rows, sample_columns
from hsinet.evaluation.importance import band_columns
from hsinet.evaluation.study import Study
from hsinet.evaluation.within import Batches
from hsinet.formats.bands import Bands
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.idle import ConfigContext
from hsinet.report.bands import CHOSEN, EVEN, FULL, bands_answer, bands_page, score_table
from hsinet.report.grades import Skill
from hsinet.report.page import HasPage, Page
from hsinet.runs.call import repeatable
from hsinet.runs.folder import run_folder
from hsinet.training.cross_validation import cross_validate

MOST_BANDS = 32  # the limit on -n
_ENOUGH_ERROR_RATIO = 1.05  # a number of bands is enough if its RMSE is within 5% of the best number's
_NEIGHBOUR_SHARE = 0.01  # two folds agree on a band if their choices are within this share of all bands


@dataclass(eq=False, repr=False)
class BandSelection(HasPage):
    """The result of :func:`hsinet.bands`.

    Attributes:
        study: The rows, targets and folds that were used.
        columns: The positions of the bands that could be chosen.
        chosen: The result of the best bands, for each number of bands from 1 to ``n``.
        even: The result of evenly spaced bands, for each such number.
        full: For each target, the held-out predictions from all the bands that could be chosen.
        folder: The run folder, if one was written.
    """

    study: Study
    columns: np.ndarray
    chosen: Sequence[BandSet]
    even: Sequence[BandSet]
    full: Sequence[HeldOut]
    folder: Path | None = None

    def __repr__(self) -> str:
        return self.summary().to_string(index=False)

    @property
    def notes(self) -> list[str]:
        """Messages about how the table was read, such as which rows were left out."""
        return self.study.table.notes

    @cached_property
    def bands(self) -> pd.DataFrame:
        """A row for each of the ``n`` chosen bands. ``folds`` is the share of folds that chose it or a neighbour."""
        last = self.chosen[-1]
        distances = np.abs(last.fold_columns[:, :, None] - last.columns).min(1)
        agreeing = (distances <= _NEIGHBOUR_SHARE * len(self.columns)).mean(0)
        return pd.DataFrame(band_columns(self._all_bands[last.columns]) | {"folds": agreeing})

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The held-out scores, with a row per target, method and number of bands.

        The column ``wavelengths`` lists the bands as they were chosen on all rows.
        """
        rows = []
        for method, count, columns, targets in self._results():
            names = "" if method == FULL else " ".join(self._all_bands[columns].headers)
            for held in targets:
                verdict = self._batches[held.target].verdict(held, self.study.groups)["vs_guess"]
                labels = {"target": held.target, "method": method, "count": count}
                rows.append(labels | held.scores() | {"vs_guess": verdict, "wavelengths": names})
        table = pd.DataFrame(rows)
        order = table["target"].map(self.study.targets.index)
        return table.iloc[np.argsort(order, kind="stable")].reset_index(drop=True)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The held-out predictions of the ``n`` chosen bands, of ``n`` even ones, and of the full spectrum."""
        samples = sample_columns(self.study.table, self.study.group_names)
        methods = {CHOSEN: self.chosen[-1].held_out, EVEN: self.even[-1].held_out, FULL: self.full}
        frames = [prediction_rows(samples, name, held) for name in methods for held in methods[name]]
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def enough(self) -> int:
        """The smallest number of bands whose error is within 5% of the best number's, averaged over the targets."""
        losses = [np.mean([held.relative_loss for held in band_set.held_out]) for band_set in self.chosen]
        errors = np.sqrt(losses)
        return int(np.argmax(errors <= _ENOUGH_ERROR_RATIO * errors.min())) + 1

    def keep(self, count: int | None = None) -> str:
        """Return the ``preprocess.keep`` setting that limits ``train`` to the best ``count`` bands (default ``n``)."""
        columns = self.chosen[
            check_integer("count", count or len(self.chosen), most=len(self.chosen)) - 1
        ].columns
        wavelengths = [str(nm).removesuffix(".0") for nm in self._all_bands.wavelengths[columns].tolist()]
        ranges = [f"[{nm},{nm}]" for nm in dict.fromkeys(wavelengths)]
        return f"preprocess.keep=[{','.join(ranges)}]"

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of ``metrics.json``: ``enough``, the rows of ``scores``, and each target's baseline scores."""
        return {
            "enough": self.enough,
            "scores": self.scores.to_dict("records"),
            "baseline": {held.target: held.baseline.scores() for held in self.full},
        }

    def answer(self) -> list[str]:
        """Return the report's conclusions as paragraphs: which bands are enough, and how well they predict."""
        advised = self.chosen[self.enough - 1]
        rows = self.scores[(self.scores["method"] == CHOSEN) & (self.scores["count"] == self.enough)]
        vs_guess = rows.set_index("target")["vs_guess"]
        skills = [
            Skill(held, self.study.groups, self._batches[held.target], vs_guess[held.target])
            for held in advised.held_out
        ]
        enough = self._all_bands[advised.columns]
        return bands_answer(self.scores, enough, skills, self.keep(self.enough), self.study.group_column)

    def summary(self) -> pd.DataFrame:
        """Return the main score for each number of bands, beside that of evenly spaced bands and of all bands."""
        return score_table(self.scores)

    def page(self) -> Page:
        """Build the page that ``report.html`` shows."""
        samples = self.study.tasks[0]
        mean = samples.known_spectra().mean(0)[self.columns]
        by_count = [np.searchsorted(self.columns, band_set.columns) for band_set in self.chosen]
        spectrum = self._all_bands[self.columns]
        return bands_page(self.answer(), self.scores, self.bands, spectrum, mean, by_count, self.notes)

    @property
    def _all_bands(self) -> Bands:
        """All the table's bands, including those that could not be chosen."""
        return self.study.tasks[0].task.bands

    @cached_property
    def _batches(self) -> dict[str, Batches]:
        """By target, the columns such as date or site that predict it without any spectrum."""
        return Batches.find_by_target(self.study, self.full)

    def _results(self) -> list[tuple[str, int, np.ndarray, Sequence[HeldOut]]]:
        """List each set of bands as (method, number of bands, their columns, held-out predictions by target)."""
        few = [
            (method, len(band_set.columns), band_set.columns, band_set.held_out)
            for method, sets in ((CHOSEN, self.chosen), (EVEN, self.even))
            for band_set in sets
        ]
        return [*few, (FULL, len(self.columns), self.columns, self.full)]


@repeatable
def bands(
    table: Source | None = None,
    target: str | Sequence[str] = (),
    n: int = 8,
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
) -> BandSelection:
    """Choose the ``n`` bands that predict best, and score each number of bands up to ``n`` on held-out groups.

    Args:
        table: A file or a DataFrame with a row per sample and a column per band.
        target: The column or columns to predict. Several targets share one set of bands.
        n: The largest number of bands that the sensor can have.
        group, fold, test: Which rows are held out together, as for :func:`hsinet.train`.
        id, join, sheet, where, encoding: How the table is read, as for :func:`hsinet.train`.
        overrides: Settings, such as ``["preprocess.keep=[400,1000]", "split.repeats=3"]``.
        config_dir: A folder of your own Hydra configs.
        out: The run folder to write. With None, nothing is written.
        overwrite: Whether a finished run at ``out`` may be replaced.

    Returns:
        The selection. ``.bands`` has the chosen bands, ``.scores`` the held-out scores for each number of bands, and
            ``.enough`` the smallest number that does about as well as any.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=20, tissues=()).table
        >>> len(bands(table, "lignin", 3, group="family").bands)
        3
    """
    n = check_integer("-n", n, most=MOST_BANDS)
    _refuse_preprocessing(overrides)
    config = compose_settings("bands", overrides, config_dir)
    spacing = check_number("spacing", config["spacing"])
    given = StudyInput(TableInput(table, id, join, sheet, where, encoding), target, group, fold, test)
    with run_folder(out, overwrite) as folder:
        study = given.read(config)
        refuse_idle(overrides, [ConfigContext("bands", config, given.flags, study.tasks)])
        _refuse_different_bands(study)
        full = _validate_full_spectrum(config, study)
        columns = np.flatnonzero(bands_in_use([config], study.tasks[0].task.bands))
        if n > len(columns):
            raise InputError(f"-n is {n}, but there are only {len(columns)} bands to choose from. Lower -n.")
        chosen, even = validate_bands(study, columns, n, spacing)
        result = BandSelection(study, columns, chosen, even, full, Path(out) if out else None)
        if folder:
            folder.write_json("metrics.json", result.metrics)
            result.page().write(folder.path / "report.html")
            folder.write_tables({name: getattr(result, name) for name in ("bands", "scores", "predictions")})
            folder.record("bands", config, given.recorded | {"n": n}, given.table.sources)
    return result


def _refuse_preprocessing(overrides: Sequence[str] | None) -> None:
    """Refuse every ``preprocess`` setting but ``keep`` and ``drop``, since the others need the whole spectrum."""
    for line in as_list(overrides):
        key = key_of(line)
        if key.partition(".")[0] == "preprocess" and key not in ("preprocess.keep", "preprocess.drop"):
            raise InputError(
                f"bands takes no {key}: a sensor measures only its own bands, so nothing may be computed from "
                "the others. Leave it out. preprocess.keep and preprocess.drop limit the bands to choose from."
            )


def _refuse_different_bands(study: Study) -> None:
    """Refuse targets that are predicted from different tissues, since one sensor's bands must serve them all."""
    first = study.tasks[0].task
    for task in (samples.task for samples in study.tasks[1:]):
        if task.bands.headers != first.bands.headers:
            raise InputError(
                f"{first_few(first.targets)} and {first_few(task.targets)} are predicted from different tissues, "
                "so they cannot share bands. Run bands for each, or add data.own_tissue=false."
            )


def _validate_full_spectrum(config: Config, study: Study) -> list[HeldOut]:
    """Return each target's held-out predictions from all bands: by tuned PLS, or by LDA for classes."""
    held = []
    for samples in study.tasks:
        reference = compose_settings("train", ["model=lda" if samples.task.classes else "model=pls"])
        reference["preprocess"] |= config["preprocess"]
        held += cross_validate(reference, replace(study, tasks=[samples]))[0].held_out
    return held
