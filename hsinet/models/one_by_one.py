"""Models whose members have no arithmetic to share, and so are fitted one by one, side by side on the cores."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.models.base import Model, Pack
from hsinet.numerics.execution import as_tensor, side_by_side

State = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The data of one fit, and all that it may see: a member's training rows that have these targets."""

    x: Tensor  # (rows, bands), preprocessed but not standardised
    y: Tensor  # (rows, outputs), without gaps
    groups: np.ndarray  # (rows,) codes from 0
    folds: np.ndarray  # (rows,) inner folds from 0, rising
    seed: int

    @property
    def sizes(self) -> list[int]:
        """How many rows each inner fold has."""
        return np.unique(self.folds, return_counts=True)[1].tolist()

    def support(self, landmarks: int) -> Tensor:
        """The rows to take a kernel against: all of them, unless that many landmarks would be quicker."""
        most = landmarks if len(self.x) > 2 * landmarks else len(self.x)
        return as_tensor(self.some_rows(most), self.x.device)

    def sample(self, most: int) -> "TrainingSet":
        """The training set of a random choice of rows."""
        rows = self.some_rows(most)
        at, groups = as_tensor(rows, self.x.device), np.unique(self.groups[rows], return_inverse=True)[1]
        return TrainingSet(self.x[at], self.y[at], groups, self.folds[rows], self.seed)

    def some_rows(self, most: int) -> np.ndarray:
        """The numbers of at most so many rows, chosen at random, in their order."""
        return np.sort(np.random.default_rng([self.seed, most]).permutation(len(self.x))[:most])


