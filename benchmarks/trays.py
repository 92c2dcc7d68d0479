"""extract roi=objects, on full trays of 96 seeds, some of them touching, as 16-bit BIL cubes with references."""

import sys
from functools import partial

import numpy as np

import hsinet
from benchmarks.checks import Same
from benchmarks.harness import Case, hsinet_command, process
from benchmarks.peers import trays as tray_peers
from benchmarks.scans import extraction_sides, link_copies, without_cache, write_counts

PITCH, BANDS = 50, 224  # a scan of 430 lines and 630 samples
SETTINGS = ["roi=objects", "roi.grid=[8,12]"]


def extract(folder, count, command):
    from hsinet.simulation.trays import simulate_tray

    if not (folder / "tray0.hdr").exists():
        wavelengths = np.linspace(950, 1700, BANDS)
        write_counts(folder, "tray0", simulate_tray(wavelengths, pitch=PITCH, empty=0).cube, wavelengths)
        link_copies(folder, "tray", count)
    files = sorted(folder.glob("tray*.hdr"))
    if command:
        ours = hsinet_command("extract", *files, *SETTINGS, "--out", folder / "out/spectra.csv")
        return extraction_sides(
            folder, without_cache(folder, ours), process(sys.executable, tray_peers.__file__, folder)
        )
    return extraction_sides(
        folder, lambda: hsinet.extract(files, overrides=SETTINGS), lambda: tray_peers.extract(folder)
    )


CASES = [
    Case(
        "extract objects",
        f"{count} tray{'s' * (count > 1)} of 430 × 630 × {BANDS}",
        partial(extract, count=count, command=interface == "command"),
        {"script": 2},
        interface,
        Same(0.01),  # in reflectance: each side draws its own edges
    )
    for count, interface in ((1, "Python"), (10, "Python"), (40, "command"))
]
