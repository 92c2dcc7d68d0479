"""The public models: thin Lightning modules around the torch models of ``hsinet.nn`` and ``hsinet.solvers``.

Each builds without arguments, as its file in ``configs/model`` would build it.

>>> from hsinet.models import MLP
>>> MLP().hidden, MLP().steps
([64, 64], 750)
"""

from importlib import import_module
from typing import Any

# Lightning takes seconds to import, so each model loads its module on first use.
_HOMES = {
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
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
