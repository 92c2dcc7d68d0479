"""How a model becomes one model in a user's hands: from a Trainer's training rows, or from a checkpoint."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from hsinet.models.lightning import checkpoints
from hsinet.models.lightning.rows import require_task, training_rows
from hsinet.numerics.arrays import centre_targets

if TYPE_CHECKING:
    from hsinet.models.base import Model


def begin_fit(model: "Model") -> None:
    """Take on the Trainer's training rows. A network that has learnt goes on from there."""
    checkpoints.require_recipe(model)
    # The Trainer has no public way to its training data before the optimiser is made.
    samples, member = training_rows(model.trainer.fit_loop._data_source.dataloader(), model.preprocess)
    going_on, model.lone = model.iterative and model.has_learnt, True
    if going_on:
        require_task(model.task, samples.task)
    else:
        model.bind(samples.task)
    if model.iterative:
        member = replace(member, seed=int(torch.randint(2**31, (), device="cpu")))
    model.samples, model.members = samples, [member]
    if not going_on:
        model.pack = pack = model.make_pack()
        variance = centre_targets(pack.y, pack.train)[2][0]
        model.loss_units = tuple(torch.where(variance > 0, variance.sqrt(), 1).tolist())
        if model.iterative:
            model.initialise(pack)
            model.has_learnt = True  # a callback such as the learning-rate finder may train it at once


def load(model: "Model", checkpoint: dict[str, Any]) -> None:
    """The shapes come from the data, so the tensors are made here, before Lightning fills them."""
    task, model.loss_units = checkpoints.read_entry(checkpoint)
    training, model.lone = model.training, True
    going_on = model.iterative and model.has_learnt  # an optimiser may hold the present tensors
    if going_on or (model._trainer and model.trainer.state.fn == "fit"):
        require_task(task, model.task)
    if not going_on:
        model.bind(task)
        model.restore({name: tensor.clone() for name, tensor in checkpoint["state_dict"].items()})
    model.task, model.has_learnt = task, True
    model.train(training)
