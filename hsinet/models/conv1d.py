"""The one-dimensional convolutional network."""

from collections.abc import Sequence
from typing import Any

from hsinet.errors import InputError, one_of, whole
from hsinet.models.network import Network, widths
from hsinet.models.networks.layers import TWO_VIEWS
from hsinet.nn.architectures import Body, ConvBody


class Conv1D(Network):
    """A convolutional network along the spectrum. By default it sees the derivatives of a spectrum and its SNV.

    Args:
        channels: The count of filters in each convolution.
        hidden: The widths of the dense layers that follow, applied at each position.
        kernel_size, stride: Of each convolution, in bands.
        pool: The width of the final max pooling.
        linear_path: Give the last layer the spectrum too, so that the convolutions need only add to a linear model.
        **settings: Those of :class:`~hsinet.models.network.Network`.

    Example:
        >>> Conv1D(channels=[4, 8], kernel_size=5).channels
        [4, 8]
    """

    default_preprocess = TWO_VIEWS

    def __init__(
        self,
        channels: Sequence[int] = (8, 8),
        hidden: Sequence[int] = (),
        kernel_size: int = 9,
        stride: int = 2,
        pool: int = 1,
        linear_path: bool = True,
        batch_size: int = 32,
        steps: int = 1000,
        ensemble: int = 2,
        **settings: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, steps=steps, ensemble=ensemble, **settings)
        self.linear_path = one_of("model.linear_path", linear_path, (True, False))
        self.channels, self.hidden = widths("model.channels", channels), widths("model.hidden", hidden)
        if not self.channels:
            raise InputError("model.channels needs at least one width. Without convolutions, use model=mlp.")
        self.kernel_size = whole("model.kernel_size", kernel_size)
        self.stride, self.pool = whole("model.stride", stride), whole("model.pool", pool)

    def make_body(self, bands: int) -> Body:
        return ConvBody(
            bands, self.channels, self.hidden, self.kernel_size, self.stride, self.pool, self.linear_path
        )

    @property
    def evenly_scaled(self) -> bool:
        return self.linear_path
