"""How a table was made from scans, as a saved model keeps it: all that it takes to read new scans alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hsinet.formats.stored.centroids import Centroids
from hsinet.formats.stored.corrections import Corrections
from hsinet.formats.stored.settings import Settings

FRAME_KEY = "hsinet_extraction"  # in the ``attrs`` of the DataFrame that ``extract`` returns


@dataclass(frozen=True, eq=False)
class ScanMethod:
    """The region, settings and corrections behind a table of spectra."""

    roi: str  # its kind
    settings: Settings = field(default_factory=dict)  # as in a record; none if only the kind could be told
    pixels: bool = False  # whether the rows were single pixels
    id_pattern: str | None = None
    centroids: Centroids | None = None
    corrections: dict[str, dict[str, Corrections]] = field(
        default_factory=dict
    )  # by stem, then content digest

    def to_json(self) -> dict[str, Any]:
        names = ("wavelengths", "spectra", "plant")
        return vars(self) | {
            "centroids": self.centroids and {name: getattr(self.centroids, name).tolist() for name in names},
            "corrections": {
                stem: {digest: _plain(made) for digest, made in scans.items()}
                for stem, scans in self.corrections.items()
            },
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "ScanMethod":
        """Raises KeyError, TypeError or ValueError if ``content`` is not what ``to_json`` gives."""
        centroids = None
        if given := content.get("centroids"):
            nm, spectra = (np.array(given[name], float) for name in ("wavelengths", "spectra"))
            centroids = Centroids(nm, spectra, np.array(given["plant"], bool))
            if spectra.shape != (len(centroids.labelled), len(nm)):
                raise ValueError("its centroids do not suit their wavelengths")
        corrections = {
            stem: {digest: Corrections.from_json(made, "The model") for digest, made in scans.items()}
            for stem, scans in content.get("corrections", {}).items()
        }
        pattern = content.get("id_pattern")
        settings, pixels = dict(content.get("settings", {})), bool(content.get("pixels"))
        return cls(str(content["roi"]), settings, pixels, pattern and str(pattern), centroids, corrections)


def describe_method(method: ScanMethod | None) -> dict[str, Any]:
    """Its entry in a saved model's description."""
    return {"extraction": method and method.to_json()}


def described_method(description: Mapping[str, Any]) -> ScanMethod | None:
    """A model without the entry is of 0.1.0, which read scans whole."""
    content = description.get("extraction", {"roi": "whole"})
    return ScanMethod.from_json(content) if content else None


def _plain(corrections: Corrections) -> dict[str, Any]:
    """With text for keys, as JSON gives them back: a model's checksum sorts them."""
    content = corrections.to_json()
    for name in ("clusters", "plants"):
        content[name] = {str(number): value for number, value in content[name].items()}
    return content
