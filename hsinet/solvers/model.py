"""The base classes of every model, in plain torch. One fit is a whole pack of members: folds, seeds or settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.errors import InputError
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.idle import IdleRule, Use
from hsinet.numerics.execution import CPU, as_tensor, exact_float32, side_by_side
from hsinet.preprocessing.pipeline import Preprocess

_FORWARD_BYTES = 64 * 2**20
State = dict[str, Tensor]
#: Trains the networks of ``mlp_blend`` and gives their weights. It is ``training.packs.train_view_networks``.
TrainNetworks = Callable[..., State]


@dataclass(frozen=True, eq=False)
class Pack:
    """The data of one fit, on the model's device."""

    samples: Samples
    members: Sequence[Member]
    x: Tensor  # (rows, bands) float64
    y: Tensor  # (rows, outputs) float64, NaN where missing
    train: Tensor  # (members, rows) bool; never a row without any target
    train_networks: TrainNetworks

    def inner_folds(self) -> Tensor:
        """(members, rows): each training row's inner fold, and -1 elsewhere."""
        folds = np.stack([self.samples.inner_folds(member) for member in self.members])
        return torch.as_tensor(folds, device=self.x.device)


class TorchModel(nn.Module):
    """A model over the member axis. A closed-form model implements :meth:`solve` and :meth:`forward`.

    All that is learnt lives in buffers whose first axis runs over the members (or a multiple of them, member by
    member). That is all it takes to cut one member out of a pack, save it and load it.
    """

    #: Settings that may differ between the members of one pack, through ``Member.settings``.
    per_member: ClassVar[tuple[str, ...]] = ()
    #: Whether it is trained by gradient, so that ``trainer.max_epochs`` applies.
    iterative: ClassVar[bool] = False
    #: Whether it tries treatments of the spectra by itself. A benchmark then offers it the spectra as measured.
    chooses_treatments: ClassVar[bool] = False
    #: The settings of its ``Preprocess``, if it is given none.
    default_preprocess: ClassVar[Mapping[str, Any]] = {}
    #: Buffers that files of 0.1 hold under another name. Each class has its own, since users name buffers too.
    renamed_buffers: ClassVar[Mapping[str, str]] = {}
    #: Whether a fit may depend on the seed.
    is_random: ClassVar[bool] = True
    #: When settings have no effect on this model. See :mod:`hsinet.idle`.
    idle_rules: ClassVar[tuple[IdleRule, ...]] = (
        IdleRule(
            "augment augment.*",
            lambda use: use.closed_form,
            "except on single networks, such as model=mlp and your own modules.",
            unless="augment=none",
        ),
        IdleRule(
            "model.class_weight",
            lambda use: use.numbers_only or use.command == "select",
            "on numbers. Leave it out, or add task=classification if they are class codes.",
            unless="model.class_weight=null",
        ),
        IdleRule(
            "model.joint",
            lambda use: use.single_traits,
            "without several numeric targets that share their bands.",
            unless="model.joint=false",
        ),
        IdleRule(
            "model.rank model.head.rank",
            lambda use: use.single_traits,
            "without several numeric targets that share their bands.",
            unless="model.rank=1 model.rank=null model.head.rank=1 model.head.rank=null",
        ),
    )
    task: Task

    def __init__(self, preprocess: Preprocess | None = None) -> None:
        super().__init__()
        self.preprocess = Preprocess(**self.default_preprocess) if preprocess is None else preprocess
        self.members: Sequence[Member] = [Member(np.zeros(0, bool))]

    @classmethod
    def uses_inner_folds(cls, use: Use) -> bool:
        """Whether a model with these settings may choose anything on inner folds. Asked only of hsinet's own."""
        return True

    @classmethod
    def trains_networks(cls, use: Use) -> bool:
        """Whether ``solve`` trains networks under these settings, for a number of steps that the model sets."""
        return False

    @property
    def device(self) -> torch.device:
        """Where its tensors are."""
        tensor = next(chain(self.parameters(), self.buffers()), None)
        return CPU if tensor is None else tensor.device

    def bind(self, task: Task) -> None:
        """Take on the task's shapes. Called before fitting and before loading."""
        self.task = task
        self.preprocess.bind(task.bands)
        if (settings := self.preprocess.for_networks) and not self.iterative:
            raise InputError(
                f"preprocess.{settings[0]} is for networks. Choose another preprocess, or model=mlp."
            )

    def check_for_commands(self, task: Task) -> None:
        """Refuse what works in a user's Trainer, but in hsinet's commands cannot work or is probably a mistake."""

    def for_commands(self, settings: Mapping[str, Any], state: Mapping[str, Tensor] | None) -> "TorchModel":
        """The model that hsinet's commands use in its place, given its settings and any saved state."""
        return self

    def epochs(self, max_epochs: int | None) -> int:
        """The most epochs that the engine runs, under this ``trainer.max_epochs``."""
        return (max_epochs or 300) if self.iterative else 1

    def solve(self, pack: Pack) -> None:
        """Fit every member."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """Raw spectra (rows, bands) to (members, rows, outputs): the traits' units, or class probabilities."""
        raise NotImplementedError

    def member_bytes(self, samples: Samples) -> int:
        """Roughly the memory that one more member takes while fitting."""
        rows, bands = samples.x.shape
        return 8 * (4 * (rows + bands) * samples.task.outputs + rows * self.row_floats())

    def row_floats(self) -> int:
        """Roughly how many numbers ``forward`` holds per member and row."""
        return 4 * len(self.task.bands) if self.preprocess.per_member else self.task.outputs

    def best_pack_size(self, device: torch.device) -> int | None:
        """The count of members beyond which a pack gets slower, if there is one."""
        return None

    def parameter_count(self) -> int:
        """How many numbers one member has learnt."""
        return sum(tensor.numel() for tensor in self.state_dict().values()) // len(self.members)

    def diagnostics(self) -> dict[str, np.ndarray]:
        """What the fit showed, for the report. Every array has the member axis first."""
        return {}

    def blend(self, output: int) -> dict[str, float]:
        """The parts, by name, that the first member blends for an output, and each one's share."""
        return {}

    def linear(self) -> tuple[Tensor, Tensor] | None:
        """Coefficients (bands, outputs) and intercepts on raw spectra, if the first member is that simple."""
        return None

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """:meth:`forward` for any number of rows, in pieces."""
        rows = max(16, _FORWARD_BYTES // (8 * (len(self.members) * self.row_floats() + x.shape[1])))
        with exact_float32:
            first = self.forward(x[:rows])
            predicted = first.new_empty(len(first), len(x), *first.shape[2:])
            for start in range(0, len(x), rows):
                predicted[:, start : start + rows] = self.forward(x[start : start + rows]) if start else first
        return predicted

    def predict_held_out(self, pack: Pack) -> Tensor:
        """(members, rows, outputs), of which only rows outside a member's training set need be right."""
        return self.predict(pack.x)

    def setting(self, name: str) -> list[Any]:
        """Each member's value of a ``per_member`` setting."""
        return [member.settings.get(name, getattr(self, name)) for member in self.members]

    def remember(self, **fitted: Tensor) -> None:
        """Keep fitted tensors, each with the member axis first."""
        for name, tensor in fitted.items():
            self.register_buffer(name, tensor)

    def member_state(self, index: int) -> dict[str, Tensor]:
        """One member's state, as that of a pack of one."""
        return {
            name: tensor.unflatten(0, (len(self.members), -1))[index].cpu().contiguous().clone()
            for name, tensor in self.state_dict().items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Become the pack of one that :meth:`member_state` gave."""
        for name, tensor in state.items():
            owner, _, leaf = self.renamed_buffers.get(name, name).rpartition(".")
            self.get_submodule(owner).register_buffer(leaf, tensor)
        self.eval()

    def own_modules(self) -> list[nn.Module]:
        """The trained instances of a user's module, as ordinary modules that the model calls from now on."""
        return []


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The data of one fit, and all that it may see: a member's training rows that have these targets."""

    x: Tensor  # (rows, bands), preprocessed but not standardised
    y: Tensor  # (rows, outputs), without gaps
    groups: np.ndarray  # (rows,) codes from 0
    folds: np.ndarray  # (rows,) inner folds from 0, rising
    seed: int
    train_networks: TrainNetworks | None = None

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
        return replace(self, x=self.x[at], y=self.y[at], groups=groups, folds=self.folds[rows])

    def some_rows(self, most: int) -> np.ndarray:
        """The numbers of at most so many rows, chosen at random, in their order."""
        return np.sort(np.random.default_rng([self.seed, most]).permutation(len(self.x))[:most])


class OneByOneModel(TorchModel):
    """A model whose members share no arithmetic, and so are fitted one by one, side by side on the cores.

    :meth:`learn` fits one :class:`TrainingSet`, and :meth:`answer` predicts. Targets with the same gaps share one
    fit. The fits' tensors are padded with zeros to one shape and kept as (members, fits, ...), so ``answer`` must not
    mind trailing zeros on any axis.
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
            y = pack.y[at][:, columns]
            return self.learn(TrainingSet(x, y, groups, folds, member.seed, pack.train_networks))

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
