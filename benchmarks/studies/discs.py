"""The accuracy figures of docs/discs.md. Run as ``python -m benchmarks.studies.discs [PHOTOGRAPHS]``.

PHOTOGRAPHS is a folder of pictures, with published piths in ``pith.csv`` (file, x, y).
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.peers.discs import boundaries
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.discs.geometry import mean_distance, outline, polygon_mask
from hsinet.imaging.discs.roi import DiscRoi, find_disc
from hsinet.imaging.reflectance import open_scan
from hsinet.simulation.discs import simulate_disc, wood_spectra

SEEDS = range(2000, 2100)
SWIR, COLOUR = np.linspace(1069, 2284, 16), np.array([465.0, 550, 610])


def one_disc(size, wavelengths, strength, seed):
    heartwood, sapwood = wood_spectra(wavelengths)
    truth = simulate_disc(size, wavelengths, sapwood * (heartwood / sapwood) ** strength, sapwood, seed)
    disc, wood = find_disc(truth.cube), polygon_mask(truth.outer, truth.defects.shape)
    found = disc.heartwood is not None
    return {
        "heartwood found": found,
        "waits for review": disc.unsure,
        "heartwood px": mean_distance(disc.heartwood, truth.heartwood) if found and strength else np.nan,
        "outer px": mean_distance(disc.outer, truth.outer),
        "pith px": np.linalg.norm(disc.pith - truth.pith),
        "defects left out": (disc.defects | ~polygon_mask(disc.outer, wood.shape))[
            truth.defects & wood
        ].mean(),
        "sound wood left out": disc.defects[wood & ~truth.defects].mean(),
    }


def by_script(seed):
    truth = simulate_disc((320, 333), SWIR, *wood_spectra(SWIR), seed)
    (row, column), *radii = boundaries(truth.cube)
    heartwood, outer = (outline(complex(column, row), each) for each in radii)
    return {
        "heartwood px": mean_distance(heartwood, truth.heartwood),
        "outer px": mean_distance(outer, truth.outer),
        "dark background": truth.cube[0, 0].mean() < 0.3,
    }


def simulated():
    cases = {
        "320 px, 16 bands": ((320, 333), SWIR, 1),
        "320 px, a quarter of the contrast": ((320, 333), SWIR, 0.25),
        "320 px, colour": ((320, 333), COLOUR, 1),
        "320 px, no heartwood": ((320, 333), SWIR, 0),
        "64 px, 16 bands": (64, SWIR, 1),
        "64 px, no heartwood": (64, SWIR, 0),
    }
    for name, case in cases.items():
        discs = pd.DataFrame([one_disc(*case, seed) for seed in SEEDS]).astype(float)
        print(f"\n{name}\n{discs.agg(['mean', 'max']).round(3).to_string()}")
    script = pd.DataFrame(map(by_script, SEEDS)).groupby("dark background").agg(["mean", "median"])
    print(f"\nThe benchmark's script, 320 px, 16 bands\n{script.round(2).to_string()}")


def photographs(folder):
    rows = []
    for file in sorted(folder.glob("*.jpg")):
        found = DiscRoi()(open_scan(file), Corrections())
        pith = dict(
            zip(("pith_x", "pith_y"), found.editable["pith"], strict=True)
        )  # also where the disc waits
        rows.append({"file": file.name, "confidence": found.confidence, **found.regions[0].facts, **pith})
    table = pd.DataFrame(rows).merge(pd.read_csv(folder / "pith.csv"), how="left")
    widths = [Image.open(folder / file).width for file in table.file]
    table["pith error %"] = 100 * np.hypot(table.pith_x - table.x, table.pith_y - table.y) / widths
    print(table[["file", "heartwood_share", "confidence", "pith error %"]].round(2).to_string(index=False))
    print(f"Median pith error: {table['pith error %'].median():.2f}% of the width")


if __name__ == "__main__":
    photographs(Path(sys.argv[1])) if sys.argv[1:] else simulated()
