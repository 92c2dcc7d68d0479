"""``hsinet demo``: the whole job, from scans of stem discs and a lab sheet to a list of families."""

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

_FAMILIES, _UNASSAYED, _TREES, _BANDS, _PIXELS = 28, 4, 12, 61, 64
_HERITABILITY = 0.6, 0.9


def demo(out: Path | str | None = None, overwrite: bool = False) -> "Selection":
    """Simulate a progeny trial, then run ``extract`` and ``select`` on it.

    Args:
        out: The run folder of ``select``, which also gets ``scans/``, ``lab.csv`` and ``spectra.csv``.
            With None, nothing is kept.
        overwrite: Replace a finished run at ``out``.

    Example:
        ``hsinet.demo().ranking`` is the simulated families, best first.
    """
    scans, spectra, lab = (Path(name) for name in ("scans", "spectra.csv", "lab.csv"))
    shown = Path(out or ".")
    with (
        run_folder(out, overwrite) as run,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(run.path if run else scratch),  # so that no message names the draft folder
    ):
        traits = _write_trial(scans, lab)
        log.info("\n$ " + command_line("extract", shown / scans, "--out", shown / spectra, "roi=disc"))
        hsinet.extract(scans, out=spectra, overrides=["roi=disc"])

        lower = [trait for trait in traits if trait.endswith("lignin")]
        flags = ["--join", shown / lab, "--group", "family", "--block", "block"]
        flags += [word for trait in traits for word in ("--target", trait)]
        flags += [word for trait in lower for word in ("--lower", trait)]
        log.info("\n$ " + command_line("select", shown / spectra, *flags))
        selected = Path("selected") if run else None
        result = hsinet.select(spectra, traits, "family", "block", lower=lower, join=lab, out=selected)
        if selected:
            for file in list(selected.iterdir()):
                file.rename(file.name)
            selected.rmdir()
    return result


def _write_trial(scans: Path, lab: Path) -> list[str]:
    """Write a cube per tree and the lab sheet, and return the traits."""
    trial = simulate_trial(_FAMILIES, _TREES, bands=_BANDS, unassayed=_UNASSAYED, seed=1, h2=_HERITABILITY)
    table = read_table(trial.table)
    heartwood, sapwood = table.bands.tissues.values()
    nm = table.bands.wavelengths[heartwood]
    darker = 0.85 - 0.1 * np.exp(-0.5 * ((nm - 1710) / 45) ** 2)  # the heartwood's extractives
    log.info(
        f"Simulating {len(table)} stem discs of {_FAMILIES} families, of which {_UNASSAYED} have no lab values."
    )
    scans.mkdir()
    with progress("Simulating", len(table)) as advance:
        for seed, (name, spectra) in enumerate(zip(trial.table["id"], table.spectra, strict=True)):
            disc = simulate_disc(_PIXELS, nm, spectra[heartwood] * darker, spectra[sapwood], seed)
            counts = (disc.cube * 20_000).round().clip(0, 60_000).astype(np.uint16)  # as a camera gives them
            write_envi(scans / f"{name}.hdr", counts, nm)
            advance(1)
    write_table(trial.table[["id", "family", "block", *trial.traits]], lab)
    return trial.traits
