"""The multilayer perceptron."""

from hsinet.models.network import NetworkModule
from hsinet.nn.architectures import MLPModel


class MLP(NetworkModule):
    """A multilayer perceptron. By default it sees 96 principal components of the derivatives of a spectrum and its SNV.

    Args:
        hidden: The widths of its dense layers.
        **settings: Those of :class:`~hsinet.models.network.Network`. Here ``ridge_blend`` is ``auto``.

    Example:
        >>> MLP(hidden=[64, 32], lr=0.01).hidden
        [64, 32]
    """

    torch_class = MLPModel
