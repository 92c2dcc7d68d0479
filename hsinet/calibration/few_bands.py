"""The few bands that a cheap sensor needs, and how well such a choice predicts held-out groups.

Each outer fold chooses its bands and its ridge penalty from its own training rows. To rate a penalty, the whole search
is repeated on each inner fold. All these searches are members of one batch. Nothing is computed from a band that is
not chosen, as a scatter correction or a derivative would be, since the sensor will not measure it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hsinet.evaluation.held_out import HeldOut, held_out
from hsinet.evaluation.splits import Member, refit
from hsinet.evaluation.study import Study
from hsinet.formats.bands import Bands, are_numbered
from hsinet.numerics.arrays import centre_targets, even_slices
from hsinet.numerics.execution import as_tensor
from hsinet.solvers.band_search import Targets, predict_from_bands, search_bands

#: As shares of a band's variance. Precise instruments need the smallest, and noisy ones the largest.
PENALTIES = (1e-2, 1e-4, 1e-6)
_SEARCH_ROWS = 3000  # of a taller table, on which the bands are chosen. The regression then uses all rows
_FEWEST_TRAINING_ROWS = 1000  # among those, for each fold and target that has so many
_BATCH_FLOATS = 2**22


@dataclass(frozen=True, eq=False)
class BandSet:
    """The result for one count of bands."""

    columns: np.ndarray  # (count,) as chosen on all rows
    fold_columns: np.ndarray  # (folds, count) as chosen in each fold
    held_out: list[HeldOut]  # by target, in the order of the tasks


def validate_bands(
    study: Study, columns: np.ndarray, most: int, spacing: float
) -> tuple[list[BandSet], list[BandSet]]:
    """For each count from 1 to ``most``, the result of the best bands among ``columns``, and that of even ones.

    All tasks of the study must have the same bands. The best ones lie at least ``spacing`` nm apart, if they can.
    """
    spectra = study.tasks[0].x
    x = as_tensor(spectra if len(columns) == spectra.shape[1] else spectra[:, columns])
    members = [*study.folds, refit(study.folds)]
    search = _NestedSearch(study, x)
    bands = study.tasks[0].task.bands[columns]
    even = [_even_columns(bands.wavelengths, count + 1) for count in range(most)]
    too_near = as_tensor(_too_near(bands, spacing))
    outputs = max(samples.task.outputs for samples in study.tasks)
    floats = search.members_per_fold * (most + outputs) * max(search.x.shape)
    best_parts, even_parts = [], []
    for part in even_slices(len(members), max(1, _BATCH_FLOATS // floats)):
        train, scored = search.masks(members[part])
        penalty = torch.tensor(PENALTIES, dtype=x.dtype).repeat(len(train) // len(PENALTIES))
        found = search_bands(search.x, search.targets, train, penalty, most, too_near)
        best_parts.append(list(search.with_best_penalty(found, train, scored, penalty)))
        fixed = (as_tensor(chosen).expand(len(train), -1) for chosen in even)
        even_parts.append(list(search.with_best_penalty(fixed, train, scored, penalty)))
    best, evenly = (
        [_band_set(study, x, columns, choices) for choices in zip(*parts, strict=True)]
        for parts in (best_parts, even_parts)
    )
    return best, evenly


class _NestedSearch:
    """The rows on which bands and penalties are chosen. Its members run over (folds, inner folds + 1, penalties)."""

    def __init__(self, study: Study, x: Tensor) -> None:
        self.study = study
        self.rows = _search_rows(study)
        self.x = x[self.rows]
        self.targets = [Targets(part.y[self.rows], part.classes) for part in _targets(study)]
        self.inner_folds = study.tasks[0].inner_fold_count
        self.members_per_fold = (self.inner_folds + 1) * len(PENALTIES)

    def masks(self, folds: Sequence[Member]) -> tuple[Tensor, Tensor]:
        """Each member's training rows and the rows that rate it, (members, rows). A fold's last have no such rows."""
        groups = self.study.groups
        labels = next((samples.labels for samples in self.study.tasks if samples.task.classes), None)
        train, scored = [], []
        for fold in folds:
            # With one group to learn from, only its rows can be held out.
            units = groups if np.ptp(groups[fold.train]) else np.arange(len(groups))
            inner = fold.inner_folds(units, self.inner_folds, labels)[self.rows]
            for number in range(self.inner_folds + 1):
                train.append((inner >= 0) & (inner != number))
                scored.append(inner == number)
        return (
            as_tensor(np.repeat(train, len(PENALTIES), axis=0)),
            as_tensor(np.repeat(scored, len(PENALTIES), axis=0)),
        )

    def with_best_penalty(
        self, choices: Iterable[Tensor], train: Tensor, scored: Tensor, penalty: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each of the ``choices`` (members, count): each fold's columns (folds, count) and penalty (folds,)."""
        shape = (-1, self.inner_folds + 1, len(PENALTIES))
        variances = [centre_targets(part.y, train | scored)[2].sum(1) for part in self.targets]
        for chosen in choices:
            loss = torch.zeros_like(penalty)
            for part, variance in zip(self.targets, variances, strict=True):
                errors = predict_from_bands(self.x, part, train, penalty, chosen) - part.y
                squares = errors.square().sum(2).where(scored, 0).nansum(1)
                loss += torch.where(variance > 0, squares / variance, 0)
            best = loss.view(shape).sum(1).argmin(1)
            by_fold = chosen.unflatten(0, shape)[:, -1]
            yield by_fold[torch.arange(len(best)), best], penalty[best]


