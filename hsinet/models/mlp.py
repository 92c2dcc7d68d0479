"""The multilayer perceptron."""

from collections.abc import Sequence
from typing import Any

from hsinet.models.network import Network, widths
from hsinet.models.networks.layers import TWO_VIEWS
from hsinet.nn.architectures import Body, DenseBody


class MLP(Network):
    """A multilayer perceptron. By default it sees 96 principal components of the derivatives of a spectrum and its SNV.

    Args:
        hidden: The widths of its dense layers.
        **settings: Those of :class:`~hsinet.models.network.Network`.

    Example:
        >>> MLP(hidden=[64, 32], lr=0.01).hidden
        [64, 32]
    """

    default_preprocess = TWO_VIEWS

    def __init__(self, hidden: Sequence[int] = (64, 64), **settings: Any) -> None:
        super().__init__(**settings)
        self.hidden = widths("model.hidden", hidden)

    def takes_components(self) -> bool:
        return True

    def make_body(self, bands: int) -> Body:
        return DenseBody(bands, self.hidden)
