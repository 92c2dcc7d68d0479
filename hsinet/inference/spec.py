"""The settings from which a model is built, and the table of model kinds that saved files may name."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc import locate
from typing import Any

from torch import Tensor

from hsinet.building import Config, build
from hsinet.errors import InputError
from hsinet.evaluation.study import Task
from hsinet.kinds import Kinds
from hsinet.numerics.execution import autograd_enabled
from hsinet.preprocessing.augmentation import Augment
from hsinet.preprocessing.pipeline import Preprocess, inherit_preprocessing
from hsinet.solvers.model import TorchModel

_FINE_TUNING_SETTINGS = ("init_from", "freeze")  # not needed once the model is fitted

#: For each kind of model: its public class in ``hsinet.models``, and the torch model that this wraps.
_MODELS = {
    "auto": ("auto.Auto", "nn.auto.AutoModel"),
    "conv1d": ("conv1d.Conv1D", "nn.architectures.Conv1DModel"),
    "forest": ("forests.Forest", "solvers.trees.ForestModel"),
    "kernel_ridge": ("kernel_ridge.KernelRidge", "solvers.kernel_ridge.KernelRidgeModel"),
    "lda": ("lda.LDA", "solvers.lda.LDAModel"),
    "mlp": ("mlp.MLP", "nn.architectures.MLPModel"),
    "mlp_blend": ("mlp_blend.MLPBlend", "nn.mlp_blend.MLPBlendModel"),
    "module": ("own_module.OwnModule", "nn.own_module.OwnModuleModel"),
    "pls": ("pls.PLS", "solvers.pls.PLSModel"),
    "rank_head": ("rank_head.RankHead", "nn.rank_head.RankHeadModel"),
}
#: The plain modules of ``nn/reference.py``, which a model of the kind ``module`` may name.
_MODULES = {
    "wide_cnn": "WideCNN",
    "deepspectra": "DeepSpectra",
    "resnet": "ResNet",
    "transformer": "Transformer",
    "gru": "GRU",
}
_TORCH_MODELS = {f"hsinet.models.{public}": f"hsinet.{plain}" for public, plain in _MODELS.values()}
MODEL_KINDS = Kinds(
    {
        **{kind: f"hsinet.models.{public}" for kind, (public, _) in _MODELS.items()},
        **{kind: f"hsinet.nn.reference.{name}" for kind, name in _MODULES.items()},
        "low_rank_head": "hsinet.nn.rank_head.LowRankHead",
        "preprocess": Preprocess,
        "augment": Augment,
    },
    ("model", "preprocess", "training"),
)


@dataclass(frozen=True)
class ModelSpec:
    """The settings of a model and of its preprocessing, as two configs with a ``_target_`` class each."""

    model: Config
    preprocess: Config

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelSpec":
        """Take the ``model`` and ``preprocess`` sections from a run's config."""
        model = config["model"]
        run = model.get("init_from")
        if isinstance(run, str):  # a cluster's worker may have another working directory
            model = {**model, "init_from": str(Path(run).expanduser().absolute())}
        return cls(model, config["preprocess"])

    @property
    def name(self) -> str:
        return self.model["name"]

    def for_predicting(self) -> "ModelSpec":
        """Return the settings without those that only training needs, such as a user's own loss or optimiser."""
        dropped = [*self._custom_training_settings(), *_FINE_TUNING_SETTINGS]
        return replace(self, model={key: value for key, value in self.model.items() if key not in dropped})

    def _custom_training_settings(self) -> list[str]:
        """Return which of a network's loss, optimizer, scheduler and augment name code by a ``_target_``."""
        nodes = {key: self.model.get(key) for key in ("loss", "optimizer", "scheduler", "augment")}
        custom = [key for key, node in nodes.items() if isinstance(node, Mapping) and "_target_" in node]
        if not custom:
            return []
        model_class = locate(torch_target(self.model["_target_"]))
        return custom if getattr(model_class, "iterative", False) else []

    @autograd_enabled()
    def build(self, task: Task, state: Mapping[str, Tensor] | None = None) -> TorchModel:
        """Build the torch model for ``task`` (its bands and targets).

        With a ``state`` of saved tensors, the result is a fitted model. Without one, it is ready to be fitted.
        """
        unused = ("name", *(() if state is None else _FINE_TUNING_SETTINGS))
        settings = {key: value for key, value in self.model.items() if key not in unused}
        for key in self._custom_training_settings():
            # These must not be called yet: an optimiser or scheduler needs the parameters, and a function is itself
            # the loss or the augmentation.
            is_partial = key in ("optimizer", "scheduler") or inspect.isfunction(
                locate(str(settings[key]["_target_"]))
            )
            settings[key] = {"_partial_": is_partial, **settings[key]}
        settings["_target_"] = torch_target(settings["_target_"])
        built = build(settings, preprocess=build(self.preprocess))
        model: TorchModel = getattr(built, "torch_model", built)  # a user's class may extend a public one
        if model is not built and not built.forward.__module__.startswith("hsinet."):
            raise InputError(
                f"{type(built).__name__}.forward has no effect in hsinet's commands, which call its torch_model. "
                f"Override it in a subclass of {type(model).__name__}, and name that as torch_class."
            )
        model.check_for_commands(task)
        bind_model(model, task, state or {})
        model = model.for_commands(settings, state)
        if state is not None:
            model.restore({name: t.clone() if t.is_inference() else t for name, t in state.items()})
        return model


def torch_target(target: str) -> str:
    """Map the class path of a public hsinet model to that of its plain torch model. Other paths are unchanged."""
    return _TORCH_MODELS.get(target, target)


def bind_model(model: TorchModel, task: Task, state: Mapping[str, Tensor]) -> None:
    """Set a model up for ``task`` (bands and targets), before it is fitted or its saved ``state`` is restored.

    The model is changed in place. A network with ``init_from`` first takes over the preprocessing of the run that it
    starts from. A model that was saved after fine-tuning gets that preprocessing back from ``state``.
    """
    if model.iterative and getattr(model, "init_from", None) is not None:
        from hsinet.inference.fine_tuning import FineTuning  # predicting does not need it

        network: Any = model
        network.fine_tuning = FineTuning(network, task)
    else:
        model.preprocess = inherit_preprocessing(model.preprocess, state)
    model.bind(task)
