"""How well the seedling mask matches the truth on simulated pots: ``python -m benchmarks.studies.seedlings``."""

import numpy as np
import pandas as pd

from benchmarks.scans import CENTROIDS
from hsinet.formats.stored.centroids import read_centroids
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.scan import Scan
from hsinet.imaging.seedlings import Seedlings, learn_centroids, plant_index
from hsinet.simulation.pots import simulate_pot


def main():
    given, rows = read_centroids(CENTROIDS), []
    index = plant_index(Scan.from_array(given.spectra[None], given.wavelengths))[0]
    scenes = {
        "42 backgrounds that fail the index": (index < 0.15, (620, 650)),
        "all 62 backgrounds": (~given.plant, (620, 650)),
        "all 62 backgrounds, half size": (~given.plant, (310, 325)),
    }
    for scene, (backgrounds, shape) in scenes.items():
        for seed in range(201, 206):
            pot = simulate_pot(given.spectra[given.plant], given.spectra[backgrounds], shape, seed=seed)
            scan = Scan.from_array(pot.cube, given.wavelengths)
            rules = {
                "paper": Seedlings(centroids=given, refine=False),
                "default": Seedlings(centroids=given),
                "learnt": Seedlings(centroids=learn_centroids([scan], 40, 0.15)),
            }
            masks = {name: rule(scan, Corrections()).labels > 0 for name, rule in rules.items()}
            needle = pot.cube[pot.cover == 1].mean(axis=0)
            for name, mask in {"index": plant_index(scan) >= 0.15, **masks, "truth": pot.plant}.items():
                iou = (mask & pot.plant).sum() / (mask | pot.plant).sum()
                rows.append((scene, name, iou, np.abs(pot.cube[mask].mean(axis=0) - needle).mean()))
    found = pd.DataFrame(rows, columns=["scene", "mask", "IoU", "distance from pure needle"])
    print(found.groupby(["scene", "mask"], sort=False).agg(["mean", "min"]).round(4).to_string())


if __name__ == "__main__":
    main()
