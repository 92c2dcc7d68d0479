"""hsinet: from hyperspectral scans to a ranking of families, validated on families that the model never saw."""

from importlib import import_module
from typing import Any

from hsinet.errors import InputError

# Importing torch and Lightning takes seconds, so each name loads its module on first use.
_MODULE_BY_NAME = {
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
    # Names that exist only in Python
    "load": "runs.loading",
    "read_table": "formats.tables",
    "SpectralClassifier": "estimators",
    "SpectralRegressor": "estimators",
}
__all__ = ["InputError", *_MODULE_BY_NAME]


def __getattr__(name: str) -> Any:
    """Import one of the package's public names on its first use."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'hsinet' has no attribute {name!r}")
    return getattr(import_module(f"hsinet.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