class OneByOne(Model):
    """The base of a closed-form model: :meth:`learn` fits one :class:`TrainingSet`, and :meth:`answer` predicts.

    Targets with the same gaps share one fit. The fits' tensors are padded with zeros to one shape and kept
    as (members, fits, ...), so ``answer`` must not mind trailing zeros on any axis.

    Example:
        >>> class Mean(OneByOne):
        ...     def learn(self, train):
        ...         return {"mean": train.y.mean(0)}
        ...
        ...     def answer(self, state, x):
        ...         return state["mean"].expand(len(x), -1)
        >>> Mean().preprocess.scale
        True
    """

    place: Tensor  # (members, outputs, 2): each output's fit (-1 if it had no rows), and its column there
    #: Whether numeric targets may share a fit.
    joint: bool = True

    def learn(self, train: TrainingSet) -> State:
        """Fit, and give the tensors that :meth:`answer` needs."""
        raise NotImplementedError

    def answer(self, state: State, x: Tensor) -> Tensor:
        """Preprocessed spectra (rows, bands) to the fit's outputs (rows, outputs)."""
        raise NotImplementedError

    def parts(self, state: State, column: int) -> dict[str, float]:
        """What the fit blends for one of its outputs, by name, and each part's share."""
        return {}

    def blend(self, output: int) -> dict[str, float]:
        fit, column = self.place[0, output].tolist()
        return self.parts(self._state(0, fit), column)

    def thinned(self, samples: Samples, member: Member) -> Member:
        """The member with only the rows that are worth learning from: all, unless a model says otherwise."""
        return member

    def solve(self, pack: Pack) -> None:
        shaped = self.preprocess.fit_transform(pack.x, pack.train)
        known, place, jobs = ~np.isnan(pack.samples.y), self.lay_out(pack), []
        for index, (member, fit) in enumerate(zip(pack.members, place[..., 0], strict=True)):
            for number in range(fit.max() + 1):
                columns = np.flatnonzero(fit == number).tolist()
                jobs.append(
                    (index, number, replace(member, train=member.train & known[:, columns[0]]), columns)
                )

        def learn(job: tuple[int, int, Member, list[int]]) -> State:
            index, _, member, columns = job
            rows, groups, folds = _rows_by_fold(pack.samples, self.thinned(pack.samples, member))
            at = as_tensor(rows, pack.x.device)
            x = shaped[index % len(shaped)].index_select(0, at)
            return self.learn(TrainingSet(x, pack.y[at][:, columns], groups, folds, member.seed))

        # A few large fits each spread their own work, which keeps every core busy and one fit in memory.
        few = len(jobs) < 8 * torch.get_num_threads()
        states = [learn(job) for job in jobs] if few else side_by_side(learn, jobs, pack.x.device)
        for name in list(states[0]):
            parts = [state.pop(name) for state in states]
            most = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
            padded = parts[0].new_zeros(len(place), place[..., 0].max() + 1, *most)
            for (index, number, _, _), part in zip(jobs, parts, strict=True):
                padded[index, number][tuple(map(slice, part.shape))] = part
            self.remember(**{name: padded})

    def lay_out(self, pack: Pack) -> np.ndarray:
        """Decide which targets share a fit in each member. Gives ``place``, and keeps it."""
        known, place = ~np.isnan(pack.samples.y), np.full((len(pack.members), self.task.outputs, 2), -1)
        for index, member in enumerate(pack.members):
            for number, columns in enumerate(self._target_sets(known[member.train])):
                place[index, columns, 0], place[index, columns, 1] = number, range(len(columns))
        self.remember(place=as_tensor(place, pack.x.device))
        return place

    def forward(self, x: Tensor) -> Tensor:
        shaped = self.preprocess.transform(x).expand(len(self.place), -1, -1)
        if x.requires_grad:  # whether gradients are recorded is a matter of each thread
            return torch.stack([self._predicted(index, spectra) for index, spectra in enumerate(shaped)])
        return torch.stack(
            side_by_side(lambda index: self._predicted(index, shaped[index]), range(len(shaped)), x.device)
        )

    def predict_held_out(self, pack: Pack) -> Tensor:
        predicted = pack.y.new_zeros(len(self.place), *pack.y.shape)
        shaped = self.preprocess.transform(pack.x).expand(len(self.place), -1, -1)

        def fill(index: int) -> None:
            for rows in (~pack.train[index]).nonzero()[:, 0].split(2048):
                if len(rows):
                    predicted[index, rows] = self._predicted(index, shaped[index, rows])

        side_by_side(fill, range(len(shaped)), pack.x.device)
        return predicted

    def _predicted(self, index: int, x: Tensor) -> Tensor:
        predicted = x.new_full((len(x), self.task.outputs), torch.nan)
        fit, column = self.place[index].T
        for number in range(int(fit.max()) + 1):
            state = self._state(index, number)
            # cuBLAS picks kernels by address, which the other members' sizes shift.
            if x.device.type != "cpu":
                state = {name: tensor.clone() for name, tensor in state.items()}
            predicted[:, fit == number] = self.answer(state, x)[:, column[fit == number]]
        return predicted

    def _state(self, member: int, fit: int) -> State:
        buffers = self.named_buffers(recurse=False)
        return {name: tensor[member, fit] for name, tensor in buffers if name != "place"}

    def _target_sets(self, known: np.ndarray) -> list[list[int]]:
        sets: dict[object, list[int]] = {}
        for column in np.flatnonzero(known.any(0)).tolist():
            gaps = known[:, column].tobytes() if self.joint or self.task.classes else column
            sets.setdefault(gaps, []).append(column)
        return list(sets.values())


def _rows_by_fold(samples: Samples, member: Member) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A member's rows, by inner fold and then by group, with their group codes and folds."""
    groups = samples.groups
    if np.ptp(groups[member.train]) == 0:  # with one group to learn from, only its rows can be held out
        samples = replace(samples, groups=np.arange(len(groups)))
    folds = samples.inner_folds(member)
    rows = np.flatnonzero(member.train)
    rows = rows[np.lexsort((groups[rows], folds[rows]))]
    return rows, np.unique(samples.groups[rows], return_inverse=True)[1], folds[rows]
