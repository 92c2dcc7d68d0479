"""Loss functions, built in or a user's own, that give one value for each of the networks that train together."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsinet.errors import InputError, check_choice

#: Maps the output, the target and each entry's weight in the mean, all (networks, batch, outputs), to (networks,).
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
#: A loss in torch's usual form, which takes one batch's output (batch, outputs) and its targets or class codes.
PlainLoss = Callable[[Tensor, Tensor], Tensor]
_ELEMENTWISE_LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
}
LOSSES = (*_ELEMENTWISE_LOSSES, "cross_entropy")
#: Torch's losses that are a mean over rows or entries, and so can be computed for all networks in one call.
_SEPARABLE = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.CrossEntropyLoss)


def check_loss(loss: str | PlainLoss | None) -> str | PlainLoss | None:
    """Return the setting ``model.loss`` unchanged if it is None, a known name or a callable without parameters.

    Otherwise raise ``InputError``.
    """
    if isinstance(loss, nn.Module) and any(weight.requires_grad for weight in loss.parameters()):
        raise InputError(
            "model.loss has parameters, which would not be trained. Put them in your network (model.module)."
        )
    return loss if callable(loss) else check_choice("model.loss", loss, (None, *LOSSES))


def make_loss(loss: str | PlainLoss | None, outputs: int, classes: bool, weighted: bool) -> Loss:
    """Return the function that computes each network's loss, from the setting ``model.loss``.

    Args:
        loss: A name, a loss in torch's usual form, or None for the default: cross-entropy or mean squared error.
        outputs: The number of targets or classes.
        classes: Whether the task is classification.
        weighted: Whether rows have different weights, as they do under ``model.class_weight``.
    """
    if isinstance(loss, nn.CrossEntropyLoss) and not classes:  # it would read numbers as probabilities
        raise InputError(
            "model.loss is a cross-entropy, which is for classes and not for numbers. "
            "Leave model.loss out to get the mean squared error."
        )
    if callable(loss):
        return OwnLoss(loss, outputs, classes, weighted)
    name = loss or ("cross_entropy" if classes else "mse")
    if classes != (name == "cross_entropy"):
        raise InputError(
            f"model.loss={name} is not for {'classes' if classes else 'numbers'}, which this target contains. "
            "Leave model.loss out to get the default loss."
        )
    return _cross_entropy if classes else MeanLoss(_ELEMENTWISE_LOSSES[name])


class MeanLoss:
    """Each network's weighted mean of an elementwise loss, such as the squared error."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.by_entry: PlainLoss = partial(function, reduction="none")

    def __call__(self, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        """Return each network's loss (networks,). ``share`` is each entry's weight, and sums to 1 over a batch."""
        return (self.by_entry(output, target) * share).sum((1, 2))


def _cross_entropy(output: Tensor, target: Tensor, share: Tensor) -> Tensor:
    """Return each network's weighted mean cross-entropy (networks,), from logits and one-hot targets.

    All arguments are (networks, batch, classes). ``share`` is each entry's weight, and sums to 1 over a batch.
    """
    # ``share`` divides a row's weight among its classes, so the number of classes is multiplied back in.
    return (output.log_softmax(-1) * (target * share * -output.shape[-1])).sum((1, 2))


class OwnLoss:
    """Adapts a user's loss in torch's usual form, ``loss(output, target)``, to many networks that train together.

    A loss that returns a value for each row or entry is called once for all networks. A loss that returns a single
    number may compare rows, as a correlation does, and so is called on each network's batch separately.
    """

    def __init__(self, loss: PlainLoss, outputs: int, classes: bool, weighted: bool) -> None:
        """Copy the loss, and call it on an example batch to check it and to find the shape of its result.

        With ``classes``, the loss gets class codes as targets. ``weighted`` says that rows have different weights.
        """
        self.loss = copy.deepcopy(loss)
        self.classes = classes
        if isinstance(self.loss, _SEPARABLE) and type(loss) in _SEPARABLE:
            has_weights = bool(list(self.loss.buffers()))
            if self.loss.reduction == "mean" and not has_weights:
                self.loss.reduction = "none"
        example = torch.linspace(0.1, 0.9, 5 * outputs, device="cpu").view(5, outputs)
        try:
            shape = self._call_loss(example, example.flip(0)).shape
        except Exception as error:
            raise InputError(
                f"model.loss failed: {type(error).__name__}: {error}. It is called as loss(output, target), with an "
                f"output of shape (batch, {outputs}) and {'class codes' if classes else 'targets of that shape'}."
            ) from error
        if shape not in ((), (5,), (5, outputs)):
            raise InputError(
                f"model.loss returned shape {tuple(shape)} for a batch of 5 rows. "
                "It must return one number, or one for each row or entry of the batch."
            )
        self.separable = shape != ()
        if weighted and not self.separable:
            raise InputError(
                "model.class_weight needs a model.loss that returns one value for each row. "
                "Give your loss reduction='none', or leave model.class_weight out."
            )

    def __call__(self, output: Tensor, target: Tensor, share: Tensor) -> Tensor:
        """Return each network's loss (networks,). Entries whose ``share`` is zero are missing, and are left out."""
        known = share > 0
        if self.separable:
            values = self._call_loss(output.flatten(0, 1), target.flatten(0, 1)).view(*share.shape[:2], -1)
            if values.shape == share.shape or self.classes:
                return torch.where(known, values * share, 0).sum((1, 2))
        target = torch.where(known, target, output.detach())  # a missing target then has an error of zero
        losses = []
        for predicted, observed, rows in zip(output, target, known.any(2), strict=True):
            if rows.any():
                losses.append(self._call_loss(predicted[rows], observed[rows]).mean())
            else:
                losses.append(0 * predicted.sum())  # a zero that has a gradient
        return torch.stack(losses)

    def _call_loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Call the user's loss on one batch, on the output's device. One-hot targets become class codes."""
        if isinstance(self.loss, nn.Module):
            self.loss.to(output.device)
        return self.loss(output, target.argmax(1) if self.classes else target)
