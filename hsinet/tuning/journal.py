"""The journal of finished fits, kept on disk pack by pack, so that a killed search can resume."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from hsinet.errors import InputError
from hsinet.formats.atomic import replacing
from hsinet.formats.locks import claim

# Part of the folder's name. Version 1 has the same files, but its networks drew their batches as 0.1 did.
FORMAT_VERSION = 2

Arrays = dict[str, np.ndarray]


class Journal:
    """Finished fits' arrays, by key. With no folder they are kept in memory alone."""

    def __init__(self, folder: Path | None = None, version: int = FORMAT_VERSION) -> None:
        self.folder, self.version = folder, version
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
        opened = Journal(folder, version)
        yield opened
        opened.discard()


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
