"""Band selection: find the few bands that a cheap sensor needs, and score that choice on held-out groups.

Each outer fold chooses its bands and its ridge penalty from its own training rows. To score a penalty, the whole search
is repeated on each inner fold. All these searches run together as one batch. The spectra get no scatter correction and
no derivative, because those need bands that the sensor will not measure.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hsinet.evaluation.held_out import HeldOut, collect_held_out
from hsinet.evaluation.splits import Member, refit_member
from hsinet.evaluation.study import Study
from hsinet.formats.bands import Bands, are_numbered
from hsinet.numerics.arrays import centre_targets, even_slices
from hsinet.numerics.execution import as_tensor
from hsinet.solvers.band_search import Targets, predict_from_bands, search_bands

#: The ridge penalties to try, as shares of a band's variance. Noisy instruments need the largest.
PENALTIES = (1e-2, 1e-4, 1e-6)
# Bands are chosen on a random sample of this many rows, for speed; the regression uses all rows.
_SEARCH_ROWS = 3000
# That sample is extended to this many training rows for each fold and target, if possible.
_MIN_TRAINING_ROWS = 1000
_BATCH_FLOATS = 2**22  # values in the largest tensor of one batch of searches


@dataclass(frozen=True, eq=False)
class BandSet:
    """The bands that were chosen for one number of bands, and the held-out predictions from such a choice."""

    columns: np.ndarray  # (count,) as chosen on all rows
    fold_columns: np.ndarray  # (folds, count) as chosen in each fold
    held_out: list[HeldOut]  # by target, in the order of the tasks


def validate_bands(
    study: Study, columns: np.ndarray, most: int, spacing: float
) -> tuple[list[BandSet], list[BandSet]]:
    """Choose and cross-validate sets of 1 to ``most`` bands, and evenly spaced sets for comparison.

    Args:
        study: The data and the folds. All its tasks must have the same bands.
        columns: The positions of the bands that may be chosen.
        most: The largest number of bands.
        spacing: The smallest distance between two chosen bands, in nm, where that is possible.

    Returns:
        The results of the chosen bands and of the evenly spaced bands, each with an item per number of bands.
    """
    spectra = study.tasks[0].x
    x = as_tensor(spectra if len(columns) == spectra.shape[1] else spectra[:, columns])
    # Bands are chosen in each outer fold, and once more on all rows.
    members = [*study.folds, refit_member(study.folds)]
    search = _NestedSearch(study, x)
    bands = study.tasks[0].task.bands[columns]
    even_columns = [_even_columns(bands.wavelengths, count + 1) for count in range(most)]
    too_near = as_tensor(_neighbour_ranges(bands, spacing))
    outputs = max(samples.task.outputs for samples in study.tasks)
    floats_per_fold = search.members_per_fold * (most + outputs) * max(search.x.shape)
    chosen_batches = []  # by batch of folds, and then by number of bands
    even_batches = []
    for batch in even_slices(len(members), max(1, _BATCH_FLOATS // floats_per_fold)):
        train, scored = search.masks(members[batch])
        penalty = torch.tensor(PENALTIES, dtype=x.dtype).repeat(len(train) // len(PENALTIES))
        chosen = search_bands(search.x, search.targets, train, penalty, most, too_near)
        chosen_batches.append(list(search.choose_penalties(chosen, train, scored, penalty)))
        even = (as_tensor(positions).expand(len(train), -1) for positions in even_columns)
        even_batches.append(list(search.choose_penalties(even, train, scored, penalty)))
    return (
        [_cross_validate_bands(study, x, columns, parts) for parts in zip(*chosen_batches, strict=True)],
        [_cross_validate_bands(study, x, columns, parts) for parts in zip(*even_batches, strict=True)],
    )


class _NestedSearch:
    """The inner cross-validation that chooses each outer fold's bands and ridge penalty.

    A *member* is one search. Members are ordered as (outer folds, inner folds + 1, penalties), where the extra inner
    fold trains on all of the outer fold's training rows.
    """

    def __init__(self, study: Study, x: Tensor) -> None:
        """Take the sample of rows on which bands are chosen, from the spectra ``x`` (rows, bands) and the targets.

        Each outer fold gets several searches (*members*): for each ridge penalty, one without each inner fold and one
        on all its training rows.
        """
        self.study = study
        self.rows = _search_rows(study)
        self.x = x[self.rows]
        self.targets = [Targets(part.y[self.rows], part.classes) for part in _target_tensors(study)]
        self.inner_folds = study.tasks[0].inner_fold_count
        self.members_per_fold = (self.inner_folds + 1) * len(PENALTIES)

    def masks(self, folds: Sequence[Member]) -> tuple[Tensor, Tensor]:
        """Return the masks (searches, rows) of each band search's training rows and of its validation rows.

        For each outer fold and ridge penalty, there is a search without each inner fold, and one on all training rows.

        The searches on all of an outer fold's training rows have no validation rows.
        """
        groups = self.study.groups
        labels = next((samples.labels for samples in self.study.tasks if samples.task.classes), None)
        train = []
        scored = []
        for fold in folds:
            # If a fold trains on a single group, that group's rows are split.
            units = groups if np.ptp(groups[fold.train]) else np.arange(len(groups))
            inner = fold.inner_folds(units, self.inner_folds, labels)[self.rows]
            for number in range(self.inner_folds + 1):
                train.append((inner >= 0) & (inner != number))
                scored.append(inner == number)
        return (
            as_tensor(np.repeat(train, len(PENALTIES), axis=0)),
            as_tensor(np.repeat(scored, len(PENALTIES), axis=0)),
        )

    def choose_penalties(
        self, choices: Iterable[Tensor], train: Tensor, scored: Tensor, penalty: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Choose each outer fold's ridge penalty by its inner validation error, for each number of bands.

        A *member* is one search for bands. They are ordered as (outer folds, inner folds + 1, penalties). The extra
        inner fold trains on all the outer fold's training rows, and gives the bands that are returned.

        Args:
            choices: For each number of bands, the columns (members, count) that each search chose.
            train: (members, rows) each search's training rows.
            scored: (members, rows) each search's validation rows.
            penalty: (members,) each search's penalty.

        Yields:
            Each outer fold's columns (folds, count) under its best penalty, and that penalty (folds,).
        """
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
    """Return the ascending numbers of the rows on which bands are chosen: a random sample of a large table.

    Rows are added for a target with few values, and for a fold with few training rows.
    """
    order = np.random.default_rng(study.folds[0].seed).permutation(len(study.groups))
    is_used = np.zeros(len(order), bool)
    is_used[order[:_SEARCH_ROWS]] = True
    for targets in _target_tensors(study):
        known = order[~targets.y[order, 0].isnan().numpy()]
        for fold in study.folds:
            is_used[known[fold.train[known]][:_MIN_TRAINING_ROWS]] = True
    return np.flatnonzero(is_used)


