"""Random forests and extremely randomised trees."""

from hsinet.models.base import ModelModule
from hsinet.solvers.trees import ForestModel


class Forest(ModelModule):
    """A forest: the mean of many decision trees. The defaults are those of ``model=extra_trees``.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        thresholds: ``best`` (a random forest) or ``random`` (extremely randomised trees).
        min_leaf: The fewest rows in a leaf.
        features: The share of the bands that each split tries, or ``sqrt``.
        bootstrap: Grow each tree on a resample of the groups. For classes, this gives the out-of-bag accuracy.
        class_weight: ``balanced`` gives every class the same total weight.
        joint: One forest for all numeric targets, each in units of its standard deviation.

    Example:
        >>> Forest(thresholds="best", features="sqrt", bootstrap=True).trees
        500
    """

    torch_class = ForestModel
