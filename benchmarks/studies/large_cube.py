"""Peak memory on a 10 GB cube: ``python -m benchmarks.studies.large_cube``. The file is sparse but for 40 pots."""

import resource
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd

import hsinet
from benchmarks.scans import CENTROIDS
from hsinet.formats.stored.centroids import read_centroids
from hsinet.simulation.pots import simulate_pot

LINES, SAMPLES, POT = 10_000, 1280, 250


def write_cube(folder, given):
    pot = simulate_pot(given.spectra[given.plant], given.spectra[~given.plant], (POT, POT))
    counts = (pot.cube.clip(0) * 10_000).astype("<u2").transpose(0, 2, 1)
    with (folder / "large.raw").open("wb") as file:
        for line in range(LINES):
            file.seek(line * SAMPLES * counts.shape[1] * 2)
            if line < 8 * POT:
                file.write(np.tile(counts[line % POT], 6)[:, :SAMPLES].tobytes())
        file.truncate(LINES * SAMPLES * counts.shape[1] * 2)
    (folder / "large.hdr").write_text(
        f"ENVI\nlines = {LINES}\nsamples = {SAMPLES}\nbands = {counts.shape[1]}\ndata type = 12\ninterleave "
        "= bil\nreflectance scale factor = 10000\nwavelength = "
        f"{{{', '.join(map(str, given.wavelengths))}}}\n"
    )
    np.save(
        folder / "large_mask.npy",
        np.kron(np.arange(1, 201, dtype=np.uint8).reshape(50, 4), np.ones((200, 320), "u1")),
    )
    return folder / "large.hdr"


def report(name, work):
    tracemalloc.start()
    work()
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{name}: {allocated / 1e6:.0f} MB allocated; {resident / 1e3:.0f} MB resident at most, so far",
        flush=True,
    )


def main():
    given = read_centroids(CENTROIDS)
    with tempfile.TemporaryDirectory() as name:
        cube = write_cube(folder := Path(name), given)
        report("roi=whole", lambda: hsinet.extract(cube, out=folder / "whole.csv", overrides=["roi=whole"]))
        report("roi=mask", lambda: hsinet.extract(cube, out=folder / "mask.csv", overrides=["roi=mask"]))
        report("roi=seedlings", lambda: hsinet.extract(cube, out=folder / "plants.csv", centroids=CENTROIDS))
        table = pd.DataFrame(given.spectra, columns=map(str, given.wavelengths)).assign(
            edge=given.spectra[:, 254]
        )
        model = hsinet.train(table, target="edge", overrides=["model=pls"]).model
        report(
            "PLS map",
            lambda: hsinet.predict(model, cube, out=folder / "map.hdr", mask=folder / "large_mask.npy"),
        )


if __name__ == "__main__":
    main()
