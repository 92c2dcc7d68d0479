"""How often roi=objects names a seed rightly, and whether a wrong name ever passes without review.

    python -m benchmarks.studies.trays [TRAYS] [FIRST_SEED]

Each kind of tray has shadows, touching seeds and empty wells, and is turned by up to 5 degrees. A seed is right if
the row of its well holds it and little else: an intersection over union of at least 0.5. A row is wrong if its
tray does not wait, and it misses its seed or holds something in an empty well.
"""

import sys

import numpy as np
import pandas as pd

from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.objects.roi import Objects
from hsinet.imaging.scan import Scan
from hsinet.simulation.trays import simulate_tray

WAVELENGTHS = np.linspace(450, 1000, 16)
GRID = (8, 12)


def without_an_edge(random):
    """Empty wells, among them one or two whole rows or columns at an edge."""
    empty = random.random(GRID) < 0.1
    np.rot90(empty, random.integers(4))[: random.integers(1, 3)] = True
    return empty


KINDS = {
    "brown on black": lambda random: {},
    "brown on white": lambda random: {"background": 0.9},
    "brown on grey, deep shadows": lambda random: {"background": 0.4, "shadow": 0.3},
    "black on white": lambda random: {"background": 0.9, "seed_colour": 0.1},
    "white on grey": lambda random: {"background": 0.4, "seed_colour": 0.8},
    "half empty, a third touching": lambda random: {"background": 0.9, "empty": 0.5, "touching": 0.6},
    "seeds 7 pixels long": lambda random: {"pitch": 11},
    "counted": lambda random: {"background": 0.9, "empty": 0},
    "empty edge, tight frame": lambda random: {"empty": without_an_edge(random), "margin": 0.55},
    "empty edge, wide frame": lambda random: {"empty": without_an_edge(random), "margin": 2},
}


def overlaps(found, truth):
    """(wells,) the intersection over union of each well's mask with the true one; NaN where both are empty."""
    count = GRID[0] * GRID[1] + 1
    shared = np.bincount(truth[found == truth], minlength=count)
    either = sum(np.bincount(labels.ravel(), minlength=count)[:count] for labels in (found, truth)) - shared
    return np.divide(shared, either, out=np.full(count, np.nan), where=either > 0)[1:]


def trays_of(kind, seeds):
    """Each simulated tray, with what roi=objects finds in it."""
    roi = Objects(count=GRID[0] * GRID[1]) if kind == "counted" else Objects(GRID)
    for seed in seeds:
        random = np.random.default_rng(seed)
        settings = {"touching": 0.15, "degrees": random.uniform(-5, 5)} | KINDS[kind](random)
        tray = simulate_tray(WAVELENGTHS, GRID, seed=seed, **settings)
        yield tray, roi(Scan.from_array(tray.cube, WAVELENGTHS), Corrections())


def score(kind, seeds):
    objects = waiting = wrong = 0
    right = []
    for tray, found in trays_of(kind, seeds):
        objects += np.isfinite(tray.protein).sum()
        if found.waits:
            waiting += 1
            continue
        overlap = overlaps(found.labels, tray.wells)
        right += overlap[overlap >= 0.5].tolist()
        wrong += np.sum(overlap < 0.5)
    return {
        "seeds": objects,
        "right %": 100 * len(right) / objects,
        "wrong rows": wrong,
        "trays that wait": waiting,
        "mean overlap": np.mean(right) if right else np.nan,
    }


if __name__ == "__main__":
    trays = int(sys.argv[1]) if len(sys.argv) > 1 else 50
    first = int(sys.argv[2]) if len(sys.argv) > 2 else 5000
    scores = {kind: score(kind, range(first, first + trays)) for kind in KINDS}
    print(pd.DataFrame.from_dict(scores, orient="index").round(2).to_string())
