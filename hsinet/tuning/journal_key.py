"""Settings as a journal's keys spell them, which is as 0.1 did, so that a journal outlives changes to the code.

A class counts by its kind, wherever it lives now. A setting that came later counts only where it differs from
what fits without it used: its constructor's default, or ``VERSION_1_DEFAULTS``; without a constructor, null or false.
"""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hsinet.errors import InputError
from hsinet.evaluation.splits import Splitter
from hsinet.formats.stored.saved_model import SavedModel
from hsinet.formats.stored.settings import (
    CLASS,
    KIND,
    OWN,
    VERSION_1_DEFAULTS,
    VERSION_1_KINDS,
    Settings,
    rewritten,
)
from hsinet.kinds import Kinds
from hsinet.models.kinds import MODEL_KINDS
from hsinet.numerics.tall import TALL_ROWS

#: What decides a sweep's fits.
SWEEP_KINDS = Kinds({**MODEL_KINDS.classes, "splitter": Splitter})

#: Raise this to the coming release when a change alters what a fit gives: older fits must not mix with newer ones.
_FINE_TUNING_AS_OF = "0.3"  # as FITS_AS_OF, for fits with ``init_from`` alone
FITS_AS_OF = "0.1.0"
_TALL_KINDS = {"auto", "lda", "pls"}  # they sample the rows of a tall table, as 0.1.0 did not

_TRAINING = "optimizer lr weight_decay batch_size patience ensemble class_weight"
_RANKING = "loss eta alpha rank temperature"
_FIRST_SETTINGS = {
    "auto": "screen_rows finalists landmarks",
    "conv1d": f"{_TRAINING} activation dropout head hidden channels kernel_size stride pool",
    "forest": "thresholds trees min_leaf features bootstrap class_weight joint",
    "kernel_ridge": "alpha gamma landmarks",
    "lda": "shrinkage",
    "mlp": f"{_TRAINING} activation dropout head hidden",
    "module": f"{_TRAINING} module",
    "pls": "components max_components joint choose_by",
    "rank_head": _RANKING,
    "low_rank_head": _RANKING,
    "preprocess": "keep drop scatter derivative window order scale components",
    "splitter": "folds repeats inner_folds rotate",
    "sweep": "search trials halving judging_folds classes_by params",
    "trainer": "accelerator max_epochs precision pack_gigabytes deterministic benchmark detect_anomaly",
}
_VERSION_1_PATHS = {kind: path for path, kind in VERSION_1_KINDS.items()}


def fits_as_of(models: Iterable[Settings], rows: int) -> str:
    """A word that changes whenever these models' fits on so many rows do."""
    sampled = rows > TALL_ROWS and any(SWEEP_KINDS.stored(model).get(KIND) in _TALL_KINDS for model in models)
    return f"{FITS_AS_OF}, sampled" if sampled else FITS_AS_OF


def spelt(config: Any) -> Any:
    """A part of a config, ready for :func:`hsinet.tuning.journal.digest`."""
    return rewritten(SWEEP_KINDS.stored(config), _as_version_1)


def spelt_section(section: str, settings: Settings) -> Settings:
    """The same for ``sweep`` and ``trainer``, which name no class."""
    first = _FIRST_SETTINGS[section].split()
    return {
        name: value
        for name, value in settings.items()
        if name in first
        or not (value is None or value is False or name == "cuda_graphs")  # it changes no fit
    }


def _as_version_1(settings: Settings) -> Settings:
    if (kind := settings.pop(KIND, None)) is None:
        return settings
    if kind == OWN:
        return {"_target_": settings.pop(CLASS), **settings}
    if settings.get("init_from"):  # a run counts by what it holds, wherever it lies
        with suppress(InputError):
            settings["init_from"] = SavedModel.read(Path(str(settings["init_from"])).expanduser()).checksum
        settings["init_from"] = [settings["init_from"], _FINE_TUNING_AS_OF]
    first = ["name", *_FIRST_SETTINGS.get(kind, "").split()]
    counted = {
        name: value for name, value in settings.items() if name in first or value != _default(kind, name)
    }
    return counted | {"_target_": _VERSION_1_PATHS.get(kind, kind)}


def _default(kind: str, name: str) -> Any:
    """A constructor's default, which may be that of a base class that it passes settings on to."""
    if name in (earlier := VERSION_1_DEFAULTS.get(kind, {}) | {"augment": {"_target_": "augment"}}):
        return earlier[name]
    for base in getattr(SWEEP_KINDS.classes.get(kind), "__mro__", ()):
        if parameter := inspect.signature(base.__init__).parameters.get(name):
            return parameter.default
    return inspect.Parameter.empty
