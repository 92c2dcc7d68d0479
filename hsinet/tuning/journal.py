"""The journal: finished fits, stored on disk so that an interrupted search can resume.

Each file has one pack: fits that were trained together.

A fit's key is a digest of its settings. The settings are first written as hsinet 0.1 wrote them, so that a journal
stays valid when the code changes:

- A class is identified by its kind, whatever its present import path.
- A setting that was added after 0.1 counts only if it differs from what older fits used. That is its entry in
  ``VERSION_1_DEFAULTS`` or its constructor's default. For a section without a constructor, it is null or false.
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
from hsinet.formats.atomic import atomic_write, checksum, lock_output
from hsinet.formats.stored.saved_model import SavedModel
from hsinet.formats.stored.settings import (
    CLASS,
    KIND,
    OWN,
    VERSION_1_DEFAULTS,
    VERSION_1_KINDS,
    Settings,
    map_settings,
)
from hsinet.inference.spec import MODEL_KINDS, torch_target
from hsinet.kinds import Kinds
from hsinet.numerics.arrays import TALL_ROWS

# The format's version is part of a journal folder's name. Version 1 has the same files.
FORMAT_VERSION = 2

Arrays = dict[str, np.ndarray]


class Journal:
    """The arrays of finished fits, by key. They are read from and written to ``folder``, or kept only in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        """Load the finished fits that an earlier run of the search saved in ``folder``, if any."""
        self.folder = folder
        self.fits: dict[str, Arrays] = {}
        for file in filter(Path.is_file, folder.glob("pack-*.safetensors")) if folder else ():
            with suppress(SafetensorError):  # the fits of a damaged file are run again
                for name, array in load(file.read_bytes()).items():
                    key, _, part = name.partition("/")
                    self.fits.setdefault(key, {})[part] = array

    def record(self, pack: Mapping[str, Arrays]) -> None:
        """Keep the results of finished fits, by key. If there is a ``folder``, also write them to a new file there."""
        self.fits |= pack
        if self.folder:
            write_pack(self.folder, uuid.uuid4().hex, pack)

    def discard(self) -> None:
        """Delete the folder of saved fits, so that the search can no longer be resumed."""
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


def write_pack(folder: Path, name: str, pack: Mapping[str, Arrays]) -> None:
    """Write the arrays of a pack (fits that were trained together) to ``pack-NAME.safetensors`` in a folder."""
    flat = {f"{key}/{part}": array for key, arrays in pack.items() for part, array in arrays.items()}
    with atomic_write(folder / f"pack-{name}.safetensors") as draft:
        draft.write_bytes(save({part: np.asarray(array, order="C") for part, array in flat.items()}))


@contextmanager
def journal(out: Path | str | None, job: str) -> Iterator[Journal]:
    """Open and lock a journal: the saved fits from which an interrupted search resumes.

    The journal is a hidden folder beside ``out``, and is deleted if the block succeeds. Its name has ``job``, a hash of
    the search's data and settings, because a run without ``--out`` has a new name each time. With ``out=None``, the
    fits are kept only in memory.
    """
    if out is None:
        yield Journal()
        return
    with ExitStack() as stack:
        # Several processes may run the same job, so its journals are numbered. Take the first that is not
        # locked, and prefer one that exists already.
        parent = Path(out).resolve().parent
        existing = sorted(folder.name.rpartition("-")[2] for folder in parent.glob(f".journal*-{job}-*"))
        for number in chain(existing, map(str, count())):
            version = 1 if any(parent.glob(f".journal1-{job}-{number}/pack-*")) else FORMAT_VERSION
            folder = parent / f".journal{version}-{job}-{number}"
            with suppress(InputError):
                stack.enter_context(lock_output(folder))
                break
        opened = Journal(folder)
        yield opened
        opened.discard()


def has_journal(out: Path | str, job: str) -> bool:
    """Whether a journal (a folder of saved fits, for resuming a search) with at least one fit is beside ``out``.

    ``job`` is the hash of the search's data and settings. ``"*"`` matches any search.
    """
    return any(Path(out).resolve().parent.glob(f".journal*-{job}-*/pack-*"))


