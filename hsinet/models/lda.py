"""Linear discriminant analysis."""

from hsinet.models.base import ModelModule
from hsinet.solvers.lda import LDAModel


class LDA(ModelModule):
    """Linear discriminant analysis: Gaussian classes with one covariance.

    In a user's Trainer it takes numbers too. Each trait is cut into five classes, and the answer is the mean of
    their means, weighted by their probabilities.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        shrinkage: How far the covariance moves towards a sphere. None chooses the value with the least Brier
            score on inner grouped folds.

    Example:
        >>> LDA(shrinkage=0.1).shrinkage
        0.1
    """

    torch_class = LDAModel
