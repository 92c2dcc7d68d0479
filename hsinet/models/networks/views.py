"""The networks of ``mlp_blend``: each view's inputs, and the pack that trains on them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsinet.models.networks.recipe import budget_epochs, epoch_steps, growth, suited_decay
from hsinet.models.one_by_one import State, TrainingSet
from hsinet.nn.architectures import DenseBody
from hsinet.nn.heads import LinearHead
from hsinet.nn.losses import loss_for
from hsinet.nn.net import Net
from hsinet.nn.training import graphs
from hsinet.nn.training.batches import TrainingData
from hsinet.nn.training.draws import LIMIT
from hsinet.nn.training.epoch import NetworkPlan
from hsinet.nn.training.loop import LoopSettings, TrainingLoop
from hsinet.nn.training.updates import UpdateSettings
from hsinet.numerics.arrays import even_slices, inverse_sd, principal_components
from hsinet.numerics.execution import as_tensor, side_by_side
from hsinet.preprocessing.step import LENGTH, whitening
from hsinet.solvers.ridge import ROWS, Pilot, noise_grid, pilot, primal_path, squared_errors

_BATCH, _RATE = 64, 0.01
_CPU_NETWORKS = 40  # in one loop: what suits a core's cache
_PREFIX = "net_"


class ViewInputs(NamedTuple):
    """A view's whitened principal components, and what ridge regression makes of them."""

    mean: Tensor  # (columns,)
    axes: Tensor  # (columns, width), with the columns' scaling
    pilot: Pilot
    columns: Tensor  # (rows, columns)

    def scores(self) -> Tensor:
        return ((self.columns - self.mean) @ self.axes.to(self.mean.dtype)).float()


def view_inputs(columns: Tensor, y: Tensor, train: TrainingSet, networks: "ViewNetworks") -> ViewInputs:
    """From a view's columns for all training rows. The axes and the pilot need only a sample of those."""
    rows = train.some_rows(ROWS)
    at, mean = as_tensor(rows, y.device), columns.mean(0)
    gain = inverse_sd(columns.var(0, correction=0))
    found, variances = principal_components(z := (columns[at] - mean) * gain, networks.width)
    axes = torch.nn.functional.pad(found * whitening(variances), (0, networks.width - len(variances)))
    sizes = np.unique(train.folds[rows], return_counts=True)[1].tolist()
    return ViewInputs(
        mean, (axes * gain[:, None]).float(), pilot(z @ axes, y[at], sizes, networks.classes), columns
    )


class ViewNetworks:
    """One MLP for each view and inner fold. It holds shapes and settings, never weights.

    For numbers, each view also has a network without hidden layers, which is solved as ridge regression. A trait
    that is linear in faint components would take gradient descent too long. The outputs' first axis has these kinds.
    """

    def __init__(self, width: int, hidden: Sequence[int], steps: int, classes: bool) -> None:
        self.width, self.steps, self.classes = width, steps, classes
        self.body, self.head = DenseBody(width, hidden), LinearHead(loss_for(None, 1, classes, False))

    def train(
        self, train: TrainingSet, y: Tensor, inputs: Sequence[ViewInputs], cuda_graphs: bool
    ) -> tuple[State, Tensor]:
        """The weights (views, folds, ...), and each row's held-out outputs (kinds, views, rows, outputs)."""
        folds, device = np.unique(train.folds), y.device
        plans, starts = [], []
        for number, view in enumerate(inputs):
            recipe = UpdateSettings(
                "adam", _RATE, 0.0, "warmup_cosine", suited_decay(view.pilot, len(y), self.classes)
            )
            for fold in folds:
                rng, rows = (
                    np.random.default_rng([train.seed, number, fold]),
                    (train.folds != fold) | (len(folds) < 2),
                )
                starts.append(self.body.initial(rng) | self.head.initial(self.body.features, y.shape[1], rng))
                steps, noise = epoch_steps(self.steps, len(y)), view.pilot.noise / growth(len(y))
                key, unwatched = int(rng.integers(LIMIT)), np.zeros_like(rows)
                plans.append(NetworkPlan(key, rows, unwatched, steps, recipe, "silu", 0.0, None, noise=noise))
        weights = {name: as_tensor(np.stack([start[name] for start in starts]), device) for name in starts[0]}
        scores = torch.stack([view.scores() for view in inputs])
        data = _training_data(scores, y.float(), len(folds))
        on_gpu = graphs.on_gpu(device)
        settings = LoopSettings(
            min(_BATCH, len(y)), budget_epochs(self.steps), device, None, cuda_graphs, budgeted=True
        )

        def run(part: slice) -> None:
            own = {name: weight[part] for name, weight in weights.items()}
            loop = TrainingLoop(self.body, self.head, own, list(own), data[part], plans[part], settings)
            try:
                while loop.active and loop.done < settings.epochs:
                    with torch.enable_grad():
                        loop.run_epoch()
                    loop.catch_up()
                loop.collect()
            finally:
                loop.release()

        side_by_side(run, even_slices(len(plans), len(plans) if on_gpu else _CPU_NETWORKS), device)
        state = {_PREFIX + name: weight.unflatten(0, (len(inputs), -1)) for name, weight in weights.items()}
        held_out = [
            self._outputs(state, part, fold) for fold, part in enumerate(scores.split(train.sizes, 1))
        ]
        kinds = [torch.cat(held_out, 1).to(y.dtype)]
        if not self.classes:
            lines = zip(*(_linear(view, y, train.sizes) for view in scores), strict=True)
            state["ridge"], straight = map(torch.stack, lines)
            kinds.append(straight)
        return state, torch.stack(kinds)

    def predict(self, state: State, scores: Tensor, folds: int) -> Tensor:
        """Each view's scores (views, rows, width) to the mean of its networks' outputs (kinds, views, ...)."""
        outputs = [self._outputs(state, scores.float(), fold).to(scores.dtype) for fold in range(folds)]
        straight = [] if self.classes else [scores @ state["ridge"][: len(scores)].to(scores.dtype)]
        return torch.stack([torch.stack(outputs).mean(0), *straight])

    def _outputs(self, state: State, scores: Tensor, fold: int) -> Tensor:
        names = [name for name in state if name.startswith(_PREFIX)]
        weights = {
            name.removeprefix(_PREFIX): state[name][: len(scores), fold].contiguous() for name in names
        }
        outputs = Net(self.body, self.head, ["silu"])(weights, scores)
        return outputs.softmax(-1) if self.classes else outputs


def _linear(scores: Tensor, y: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """Ridge regression on one view's scores: its weights (width, outputs) and held-out outputs (rows, outputs)."""
    path = primal_path(scores.to(y.dtype), y, sizes, len(y) * noise_grid(y, LENGTH).square())
    best, outputs = squared_errors(path.residuals, False).argmin(0), torch.arange(y.shape[1], device=y.device)
    return path.weights[best, :, outputs].T, y - path.residuals[best, :, outputs].T


def _training_data(scores: Tensor, y: Tensor, folds: int) -> TrainingData:
    """For so many networks on each view's scores (views, rows, width)."""
    views, rows, width = scores.shape
    first_row = torch.arange(views * folds, device=y.device)[:, None] // folds * rows
    gain, target = scores.new_ones(views * folds, 1, width), y.expand(views * folds, -1, -1)
    return TrainingData(
        scores.flatten(0, 1), first_row, gain, 0 * gain, target, torch.ones_like(y).expand_as(target)
    )
