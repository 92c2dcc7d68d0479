"""The one-dimensional convolutional network."""

from collections.abc import Sequence
from typing import Any, ClassVar

from hsinet.errors import InputError, whole
from hsinet.models.network import Network, widths
from hsinet.nn.architectures import Body, ConvBody


class Conv1D(Network):
    """A convolutional network along the spectrum. By default it sees the first derivative.

    Args:
        channels: The count of filters in each convolution.
        hidden: The widths of the dense layers that follow, applied at each position.
        kernel_size, stride: Of each convolution, in bands.
        pool: The width of the final max pooling.
        dropout: The share of the last layer's inputs that each step drops.
        **settings: Those of :class:`~hsinet.models.network.Network`.

    Example:
        >>> Conv1D(channels=[4, 8], kernel_size=5).channels
        [4, 8]
    """

    default_preprocess: ClassVar = {"derivative": 1, "window": None}

    def __init__(
        self,
        channels: Sequence[int] = (8, 16),
        hidden: Sequence[int] = (16,),
        kernel_size: int = 9,
        stride: int = 3,
        pool: int = 2,
        dropout: float = 0.2,
        **settings: Any,
    ) -> None:
        super().__init__(dropout=dropout, **settings)
        self.channels, self.hidden = widths("model.channels", channels), widths("model.hidden", hidden)
        if not self.channels:
            raise InputError("model.channels needs at least one width. Without convolutions, use model=mlp.")
        self.kernel_size = whole("model.kernel_size", kernel_size)
        self.stride, self.pool = whole("model.stride", stride), whole("model.pool", pool)

    def make_body(self, bands: int) -> Body:
        return ConvBody(bands, self.channels, self.hidden, self.kernel_size, self.stride, self.pool)
