"""Random forests and extremely randomised trees."""

from hsinet.models.base import ModelModule
from hsinet.solvers.trees import ForestModel


class Forest(ModelModule):
    """A forest, which averages many decision trees. The defaults are those of ``model=extra_trees``.

    Args:
        preprocess: The preprocessing of the spectra. None centres and scales each band.
        thresholds: How splits are chosen: ``best`` (a random forest) or ``random`` (extremely randomised trees).
        trees: The number of trees.
        min_leaf: The smallest number of rows in a leaf.
        features: The share of the bands that each split tries, or ``sqrt`` for the square root of their number.
        bootstrap: Grow each tree on a resample of the groups. For classes, this gives an out-of-bag accuracy.
        class_weight: None, or ``balanced`` to give every class the same total weight.
        joint: Grow one forest for all numeric targets, each in units of its standard deviation.

    Example:
        >>> Forest(thresholds="best", features="sqrt", bootstrap=True).trees
        500
    """

    torch_class = ForestModel
