import numpy as np
import pytest

import hsinet
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.centroids import Centroids, write_centroids
from hsinet.simulation.discs import simulate_disc, wood_spectra

NM = np.linspace(1069, 2284, 20)


@pytest.fixture
def discs(tmp_path):
    """Two discs, of which the second in the table is the less sure."""
    heart, sap = wood_spectra(NM)
    for name, strength in (("clear", 1), ("faint &amp; é", 0.3)):
        write_envi(
            tmp_path / f"{name}.hdr", simulate_disc(96, NM, sap + strength * (heart - sap), sap, 3).cube, NM
        )
    hsinet.extract(tmp_path, out=tmp_path / "spectra.csv", overrides=["roi=disc"])
    return tmp_path / "spectra.csv"


@pytest.fixture
def pots(tmp_path):
    """Two pots, each with one plant that is pale on its left and dark on its right."""
    nm = np.array([450.0, 556, 672, 740, 900])
    spectra = np.array([[0.05, 0.15, 0.05, 0.5, 0.6], [0.03, 0.08, 0.03, 0.3, 0.35], [0.1] * 5])
    cube = np.tile(spectra[2], (40, 40, 1)).astype(np.float32)
    cube[10:30, 10:20], cube[10:30, 20:30] = spectra[0], spectra[1]
    for name in "ab":
        write_envi(tmp_path / f"{name}.hdr", cube, nm)
    write_centroids(Centroids(nm, spectra, np.array([True, True, False])), tmp_path / "set.json")
    hsinet.extract(
        sorted(tmp_path.glob("*.hdr")), out=tmp_path / "spectra.csv", centroids=tmp_path / "set.json"
    )
    return tmp_path / "spectra.csv"
