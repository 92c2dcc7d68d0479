"""A stand-in for a GPU, under which hsinet takes a card's routes and computes them on the CPU."""

import torch
from torch.overrides import TorchFunctionMode

CARD, CPU = torch.device("cuda"), torch.device("cpu")


class OnACard(TorchFunctionMode):
    """Every tensor names the GPU as its device, and what is sent there stays on the CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == torch.Tensor.device.__get__:
            return CARD
        args = [CPU if value is CARD else value for value in args]
        return func(
            *args, **{name: CPU if value is CARD else value for name, value in (kwargs or {}).items()}
        )
