"""Reading and writing tables, against the table libraries with their types given in advance."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.checks import Same
from benchmarks.harness import Answered, Case, Contenders
from hsinet.formats.tables import read_table, write_table


def spectra_table(rows: int, bands: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    facts = {
        "id": [f"tree{i}" for i in range(rows)],
        "family": [f"F{i % 50}" for i in range(rows)],
        "lignin": random.normal(25, 3, rows).round(2),
    }
    spectra = pd.DataFrame(
        random.random((rows, bands)).round(6), columns=[str(350 + i) for i in range(bands)]
    )
    return pd.concat([pd.DataFrame(facts), spectra], axis=1)


def saved(path: Path, rows: int, bands: int) -> Path:
    if not path.exists():
        write_table(spectra_table(rows, bands), path)
    return path


def ours(path: Path) -> tuple[np.ndarray, np.ndarray]:
    table = read_table(path)
    return table.spectra, table.numbers("lignin")


def arrays(read: Callable[[], pd.DataFrame]) -> tuple[np.ndarray, np.ndarray]:
    frame = read()
    return np.ascontiguousarray(frame.iloc[:, 3:].to_numpy()), frame["lignin"].to_numpy()


def read_csv(rows: int, bands: int, folder: Path) -> Contenders:
    import polars as pl

    path = saved(folder / f"spectra-{rows}-{bands}.csv", rows, bands)
    schema = dict.fromkeys(spectra_table(1, bands), pl.Float64) | {"id": pl.String, "family": pl.String}

    def polars() -> tuple[np.ndarray, np.ndarray]:
        frame = pl.read_csv(path, schema=schema)
        return frame[:, 3:].to_numpy(order="c"), frame["lignin"].to_numpy()

    readers = {
        "hsinet": partial(ours, path),
        "pandas": partial(arrays, partial(pd.read_csv, path, low_memory=False)),
        "pandas with pyarrow": partial(arrays, partial(pd.read_csv, path, engine="pyarrow")),
        "polars": polars,
    }
    return {name: Answered(read, np.column_stack) for name, read in readers.items()}


def read_workbook(rows: int, bands: int, folder: Path) -> Contenders:
    path = saved(folder / f"spectra-{rows}-{bands}.xlsx", rows, bands)
    return {
        "hsinet": Answered(partial(ours, path), np.column_stack),
        "pandas with calamine": Answered(
            partial(arrays, partial(pd.read_excel, path, engine="calamine")), np.column_stack
        ),
    }


def write_csv(rows: int, bands: int, folder: Path) -> Contenders:
    import polars as pl

    frame, path = spectra_table(rows, bands), folder / "written.csv"

    def written(_: object) -> np.ndarray:
        numbers = pd.read_csv(path).iloc[:, 2:].to_numpy()
        path.unlink()  # the next contender must write its own
        return numbers

    writers = {
        "hsinet": partial(write_table, frame, path),
        "pandas": partial(frame.to_csv, path, index=False),
        "polars": lambda: pl.from_pandas(frame).write_csv(path),
    }
    return {name: Answered(write, written) for name, write in writers.items()}


CASES = [
    Case(
        name, f"{rows:,} × {bands:,}", partial(prepare, rows, bands), dict.fromkeys(peers), check=Same(1e-12)
    )
    for name, prepare, peers, sizes in [
        (
            "read CSV",
            read_csv,
            ["pandas", "pandas with pyarrow", "polars"],
            [(200, 181), (1_000, 2_150), (10_000, 2_150), (20_000, 300)],
        ),
        ("read workbook", read_workbook, ["pandas with calamine"], [(200, 2_150)]),
        ("write CSV", write_csv, ["pandas", "polars"], [(1_000, 2_150), (1_000_000, 5)]),
    ]
    for rows, bands in sizes
]
