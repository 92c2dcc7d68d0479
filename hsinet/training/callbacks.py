"""The user's callbacks: built anew for each fit, and refused on a pack if they could not work there."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, Timer

from hsinet.building import Config, build
from hsinet.errors import InputError

#: A pack's whole epoch is one step, so only these hooks mean there what they mean for one network.
PACK_HOOKS = (
    "on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_train_end", "on_fit_end",
    "on_exception",
)  # fmt: skip
_OTHER_HOOKS = [
    hook
    for hook in vars(Callback)
    if hook.startswith("on_") and hook not in PACK_HOOKS and not hook.startswith(("on_test", "on_predict"))
]


def callback_nodes(setting: Any) -> list[Config]:
    """The ``callbacks`` setting as a list. It may be one ``_target_`` node, or several: listed, or by name."""
    if isinstance(setting, Mapping):
        setting = [setting] if "_target_" in setting else list(setting.values())
    nodes = [node for node in (setting if isinstance(setting, list) else [setting]) if node is not None]
    if not all(isinstance(node, Mapping) and "_target_" in node for node in nodes):
        raise InputError(
            "Each of the callbacks needs a _target_, as in +callbacks.mine._target_=my_code.MyCallback. "
            "callbacks=NAME takes the file callbacks/NAME.yaml in --config-dir."
        )
    return nodes


def make_callback(node: Config, on_pack: bool) -> Callback:
    try:
        callback = build(node)
    except TypeError as error:
        raise InputError(f"Cannot build {node['_target_']}: {error}") from error
    if not isinstance(callback, Callback):
        raise InputError(f"{node['_target_']} is not a lightning.pytorch.Callback.")
    if on_pack and (reason := _unfit_for_packs(callback)):
        raise InputError(
            f"{type(callback).__name__} cannot work on networks that train together as a pack: {reason}. "
            "Every callback works with a LightningModule of your own, and in your own Trainer."
        )
    return callback


def _unfit_for_packs(callback: Callback) -> str:
    if isinstance(callback, EarlyStopping):
        return "one fold's loss would stop the others. model.patience stops each by its own"
    if isinstance(callback, Checkpoint):
        return "the run folder holds the model, at its best epoch"
    if isinstance(callback, Timer):  # it stops at the end of an epoch too
        return ""
    for hook in _OTHER_HOOKS:
        used = getattr(callback, hook)
        if getattr(used, "__func__", used) is not getattr(Callback, hook):
            return f"it needs {hook}, and a pack is seen only between epochs"
    return ""
