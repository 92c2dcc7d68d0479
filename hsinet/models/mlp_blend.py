"""A blend of many small MLPs, each on its own view of the spectrum."""

from hsinet.models.base import ModelModule
from hsinet.nn.mlp_blend import MLPBlendModel


class MLPBlend(ModelModule):
    """Small MLPs on many views of the spectrum, weighted by their errors on inner grouped folds.

    Each view has one network for each inner fold, which it leaves out. All of a fit's networks train as one pack.
    For numbers, each view's ridge regression takes part too.

    Args:
        preprocess: What the spectra go through before the views' own treatments.
        hidden: The widths of each network's layers.
        steps: The length of training. It grows with the root of the rows beyond 1,000.
        ranges: How many views of a half or a quarter of the bands take part: those where ridge regression does best.

    Example:
        >>> MLPBlend(steps=200).steps
        200
    """

    torch_class = MLPBlendModel
