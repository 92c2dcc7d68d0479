"""LightningDataModules for grouped spectra, installed as hsinet.datamodules."""

from importlib import import_module
from typing import Any

# The classes need Lightning, which is slow to import, so they load on first use.
_MODULE_BY_NAME = {
    "PairedTissuesDataModule": "table",
    "SimulatedDataModule": "simulated",
    "TableDataModule": "table",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    """Import one of the data modules on its first use."""
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(name)
