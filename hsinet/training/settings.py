"""The settings of a fit: which model, and how the Trainer runs it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

import torch

from hsinet.building import Config, flatten_config
from hsinet.errors import InputError, check_choice, check_integer, check_number, first_few
from hsinet.idle import IdleRule
from hsinet.inference.spec import ModelSpec
from hsinet.numerics.execution import CPU
from hsinet.progress import log

_ACCELERATORS = ("auto", "cpu", "gpu", "cuda")
_HYPERPARAMETERS = ("model", "preprocess", "trainer", "callbacks", "split", "seed")
#: The compute capabilities of Jetson boards, which share no machine code with other GPUs.
_TEGRA = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}


@dataclass(frozen=True)
class TrainerSettings:
    """The checked ``trainer`` settings: those options of Lightning's Trainer that work for many networks at once.

    The Trainer's other options assume one network that Lightning optimises. They would be ignored, or would stop the
    training of all networks too early.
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
        """Raise ``InputError`` for a setting whose value is not allowed."""
        check_choice("trainer.accelerator", self.accelerator, _ACCELERATORS)
        check_choice("trainer.precision", self.precision, ("32-true", "bf16-mixed"))
        check_choice("trainer.cuda_graphs", self.cuda_graphs, (True, False))
        check_choice("trainer.deterministic", self.deterministic, (None, True, False, "warn"))
        if self.gradient_clip_val is not None:
            check_number("trainer.gradient_clip_val", self.gradient_clip_val, least=1e-12)
        if self.pack_gigabytes is not None:
            check_number("trainer.pack_gigabytes", self.pack_gigabytes)

    @classmethod
    def from_config(cls, section: Mapping[str, Any]) -> "TrainerSettings":
        """Build the settings from the ``trainer`` section of a config. Raise ``InputError`` for an unknown key."""
        names = [setting.name for setting in fields(cls)]
        unknown = [key for key in section if key not in names]
        if unknown:
            raise InputError(
                f"trainer has no setting {unknown[0]!r}. The choices are {first_few(names, 12)}."
            )
        epochs = section["max_epochs"]
        if epochs is not None:
            epochs = check_integer("trainer.max_epochs", epochs, most=100_000)
        return cls(**{**section, "max_epochs": epochs})

    @property
    def device(self) -> torch.device:
        """The device on which fits run on this machine."""
        return resolve_device(self.accelerator)

    @property
    def device_type(self) -> str:
        """``cpu`` or ``cuda``, to save with a run. A requested GPU is not checked, since it may be on a cluster."""
        if self.accelerator == "auto":
            return self.device.type
        return "cpu" if self.accelerator == "cpu" else "cuda"


def resolve_device(accelerator: str) -> torch.device:
    """Return the device that ``trainer.accelerator`` selects on this machine: the CPU or a CUDA GPU.

    If no GPU is usable, ``auto`` gives the CPU (with a warning if there is an unusable GPU), and ``gpu`` or ``cuda``
    raise ``InputError``. Apple's GPUs are never used, because they lack float64.
    """
    check_choice("trainer.accelerator", accelerator, _ACCELERATORS)
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return CPU
    problem = _gpu_problem()
    if problem is None:
        return current_gpu()
    if accelerator != "auto":
        raise InputError(
            f"trainer.accelerator={accelerator}, but {problem} To run on the CPU, set trainer.accelerator=cpu."
        )
    _note_unusable_gpu(problem)
    return CPU


def current_gpu() -> torch.device:
    """Return the first CUDA GPU, or the one that the calling thread chose with ``torch.cuda.set_device``."""
    return torch.device("cuda", torch.cuda.current_device())


def runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Return whether code that was compiled for an architecture runs on a GPU of this compute capability.

    Machine code (``sm_80``) runs on the same major version, from its own minor version on. PTX (``compute_80``) is
    compiled by the driver for any later GPU too. The suffix ``f`` keeps either to its major version, and ``a`` to
    its exact version. See "Binary Compatibility" and "PTX Compatibility" in NVIDIA's CUDA C++ Programming Guide.

    >>> runs_on("sm_86", (8, 9)), runs_on("sm_86", (9, 0)), runs_on("compute_86", (9, 0))
    (True, False, True)
    """
    parts = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)
    if parts is None:  # such as ROCm's gfx90a, for which the capability says nothing
        return True
    form, major, minor, suffix = parts.groups()
    compiled_for = (int(major), int(minor))
    if form == "compute" and not suffix:
        return capability >= compiled_for
    if suffix == "a" or capability in _TEGRA or compiled_for in _TEGRA:
        return capability == compiled_for
    return capability[0] == compiled_for[0] and capability >= compiled_for


def _gpu_problem() -> str | None:
    """Return a message that says why PyTorch cannot compute on the current GPU, or None if it can."""
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA GPU."
    try:  # this starts CUDA, which fails if the driver is too old, although the GPU counts as available
        capability = torch.cuda.get_device_capability()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return f"PyTorch cannot start CUDA: {str(error).strip().rstrip('.')}."
    architectures = torch.cuda.get_arch_list()
    if not architectures or any(runs_on(architecture, capability) for architecture in architectures):
        return None
    return (
        f"PyTorch {torch.__version__} has no code for this GPU ({torch.cuda.get_device_name()}, compute capability "
        f"{capability[0]}.{capability[1]}). It was built for {', '.join(architectures)}. To use the GPU, install a "
        "build of PyTorch that supports it: see https://pytorch.org/get-started/locally/."
    )


@cache  # warns once, although every fit asks for its device
def _note_unusable_gpu(problem: str) -> None:
    log.warning(f"Running on the CPU. {problem}")


@dataclass(frozen=True)
class FitSettings:
    """Everything that a fit needs besides its data: the model, the Trainer's settings, a logger and callbacks.

    ``logger`` and ``callbacks`` are config nodes with a ``_target_``, which are built when they are needed.
    """

    spec: ModelSpec
    trainer: TrainerSettings
    logger: Config | None = None
    callbacks: Sequence[Config] = ()
    hyperparameters: Config = field(default_factory=dict)  # for the logger, with keys such as model.lr
    idle_rules = (
        IdleRule(
            "trainer.max_epochs trainer.cuda_graphs",
            lambda use: use.closed_form and not (use.model_class and use.model_class.trains_networks(use)),
            "except on networks, such as model=mlp.",
            unless="trainer.max_epochs=null trainer.cuda_graphs=true",
        ),
        IdleRule(
            "trainer.precision trainer.gradient_clip_val trainer.detect_anomaly trainer.benchmark "
            "logger logger.* callbacks callbacks.*",
            lambda use: use.closed_form,
            "except on networks, such as model=mlp.",
            unless="trainer.precision=32-true trainer.gradient_clip_val=null logger=null callbacks=null",
        ),
        IdleRule(
            "logger logger.*",
            lambda use: use.lacks("out"),
            "without a run folder to log to. Give one, as in out=runs/first.",
            unless="logger=null",
        ),
    )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "FitSettings":
        """Build the fit's settings from a whole composed config."""
        logged = {key: config[key] for key in _HYPERPARAMETERS if config.get(key) is not None}
        return cls(
            ModelSpec.from_config(config),
            TrainerSettings.from_config(config["trainer"]),
            config.get("logger"),
            callback_nodes(config.get("callbacks")),
            dict(flatten_config(logged)),
        )


def callback_nodes(setting: Any) -> list[Config]:
    """Return the ``callbacks`` setting as a list of config nodes, each with a ``_target_``.

    The setting may be None, one node, a list of nodes, or a mapping from names to nodes.
    """
    if isinstance(setting, Mapping):
        setting = [setting] if "_target_" in setting else list(setting.values())
    nodes = [node for node in (setting if isinstance(setting, list) else [setting]) if node is not None]
    if not all(isinstance(node, Mapping) and "_target_" in node for node in nodes):
        raise InputError(
            "Each of the callbacks needs a _target_, as in +callbacks.mine._target_=my_code.MyCallback. "
            "callbacks=NAME takes the file callbacks/NAME.yaml in --config-dir."
        )
    return nodes