def _target_tensors(study: Study) -> list[Targets]:
    """Return the values of each of the study's targets as tensors, in the order of the tasks."""
    targets: list[Targets] = []
    for samples in study.tasks:
        y = as_tensor(samples.y)
        if samples.task.classes:
            targets.append(Targets(y, classes=True))
        else:
            targets += map(Targets, y.split(1, 1))
    return targets


def _cross_validate_bands(
    study: Study, x: Tensor, columns: np.ndarray, parts: Sequence[tuple[Tensor, Tensor]]
) -> BandSet:
    """Fit a ridge regression in each outer fold on that fold's own bands, and predict its held-out rows.

    Args:
        study: The targets and the folds.
        x: (rows, candidate bands) the spectra.
        columns: The candidate bands' positions in the table.
        parts: In batches, the chosen bands and the penalty of each fold. The last item is the choice on all rows.
    """
    chosen, penalty = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
    train = as_tensor(np.stack([fold.train for fold in study.folds]))
    batches = even_slices(len(train), max(1, _BATCH_FLOATS // (len(x) * chosen.shape[1])))
    names = [(name, samples.task.classes) for samples in study.tasks for name in samples.task.targets]
    held = []
    for (name, classes), targets in zip(names, _target_tensors(study), strict=True):
        predictions = torch.cat(
            [predict_from_bands(x, targets, train[part], penalty[part], chosen[part]) for part in batches]
        )
        held += collect_held_out([name], classes, targets.y.numpy(), study.folds, predictions.numpy())
    in_table = columns[chosen.numpy()]
    return BandSet(in_table[-1], in_table[:-1], held)


def _neighbour_ranges(bands: Bands, spacing: float) -> np.ndarray:
    """Return (bands, 2): the first and the last band of the same tissue within ``spacing`` nm of each band."""
    # Bands that are only numbered have no distance in nm, so each is its own range.
    reach = 0 if are_numbered(bands.wavelengths) else max(spacing - 1e-6, 0)
    ranges = []
    for part in bands.tissues.values():
        nm = bands.wavelengths[part]
        first = np.searchsorted(nm, nm - reach)
        last = np.searchsorted(nm, nm + reach, side="right") - 1
        ranges.append(part.start + np.column_stack([first, last]))
    return np.concatenate(ranges)


def _even_columns(wavelengths: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of ``count`` evenly spaced bands: the middles of equal parts of the spectrum.

    A gap in the wavelengths, or the join between two tissues, counts as one ordinary step.
    """
    steps = np.diff(wavelengths)
    median_step = np.median(np.abs(steps)) if len(steps) else 0
    positions = np.cumsum([0, *np.where((steps < 0) | (steps > 10 * median_step), median_step, steps)])
    columns: list[int] = []
    for middle in (np.arange(count) + 0.5) / count * positions[-1]:
        distances = np.abs(positions - middle)
        distances[columns] = np.inf
        columns.append(int(distances.argmin()))
    return np.sort(columns)
