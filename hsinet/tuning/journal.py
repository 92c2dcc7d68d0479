"""The journal of finished fits, kept on disk pack by pack, so that a killed search can resume.

Its keys spell settings as 0.1 did, so that a journal outlives changes to the code.
A class counts by its kind, wherever it lives now. A setting that came later counts only where it differs from
what fits without it used: its constructor's default, or ``VERSION_1_DEFAULTS``; without a constructor, null or false.
"""

import hashlib
import inspect
import json
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from pydoc import locate
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from hsinet.errors import InputError
from hsinet.evaluation.splits import Splitter
from hsinet.formats.atomic import checksum, claim, replacing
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
from hsinet.inference.spec import MODEL_KINDS, torch_target
from hsinet.kinds import Kinds
from hsinet.numerics.arrays import TALL_ROWS

# Part of the folder's name. Version 1 has the same files.
FORMAT_VERSION = 2

Arrays = dict[str, np.ndarray]


class Journal:
    """Finished fits' arrays, by key. With no folder they are kept in memory alone."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.fits: dict[str, Arrays] = {}
        for file in filter(Path.is_file, folder.glob("pack-*.safetensors")) if folder else ():
            with suppress(SafetensorError):  # a damaged pack is fitted again
                for name, array in load(file.read_bytes()).items():
                    key, _, part = name.partition("/")
                    self.fits.setdefault(key, {})[part] = array

    def record(self, pack: Mapping[str, Arrays]) -> None:
        self.fits |= pack
        if self.folder:
            write_pack(self.folder, uuid.uuid4().hex, pack)

    def discard(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


def write_pack(folder: Path, name: str, pack: Mapping[str, Arrays]) -> None:
    """Write one of the files that a :class:`Journal` reads."""
    flat = {f"{key}/{part}": array for key, arrays in pack.items() for part, array in arrays.items()}
    with replacing(folder / f"pack-{name}.safetensors") as draft:
        draft.write_bytes(save({part: np.asarray(array, order="C") for part, array in flat.items()}))


@contextmanager
def journal(out: Path | str | None, job: str) -> Iterator[Journal]:
    """The journal of the job with this digest, hidden beside ``out``. It goes once the block ends well.

    It is named after the job, not after ``out``, since a run without ``--out`` has a new name each time.
    """
    if out is None:
        yield Journal()
        return
    with ExitStack() as stack:
        # The same job may be running already. What any of its twins left unfinished comes first.
        beside = Path(out).resolve().parent
        left = sorted(folder.name.rpartition("-")[2] for folder in beside.glob(f".journal*-{job}-*"))
        for twin in chain(left, map(str, count())):
            version = 1 if any(beside.glob(f".journal1-{job}-{twin}/pack-*")) else FORMAT_VERSION
            folder = beside / f".journal{version}-{job}-{twin}"
            with suppress(InputError):
                stack.enter_context(claim(folder))
                break
        opened = Journal(folder)
        yield opened
        opened.discard()


def has_journal(out: Path | str, job: str) -> bool:
    """Whether fits of a job lie beside ``out``. ``*`` stands for any job."""
    return any(Path(out).resolve().parent.glob(f".journal*-{job}-*/pack-*"))


def digest(*parts: Any) -> str:
    """A short name for arrays, bytes and anything that JSON can spell."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(repr(part.shape).encode())
            total.update(np.ascontiguousarray(part).data)
        else:
            total.update(part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode())
    return total.hexdigest()[:20]


#: What decides a sweep's fits.
SWEEP_KINDS = Kinds({**MODEL_KINDS.classes, "splitter": Splitter})

#: Raise this to the coming release when a change alters what a fit gives: older fits must not mix with newer ones.
FITS_AS_OF = "0.1.0"
_FINE_TUNING_AS_OF = "0.3"  # as FITS_AS_OF, for fits with ``init_from`` alone
_HIGH_EFFORT_AS_OF = "0.3"  # and for those with ``effort=high``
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
    stored = [SWEEP_KINDS.stored(model) for model in models]
    words = [FITS_AS_OF]
    if rows > TALL_ROWS and any(model.get(KIND) in _TALL_KINDS for model in stored):
        words.append("sampled")
    if any(model.get("effort") == "high" for model in stored):
        words.append(f"high effort of {_HIGH_EFFORT_AS_OF}")
    return ", ".join(words)


def canonical_config(config: Any) -> Any:
    """A part of a config, ready for :func:`hsinet.tuning.journal.digest`."""
    return rewritten(SWEEP_KINDS.stored(config), _as_version_1)


def canonical_section(section: str, settings: Settings) -> Settings:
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
        unused = [name for name in ("tune", "ridge_blend") if settings.get(name) is False]  # 0.2 lacked them
        return {"_target_": settings.pop(CLASS)} | {
            name: settings[name] for name in settings if name not in unused
        }
    if settings.get("init_from"):  # a run counts by what it holds, wherever it lies
        path = Path(str(settings["init_from"])).expanduser()
        with suppress(InputError):
            settings["init_from"] = checksum(path) if path.is_file() else SavedModel.read(path).checksum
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
    known: object = SWEEP_KINDS.classes.get(kind)
    if isinstance(known, str):
        known = locate(torch_target(known))
    for base in getattr(known, "__mro__", ()):
        if parameter := inspect.signature(base.__init__).parameters.get(name):
            return parameter.default
    return inspect.Parameter.empty
