"""A saved model: ``model.json`` says what it is, and ``weights.safetensors`` holds its numbers."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from hsinet.errors import InputError
from hsinet.formats.bands import Bands
from hsinet.formats.stored.settings import from_version_1
from hsinet.formats.tables.limits import COLUMNS, HEADER_LETTERS

# 1 named classes by their paths. 2 had no stored answers, and recorded training spectra on one set of bands only.
FORMAT_VERSION = 3


@dataclass(frozen=True)
class SavedModel:
    """A model as its files hold it: a description and named arrays."""

    description: Mapping[str, Any]  # JSON; "kind" says which loader it is for
    arrays: Mapping[str, np.ndarray]  # under names like paths: "0/model/intercept"

    def under(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays whose names start with ``prefix``, by the rest of their names."""
        return {
            name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)
        }

    @property
    def checksum(self) -> str:
        return _checksum(self.description, self._weights())

    def _weights(self) -> bytes:
        return save({name: np.asarray(array, order="C") for name, array in self.arrays.items()})

    def write(self, folder: Path) -> None:
        folder.mkdir()
        weights = self._weights()
        described = {"format_version": FORMAT_VERSION, **self.description}
        text = json.dumps(
            described | {"checksum": _checksum(described, weights)}, ensure_ascii=False, indent=1
        )
        (folder / "weights.safetensors").write_bytes(weights)
        (folder / "model.json").write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, run: Path) -> "SavedModel":
        """Read a run folder's model, or the model's own folder."""
        folder = run if (run / "model.json").is_file() else run / "model"
        if not (folder / "model.json").is_file():
            raise InputError(
                f"{run} holds no saved model. Name a folder that train, sweep, benchmark or select wrote."
            )
        try:
            described = json.loads((folder / "model.json").read_bytes())
            if (version := described["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"The model in {folder} has format version {version}, from a newer hsinet. "
                    f"This one reads up to version {FORMAT_VERSION}: upgrade hsinet."
                )
            if not (folder / "weights.safetensors").is_file():  # reading a link to a device would never end
                raise ValueError("weights.safetensors is not there")
            weights = (folder / "weights.safetensors").read_bytes()
            if described.pop("checksum") != _checksum(described, weights):
                raise ValueError("model.json and weights.safetensors do not match their checksum")
            del described["format_version"]
            return cls(from_version_1(described) if version == 1 else described, load(weights))
        except InputError:
            raise
        except Exception as error:
            raise damaged(folder, error) from error


def damaged(folder: Path, error: Exception) -> InputError:
    return InputError(f"The model in {folder} is damaged ({error}). Copy the folder again, or train again.")


def describe_bands(bands: Bands) -> dict[str, Any]:
    return {
        "wavelengths": bands.wavelengths.tolist(),
        "tissues": [[name, part.stop - part.start] for name, part in bands.tissues.items()],
    }


def described_bands(description: Mapping[str, Any]) -> Bands:
    names, counts = zip(*description["tissues"], strict=True)
    if sum(counts) > COLUMNS or max(map(len, names)) > HEADER_LETTERS:  # each name is repeated for each band
        raise ValueError("its bands are more, or have longer names, than any table's")
    if sum(counts) != len(description["wavelengths"]):
        raise ValueError("its tissues and wavelengths differ in number")
    return Bands(np.array(description["wavelengths"], float), np.repeat(names, counts))


def _checksum(described: Mapping[str, Any], weights: bytes) -> str:
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    digest.update(weights)
    return f"sha256:{digest.hexdigest()}"
