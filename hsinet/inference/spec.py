"""The description of a model, from which a worker or a saved file builds it, and the kinds that it may name."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc import locate
from typing import Any

from torch import Tensor

from hsinet.building import Config, build
from hsinet.evaluation.study import Task
from hsinet.kinds import Kinds
from hsinet.models import LDA, MLP, PLS, Auto, Conv1D, Forest, KernelRidge, MLPBlend, OwnModule, RankHead
from hsinet.models.base import Model
from hsinet.models.networks.fine_tuning import inherit
from hsinet.nn.rank_head import LowRankHead
from hsinet.numerics.execution import ordinary_autograd
from hsinet.preprocessing.augmentation import Augment
from hsinet.preprocessing.pipeline import Preprocess

_START = ("init_from", "freeze")  # a fitted model holds all that it took from another run


@dataclass(frozen=True)
class ModelSpec:
    """A model and its preprocessing, as the two ``_target_`` nodes that build them."""

    model: Config
    preprocess: Config

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "ModelSpec":
        model = config["model"]
        if isinstance(run := model.get("init_from"), str):  # a cluster's worker may stand in another folder
            model = {**model, "init_from": str(Path(run).expanduser().absolute())}
        return cls(model, config["preprocess"])

    @property
    def name(self) -> str:
        return self.model["name"]

    def for_predicting(self) -> "ModelSpec":
        """Without what serves only its training, so that a saved model needs no such code of the user's."""
        own = [*self._own_recipe(), *_START]
        return replace(self, model={key: value for key, value in self.model.items() if key not in own})

    def _own_recipe(self) -> list[str]:
        nodes = {key: self.model.get(key) for key in ("loss", "optimizer", "scheduler", "augment")}
        own = [key for key, node in nodes.items() if isinstance(node, Mapping) and "_target_" in node]
        model: Any = own and locate(self.model["_target_"])
        return own if getattr(model, "iterative", False) else []

    @ordinary_autograd()
    def build(self, task: Task, state: Mapping[str, Tensor] | None = None) -> Model:
        """The model for a task; fitted, if given a state."""
        unused = ("name", *(() if state is None else _START))
        settings = {key: value for key, value in self.model.items() if key not in unused}
        for key in self._own_recipe():
            # An optimiser or scheduler is made later, and a function is itself the loss or augmentation.
            later = key in ("optimizer", "scheduler") or inspect.isfunction(
                locate(str(settings[key]["_target_"]))
            )
            settings[key] = {"_partial_": later, **settings[key]}
        model = build(settings, preprocess=build(self.preprocess))
        inherit(model, state or {})
        model.bind(task)
        if isinstance(model, OwnModule):
            model = model.in_commands(state)
        if state is not None:
            model.restore({name: t.clone() if t.is_inference() else t for name, t in state.items()})
        return model


_CLASSES: dict[str, type] = {
    "auto": Auto,
    "conv1d": Conv1D,
    "forest": Forest,
    "kernel_ridge": KernelRidge,
    "lda": LDA,
    "mlp": MLP,
    "mlp_blend": MLPBlend,
    "module": OwnModule,
    "pls": PLS,
    "rank_head": RankHead,
    "low_rank_head": LowRankHead,
    "preprocess": Preprocess,
    "augment": Augment,
}
MODEL_KINDS = Kinds(_CLASSES, ("model", "preprocess", "training"))
