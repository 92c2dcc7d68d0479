"""Linear discriminant analysis."""

from hsinet.models.base import ModelModule
from hsinet.solvers.lda import LDAModel


class LDA(ModelModule):
    """Linear discriminant analysis: Gaussian classes that share one covariance matrix.

    In your own Trainer it also takes numeric targets. Each trait is then cut into five classes, and the prediction is
    the mean of the class means, weighted by the class probabilities.

    Args:
        preprocess: The preprocessing of the spectra. None centres and scales each band.
        shrinkage: How far the covariance is shrunk towards a multiple of the identity, from 0 to below 1. None
            chooses the value with the lowest Brier score on inner grouped folds.

    Example:
        >>> LDA(shrinkage=0.1).shrinkage
        0.1
    """

    torch_class = LDAModel
