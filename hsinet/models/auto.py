"""The default model: a blend of linear and kernel ridge regressions on many treatments of the spectrum."""

from hsinet.models.base import ModelModule
from hsinet.nn.auto import AutoModel


class Auto(ModelModule):
    """The default model: a blend of ridge regressions on many views of the spectrum.

    A view is one treatment (such as SNV or a derivative) of one range of bands. The views are weighted by their
    errors on inner grouped folds.

    Args:
        preprocess: The preprocessing before the views' own treatments. None centres and scales each band.
        screen_rows: With many more training rows than this, the views are first compared on a sample of the rows.
        finalists: After that comparison, each target keeps at least this many views. Half of them are linear.
        landmarks: With over twice this many training rows, kernels are approximated from this many rows.
        effort: ``normal``, or ``high`` to add networks and views with learnt band weights, which is far slower.

    Example:
        >>> Auto(finalists=4).finalists
        4
    """

    torch_class = AutoModel
