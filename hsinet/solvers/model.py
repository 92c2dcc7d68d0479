"""The base classes of all models, in plain torch.

A *member* is one fit: a set of training rows, a seed and some settings, such as one fold of a cross-validation. A
*pack* is several members that are fitted together. A model's tensors have the members along their first axis.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.errors import InputError
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.idle import ConfigContext, IdleRule
from hsinet.numerics.arrays import fold_sizes
from hsinet.numerics.execution import CPU, as_tensor, exact_float32, parallel_map
from hsinet.preprocessing.pipeline import Preprocess

_FORWARD_BYTES = 64 * 2**20  # the memory that one chunk of rows may use in ``predict``
#: Fitted tensors by name.
State = dict[str, Tensor]
#: Trains the networks of ``mlp_blend`` and gives their weights. It is ``training.packs.train_view_networks``.
TrainNetworks = Callable[..., State]


@dataclass(frozen=True, eq=False)
class Pack:
    """The data of several fits (members) that run together, on the model's device."""

    samples: Samples
    members: Sequence[Member]
    x: Tensor  # (rows, bands) float64
    y: Tensor  # (rows, outputs) float64, NaN where missing
    train: Tensor  # (members, rows) bool; never a row without any target
    train_networks: TrainNetworks

    def inner_folds(self) -> Tensor:
        """Return each fit's inner fold number for each row (fits, rows), or -1 for a non-training row."""
        folds = np.stack([self.samples.inner_folds(member) for member in self.members])
        return torch.as_tensor(folds, device=self.x.device)


