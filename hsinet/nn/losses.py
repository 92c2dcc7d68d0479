"""Losses over the member axis: hsinet's own by name, and a user's."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsinet.errors import InputError, one_of

#: From the output, the target and each entry's share of its batch, all (members, batch, outputs), to (members,).
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
#: As torch's losses are called: on one batch's output (batch, outputs), and its targets or class codes.
PlainLoss = Callable[[Tensor, Tensor], Tensor]
_BY_ENTRY: dict[str, Callable[..., Tensor]] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
}
LOSSES = (*_BY_ENTRY, "cross_entropy")
_SEPARABLE = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.CrossEntropyLoss)


def checked_loss(loss: str | PlainLoss | None) -> str | PlainLoss | None:
    if isinstance(loss, nn.Module) and any(weight.requires_grad for weight in loss.parameters()):
        raise InputError("model.loss has parameters, which would not be trained. Put them in your module.")
    return loss if callable(loss) else one_of("model.loss", loss, (None, *LOSSES))


def loss_for(loss: str | PlainLoss | None, outputs: int, classes: bool, weighted: bool) -> Loss:
    """The loss that ``model.loss`` names, for a task. ``weighted`` says that rows differ in their weight."""
    if isinstance(loss, nn.CrossEntropyLoss) and not classes:  # it would take the numbers for probabilities
        raise InputError("model.loss is a cross-entropy, which is not for numbers. Leave it out.")
    if callable(loss):
        return OwnLoss(loss, outputs, classes, weighted)
    name = loss or ("cross_entropy" if classes else "mse")
    if classes != (name == "cross_entropy"):
        raise InputError(f"model.loss={name} is not for {'classes' if classes else 'numbers'}. Leave it out.")
    return _cross_entropy if classes else MeanLoss(_BY_ENTRY[name])


class MeanLoss:
    """The weighted mean of a loss that each entry has by itself."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.by_entry: PlainLoss = partial(function, reduction="none")

    def __call__(self, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        return (self.by_entry(output, target) * share).sum((1, 2))


def _cross_entropy(output: Tensor, target: Tensor, share: Tensor) -> Tensor:
    return (output.log_softmax(-1) * (target * share * -output.shape[-1])).sum((1, 2))


class OwnLoss:
    """A loss in torch's usual form.

    One that gives a value for each row or entry serves the whole pack in one call. One that gives a single number
    may relate the rows, as a correlation does, and so is called on each member's own batch.
    """

    def __init__(self, loss: PlainLoss, outputs: int, classes: bool, weighted: bool) -> None:
        self.loss, self.classes = copy.deepcopy(loss), classes
        if isinstance(self.loss, _SEPARABLE) and type(loss) in _SEPARABLE:
            plain_mean = self.loss.reduction == "mean" and not list(self.loss.buffers())
            self.loss.reduction = "none" if plain_mean else self.loss.reduction
        example = torch.linspace(0.1, 0.9, 5 * outputs, device="cpu").view(5, outputs)
        try:
            shape = self._called(example, example.flip(0)).shape
        except Exception as error:
            raise InputError(
                f"model.loss failed: {type(error).__name__}: {error}. It is called as loss(output, target), with an "
                f"output of shape (batch, {outputs}) and {'class codes' if classes else 'targets of that shape'}."
            ) from error
        if shape not in ((), (5,), (5, outputs)):
            raise InputError("model.loss must give one number, or one for each row or entry of the batch.")
        self.separable = shape != ()
        if weighted and not self.separable:
            raise InputError("model.class_weight needs a model.loss that gives one value for each row.")

    def __call__(self, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        known = share > 0
        if self.separable:
            values = self._called(output.flatten(0, 1), target.flatten(0, 1)).view(*share.shape[:2], -1)
            if values.shape == share.shape or self.classes:
                return torch.where(known, values * share, 0).sum((1, 2))
        target = torch.where(known, target, output.detach())  # a missing target makes no error
        return torch.stack(
            [
                self._called(predicted[rows], observed[rows]).mean() if rows.any() else 0 * predicted.sum()
                for predicted, observed, rows in zip(output, target, known.any(2), strict=True)
            ]
        )

    def _called(self, output: Tensor, target: Tensor) -> Tensor:
        if isinstance(self.loss, nn.Module):
            self.loss.to(output.device)
        return self.loss(output, target.argmax(1) if self.classes else target)
