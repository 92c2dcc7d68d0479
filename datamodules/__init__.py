"""LightningDataModules for grouped spectra, installed as hsinet.datamodules."""

from importlib import import_module
from typing import Any

# The classes need Lightning, which is slow to import, so they load on first use.
_HOMES = {"PairedTissuesDataModule": "table", "SimulatedDataModule": "simulated", "TableDataModule": "table"}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(name)
