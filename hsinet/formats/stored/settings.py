"""Settings as stored files hold them: plain values, with a *kind* in place of each Hydra ``_target_``.

``{"_kind_": "pls", ...}`` is one of hsinet's own classes. ``{"_kind_": "own", "_class_": "my_nets.Tiny", ...}``
is a user's, whose name is only ever compared with the classes that the user trusts.
"""

from collections.abc import Callable, Mapping
from typing import Any

KIND = "_kind_"
CLASS = "_class_"
OWN = "own"  # the kind of a user's own class

Settings = dict[str, Any]

#: The name of each kind in version 1 of every format. These belong to the format: do not change them when code moves.
VERSION_1_KINDS = {
    "hsinet.models.auto.Auto": "auto",
    "hsinet.models.conv1d.Conv1D": "conv1d",
    "hsinet.models.forests.Forest": "forest",
    "hsinet.models.kernel_ridge.KernelRidge": "kernel_ridge",
    "hsinet.models.lda.LDA": "lda",
    "hsinet.models.mlp.MLP": "mlp",
    "hsinet.models.own_module.OwnModule": "module",
    "hsinet.models.pls.PLS": "pls",
    "hsinet.models.rank_head.RankHead": "rank_head",
    "hsinet.nn.rank_head.LowRankHead": "low_rank_head",
    "hsinet.nn.preprocess.Preprocess": "preprocess",
    "hsinet.evaluation.splits.Splitter": "splitter",
    "hsinet.imaging.discs.roi.DiscRoi": "disc",
    "hsinet.imaging.foreground.Foreground": "foreground",
    "hsinet.imaging.masks.Mask": "mask",
    "hsinet.imaging.seedlings.Seedlings": "seedlings",
    "hsinet.imaging.regions.Whole": "whole",
    "hsinet.workflows.launcher.dask": "dask",
    "hsinet.workflows.launcher.local": "local",
}

_TRAINING = {
    "lr": 1e-3,
    "weight_decay": 0.0,
    "scheduler": None,
    "batch_size": 32,
    "patience": 30,
    "ensemble": 1,
    "pca": False,
    "tune": False,
    "ridge_blend": False,
}
#: The values that a network of version 1 used for each setting whose default has since changed or been added.
VERSION_1_DEFAULTS: dict[str, Settings] = {
    "module": _TRAINING,
    "mlp": _TRAINING | {"activation": "relu", "hidden": [64]},
    "conv1d": _TRAINING
    | {"activation": "relu", "channels": [8, 16], "hidden": [16], "stride": 3, "pool": 2}
    | {"dropout": 0.2, "linear_path": False},
}


def from_version_1(node: Any) -> Any:
    """Convert nested settings from a file of format version 1 to the present format.

    Each class's import path is replaced by its short name (its kind, such as ``pls``). A setting that the file lacks
    gets the value that version 1 used.
    """
    named = replace_targets_by_kinds(node, VERSION_1_KINDS)
    return map_settings(named, lambda settings: VERSION_1_DEFAULTS.get(settings.get(KIND, ""), {}) | settings)


def map_settings(node: Any, rewrite: Callable[[Settings], Settings]) -> Any:
    """Copy nested dicts and lists, passing each dict through ``rewrite``, the innermost first."""
    if isinstance(node, Mapping):
        return rewrite({key: map_settings(value, rewrite) for key, value in node.items()})
    if isinstance(node, list | tuple):
        return [map_settings(value, rewrite) for value in node]
    return node


def user_class_paths(node: Any) -> list[str]:
    """Return the import paths of the user's own classes that nested stored settings name."""
    found: list[str] = []

    def collect(settings: Settings) -> Settings:
        """Append the class's path to ``found`` if these settings are for a user's class, and return them."""
        if settings.get(KIND) == OWN:
            found.append(str(settings.get(CLASS)))
        return settings

    map_settings(node, collect)
    return found


def replace_targets_by_kinds(node: Any, kinds_by_path: Mapping[str, str]) -> Any:
    """Copy nested settings, replacing each Hydra ``_target_`` (an import path) by a short name such as ``pls``.

    The short name is called the kind. A path that is not in ``kinds_by_path`` is a user's own class: it gets the kind
    ``own``, and the path is stored beside it.
    """

    def replace_target(settings: Settings) -> Settings:
        """Return one dict of settings with its class's short name, and remove ``_target_`` from the argument."""
        if "_target_" not in settings:
            return settings
        path = str(settings.pop("_target_"))
        return settings | ({KIND: kinds_by_path[path]} if path in kinds_by_path else {KIND: OWN, CLASS: path})

    return map_settings(node, replace_target)
