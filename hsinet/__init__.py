"""From hyperspectral scans to families worth keeping, validated on families the model never saw."""

from importlib import import_module
from typing import Any

from hsinet.errors import InputError

# Importing torch and Lightning takes seconds, so each name loads its module on first use.
_HOMES = {
    # The commands, as `hsinet --help` lists them
    "extract": "commands.extract",
    "review": "commands.review",
    "convert": "formats.cubes.files",
    "train": "commands.train",
    "sweep": "commands.sweep",
    "benchmark": "commands.benchmark",
    "bands": "commands.bands",
    "rerun": "commands.rerun",
    "inspect": "commands.inspect",
    "predict": "commands.predict",
    "validate": "commands.validate",
    "sample": "commands.sample",
    "transfer": "commands.transfer",
    "export": "commands.export",
    "blup": "commands.blup",
    "select": "commands.select",
    "demo": "commands.demo",
    # For Python alone
    "load": "runs.loading",
    "read_table": "formats.tables",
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
