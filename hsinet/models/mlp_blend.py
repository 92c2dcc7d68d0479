"""A blend of many small MLPs, each on its own view of the spectrum."""

from hsinet.models.base import ModelModule
from hsinet.nn.mlp_blend import MLPBlendModel


class MLPBlend(ModelModule):
    """A blend of small MLPs on many views of the spectrum, weighted by their errors on inner grouped folds.

    A view is one treatment of one range of bands. Each view gets one network per inner fold, trained without that
    fold. All these networks train together. For numeric targets, each view's ridge regression joins the blend too.

    Args:
        preprocess: The preprocessing before the views' own treatments.
        hidden: The widths of each network's layers.
        steps: The number of training steps. Above 1,000 rows, it grows with the square root of the number of rows.
        ranges: How many views of a half or a quarter of the bands are used. Those with the best ridge regressions are
            chosen.

    Example:
        >>> MLPBlend(steps=200).steps
        200
    """

    torch_class = MLPBlendModel
