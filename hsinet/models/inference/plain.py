"""A fitted model as a plain torch module, and the features that its networks give their last layer."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.errors import InputError
from hsinet.formats.bands import Bands
from hsinet.models.base import Model
from hsinet.models.data.samples import output_columns
from hsinet.models.inference.corrected import Corrected, unwrapped
from hsinet.models.lightning.own import OwnLightning
from hsinet.models.networks.layers import NetworkLayers
from hsinet.models.own_module import OwnModule
from hsinet.nn.layers import Weights
from hsinet.numerics.repeatable import ordinary_autograd


class TrainedModel(nn.Module):
    """Spectra as measured (rows, bands) to answers (rows, outputs), in the spectra's dtype.

    Attributes:
        bands: The input's columns; ``bands.headers`` names them, and ``bands.wavelengths`` has them in nm.
        outputs: The output's columns, named as ``predict`` names them: traits, and classes' probabilities.
        networks: The trained instances of your own module, if it has any. They take standardised spectra.
    """

    columns: Tensor  # the parts' bands, one after another, as columns of the input
    order: Tensor  # the outputs, as columns of the parts' answers
    precision: Tensor  # empty; has the dtype of the preprocessing, and so follows ``.float()``

    @ordinary_autograd()
    def __init__(self, models: Sequence[Model | Corrected], targets: Sequence[str]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(map(_plain_copy, models))
        tasks = [model.task for model in models]
        read = [
            band for task in tasks for band in zip(task.bands.tissue, task.bands.wavelengths, strict=True)
        ]
        tissues = list(dict.fromkeys(tissue for tissue, _ in read))
        bands = sorted(set(read), key=lambda band: (tissues.index(band[0]), band[1]))
        self.bands = Bands(np.array([nm for _, nm in bands]), np.array([tissue for tissue, _ in bands]))
        self.widths = [len(task.bands) for task in tasks]
        column, names = {band: number for number, band in enumerate(bands)}, output_columns(tasks)
        answers = [
            (targets.index(target), name)
            for task in tasks
            for target in task.targets
            for name in (names[target][1:] if task.classes else [target])
        ]
        order = sorted(range(len(answers)), key=lambda number: answers[number][0])
        self.outputs = [answers[number][1] for number in order]
        device = models[0].device
        self.register_buffer("columns", torch.tensor([column[band] for band in read], device=device))
        self.register_buffer("order", torch.tensor(order, device=device))
        self.register_buffer("precision", torch.zeros(0, dtype=torch.float64, device=device))
        self.eval()

    @property
    def networks(self) -> list[nn.Module]:
        return [module for part in self.parts for module in _own_modules(part)]

    def forward(self, spectra: Tensor) -> Tensor:
        if spectra.ndim != 2 or spectra.shape[1] != len(self.bands):
            raise InputError(
                f"The model takes spectra of shape (rows, {len(self.bands)}), not {tuple(spectra.shape)}. "
                "Its .bands.headers names the columns."
            )
        x = spectra.to(self.precision.dtype)
        inputs = [x] if len(self.parts) == 1 else x[:, self.columns].split(self.widths, 1)
        answers = torch.cat([part(x)[0] for part, x in zip(self.parts, inputs, strict=True)], 1)
        return answers[:, self.order].to(spectra.dtype if spectra.is_floating_point() else x.dtype)


@torch.no_grad()
def features(model: Model | Corrected, spectra: Tensor) -> Tensor:
    """What the last layers of a model's networks are given, side by side: (rows, features)."""
    model = _plain_copy(model)
    network, given = unwrapped(model)[0], dict[object, Tensor]()
    if modules := _own_modules(model):
        for module in modules:
            for layer in module.modules():
                if list(layer.parameters(recurse=False)):  # the one that is called last leaves its input
                    layer.register_forward_pre_hook(lambda _, x, key=module: given.update({key: x[0]}))
    elif isinstance(network, NetworkLayers):
        head = network.head

        def noting(weights: Weights, x: Tensor) -> Tensor:
            given[head] = x.transpose(0, 1)
            return head(weights, x)

        network.head = noting  # type: ignore[assignment]
    else:
        raise InputError("Only a network has features, and no blend does. Train one, such as model=mlp.")
    pieces = []
    for piece in spectra.split(256):
        model.forward(piece)
        pieces.append(torch.cat([x.reshape(len(piece), -1) for x in given.values()], 1))
    return torch.cat(pieces)


class _Modules:
    """A body that is the user's trained modules themselves, and so needs no weights passed in."""

    def __init__(self, modules: nn.ModuleList, features: int, floats: int) -> None:
        self.modules, self.features, self.floats = modules, features, floats

    def __call__(self, weights: Weights, x: Tensor, activations: Sequence[str] = ()) -> Tensor:
        outputs = [module(x[number]) for number, module in enumerate(self.modules)]
        return torch.stack([output.reshape(-1, self.features) for output in outputs])


def _plain_copy(model: Model | Corrected) -> Model | Corrected:
    """A copy in which a user's modules hold their own parameters, rather than the pack."""
    copy = deepcopy(model)
    if isinstance(own := unwrapped(copy)[0], OwnModule):
        weights, body = own.named_weights(), own.body
        modules = nn.ModuleList(body.trained(weights, number) for number in range(own.ensemble))
        for name in body.names.values():
            delattr(own.weights, name)
        own.weights.add_module("networks", modules.to(own.device))
        own.body = _Modules(modules, body.features, body.floats)  # type: ignore[assignment]
    return copy


def _own_modules(part: nn.Module) -> list[nn.Module]:
    model = unwrapped(part)[0]  # type: ignore[arg-type]
    if isinstance(model, OwnLightning):
        return [model.module]
    return list(model.weights.get_submodule("networks").children()) if isinstance(model, OwnModule) else []
