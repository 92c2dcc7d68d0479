"""The multilayer perceptron."""

from hsinet.models.network import NetworkModule
from hsinet.nn.architectures import MLPModel


class MLP(NetworkModule):
    """A multilayer perceptron.

    By default its inputs are 96 principal components of the first derivatives of a spectrum and of its SNV.

    Args:
        hidden: The widths of the dense layers.
        **settings: The training arguments of :class:`~hsinet.models.network.Network`, such as ``lr`` and ``dropout``.
            Here the default of ``ridge_blend`` is ``auto``.

    Example:
        >>> MLP(hidden=[64, 32], lr=0.01).hidden
        [64, 32]
    """

    torch_class = MLPModel
