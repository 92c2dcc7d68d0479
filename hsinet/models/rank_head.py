"""A linear multi-task model with a pairwise ranking loss, applied directly to the spectra."""

from hsinet.models.base import ModelModule
from hsinet.nn.rank_head import RankHeadModel


class RankHead(ModelModule):
    """A linear model that also learns the order of pairs of rows. It is fitted in float64, and skips missing targets.

    In your own Trainer it also takes classes: it fits their indicator columns, and scales the scores as PLS-DA does.

    Args:
        preprocess: The preprocessing of the spectra. None centres and scales each band.
        loss: The loss on pairs: ``logistic`` or ``squared``.
        eta: The weight of the loss on pairs, relative to the squared error. 0 with full rank is ridge regression.
        alpha: The ridge penalty. None chooses it on inner grouped folds, for each target if the rank is full.
        rank: The largest rank of the weight matrix that the targets share. None is the number of targets.
        temperature: The scale of the logistic loss, in standard deviations of a target.

    Example:
        >>> RankHead(loss="logistic", rank=2).rank
        2
    """

    torch_class = RankHeadModel
