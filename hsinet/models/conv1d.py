"""The one-dimensional convolutional network."""

from hsinet.models.network import NetworkModule
from hsinet.nn.architectures import Conv1DModel


class Conv1D(NetworkModule):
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

    torch_class = Conv1DModel
