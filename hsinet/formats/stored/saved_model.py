"""The files of a saved model: ``model.json`` describes it, and ``weights.safetensors`` holds its arrays."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from hsinet.errors import InputError
from hsinet.formats.bands import Bands
from hsinet.formats.stored.centroids import Centroids
from hsinet.formats.stored.corrections import Corrections
from hsinet.formats.stored.settings import Settings, from_version_1
from hsinet.formats.tables.limits import COLUMNS, HEADER_LETTERS

# Version 1 named classes by their import paths. Version 2 stored no predictions to check the code against, and
# recorded training spectra on one set of bands only.
FORMAT_VERSION = 3


@dataclass(frozen=True)
class SavedModel:
    """A model as its files hold it: a description and named arrays."""

    description: Mapping[str, Any]  # JSON; "kind" says which loader it is for
    arrays: Mapping[str, np.ndarray]  # under names like paths: "0/model/intercept"

    def arrays_with_prefix(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the arrays whose names start with ``prefix``, with that prefix removed from their names."""
        return {
            name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)
        }

    @property
    def checksum(self) -> str:
        """The SHA-256 digest of the description and the arrays, which identifies this model."""
        return _checksum(self.description, self._serialise_weights())

    def _serialise_weights(self) -> bytes:
        """Serialise the arrays in the safetensors format."""
        return save({name: np.asarray(array, order="C") for name, array in self.arrays.items()})

    def write(self, folder: Path) -> None:
        """Create ``folder``, and write ``model.json`` and ``weights.safetensors`` into it."""
        folder.mkdir()
        weights = self._serialise_weights()
        described = {"format_version": FORMAT_VERSION, **self.description}
        text = json.dumps(
            described | {"checksum": _checksum(described, weights)}, ensure_ascii=False, indent=1
        )
        (folder / "weights.safetensors").write_bytes(weights)
        (folder / "model.json").write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, run: Path) -> "SavedModel":
        """Read and verify the saved model in a run folder, or in the model's own folder."""
        folder = run if (run / "model.json").is_file() else run / "model"
        if not (folder / "model.json").is_file():
            raise InputError(
                f"{run} holds no saved model. Name a folder that hsinet train, sweep, benchmark or select wrote."
            )
        try:
            described = json.loads((folder / "model.json").read_bytes())
            version = described["format_version"]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"The model in {folder} has format version {version}, from a newer hsinet. "
                    f"This hsinet reads up to version {FORMAT_VERSION}. Upgrade hsinet."
                )
            if not (folder / "weights.safetensors").is_file():  # reading a link to a device would never end
                raise ValueError("weights.safetensors is missing")
            weights = (folder / "weights.safetensors").read_bytes()
            if described.pop("checksum") != _checksum(described, weights):
                raise ValueError("model.json and weights.safetensors do not match their checksum")
            del described["format_version"]
            return cls(from_version_1(described) if version == 1 else described, load(weights))
        except InputError:
            raise
        except Exception as error:
            raise damaged_model_error(folder, error) from error


def damaged_model_error(folder: Path, error: Exception) -> InputError:
    """Build the error for a saved model that cannot be loaded because of ``error``."""
    return InputError(f"The model in {folder} is damaged ({error}). Copy the folder again, or train again.")


def bands_to_json(bands: Bands) -> dict[str, Any]:
    """Convert bands to the JSON entries of a saved model: the wavelengths, and each tissue's name and band count."""
    return {
        "wavelengths": bands.wavelengths.tolist(),
        "tissues": [[name, part.stop - part.start] for name, part in bands.tissues.items()],
    }


def bands_from_json(description: Mapping[str, Any]) -> Bands:
    """Rebuild the bands from a saved model's description. Raises ValueError if they are inconsistent or too many."""
    names, counts = zip(*description["tissues"], strict=True)
    if sum(counts) > COLUMNS or max(map(len, names)) > HEADER_LETTERS:  # each name is repeated for each band
        raise ValueError("it has more bands, or longer tissue names, than a table may have")
    if sum(counts) != len(description["wavelengths"]):
        raise ValueError("its tissues and wavelengths differ in number")
    return Bands(np.array(description["wavelengths"], float), np.repeat(names, counts))


def _checksum(described: Mapping[str, Any], weights: bytes) -> str:
    """Return the SHA-256 digest of a model's description and serialised weights."""
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    digest.update(weights)
    return f"sha256:{digest.hexdigest()}"


FRAME_KEY = "hsinet_extraction"  # in the ``attrs`` of the DataFrame that ``extract`` returns


@dataclass(frozen=True, eq=False)
class ScanMethod:
    """How a table's spectra were extracted from scans: the region, settings and corrections.

    A saved model keeps this, so that ``predict`` can treat new scans in the same way.
    """

    roi: str  # its kind
    settings: Settings = field(default_factory=dict)  # as in a `Record`; empty if only the kind is known
    pixels: bool = False  # whether the rows were single pixels
    id_pattern: str | None = None
    centroids: Centroids | None = None
    # By the stem of a scan's file, then by the digest of its content.
    corrections: dict[str, dict[str, Corrections]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Convert the extraction method to plain dicts and lists, for a saved model's ``model.json``."""
        names = ("wavelengths", "spectra", "plant")
        return vars(self) | {
            "centroids": self.centroids and {name: getattr(self.centroids, name).tolist() for name in names},
            "corrections": {
                stem: {digest: _corrections_to_json(made) for digest, made in scans.items()}
                for stem, scans in self.corrections.items()
            },
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "ScanMethod":
        """Rebuild the extraction method from the output of ``to_json``.

        Other content raises KeyError, TypeError or ValueError.
        """
        centroids = None
        if given := content.get("centroids"):
            nm, spectra = (np.array(given[name], float) for name in ("wavelengths", "spectra"))
            centroids = Centroids(nm, spectra, np.array(given["plant"], bool))
            if spectra.shape != (len(centroids.labelled), len(nm)):
                raise ValueError("its centroids do not match their wavelengths")
        corrections = {
            stem: {digest: Corrections.from_json(made, "The model") for digest, made in scans.items()}
            for stem, scans in content.get("corrections", {}).items()
        }
        pattern = content.get("id_pattern")
        settings = dict(content.get("settings", {}))
        pixels = bool(content.get("pixels"))
        return cls(str(content["roi"]), settings, pixels, pattern and str(pattern), centroids, corrections)


def scan_method_to_json(method: ScanMethod | None) -> dict[str, Any]:
    """Convert the way that spectra were extracted from scans (or None) to an entry of a saved model's JSON."""
    return {"extraction": method and method.to_json()}


def scan_method_from_json(description: Mapping[str, Any]) -> ScanMethod | None:
    """Return how a saved model's training spectra were extracted from scans, or None if that is not stored.

    A description without the entry is from hsinet 0.1.0, which averaged whole scans.
    """
    content = description.get("extraction", {"roi": "whole"})
    return ScanMethod.from_json(content) if content else None


def _corrections_to_json(corrections: Corrections) -> dict[str, Any]:
    """Convert corrections to JSON with all keys as text, so that the model's checksum is the same after reading."""
    content = corrections.to_json()
    for name in ("clusters", "plants"):
        content[name] = {str(number): value for number, value in content[name].items()}
    return content
