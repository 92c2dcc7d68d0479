"""extract roi=disc and one correction in review, on 16-bit BIL cubes with references.

The script does less than hsinet, and benchmarks/studies/discs.py measures what that costs in accuracy. The disc
here is one that it gets right, on a dark background. At 64 and at 1,000 pixels it does not, so those rows have no peer.
"""

import sys
from functools import partial

import numpy as np

import hsinet
from benchmarks.checks import Same
from benchmarks.harness import Case, hsinet_command, process
from benchmarks.peers import discs as disc_peers
from benchmarks.scans import extraction_sides, link_copies, without_cache, write_counts

SMALL, USUAL, LARGE = (64, 64, 181), (320, 333, 256), (1000, 1050, 256)
TISSUES = Same(0.01)  # in reflectance: each side draws its own boundaries


def write_discs(folder, count, shape):
    from hsinet.simulation.discs import simulate_disc, wood_spectra

    if not (folder / "disc0.hdr").exists():
        wavelengths = np.linspace(950, 2500, shape[2])
        disc = simulate_disc(shape[:2], wavelengths, *wood_spectra(wavelengths), seed=507)
        write_counts(folder, "disc0", disc.cube, wavelengths)
        link_copies(folder, "disc", count)
    return sorted(folder.glob("disc*.hdr"))


def extract(folder, count, shape, command=False):
    files = write_discs(folder, count, shape)
    if command:
        ours = hsinet_command("extract", *files, "roi=disc", "--out", folder / "out/spectra.csv")
        return extraction_sides(
            folder, without_cache(folder, ours), process(sys.executable, disc_peers.__file__, folder)
        )
    return extraction_sides(
        folder, lambda: hsinet.extract(files, overrides=["roi=disc"]), lambda: disc_peers.extract(folder)
    )


def correct(folder, count):
    """One correction in review: from a dragged boundary to the rewritten table and the page's new view."""
    from hsinet.commands.extract import open_extraction
    from hsinet.extraction.review_session import ReviewSession

    table = folder / "out/spectra.csv"
    hsinet.extract(write_discs(folder, count, USUAL), out=table, overrides=["roi=disc"])
    session = ReviewSession(open_extraction(table), table)
    moved = (np.array(session.view(0)["disc"]["heartwood"]) + 3).tolist()
    return {"hsinet": lambda: session.change(0, {"heartwood": moved})}


def size(count, shape):
    return f"{count} disc{'s' * (count > 1)} of {' × '.join(f'{side:,}' for side in shape)}"


CASES = [
    *(
        Case(
            "extract disc",
            size(count, shape),
            partial(extract, count=count, shape=shape),
            peers,
            check=TISSUES,
        )
        for count, shape, peers in (
            (100, SMALL, {}),
            (1, USUAL, {"script": None}),
            (10, USUAL, {"script": None}),
            (1, LARGE, {}),
        )
    ),
    *(
        Case(
            "extract disc",
            size(count, USUAL),
            partial(extract, count=count, shape=USUAL, command=True),
            {"script": None},
            "command",
            TISSUES,
        )
        for count in (4, 40)
    ),
    *(Case("review, one correction", size(count, USUAL), partial(correct, count=count)) for count in (4, 40)),
]