class TorchModel(nn.Module):
    """The base class of all models. One instance holds several fits that run together, such as a set of folds.

    Each fit is called a member, and together they are a pack. A closed-form model implements :meth:`solve` and
    :meth:`forward`. It keeps all that it learns in buffers whose first axis runs over the members (or has several
    consecutive entries for each member). Saving and loading one member then need no further code.
    """

    #: Settings that may differ between the members of one pack, through ``Member.settings``.
    per_member: ClassVar[tuple[str, ...]] = ()
    #: Whether the model is trained by gradient descent, so that ``trainer.max_epochs`` applies.
    iterative: ClassVar[bool] = False
    #: Whether the model tries several pretreatments by itself. ``benchmark`` then gives it raw spectra.
    chooses_treatments: ClassVar[bool] = False
    #: The settings of the ``Preprocess`` that is used if none is given.
    default_preprocess: ClassVar[Mapping[str, Any]] = {}
    #: Maps buffer names in files of version 0.1 to today's names. It is per class, so users' buffers are safe.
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
            lambda use: use.has_only_numeric_targets or use.command == "select",
            "on numbers. Leave it out, or add task=classification if they are class codes.",
            unless="model.class_weight=null",
        ),
        IdleRule(
            "model.joint",
            lambda use: use.fits_traits_separately,
            "unless there are several numeric targets that use the same bands.",
            unless="model.joint=false",
        ),
        IdleRule(
            "model.rank model.head.rank",
            lambda use: use.fits_traits_separately,
            "unless there are several numeric targets that use the same bands.",
            unless="model.rank=1 model.rank=null model.head.rank=1 model.head.rank=null",
        ),
    )
    task: Task

    def __init__(self, preprocess: Preprocess | None = None) -> None:
        super().__init__()
        self.preprocess = Preprocess(**self.default_preprocess) if preprocess is None else preprocess
        self.members: Sequence[Member] = [Member(np.zeros(0, bool))]

    @classmethod
    def uses_inner_folds(cls, use: ConfigContext) -> bool:
        """Return whether the model may use inner cross-validation under the settings in ``use``.

        Only hsinet's built-in models are asked. The answer decides whether settings for inner folds have any effect.
        """
        return True

    @classmethod
    def trains_networks(cls, use: ConfigContext) -> bool:
        """Return whether this closed-form model trains networks inside ``solve`` under the settings in ``use``."""
        return False

    @property
    def device(self) -> torch.device:
        """The device of the model's tensors, or the CPU if it has none yet."""
        tensor = next(chain(self.parameters(), self.buffers()), None)
        return CPU if tensor is None else tensor.device

    def bind(self, task: Task) -> None:
        """Set the model up for the bands and targets in ``task``. It is called before fitting and before loading.

        Raises InputError if a model that is no network has preprocessing that only networks support.
        """
        self.task = task
        self.preprocess.bind(task.bands)
        network_settings = self.preprocess.for_networks
        if network_settings and not self.iterative:
            raise InputError(
                f"preprocess.{network_settings[0]} is for networks only. Choose another preprocess, or model=mlp."
            )

    def check_for_commands(self, task: Task) -> None:
        """Raise ``InputError`` if hsinet's commands should not run this model on the bands and targets in ``task``.

        Some combinations work in a user's own Lightning Trainer, but in a command they would fail or are probably a
        mistake. By default every task is accepted.
        """

    def for_commands(self, settings: Mapping[str, Any], state: Mapping[str, Tensor] | None) -> "TorchModel":
        """Return the model that hsinet's commands should fit or load: this model, unless a subclass swaps it.

        ``settings`` are the constructor's arguments, and ``state`` is the saved state if the model is being loaded.
        """
        return self

    def epochs(self, max_epochs: int | None) -> int:
        """Return the largest number of epochs to train for, given the setting ``trainer.max_epochs``.

        The default is 300. A model that is not trained by gradient descent needs 1.
        """
        return (max_epochs or 300) if self.iterative else 1

    def solve(self, pack: Pack) -> None:
        """Fit each training set in ``pack`` in closed form, and store the results with :meth:`remember`."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """Predict from raw spectra (rows, bands).

        Returns:
            (members, rows, outputs): values in the traits' units, or class probabilities. A member is one fit.
        """
        raise NotImplementedError

    def member_bytes(self, samples: Samples) -> int:
        """Estimate the bytes of memory that each of the simultaneous fits (members) needs for these samples."""
        rows, bands = samples.x.shape
        return 8 * (4 * (rows + bands) * samples.task.outputs + rows * self.row_floats())

    def row_floats(self) -> int:
        """Estimate how many numbers :meth:`forward` holds in memory for each fit and row."""
        return 4 * len(self.task.bands) if self.preprocess.per_member else self.task.outputs

    def best_pack_size(self, device: torch.device) -> int | None:
        """Return the number of fits above which running them together gets slower, or None for no limit."""
        return None

    def parameter_count(self) -> int:
        """Return the number of fitted values in one fit (member) of the model."""
        return sum(tensor.numel() for tensor in self.state_dict().values()) // len(self.members)

    def diagnostics(self) -> dict[str, np.ndarray]:
        """Return details of the fit for the report, by name. Every array's first axis runs over the fits."""
        return {}

    def blend(self, output: int) -> dict[str, float]:
        """Return the names and weights of the sub-models that the first fit averages for one output.

        The result is empty for a model that is not a blend.
        """
        return {}

    def linear(self) -> tuple[Tensor, Tensor] | None:
        """Return the first fit's coefficients (bands, outputs) and intercepts (outputs,) on raw spectra.

        The result is None if the model is not linear in the raw spectra.
        """
        return None

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """Predict (fits, rows, outputs) from raw spectra (rows, bands), in chunks of rows to limit memory."""
        row_bytes = 8 * (len(self.members) * self.row_floats() + x.shape[1])
        chunk_rows = max(16, _FORWARD_BYTES // row_bytes)
        with exact_float32:
            first = self.forward(x[:chunk_rows])
            predicted = first.new_empty(len(first), len(x), *first.shape[2:])
            for start in range(0, len(x), chunk_rows):
                predicted[:, start : start + chunk_rows] = (
                    self.forward(x[start : start + chunk_rows]) if start else first
                )
        return predicted

    def predict_held_out(self, pack: Pack) -> Tensor:
        """Predict the rows that each member (one of the fits in ``pack``) did not train on.

        The result is (members, rows, outputs). Its values for a member's training rows are undefined.
        """
        return self.predict(pack.x)

    def member_setting(self, member: Member, name: str) -> Any:
        """Return one fit's value of the setting ``name``: that in ``member.settings``, or else the model's."""
        return member.settings.get(name, getattr(self, name))

    def setting(self, name: str) -> list[Any]:
        """Return the value of the setting ``name`` for each fit (member). The setting must be in ``per_member``."""
        return [self.member_setting(member, name) for member in self.members]

    def remember(self, **fitted: Tensor) -> None:
        """Register fitted tensors as buffers, so that they are saved. Their first axis runs over the fits."""
        for name, tensor in fitted.items():
            self.register_buffer(name, tensor)

    def member_state(self, index: int) -> dict[str, Tensor]:
        """Return a CPU copy of the tensors of one fit (member), as the state dict of a model with only that fit."""
        return {
            name: tensor.unflatten(0, (len(self.members), -1))[index].cpu().contiguous().clone()
            for name, tensor in self.state_dict().items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Load one fit's tensors, as :meth:`member_state` returned them, and switch to evaluation mode."""
        for name, tensor in state.items():
            module_path, _, buffer_name = self.renamed_buffers.get(name, name).rpartition(".")
            self.get_submodule(module_path).register_buffer(buffer_name, tensor)
        self.eval()

    def own_modules(self) -> list[nn.Module]:
        """Return the trained instances of the user's own ``nn.Module``, if the model has any.

        From this call on, the model predicts by calling those instances.
        """
        return []


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The data of one fit: its training rows that have values for its targets, sorted by inner fold."""

    x: Tensor  # (rows, bands), preprocessed but not standardised
    y: Tensor  # (rows, outputs), without gaps
    groups: np.ndarray  # (rows,) codes from 0
    folds: np.ndarray  # (rows,) inner fold numbers from 0, in ascending order
    seed: int
    train_networks: TrainNetworks | None = None

    @property
    def sizes(self) -> list[int]:
        """The number of rows in each inner fold."""
        return fold_sizes(self.folds)

    def support(self, landmarks: int) -> Tensor:
        """Return the numbers of the support rows, against which a kernel is evaluated.

        These are all rows if there are at most ``2 * landmarks``, and otherwise ``landmarks`` random rows.
        """
        most = landmarks if len(self.x) > 2 * landmarks else len(self.x)
        return as_tensor(self.random_rows(most), self.x.device)

    def sample(self, most: int) -> "TrainingSet":
        """Return a training set with a random sample of at most ``most`` of these rows."""
        rows = self.random_rows(most)
        index = as_tensor(rows, self.x.device)
        groups = np.unique(self.groups[rows], return_inverse=True)[1]
        return replace(self, x=self.x[index], y=self.y[index], groups=groups, folds=self.folds[rows])

    def random_rows(self, most: int) -> np.ndarray:
        """Return at most ``most`` random row numbers in ascending order. The same seed gives the same rows."""
        return np.sort(np.random.default_rng([self.seed, most]).permutation(len(self.x))[:most])


class _FitJob(NamedTuple):
    """One call of :meth:`OneByOneModel.learn`."""

    member_index: int
    fit_index: int  # among the member's fits
    member: Member  # with only the training rows that have these targets
    columns: list[int]  # of the targets


class OneByOneModel(TorchModel):
    """The base class of models that are written for a single fit. Several fits run in parallel threads.

    :meth:`learn` fits one :class:`TrainingSet`, and :meth:`answer` predicts. Targets that are missing in the same
    rows share one fit. The tensors of all fits are padded with zeros to one shape and stored as (members, fits,
    ...), so ``answer`` must accept trailing zeros on any axis.
    """

    place: Tensor  # (members, outputs, 2): each output's fit (-1 if it had no rows), and its column there
    #: Whether numeric targets may share a fit.
    joint: bool = True

    def learn(self, train: TrainingSet) -> State:
        """Fit the model to one training set, and return the tensors that :meth:`answer` needs to predict."""
        raise NotImplementedError

    def answer(self, state: State, x: Tensor) -> Tensor:
        """Predict (rows, outputs) from preprocessed spectra (rows, bands), using the ``state`` of :meth:`learn`."""
        raise NotImplementedError

    def parts(self, state: State, column: int) -> dict[str, float]:
        """Return the names and weights of the sub-models that one fit averages for its output ``column``."""
        return {}

    def blend(self, output: int) -> dict[str, float]:
        """Return the names and weights of the sub-models that the first fit averages for one output."""
        fit, column = self.place[0, output].tolist()
        return self.parts(self._state(0, fit), column)

    def subsample_member(self, samples: Samples, member: Member) -> Member:
        """Return ``member`` (one fit's training rows and seed) unchanged. A subclass may keep only some rows."""
        return member

    def solve(self, pack: Pack) -> None:
        """Call :meth:`learn` for each training set (member) in ``pack`` and each set of targets.

        The results are padded with zeros to one shape, and stored as buffers.
        """
        spectra = self.preprocess.fit_transform(pack.x, pack.train)
        known = ~np.isnan(pack.samples.y)
        fit_of_output = self.assign_targets_to_fits(pack)[..., 0]  # (members, outputs)
        jobs = []
        for member_index, member in enumerate(pack.members):
            for fit_index in range(fit_of_output[member_index].max() + 1):
                columns = np.flatnonzero(fit_of_output[member_index] == fit_index).tolist()
                with_targets = replace(member, train=member.train & known[:, columns[0]])
                jobs.append(_FitJob(member_index, fit_index, with_targets, columns))

        def run_job(job: _FitJob) -> State:
            """Select one job's training rows and targets, and fit them."""
            rows, groups, folds = _rows_by_fold(pack.samples, self.subsample_member(pack.samples, job.member))
            index = as_tensor(rows, pack.x.device)
            x = spectra[job.member_index % len(spectra)].index_select(0, index)
            y = pack.y[index][:, job.columns]
            return self.learn(TrainingSet(x, y, groups, folds, job.member.seed, pack.train_networks))

        # A few fits run one after another, each on all cores. Only one of them is then in memory.
        few = len(jobs) < 8 * torch.get_num_threads()
        states = [run_job(job) for job in jobs] if few else parallel_map(run_job, jobs, pack.x.device)
        for name in list(states[0]):
            tensors = [state.pop(name) for state in states]
            largest_shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
            padded = tensors[0].new_zeros(len(pack.members), fit_of_output.max() + 1, *largest_shape)
            for job, tensor in zip(jobs, tensors, strict=True):
                padded[job.member_index, job.fit_index][tuple(map(slice, tensor.shape))] = tensor
            self.remember(**{name: padded})

    def assign_targets_to_fits(self, pack: Pack) -> np.ndarray:
        """Decide which targets are fitted together, for each training set (member) in ``pack``.

        The result is returned, and also stored as the buffer ``place``. It is (members, outputs, 2): each output's fit
        number, and its column in that fit.
        """
        known = ~np.isnan(pack.samples.y)
        place = np.full((len(pack.members), self.task.outputs, 2), -1)
        for member_index, member in enumerate(pack.members):
            for fit_index, columns in enumerate(self._target_sets(known[member.train])):
                place[member_index, columns, 0] = fit_index
                place[member_index, columns, 1] = range(len(columns))
        self.remember(place=as_tensor(place, pack.x.device))
        return place

    def forward(self, x: Tensor) -> Tensor:
        """Predict (members, rows, outputs) from raw spectra (rows, bands), by calling :meth:`answer` for each fit.

        A member is the model for one training set, such as one fold.
        """
        spectra = self.preprocess.transform(x).expand(len(self.place), -1, -1)
        if x.requires_grad:  # torch's gradient mode is set per thread, so stay on this thread
            return torch.stack([self._predict_member(index, own) for index, own in enumerate(spectra)])
        return torch.stack(
            parallel_map(
                lambda index: self._predict_member(index, spectra[index]), range(len(spectra)), x.device
            )
        )

    def predict_held_out(self, pack: Pack) -> Tensor:
        """Predict only the held-out rows of each member (the model for one training set in ``pack``).

        The result (members, rows, outputs) is zero in the other rows.
        """
        predicted = pack.y.new_zeros(len(self.place), *pack.y.shape)
        spectra = self.preprocess.transform(pack.x).expand(len(self.place), -1, -1)

        def predict_member(index: int) -> None:
            for rows in (~pack.train[index]).nonzero()[:, 0].split(2048):
                if len(rows):
                    predicted[index, rows] = self._predict_member(index, spectra[index, rows])

        parallel_map(predict_member, range(len(spectra)), pack.x.device)
        return predicted

    def _predict_member(self, index: int, x: Tensor) -> Tensor:
        """Predict (rows, outputs) from preprocessed spectra, by the model for training set ``index`` (a member).

        A target that had no training rows gets NaN.
        """
        predicted = x.new_full((len(x), self.task.outputs), torch.nan)
        fit, column = self.place[index].T
        for number in range(int(fit.max()) + 1):
            state = self._state(index, number)
            # The GPU's algorithm depends on memory alignment. With a copy, other members cannot affect the result.
            if x.device.type != "cpu":
                state = {name: tensor.clone() for name, tensor in state.items()}
            predicted[:, fit == number] = self.answer(state, x)[:, column[fit == number]]
        return predicted

    def _state(self, member: int, fit: int) -> State:
        """Return the zero-padded tensors from :meth:`learn` for one training set (``member``) and set of targets."""
        buffers = self.named_buffers(recurse=False)
        return {name: tensor[member, fit] for name, tensor in buffers if name != "place"}

    def _target_sets(self, known: np.ndarray) -> list[list[int]]:
        """Return the lists of target columns that share a fit, given which values are ``known`` (rows, outputs).

        Classes and ``joint`` targets share a fit if they are known in the same rows. Other targets each get their
        own.
        """
        sets: dict[object, list[int]] = {}
        for column in np.flatnonzero(known.any(0)).tolist():
            key = known[:, column].tobytes() if self.joint or self.task.classes else column
            sets.setdefault(key, []).append(column)
        return list(sets.values())


def _rows_by_fold(samples: Samples, member: Member) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one fit's training row numbers, sorted by inner fold and then group, and their groups and folds."""
    groups = samples.groups
    if np.ptp(groups[member.train]) == 0:  # with only one group, the inner folds must split its rows
        samples = replace(samples, groups=np.arange(len(groups)))
    folds = samples.inner_folds(member)
    rows = np.flatnonzero(member.train)
    rows = rows[np.lexsort((groups[rows], folds[rows]))]
    return rows, np.unique(samples.groups[rows], return_inverse=True)[1], folds[rows]
