"""The settings of a fit: which model, and how the Trainer runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from hsinet.building import Config, dotted
from hsinet.errors import InputError, number, one_of, some, whole
from hsinet.models.spec import ModelSpec
from hsinet.training.callbacks import callback_nodes

_ACCELERATORS = ("auto", "cpu", "gpu", "cuda")
_HYPERPARAMETERS = ("model", "preprocess", "trainer", "callbacks", "split", "seed")


@dataclass(frozen=True)
class TrainerSettings:
    """The ``trainer`` settings, checked.

    Lightning's other options assume one network and its own optimisation, and would be ignored or stop a pack
    half way.
    """

    accelerator: str
    max_epochs: int | None  # None leaves it to the model
    precision: Any
    pack_gigabytes: float | None
    deterministic: Any = None
    benchmark: bool | None = None
    detect_anomaly: bool = False
    cuda_graphs: bool = True
    gradient_clip_val: float | None = None

    def __post_init__(self) -> None:
        one_of("trainer.accelerator", self.accelerator, _ACCELERATORS)
        one_of("trainer.precision", self.precision, ("32-true", "bf16-mixed"))
        one_of("trainer.cuda_graphs", self.cuda_graphs, (True, False))
        one_of("trainer.deterministic", self.deterministic, (None, True, False, "warn"))
        if self.gradient_clip_val is not None:
            number("trainer.gradient_clip_val", self.gradient_clip_val, least=1e-12)
        if self.pack_gigabytes is not None:
            number("trainer.pack_gigabytes", self.pack_gigabytes)

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> "TrainerSettings":
        names = [setting.name for setting in fields(cls)]
        if unknown := [key for key in section if key not in names]:
            raise InputError(f"trainer has no setting {unknown[0]!r}. The choices are {some(names, 12)}.")
        if (epochs := section["max_epochs"]) is not None:
            epochs = whole("trainer.max_epochs", epochs, most=100_000)
        return cls(**{**section, "max_epochs": epochs})

    @property
    def device(self) -> torch.device:
        return device_of(self.accelerator)


def device_of(accelerator: str) -> torch.device:
    """Where ``trainer.accelerator`` points on this machine. Apple's GPUs lack float64, so only CUDA counts."""
    one_of("trainer.accelerator", accelerator, _ACCELERATORS)
    if accelerator in ("gpu", "cuda") and not torch.cuda.is_available():
        raise InputError(
            f"trainer.accelerator={accelerator}, but PyTorch finds no CUDA GPU. Use auto or cpu."
        )
    return torch.device("cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class FitSettings:
    """All that a pack needs besides its data. ``logger`` and ``callbacks`` are ``_target_`` nodes."""

    spec: ModelSpec
    trainer: TrainerSettings
    logger: Config | None = None
    callbacks: Sequence[Config] = ()
    hyperparameters: Config = field(default_factory=dict)  # for the logger, named as overrides name them

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "FitSettings":
        shown = {key: config[key] for key in _HYPERPARAMETERS if config.get(key) is not None}
        return cls(
            ModelSpec.of(config),
            TrainerSettings.of(config["trainer"]),
            config.get("logger"),
            callback_nodes(config.get("callbacks")),
            dict(dotted(shown)),
        )
