"""The base class of a user's own closed-form model that is written for one fit at a time."""

from hsinet.models.base import Model
from hsinet.solvers.model import OneByOneModel, State, TrainingSet

__all__ = ["OneByOne", "State", "TrainingSet"]


class OneByOne(OneByOneModel, Model):
    """The base of a closed-form model: :meth:`learn` fits one :class:`TrainingSet`, and :meth:`answer` predicts.

    Targets with the same gaps share one fit. The fits' tensors are padded with zeros to one shape and kept
    as (members, fits, ...), so ``answer`` must not mind trailing zeros on any axis.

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
