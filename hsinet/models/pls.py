"""PLS1, PLS2 and PLS-DA."""

from hsinet.models.base import ModelModule
from hsinet.solvers.pls import PLSModel


class PLS(ModelModule):
    """Partial least squares in float64. Centring and scaling are folded into the coefficients.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        components: A fixed count, or None to choose one on inner grouped folds.
        max_components: The highest count to try.
        joint: One set of components for all targets (PLS2). Classes are always joint.
        choose_by: ``rows``, or ``groups`` to choose by the error of the groups' means.

    Example:
        >>> from hsinet.preprocessing.pipeline import Preprocess
        >>> PLS(Preprocess(scatter="snv"), components=8).most
        8
    """

    torch_class = PLSModel
