"""The one-dimensional convolutional network."""

from hsinet.models.network import NetworkModule
from hsinet.nn.architectures import Conv1DModel


class Conv1D(NetworkModule):
    """A convolutional network along the spectrum.

    By default its inputs are the derivatives of a spectrum and its SNV.

    Args:
        channels: The number of filters in each convolution.
        hidden: The widths of the dense layers after the convolutions, which are applied at each position.
        kernel_size: The width of each convolution's kernel, in positions of its input.
        stride: The step of each convolution.
        pool: The width of the final max pooling.
        linear_path: Also pass the spectrum to the last layer, so that the convolutions only correct a linear model.
        **settings: The training arguments of :class:`~hsinet.models.network.Network`, such as ``lr``. Here the
            defaults are ``batch_size=32``, ``steps=1000`` and ``ensemble=2``.

    Example:
        >>> Conv1D(channels=[4, 8], kernel_size=5).channels
        [4, 8]
    """

    torch_class = Conv1DModel
