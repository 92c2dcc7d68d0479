"""``hsinet bands``: the few bands that a cheap sensor needs, scored on groups that were not used to choose them."""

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
from hsinet.config.compose import key_of, refuse_idle, settings
from hsinet.config.study import StudyInput, bands_in_use
from hsinet.errors import InputError, number, some, whole
from hsinet.evaluation.held_out import HeldOut, prediction_rows, sample_columns
from hsinet.evaluation.importance import band_columns
from hsinet.evaluation.study import Study
from hsinet.evaluation.within import Batches
from hsinet.formats.bands import Bands
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.idle import Use
from hsinet.report.bands import CHOSEN, EVEN, FULL, bands_page, decision, score_table
from hsinet.report.grades import Skill
from hsinet.report.page import HasPage, Page
from hsinet.runs.call import repeatable
from hsinet.runs.folder import run_folder
from hsinet.training.cross_validation import validate

MOST_BANDS = 32
_ENOUGH = 1.05  # a count of bands is enough if its error is within this multiple of the best count's
_NEAR = 0.01  # of the spectrum's bands: a fold that chose a band this near agrees


@dataclass(eq=False, repr=False)
class BandSelection(HasPage):
    """The result of :func:`hsinet.bands`. ``chosen`` and ``even`` have an entry for each count of bands, from 1."""

    study: Study
    columns: np.ndarray  # of the bands that could be chosen
    chosen: Sequence[BandSet]
    even: Sequence[BandSet]
    full: Sequence[HeldOut]  # by target, from all those bands
    folder: Path | None = None

    def __repr__(self) -> str:
        return self.summary().to_string(index=False)

    @property
    def notes(self) -> list[str]:
        return self.study.table.notes

    @cached_property
    def bands(self) -> pd.DataFrame:
        """The ``n`` bands. ``folds`` is the share of folds that chose the same band or a close neighbour."""
        last = self.chosen[-1]
        distances = np.abs(last.fold_columns[:, :, None] - last.columns).min(1)
        agreeing = (distances <= _NEAR * len(self.columns)).mean(0)
        return pd.DataFrame(band_columns(self._all_bands[last.columns]) | {"folds": agreeing})

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Held-out scores: a row per target, method and count of bands, with the bands as chosen on all rows."""
        rows = []
        for method, count, columns, targets in self._results():
            names = "" if method == FULL else " ".join(self._all_bands[columns].headers)
            for held in targets:
                verdict = self._batches[held.target].verdict(held, self.study.groups)["vs_guess"]
                place = {"target": held.target, "method": method, "count": count}
                rows.append(place | held.scores() | {"vs_guess": verdict, "wavelengths": names})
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
        """The fewest bands that do about as well as any count up to ``n``."""
        losses = [
            np.mean([held.loss.mean() / (held.baseline.loss.mean() or 1) for held in found.held_out])
            for found in self.chosen
        ]
        errors = np.sqrt(losses)
        return int(np.argmax(errors <= _ENOUGH * errors.min())) + 1

    def keep(self, count: int | None = None) -> str:
        """The setting with which ``train`` uses so many bands and no others. By default they are all ``n``."""
        columns = self.chosen[whole("count", count or len(self.chosen), most=len(self.chosen)) - 1].columns
        wavelengths = [str(nm).removesuffix(".0") for nm in self._all_bands.wavelengths[columns].tolist()]
        ranges = [f"[{nm},{nm}]" for nm in dict.fromkeys(wavelengths)]
        return f"preprocess.keep=[{','.join(ranges)}]"

    @property
    def metrics(self) -> dict[str, Any]:
        """``enough``, the rows of ``scores``, and each target's scores for a guess."""
        return {
            "enough": self.enough,
            "scores": self.scores.to_dict("records"),
            "baseline": {held.target: held.baseline.scores() for held in self.full},
        }

    def answer(self) -> list[str]:
        """The decision, in paragraphs."""
        advised = self.chosen[self.enough - 1]
        rows = self.scores[(self.scores["method"] == CHOSEN) & (self.scores["count"] == self.enough)]
        vs_guess = rows.set_index("target")["vs_guess"]
        skills = [
            Skill(held, self.study.groups, self._batches[held.target], vs_guess[held.target])
            for held in advised.held_out
        ]
        enough = self._all_bands[advised.columns]
        return decision(self.scores, enough, skills, self.keep(self.enough), self.study.group_column)

    def summary(self) -> pd.DataFrame:
        """The main score for each count, beside that of even bands and of the full spectrum."""
        return score_table(self.scores)

    def page(self) -> Page:
        samples = self.study.tasks[0]
        mean = samples.known_spectra().mean(0)[self.columns]
        by_count = [np.searchsorted(self.columns, found.columns) for found in self.chosen]
        spectrum = self._all_bands[self.columns]
        return bands_page(self.answer(), self.scores, self.bands, spectrum, mean, by_count, self.notes)

    @property
    def _all_bands(self) -> Bands:
        return self.study.tasks[0].task.bands

    @cached_property
    def _batches(self) -> dict[str, Batches]:
        return Batches.of(self.study, self.full)

    def _results(self) -> list[tuple[str, int, np.ndarray, Sequence[HeldOut]]]:
        few = [
            (method, len(found.columns), found.columns, found.held_out)
            for method, sets in ((CHOSEN, self.chosen), (EVEN, self.even))
            for found in sets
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
    """Choose the ``n`` bands that predict best, and score each count up to ``n`` on held-out groups.

    Args:
        table: A file or a DataFrame with a row per sample and a column per band.
        target: The columns to predict. Several share one set of bands.
        n: The most bands that the sensor can have.
        overrides: Settings, such as ``["preprocess.keep=[400,1000]", "split.repeats=3"]``.
        group, id, join, sheet, where, encoding, fold, test, config_dir, out, overwrite: As for :func:`hsinet.train`.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=20, tissues=()).table
        >>> len(bands(table, "lignin", 3, group="family").bands)
        3
    """
    n = whole("-n", n, most=MOST_BANDS)
    _refuse_treatments(overrides)
    config = settings("bands", overrides, config_dir)
    spacing = number("spacing", config["spacing"])
    given = StudyInput(TableInput(table, id, join, sheet, where, encoding), target, group, fold, test)
    with run_folder(out, overwrite) as folder:
        study = given.read(config)
        refuse_idle(overrides, [Use("bands", config, given.flags, study.tasks)])
        _refuse_different_bands(study)
        full = _full_spectrum(config, study)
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


def _refuse_treatments(overrides: Sequence[str] | None) -> None:
    for line in as_list(overrides):
        key = key_of(line)
        if key.partition(".")[0] == "preprocess" and key not in ("preprocess.keep", "preprocess.drop"):
            raise InputError(
                f"bands takes no {key}: a sensor measures only its own bands, so nothing may be computed from "
                "the others. Leave it out. preprocess.keep and preprocess.drop limit the bands to choose from."
            )


def _refuse_different_bands(study: Study) -> None:
    first = study.tasks[0].task
    for task in (samples.task for samples in study.tasks[1:]):
        if task.bands.headers != first.bands.headers:
            raise InputError(
                f"{some(first.targets)} and {some(task.targets)} are predicted from different tissues, so they "
                "cannot share bands. Run bands for each, or add data.own_tissue=false."
            )


def _full_spectrum(config: Config, study: Study) -> list[HeldOut]:
    """The held-out predictions of tuned PLS or, for classes, of LDA."""
    held = []
    for samples in study.tasks:
        reference = settings("train", ["model=lda" if samples.task.classes else "model=pls"])
        reference["preprocess"] |= config["preprocess"]
        held += validate(reference, replace(study, tasks=[samples]))[0].held_out
    return held
