"""``hsinet demo``: simulate scans of stem discs and a lab sheet, and take them to a list of families to keep."""

import contextlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import hsinet
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.tables import read_table, write_table
from hsinet.progress import command_line, log, progress
from hsinet.runs.folder import run_folder
from hsinet.simulation.discs import simulate_disc
from hsinet.simulation.trial import simulate_trial

if TYPE_CHECKING:
    from hsinet.commands.select import Selection

# The simulated trial is small enough to run in seconds, and heritable enough to give a clear ranking.
_FAMILIES = 28
_UNASSAYED_FAMILIES = 4  # these have scans but no lab values
_TREES_PER_FAMILY = 12
_BANDS = 61
_SCAN_WIDTH = 64  # pixels
_HERITABILITY_RANGE = 0.6, 0.9
_COUNTS_AT_FULL_REFLECTANCE = 20_000  # the scans hold 16-bit counts, as a camera gives them
_MAX_COUNTS = 60_000


def demo(out: Path | str | None = None, overwrite: bool = False) -> "Selection":
    """Simulate the scans and the lab sheet of a progeny trial, then run ``extract`` and ``select`` on them.

    Each step is logged as the command that a user would type.

    Args:
        out: The run folder of ``select``, which also gets ``scans/``, ``lab.csv`` and ``spectra.csv``.
            With None, no files are kept.
        overwrite: Whether to replace a finished run at ``out``.

    Example:
        ``hsinet.demo().ranking`` lists the simulated families, the best first.
    """
    scans = Path("scans")
    spectra = Path("spectra.csv")
    lab = Path("lab.csv")
    shown = Path(out or ".")  # the folder that the logged commands name
    with (
        run_folder(out, overwrite) as run,
        tempfile.TemporaryDirectory() as scratch,
        # With relative paths, no message names the temporary folder in which a run is written.
        contextlib.chdir(run.path if run else scratch),
    ):
        traits = _write_simulated_trial(scans, lab)
        log.info("\n$ " + command_line("extract", shown / scans, "--out", shown / spectra, "roi=disc"))
        hsinet.extract(scans, out=spectra, overrides=["roi=disc"])

        lower = [trait for trait in traits if trait.endswith("lignin")]
        flags = ["--join", shown / lab, "--group", "family", "--block", "block"]
        flags += [word for trait in traits for word in ("--target", trait)]
        flags += [word for trait in lower for word in ("--lower", trait)]
        log.info("\n$ " + command_line("select", shown / spectra, *flags))
        # select needs an empty folder, so it writes into a subfolder, whose files are then moved up.
        subfolder = Path("selected") if run else None
        result = hsinet.select(spectra, traits, "family", "block", lower=lower, join=lab, out=subfolder)
        if subfolder:
            for file in list(subfolder.iterdir()):
                file.rename(file.name)
            subfolder.rmdir()
    return result


def _write_simulated_trial(scans: Path, lab: Path) -> list[str]:
    """Write an ENVI scan of each simulated tree into the folder ``scans``, and the ``lab`` sheet. Return the traits."""
    trial = simulate_trial(
        _FAMILIES,
        _TREES_PER_FAMILY,
        bands=_BANDS,
        unassayed=_UNASSAYED_FAMILIES,
        seed=1,
        h2=_HERITABILITY_RANGE,
    )
    table = read_table(trial.table)
    heartwood, sapwood = table.bands.tissues.values()
    wavelengths = table.bands.wavelengths[heartwood]
    # Extractives make heartwood darker than sapwood, most of all near 1710 nm. That lets extract tell the two apart.
    darkening = 0.85 - 0.1 * np.exp(-0.5 * ((wavelengths - 1710) / 45) ** 2)
    log.info(
        f"Simulating {len(table)} stem discs of {_FAMILIES} families. {_UNASSAYED_FAMILIES} of the families have no "
        "lab values."
    )
    scans.mkdir()
    with progress("Simulating", len(table)) as advance:
        for seed, (name, spectra) in enumerate(zip(trial.table["id"], table.spectra, strict=True)):
            disc = simulate_disc(
                _SCAN_WIDTH, wavelengths, spectra[heartwood] * darkening, spectra[sapwood], seed
            )
            counts = (disc.cube * _COUNTS_AT_FULL_REFLECTANCE).round().clip(0, _MAX_COUNTS).astype(np.uint16)
            write_envi(scans / f"{name}.hdr", counts, wavelengths)
            advance(1)
    write_table(trial.table[["id", "family", "block", *trial.traits]], lab)
    return trial.traits
