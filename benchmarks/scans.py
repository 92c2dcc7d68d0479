"""extract and pixel maps, on 16-bit BIL cubes with white and dark references, read from the page cache."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import hsinet
from benchmarks.checks import Same
from benchmarks.harness import (
    CHECKED_GOALS,
    CHECKED_THREADS,
    Answered,
    Case,
    Reported,
    hsinet_command,
    printed,
    process,
)
from benchmarks.peers import checked
from benchmarks.peers import plots as plot_peer
from benchmarks.peers import scans as scan_peers
from hsinet.formats.tables import read_table

CENTROIDS = Path(__file__).resolve().parents[2] / "shared/data/psi/85centroids.txt"
SWIR = np.linspace(950, 2500, 256)


def write_counts(folder, name, reflectance, wavelengths):
    """Store reflectance as a camera would, beside the references that undo it."""
    from hsinet.formats.cubes.envi import write_envi

    random = np.random.default_rng(0)
    dark = random.integers(90, 110, reflectance.shape[1:], np.uint16)
    signal = random.integers(20_000, 30_000, reflectance.shape[1:], np.uint16)
    for role, line in (("DARK", dark), ("WHITE", dark + signal)):
        write_envi(folder / f"{role}REF.hdr", np.stack([line] * 5), wavelengths)
    write_envi(folder / f"{name}.hdr", (dark + reflectance.clip(0) * signal).astype(np.uint16), wavelengths)


def link_copies(folder, stem, count):
    """Make ``count`` scans of the scan STEM0, as hard links."""
    for i in range(1, count):
        for suffix in (".hdr", ".img"):
            os.link(folder / f"{stem}0{suffix}", folder / f"{stem}{i}{suffix}")


def write_pots(folder, count, crowded):
    """Write ``count`` copies of a simulated pot of seedlings, with the published centroids.

    With ``crowded``, the background includes centroids that pass the index, so four times as many pixels are
    clustered.
    """
    from hsinet.formats.stored.centroids import read_centroids
    from hsinet.imaging.scan import Scan
    from hsinet.imaging.seedlings import plant_index
    from hsinet.simulation.pots import simulate_pot

    if not (folder / "WLs.txt").exists():
        given = read_centroids(CENTROIDS)
        index = plant_index(Scan.from_array(given.spectra[None], given.wavelengths))[0]
        pot = simulate_pot(
            given.spectra[given.plant], given.spectra[~given.plant if crowded else index < 0.15], seed=7
        )
        write_counts(folder, "pot0", pot.cube, given.wavelengths)
        link_copies(folder, "pot", count)
        for name in (CENTROIDS.name, "WLs.txt"):
            shutil.copyfile(CENTROIDS.with_name(name), folder / name)


def write_cubes(folder, count, shape):
    """Write ``count`` copies of a random cube of ``shape`` pixels, and a label image of two rings."""
    if not (folder / "labels.npy").exists():
        reflectance = np.random.default_rng(1).random((*shape, len(SWIR)), np.float32) / 10 + 0.4
        write_counts(folder, "scan0", reflectance, SWIR)
        link_copies(folder, "scan", count)
        radius = np.hypot(*(np.indices(shape) - np.array(shape)[:, None, None] / 2)) / min(shape)
        np.save(folder / "labels.npy", (radius < 0.45).astype(np.uint8) + (radius < 0.25))


def without_cache(folder, work):
    """Wrap ``work`` so that it first deletes its output. Otherwise ``extract`` would skip the scans it has read."""

    def run():
        shutil.rmtree(folder / "out", ignore_errors=True)
        work()

    return run


def extraction_sides(folder, ours, script):
    """hsinet's call and the script's, each with a function that reads its spectra for comparison."""

    def spectra(result):
        return read_table(folder / "out/spectra.csv" if result is None else result.table).spectra.ravel()

    return {
        "hsinet": Answered(ours, spectra),
        "script": Answered(script, lambda _: np.loadtxt(folder / "peer.csv", delimiter=",").ravel()),
    }


def contenders(folder, stem, peer, command, overrides=(), **flags):
    """hsinet and the script named ``peer`` on the scans STEM*, as commands or as Python calls."""
    files = sorted(folder.glob(f"{stem}*.hdr"))
    if command:
        words = [word for flag, file in flags.items() for word in (f"--{flag}", file)]
        ours = hsinet_command("extract", *files, *words, *overrides, "--out", folder / "out/spectra.csv")
        return extraction_sides(
            folder, without_cache(folder, ours), process(sys.executable, scan_peers.__file__, peer, folder)
        )
    return extraction_sides(
        folder,
        lambda: hsinet.extract(files, overrides=overrides, **flags),
        lambda: getattr(scan_peers, peer)(folder),
    )


def seedlings(folder, count, command=False, crowded=False, refine=False):
    def in_r():
        script = Path(scan_peers.__file__).with_name("seedlings.R")
        spectra, seconds = printed(subprocess.check_output(["Rscript", script, folder]))
        return np.tile(spectra, count), count * seconds  # the pots are copies of one

    write_pots(folder, count, crowded)
    return contenders(
        folder, "pot", "seedlings", command, [f"roi.refine={refine}"], centroids=folder / CENTROIDS.name
    ) | {"R": Reported(in_r)}


def means(folder, count, peer, command):
    write_cubes(folder, count, (320, 333))
    return contenders(
        folder,
        "scan",
        peer,
        command,
        **({"mask": folder / "labels.npy"} if peer == "masked" else {"overrides": ["roi=whole"]}),
    )


def checked_means(folder, count):
    sides = means(folder, count, "whole", command=True)
    return sides | {
        name: Answered(process(sys.executable, checked.__file__, folder, threads), sides["script"].read)
        for name, threads in CHECKED_THREADS.items()
    }


def pls_map(folder, shape, layers=0):
    """The contenders in mapping a PLS model over one cube. ``layers`` are compared: the value, or ``outside`` too."""
    import pandas as pd

    write_cubes(folder, 1, shape)
    spectra = np.random.default_rng(2).random((60, len(SWIR))) / 10 + 0.4
    table = pd.DataFrame(spectra, columns=[f"{nm:.10g}" for nm in SWIR]).assign(lignin=spectra[:, 50] * 60)
    model = hsinet.train(table, target="lignin", overrides=["model=pls", "model.components=5"]).model
    intercept, *weights = model.coefficients().to_numpy(np.float32)
    domain = model.parts[0].input_check.domain

    def peers_map(_):
        return np.array(scan_peers.mapped(folder / "peer.hdr")[..., layers])

    return {
        "hsinet": Answered(
            lambda: hsinet.predict(
                model,
                folder / "scan0.hdr",
                out=folder / "out/map.hdr",
                overrides=["roi=whole"],
                overwrite=True,
            ),
            lambda _: np.array(scan_peers.mapped(folder / "out/map.hdr")[..., layers]),
        ),
        "script": Answered(lambda: scan_peers.pls_map(folder, np.array(weights), intercept), peers_map),
        **{
            name: Answered(
                partial(checked.pls_map, folder, np.ravel(weights), intercept, domain, threads), peers_map
            )
            for name, threads in CHECKED_THREADS.items()
        },
        "reading the cube": lambda: np.fromfile(folder / "scan0.img", np.uint16),
    }


def write_field(folder, side, **storage):
    """Write a mosaic of five float bands and side × side pixels, with 1,000 slanted plots of plants on soil."""
    import rasterio

    random = np.random.default_rng(3)
    spectra = np.array([[0.1, 0.14, 0.18, 0.2, 0.24], [0.04, 0.1, 0.05, 0.25, 0.5]], np.float32)
    is_plant = (random.random((32, side // 8)) < 0.7).repeat(8, 0).repeat(8, 1)
    stripe = spectra.T[:, 1 * is_plant] * random.uniform(0.9, 1.1, (5, 256, side)).astype(np.float32)
    place = {"transform": rasterio.Affine(0.02, 0, 500_000, 0, -0.02, 5_500_000), "crs": "EPSG:32633"}
    with rasterio.open(
        folder / "mosaic.tif",
        "w",
        "GTiff",
        side,
        side,
        5,
        dtype="float32",
        nodata=-10_000,
        **place,
        **storage,
    ) as mosaic:
        mosaic.descriptions = ["Blue", "Green", "Red", "Red edge", "NIR"]
        for top in range(0, side, 256):
            lines = min(256, side - top)
            mosaic.write(
                stripe[:, :lines] * np.float32(1 + top / side / 5), window=((top, top + lines), (0, side))
            )
    features = []
    outline = np.array([[0, 0], [0.85, 0], [0.85, 0.9], [0, 0.9], [0, 0]])
    slant = np.array([[0.9413, 0.04871], [-0.04871, 0.9413]])
    for row, column in np.ndindex(20, 50):
        corners = (np.add(outline, [column, row]) / [50, 20] - 0.5) @ slant + 0.5
        on_map = np.add([500_000, 5_500_000], corners * side * [0.02, -0.02])
        shape = {"type": "Polygon", "coordinates": [on_map.tolist()]}
        features.append({"type": "Feature", "properties": {"id": f"{row}_{column}"}, "geometry": shape})
    crs = {"type": "name", "properties": {"name": "EPSG:32633"}}
    (folder / "plots.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "crs": crs, "features": features})
    )


def plots(folder, side=10_000, **storage):
    if not (folder / "plots.geojson").exists():
        write_field(folder, side, **storage)
    table = folder / "plots.csv"
    command = hsinet_command(
        "extract", folder / "mosaic.tif", "--plots", folder / "plots.geojson", "--out", table
    )

    def extract():
        table.unlink(missing_ok=True)
        shutil.rmtree(f"{table}.scans", ignore_errors=True)
        command()

    return {
        "hsinet": Answered(extract, lambda _: read_table(table).spectra),
        "script": Answered(
            process(sys.executable, plot_peer.__file__, folder),
            lambda _: np.loadtxt(folder / "peer.csv", delimiter=",", usecols=range(2, 7)),
        ),
    }


POT = "620 × 650 × 394"
PLANTS = Same(1e-3)  # in reflectance: rounding may move a few pixels to another cluster
CASES = [
    Case(
        "extract seedlings, refined",
        f"1 pot of {POT}",
        partial(seedlings, count=1, refine=True),
        {"script": None},
        check=Same(0.02),  # the script keeps the mixed pixels that refining drops
    ),
    Case(
        "extract seedlings",
        f"1 pot of {POT}",
        partial(seedlings, count=1),
        {"script": 2, "R": 5},
        check=PLANTS,
    ),
    Case(
        "extract seedlings",
        f"1 pot of {POT}, green background",
        partial(seedlings, count=1, crowded=True),
        {"script": 2},
        check=Same(5e-3),  # here scikit-learn's k-means ends 0.004 from R's, and hsinet's 0.0002
    ),
    Case(
        "extract seedlings",
        f"10 pots of {POT}",
        partial(seedlings, count=10),
        {"script": 2, "R": 5},
        check=PLANTS,
    ),
    Case(
        "extract seedlings",
        f"10 pots of {POT}",
        partial(seedlings, count=10, command=True),
        {"script": None},
        "command",
        PLANTS,
    ),
    *(
        Case(
            f"extract {roi}",
            f"{count} cubes of 320 × 333 × 256",
            partial(means, count=count, peer=peer, command=command),
            {"script": None if count < 10 else 0.8 if command else 2},
            "command" if command else "Python",
            Same(1e-5),
        )
        for roi, peer in (("whole", "whole"), ("mask", "masked"))
        for count, command in ((2, False), (10, False), (100, False), (100, True))
    ),
    *(
        Case(
            "map pls",
            f"{lines:,} × {samples:,} × 256",
            partial(pls_map, shape=(lines, samples)),
            {"script": 0.8 if lines == 4000 else None, "reading the cube": 0.5},
            check=Same(1e-3),
        )
        for lines, samples in ((320, 333), (1000, 640), (4000, 640))
    ),
    *(
        Case(
            "extract plots",
            f"1,000 plots of a 2 GB mosaic, {name}",
            partial(plots, **storage),
            {"script": 2},
            "command",
            Same(1e-6),
        )
        for name, storage in (
            ("tiled", {"tiled": True}),
            ("in strips", {}),
            ("compressed", {"tiled": True, "compress": "deflate", "zlevel": 1}),
        )
    ),
    Case(
        "extract whole, checked",
        "100 cubes of 320 × 333 × 256",
        partial(checked_means, count=100),
        CHECKED_GOALS,
        "command",
        Same(1e-5),
    ),
    Case(
        "map pls, checked",
        "4,000 × 640 × 256",
        partial(pls_map, shape=(4000, 640), layers=[0, 1]),
        CHECKED_GOALS,
        check=Same(1e-3),
    ),
]
