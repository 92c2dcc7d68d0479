"""The pairwise-rank multi-task head, straight on the spectra."""

from hsinet.models.base import ModelModule
from hsinet.nn.rank_head import RankHeadModel


class RankHead(ModelModule):
    """A linear model that also learns the order of pairs, fitted in float64. Missing targets are masked.

    In a user's Trainer it takes classes too: it fits their indicators, and scales the scores as PLS-DA does.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        loss: The pair loss, ``logistic`` or ``squared``.
        eta: Its weight beside the squared error. With 0 and a full rank, this is ridge regression.
        alpha: The ridge strength. None chooses it on inner grouped folds, for each target if the rank is full.
        rank: The most directions that the targets may use between them; None is one for each.
        temperature: The difference, in standard deviations of a target, at which a pair's order counts as clear.

    Example:
        >>> RankHead(loss="logistic", rank=2).rank
        2
    """

    torch_class = RankHeadModel