def _search_rows(study: Study) -> np.ndarray:
    """A random sample of the rows, in rising order. A rare target, or a fold with few training rows, gets more."""
    order = np.random.default_rng(study.folds[0].seed).permutation(len(study.groups))
    is_used = np.zeros(len(order), bool)
    is_used[order[:_SEARCH_ROWS]] = True
    for targets in _targets(study):
        known = order[~targets.y[order, 0].isnan().numpy()]
        for fold in study.folds:
            is_used[known[fold.train[known]][:_FEWEST_TRAINING_ROWS]] = True
    return np.flatnonzero(is_used)


def _targets(study: Study) -> list[Targets]:
    """One for each target, in the order of the tasks."""
    targets: list[Targets] = []
    for samples in study.tasks:
        y = as_tensor(samples.y)
        targets += [Targets(y, classes=True)] if samples.task.classes else map(Targets, y.split(1, 1))
    return targets


def _band_set(
    study: Study, x: Tensor, columns: np.ndarray, parts: Sequence[tuple[Tensor, Tensor]]
) -> BandSet:
    """Fit each fold on its own bands. ``parts`` hold the columns and penalties of the folds, and then of the refit."""
    chosen, penalty = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
    train = as_tensor(np.stack([fold.train for fold in study.folds]))
    batches = even_slices(len(train), max(1, _BATCH_FLOATS // (len(x) * chosen.shape[1])))
    names = [(name, samples.task.classes) for samples in study.tasks for name in samples.task.targets]
    held = []
    for (name, classes), targets in zip(names, _targets(study), strict=True):
        predictions = torch.cat(
            [predict_from_bands(x, targets, train[part], penalty[part], chosen[part]) for part in batches]
        )
        held += held_out([name], classes, targets.y.numpy(), study.folds, predictions.numpy())
    in_table = columns[chosen.numpy()]
    return BandSet(in_table[-1], in_table[:-1], held)


def _too_near(bands: Bands, spacing: float) -> np.ndarray:
    """(bands, 2) the first and the last column that lie less than ``spacing`` nm from each band, in its tissue."""
    reach = 0 if are_numbered(bands.wavelengths) else max(spacing - 1e-6, 0)
    ranges = []
    for part in bands.tissues.values():
        nm = bands.wavelengths[part]
        first = np.searchsorted(nm, nm - reach)
        last = np.searchsorted(nm, nm + reach, side="right") - 1
        ranges.append(part.start + np.column_stack([first, last]))
    return np.concatenate(ranges)


def _even_columns(wavelengths: np.ndarray, count: int) -> np.ndarray:
    """The middle bands of ``count`` equal parts of the spectrum. Gaps and joints between tissues take no room."""
    steps = np.diff(wavelengths)
    usual = np.median(np.abs(steps)) if len(steps) else 0
    places = np.cumsum([0, *np.where((steps < 0) | (steps > 10 * usual), usual, steps)])
    columns: list[int] = []
    for middle in (np.arange(count) + 0.5) / count * places[-1]:
        distances = np.abs(places - middle)
        distances[columns] = np.inf
        columns.append(int(distances.argmin()))
    return np.sort(columns)
