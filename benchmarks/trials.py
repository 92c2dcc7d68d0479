"""Simulated tables for the benchmarks, with one spectrum per tree."""

from pathlib import Path

import numpy as np
import pandas as pd

from hsinet.simulation.trial import simulate_trial


def trial(rows: int, bands: int, seed: int = 2027) -> pd.DataFrame:
    """A simulated table of families of ten trees: id, family, block, lignin, cellulose, hemicellulose, then bands."""
    return simulate_trial(families=rows // 10, trees=10, bands=bands, tissues=(), seed=seed).table


def arrays(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The spectra (rows, bands), lignin values (rows,) and family codes (rows,) of a table from :func:`trial`."""
    return (
        np.ascontiguousarray(table.iloc[:, 6:]),
        table["lignin"].to_numpy(),
        pd.factorize(table["family"])[0],
    )


def trial_file(folder: Path, rows: int, bands: int, seed: int = 2027) -> Path:
    """The path of a CSV file in ``folder`` with the table of :func:`trial`. It is written if it does not exist."""
    from hsinet.formats.tables import write_table

    file = folder / f"trial-{rows}-{bands}-{seed}.csv"
    if not file.exists():
        write_table(trial(rows, bands, seed), file)
    return file
