"""The description of a model, from which a worker or a saved file builds it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hsinet.building import Config, build
from hsinet.models.base import Model
from hsinet.models.samples import Task
from hsinet.numerics.repeatable import ordinary_autograd


@dataclass(frozen=True)
class ModelSpec:
    """A model and its preprocessing, as the two ``_target_`` nodes that build them."""

    model: Config
    preprocess: Config

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "ModelSpec":
        return cls(config["model"], config["preprocess"])

    @property
    def name(self) -> str:
        return self.model["name"]

    @ordinary_autograd()
    def build(self, task: Task, state: Mapping[str, Tensor] | None = None) -> Model:
        """The model for a task; fitted, if given a state."""
        settings = {key: value for key, value in self.model.items() if key != "name"}
        model = build(settings, preprocess=build(self.preprocess))
        model.bind(task)
        if state is not None:
            model.restore({name: t.clone() if t.is_inference() else t for name, t in state.items()})
        return model
