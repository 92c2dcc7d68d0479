"""From hyperspectral scans to families worth keeping, validated on families the model never saw."""

from importlib import import_module
from typing import Any

from hsinet.errors import InputError

# Importing torch and Lightning takes seconds, so each name loads its module on first use.
_HOMES = {
    "benchmark": "commands.benchmark",
    "blup": "commands.blup",
    "convert": "formats.cubes.files",
    "demo": "commands.demo",
    "extract": "commands.extract",
    "load": "training.saving",
    "predict": "commands.predict",
    "read_table": "formats.tables",
    "review": "commands.review",
    "select": "commands.select",
    "sweep": "commands.sweep",
    "train": "commands.train",
    "SpectralClassifier": "estimators",
    "SpectralRegressor": "estimators",
}
__all__ = ["InputError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hsinet' has no attribute {name!r}")
    return getattr(import_module(f"hsinet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
