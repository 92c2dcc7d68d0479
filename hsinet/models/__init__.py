"""The public models: Lightning modules that wrap the torch models of ``hsinet.nn`` and ``hsinet.solvers``.

Each can be built without arguments, and then has the defaults of its file in ``configs/model``.

>>> from hsinet.models import MLP
>>> MLP().hidden, MLP().steps
([64, 64], 750)
"""

from importlib import import_module
from typing import Any

# Lightning takes seconds to import, so each model loads its module on first use.
_MODULE_BY_NAME = {
    "Auto": "auto",
    "Conv1D": "conv1d",
    "Forest": "forests",
    "KernelRidge": "kernel_ridge",
    "LDA": "lda",
    "MLP": "mlp",
    "MLPBlend": "mlp_blend",
    "OwnModule": "own_module",
    "PLS": "pls",
    "RankHead": "rank_head",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    """Import one of the public models on its first use."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
