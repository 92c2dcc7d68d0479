"""The base class of a user's own closed-form model that is written for one fit at a time."""

from hsinet.models.base import Model
from hsinet.solvers.model import OneByOneModel, State, TrainingSet

__all__ = ["OneByOne", "State", "TrainingSet"]


class OneByOne(OneByOneModel, Model):
    """The base class of your own closed-form model, written for one training set at a time.

    Implement :meth:`learn`, which fits a :class:`TrainingSet` and returns a dict of tensors, and :meth:`answer`,
    which predicts from that dict. Targets that are missing in the same rows share one fit. The tensors of all fits
    are padded with zeros to one shape, so ``answer`` must accept trailing zeros on any axis.

    Args:
        preprocess: The preprocessing of the spectra. None centres and scales each band.

    Example:
        >>> class Mean(OneByOne):
        ...     def learn(self, train):
        ...         return {"mean": train.y.mean(0)}
        ...
        ...     def answer(self, state, x):
        ...         return state["mean"].expand(len(x), -1)
        >>> Mean().preprocess.scale
        True
    """