def digest(*parts: Any) -> str:
    """Return a 20-digit SHA-256 digest of arrays, bytes and values that JSON can hold."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(repr(part.shape).encode())
            total.update(np.ascontiguousarray(part).data)
        else:
            total.update(part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode())
    return total.hexdigest()[:20]


#: The kinds of all classes whose settings affect a sweep's fits.
SWEEP_KINDS = Kinds({**MODEL_KINDS.classes, "splitter": Splitter})

#: Set this to the next release when a change alters a fit's results: older fits must not mix with newer ones.
FITS_AS_OF = "0.1.0"
_FINE_TUNING_AS_OF = "0.3"  # like FITS_AS_OF, but only for fits with `init_from`
_HIGH_EFFORT_AS_OF = "0.3"  # like FITS_AS_OF, but only for fits with `effort=high`
_TALL_KINDS = {"auto", "lda", "pls"}  # since 0.2, these models sample the rows of a very large table

_TRAINING = "optimizer lr weight_decay batch_size patience ensemble class_weight"
_RANKING = "loss eta alpha rank temperature"
_VERSION_1_SETTINGS = {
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
    """Return a version tag for the fits of these models on a table with this many ``rows``.

    The tag changes when a release changes their results, so that a resumed search never mixes old and new fits.
    """
    stored = [SWEEP_KINDS.stored(model) for model in models]
    words = [FITS_AS_OF]
    if rows > TALL_ROWS and any(model.get(KIND) in _TALL_KINDS for model in stored):
        words.append("sampled")
    if any(model.get("effort") == "high" for model in stored):
        words.append(f"high effort of {_HIGH_EFFORT_AS_OF}")
    return ", ".join(words)


def canonical_config(config: Any) -> Any:
    """Return a config section as hsinet 0.1 wrote it, so that its hash stays the same in later releases."""
    return map_settings(SWEEP_KINDS.stored(config), _as_version_1)


def canonical_section(section: str, settings: Settings) -> Settings:
    """Return those ``sweep`` or ``trainer`` settings that go into the hash which identifies a search or a fit.

    These are all settings that hsinet 0.1 had, and newer ones unless they are None or False. Adding a setting in a
    later release then leaves the hash unchanged.
    """
    version_1_names = _VERSION_1_SETTINGS[section].split()
    counted = {}
    for name, value in settings.items():
        is_unused = value is None or value is False or name == "cuda_graphs"  # graphs change only the speed
        if name in version_1_names or not is_unused:
            counted[name] = value
    return counted


def _as_version_1(settings: Settings) -> Settings:
    """Return one node of stored settings as hsinet 0.1 wrote it, so that its hash is the same in all releases.

    The class's stable name (its kind) becomes the ``_target_`` of 0.1. A newer setting is left out if it has the value
    that older fits used. ``settings`` is changed in place.
    """
    kind = settings.pop(KIND, None)
    if kind is None:
        return settings
    if kind == OWN:
        unused = [name for name in ("tune", "ridge_blend") if settings.get(name) is False]  # 0.2 lacked them
        return {"_target_": settings.pop(CLASS)} | {
            name: settings[name] for name in settings if name not in unused
        }
    if settings.get("init_from"):  # identify the saved network by its checksum, not by its path
        path = Path(str(settings["init_from"])).expanduser()
        with suppress(InputError):
            settings["init_from"] = checksum(path) if path.is_file() else SavedModel.read(path).checksum
        settings["init_from"] = [settings["init_from"], _FINE_TUNING_AS_OF]
    version_1_names = ["name", *_VERSION_1_SETTINGS.get(kind, "").split()]
    counted = {
        name: value
        for name, value in settings.items()
        if name in version_1_names or value != _implied_value(kind, name)
    }
    return counted | {"_target_": _VERSION_1_PATHS.get(kind, kind)}


def _implied_value(kind: str, name: str) -> Any:
    """Return the value that fits used before the setting ``name`` existed.

    That is its entry in ``VERSION_1_DEFAULTS``, or else the default in the constructor of the class or of a base
    class. ``kind`` is the class's stable name, such as ``pls``.
    """
    earlier = VERSION_1_DEFAULTS.get(kind, {}) | {"augment": {"_target_": "augment"}}
    if name in earlier:
        return earlier[name]
    known: object = SWEEP_KINDS.classes.get(kind)
    if isinstance(known, str):
        known = locate(torch_target(known))
    for base in getattr(known, "__mro__", ()):
        if parameter := inspect.signature(base.__init__).parameters.get(name):
            return parameter.default
    return inspect.Parameter.empty
