"""The Lightning module that trains a user's own ``torch.nn.Module``."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import product
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from hsinet.errors import InputError
from hsinet.models.network import NetworkModule
from hsinet.nn.own_module import OwnModuleModel, trains_itself
from hsinet.numerics.execution import evaluation_mode
from hsinet.solvers.model import Pack


class OwnModule(NetworkModule):
    """A model made from your own ``torch.nn.Module``, with hsinet's preprocessing and training.

    After fitting, the attributes ``network_0``, ``network_1``, ... are the ensemble's instances of your module.

    Args:
        module: A class or function that is called as ``module(bands, outputs)``. The module that it returns must map
            standardised spectra (batch, bands) to standardised traits or to logits. If it has an argument
            ``wavelengths``, that gets a tensor (bands,) of wavelengths in nm. None is one linear layer.
        **settings: The training arguments of :class:`~hsinet.models.network.Network`, except ``activation`` and
            ``dropout``. Here ``tune`` is True and ``pca`` is ``auto``: a module of dense layers gets principal
            components, and any other module gets a spectrum.

    Example:
        >>> from torch import nn
        >>> OwnModule(nn.Linear, lr=0.01).lr
        0.01
    """

    torch_class = OwnModuleModel
    unused_settings = (*NetworkModule.unused_settings, *OwnModuleModel.refused)

    def on_train_start(self) -> None:
        """Prepare the training, and put each instance of the user's module in training mode."""
        super().on_train_start()
        for instance in self.body.instances:
            self.body.set_mode(instance, training=True)

    def _predict(self, x: Tensor) -> Tensor:
        """Predict (rows, outputs) from raw spectra, with the user's module in evaluation mode."""
        with evaluation_mode(self):  # predict without dropout, as hsinet's own networks do
            return super()._predict(x)

    def _initialise(self, pack: Pack) -> None:
        """Create one instance of the user's module for each network of the ensemble."""
        if trains_itself(self.body.module):
            raise InputError(
                f"{type(self.body.module).__name__} has its own training_step. "
                "Pass it directly to trainer.fit, without OwnModule."
            )
        super()._initialise(pack)
        self._register(self.torch_model.unpack())

    def _restore(self, state: Mapping[str, Tensor]) -> None:
        """Restore the torch model, and create the module's instances for Lightning to load the weights into."""
        super()._restore(state)
        first, _ = next(self.body.module.named_parameters())
        dtype = state[f"network_0.{first}"].dtype
        self.body.instances = [self.body.new_module(0).to(dtype) for _ in range(self.ensemble)]
        self._register(self.body.instances)

    def _register(self, instances: Sequence[nn.Module]) -> None:
        """Add the instances as the submodules ``network_0``, ``network_1``, ..., so that they are trained and saved."""
        for number, instance in enumerate(instances):
            self.add_module(f"network_{number}", _make_buffers_persistent(instance))

    def _clip_each_network(self, most: float) -> None:
        """Scale each network's gradient down to a norm of at most ``most``, in place.

        A network is one instance of the user's module, with its head (an added last layer) if there is one.
        """
        heads = [weight.grad for weight in self.weights.parameters() if weight.grad is not None]
        for number, instance in enumerate(self.body.instances):
            gradients = [weight.grad for weight in instance.parameters() if weight.grad is not None]
            gradients += [head[number] for head in heads]
            scale = (most / (get_total_norm(gradients) + 1e-6)).clamp(max=1)
            for gradient in gradients:
                gradient.mul_(scale)

    def _upgrade(self, checkpoint: dict[str, Any]) -> None:
        """Convert a checkpoint of format version 1 in place, so that each network of the ensemble has its own tensors.

        In version 1, each weight and each optimiser state was one tensor with a first axis for the networks.
        """
        state = checkpoint["state_dict"]
        body = self.body
        packed = {stored: state.pop(f"weights.{stored}") for stored in body.names.values()}
        super()._upgrade(checkpoint)
        for number in range(self.ensemble):
            instance = _make_buffers_persistent(body.trained_instance(packed, number))
            checkpoint["state_dict"] |= instance.state_dict(prefix=f"network_{number}.")
        if not body.instances:  # no fit is being resumed
            return
        names = [name for name, weight in body.instances[0].named_parameters() if weight.requires_grad]
        heads = len(list(self.weights.parameters()))
        for optimizer in checkpoint.get("optimizer_states", ()):
            old = optimizer["state"]
            states = [old.get(len(names) + head, {}) for head in range(heads)]
            for number, (place, name) in product(range(self.ensemble), enumerate(names)):
                states.append(
                    _optimizer_state_of_network(old.get(place, {}), number, name in body.transposed)
                )
            optimizer["state"] = dict(enumerate(states))
            optimizer["param_groups"][0]["params"] = list(range(len(states)))


def _make_buffers_persistent(module: nn.Module) -> nn.Module:
    """Put all of a module's buffers in its ``state_dict``, since the networks of an ensemble may differ in any."""
    for layer in module.modules():
        for name, buffer in list(layer.named_buffers(recurse=False)):
            layer.register_buffer(name, buffer)
    return module


def _optimizer_state_of_network(state: Mapping[str, Any], number: int, transposed: bool) -> dict[str, Any]:
    """Return the part of one weight's optimiser state that belongs to network ``number`` of the ensemble.

    The first axis of the tensors in ``state`` is the network. ``transposed`` says that the weight was stored
    transposed.
    """
    own = deepcopy(dict(state))
    for key, value in state.items():
        if isinstance(value, Tensor) and value.ndim:
            own[key] = (value[number].T if transposed else value[number]).contiguous()
    return own
