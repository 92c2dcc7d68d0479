"""PLS1, PLS2 and PLS-DA."""

from hsinet.models.base import ModelModule
from hsinet.solvers.pls import PLSModel


class PLS(ModelModule):
    """Partial least squares regression, or PLS-DA for classes. It is fitted in float64.

    Args:
        preprocess: The preprocessing of the spectra. None centres and scales each band.
        components: The number of components. None chooses it on inner grouped folds.
        max_components: The largest number of components to try.
        joint: Use one set of components for all targets (PLS2). Classes always share their components.
        choose_by: Choose the number by the error of single ``rows``, or of the means of ``groups``.

    Example:
        >>> from hsinet.preprocessing.pipeline import Preprocess
        >>> PLS(Preprocess(scatter="snv"), components=8).most
        8
    """

    torch_class = PLSModel
