"""The base class of all models. In hsinet's Trainer one fit is a whole pack of members; in a user's, one model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
import torch
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from hsinet.errors import InputError
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.models.lightning import checkpoints, lone
from hsinet.models.lightning.steps import Steps
from hsinet.numerics.execution import as_tensor, exact_float32, ordinary_autograd
from hsinet.preprocessing.pipeline import Preprocess

_FORWARD_BYTES = 64 * 2**20


@dataclass(frozen=True, eq=False)
class Pack:
    """The data of one fit, on the model's device."""

    samples: Samples
    members: Sequence[Member]
    x: Tensor  # (rows, bands) float64
    y: Tensor  # (rows, outputs) float64, NaN where missing
    train: Tensor  # (members, rows) bool; never a row without any target

    def inner_folds(self) -> Tensor:
        """(members, rows): each training row's inner fold, and -1 elsewhere."""
        folds = np.stack([self.samples.inner_folds(member) for member in self.members])
        return torch.as_tensor(folds, device=self.x.device)


class Model(Steps):
    """A model over the member axis. A closed-form model implements :meth:`solve` and :meth:`forward`.

    All that is learnt lives in buffers whose first axis runs over the members (or a multiple of them, member by
    member). That is all it takes to cut one member out of a pack, save it and load it.
    """

    #: Settings that may differ between the members of one pack, through ``Member.settings``.
    per_member: ClassVar[tuple[str, ...]] = ()
    #: Whether ``trainer.max_epochs`` applies.
    iterative: ClassVar[bool] = False
    #: The settings of its ``Preprocess``, if it is given none.
    default_preprocess: ClassVar[Mapping[str, Any]] = {}
    #: Buffers that files of 0.1 hold under another name. Each class has its own, since users name buffers too.
    renamed_buffers: ClassVar[Mapping[str, str]] = {}
    #: Settings of its parent that its constructor does not take.
    refused: ClassVar[tuple[str, ...]] = ()
    #: Whether :meth:`set_members` has given it its data.
    in_engine = False
    #: The engine's ``trainer`` settings that an iterative model applies itself, and whether callbacks look on.
    cuda_graphs: bool = True
    gradient_clip_val: float | None = None
    watched = False
    #: Whether it trains for its own budget of steps, since ``trainer.max_epochs`` is null.
    budgeted = False

    def __init_subclass__(cls) -> None:
        """Every constructor, a user's too, saves its hyperparameters and takes its config file's ``name``."""
        super().__init_subclass__()
        if "__init__" in vars(cls):
            cls.__init__ = checkpoints.saving_hyperparameters(cls.__init__)  # type: ignore[method-assign]

    @checkpoints.saving_hyperparameters
    def __init__(self, preprocess: Preprocess | None = None) -> None:
        super().__init__()
        self.to("cpu")  # whatever the default device is: only a Trainer moves a model
        self.preprocess = Preprocess(**self.default_preprocess) if preprocess is None else preprocess
        self.members: Sequence[Member] = [Member(np.zeros(0, bool))]

    def bind(self, task: Task) -> None:
        """Take on the task's shapes. Called before fitting and before loading."""
        self.task = task
        self.preprocess.bind(task.bands)
        if (settings := self.preprocess.for_networks) and not self.iterative:
            raise InputError(
                f"preprocess.{settings[0]} is for networks. Choose another preprocess, or model=mlp."
            )

    def epochs(self, max_epochs: int | None) -> int:
        """The most epochs that the engine runs, under this ``trainer.max_epochs``."""
        return (max_epochs or 300) if self.iterative else 1

    def set_members(self, samples: Samples, members: Sequence[Member]) -> None:
        """Say what the next ``Trainer.fit`` is to fit."""
        self.bind(samples.task)
        self.samples, self.members, self.in_engine, self.lone = samples, members, True, False
        self.automatic_optimization = False

    def solve(self, pack: Pack) -> None:
        """Fit every member."""
        raise NotImplementedError

    def initialise(self, pack: Pack) -> None:
        """Make the starting parameters of an iterative model that a user's Trainer is about to train."""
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

    @ordinary_autograd()
    def sensitivity(self, x: Tensor) -> Tensor | None:
        """The first member's mean absolute gradient per band SD, (outputs, bands); None if it has no gradient."""
        x = x[:: math.ceil(len(x) / 64)].clone().requires_grad_()
        with exact_float32:
            predicted = self.forward(x)[0]
            if not predicted.requires_grad:
                return None
            slopes = [torch.autograd.grad(total, x, retain_graph=True)[0] for total in predicted.sum(0)]
        return torch.stack(slopes).abs().mean(1) * x.detach().std(0)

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
        self.has_learnt = True
        self.eval()

    def make_pack(self) -> Pack:
        train = np.stack([member.train for member in self.members]) & self.samples.known
        x, y, mask = (as_tensor(array, self.device) for array in (self.samples.x, self.samples.y, train))
        return Pack(self.samples, self.members, x, y, mask)

    def setup(self, stage: str) -> None:
        if stage == "fit" and not self.in_engine:
            lone.begin_fit(self)
            # Not earlier, or a closed form would be refused by a Trainer that clips or accumulates gradients.
            if not self.iterative:
                self.automatic_optimization = False

    def on_fit_start(self) -> None:
        self.pack = self.make_pack()
        if not self.iterative:
            with torch.no_grad(), exact_float32:
                self.solve(self.pack)
        self.has_learnt = True

    def train_dataloader(self) -> Iterable[int]:
        if not self.in_engine:
            raise InputError("trainer.fit needs a datamodule or a dataloader. See hsinet.datamodules.")
        return range(1)  # the data stay on the device, so one Lightning step is a whole epoch

    def configure_optimizers(self) -> Any:
        return None

    def training_step(self, batch: Any, batch_idx: int = 0) -> Any:
        """A closed form is solved before the first batch. One step is counted, so that a checkpoint is taken."""
        cast(LightningOptimizer, self.optimizers()).step()
        self.trainer.should_stop = (self.current_epoch + 1) % (self.trainer.check_val_every_n_epoch or 1) == 0

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[checkpoints.KEY] = checkpoints.entry(self.task, self.loss_units)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        lone.load(self, checkpoint)
