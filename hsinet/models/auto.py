"""The default model: a blend of linear and kernel ridge regressions on many treatments of the spectrum."""

from hsinet.models.base import ModelModule
from hsinet.nn.auto import AutoModel


class Auto(ModelModule):
    """A blend of ridge regressions on many views of the spectrum, weighted by their errors on inner grouped folds.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        screen_rows: With well over this many training rows, the views first compete on a sample of them.
        finalists: The fewest views that each target then takes to all rows; half are linear.
        landmarks: With over twice as many training rows, kernels are taken against this many of them.
        effort: ``normal``, or ``high`` to blend networks and views that learn what to look at, too.

    Example:
        >>> Auto(finalists=4).finalists
        4
    """

    torch_class = AutoModel
