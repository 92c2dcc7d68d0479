"""Time reading and writing tables against pandas and polars, and time ``predict`` and ``inspect``."""

import itertools
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import hsinet
from benchmarks import trials
from benchmarks.checks import Same
from benchmarks.harness import (
    CHECKED_GOALS,
    CHECKED_THREADS,
    Answered,
    Case,
    Contenders,
    Reported,
    hsinet_command,
    process,
)
from benchmarks.peers import checked
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.tables import read_table, write_table


def spectra_table(rows: int, bands: int) -> pd.DataFrame:
    """Return a seeded table with the columns id, family and lignin, and random spectra from 350 nm on."""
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


def write_once(path: Path, rows: int, bands: int) -> Path:
    """Write a random table of this size to ``path``, unless the file exists, and return the path."""
    if not path.exists():
        write_table(spectra_table(rows, bands), path)
    return path


def read_with_hsinet(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read a table with hsinet, and return its spectra and its lignin values."""
    table = read_table(path)
    return table.spectra, table.numbers("lignin")


def read_with_pandas(read: Callable[[], pd.DataFrame]) -> tuple[np.ndarray, np.ndarray]:
    """Call ``read`` for a DataFrame, and return its spectra and its lignin values."""
    frame = read()
    return np.ascontiguousarray(frame.iloc[:, 3:].to_numpy()), frame["lignin"].to_numpy()


def read_csv(rows: int, bands: int, folder: Path) -> Contenders:
    """Return the contenders for reading a CSV file. polars is told each column's type in advance."""
    import polars as pl

    path = write_once(folder / f"spectra-{rows}-{bands}.csv", rows, bands)
    schema = dict.fromkeys(spectra_table(1, bands), pl.Float64) | {"id": pl.String, "family": pl.String}

    def polars() -> tuple[np.ndarray, np.ndarray]:
        frame = pl.read_csv(path, schema=schema)
        return frame[:, 3:].to_numpy(order="c"), frame["lignin"].to_numpy()

    readers = {
        "hsinet": partial(read_with_hsinet, path),
        "pandas": partial(read_with_pandas, partial(pd.read_csv, path, low_memory=False)),
        "pandas with pyarrow": partial(read_with_pandas, partial(pd.read_csv, path, engine="pyarrow")),
        "polars": polars,
    }
    return {name: Answered(read, np.column_stack) for name, read in readers.items()}


def read_workbook(rows: int, bands: int, folder: Path) -> Contenders:
    """Return the contenders for reading an Excel workbook."""
    path = write_once(folder / f"spectra-{rows}-{bands}.xlsx", rows, bands)
    return {
        "hsinet": Answered(partial(read_with_hsinet, path), np.column_stack),
        "pandas with calamine": Answered(
            partial(read_with_pandas, partial(pd.read_excel, path, engine="calamine")), np.column_stack
        ),
    }


def write_csv(rows: int, bands: int, folder: Path) -> Contenders:
    """Return the contenders for writing a CSV file."""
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


def prediction(rows, bands, folder: Path):
    """Return the contenders for PLS prediction in memory.

    Both compute the T² and Q distances. hsinet also matches the bands, checks the scale and marks outliers.
    """
    from sklearn.cross_decomposition import PLSRegression
    from sklearn.decomposition import PCA

    known, new = trials.trial(300, bands), trials.trial(rows, bands, seed=1)
    model = hsinet.train(
        known, "lignin", group="family", overrides=["model=pls", "model.components=10"]
    ).model
    x, y, _ = trials.arrays(known)
    regression, components = PLSRegression(10).fit(x, y), PCA(10).fit(x)

    def with_sklearn():
        spectra = new.iloc[:, 6:].to_numpy()
        scores = components.transform(spectra)
        residual = ((spectra - components.inverse_transform(scores)) ** 2).sum(1)
        return regression.predict(spectra), (scores**2 / components.explained_variance_).sum(1), residual

    return {
        "hsinet": Answered(lambda: hsinet.predict(model, new), lambda result: result.predictions["lignin"]),
        "scikit-learn": Answered(with_sklearn, lambda result: result[0]),
    }


def checked_prediction(rows, bands, folder: Path):
    """Return contenders that all give the prediction, its interval, the flag ``outside`` and the distance."""
    known, new = trials.trial(300, bands), trials.trial(rows, bands, seed=1)
    model = hsinet.train(
        known, "lignin", group="family", overrides=["model=pls", "model.components=10"]
    ).model
    (part,) = model.parts
    intercept, *weights = model.coefficients()["lignin"]
    script = partial(
        checked.predict, new, 6, np.array(weights), intercept, part.margins[0, 900], part.input_check.domain
    )
    sides = {name: partial(script, threads) for name, threads in CHECKED_THREADS.items()}
    sides["hsinet"] = lambda: hsinet.predict(model, new).predictions
    return {
        name: Answered(work, lambda result: result.iloc[:, 1:].to_numpy(float))
        for name, work in sides.items()
    }


def predict_command(rows, bands, folder: Path):
    """Return the contenders for predicting from a CSV file in a new process: the command and a pandas script."""
    file, run = trials.trial_file(folder, rows, bands, seed=1), folder / "run"
    if not run.exists():
        hsinet.train(trials.trial(300, bands), "lignin", group="family", overrides=["model=pls"], out=run)
    script = (
        "import sys, pandas as pd; t = pd.read_csv(sys.argv[1], engine='pyarrow'); "
        "c = pd.read_csv(sys.argv[2]).lignin.to_numpy(); (t.iloc[:, 6:] @ c[1:] + c[0]).to_csv(sys.argv[3])"
    )
    ours = hsinet_command("predict", run, file, "--out", folder / "predicted.csv", "--overwrite")
    peer = process(sys.executable, "-c", script, file, run / "coefficients.csv", folder / "peer.csv")
    return {
        "hsinet": Answered(ours, lambda _: pd.read_csv(folder / "predicted.csv")["lignin"]),
        "pandas script": Answered(peer, lambda _: pd.read_csv(folder / "peer.csv").iloc[:, 1]),
        "imports alone": process(sys.executable, "-c", "import torch, pandas"),
    }


def watched_file(kind, folder: Path):
    """Time ``predict --watch``: the seconds from a new file's last byte to its row in the results.

    ``kind`` is "text", "table" or "cube". The watched folder already holds 2,000 other files.
    """
    known = trials.trial(300, 200)
    spectra, nm = trials.arrays(known)[0], known.columns[6:].astype(float)
    model = hsinet.train(known, "lignin", group="family", overrides=["model=pls"]).model
    inbox, out = folder / f"inbox-{kind}", folder / f"results-{kind}.csv"
    (inbox / "logs").mkdir(parents=True, exist_ok=True)
    for number in range(2000):
        (inbox / "logs" / f"{number}.xml").touch()
    flags = {"watch": inbox, "out": out, "overwrite": True, "overrides": ["roi=whole"] * (kind == "cube")}
    numbers = itertools.count(time.time_ns())

    def time_one_file():
        number = next(numbers)
        name, spectrum = f"scan{number}", spectra[number % len(spectra)]
        if kind == "cube":
            write_envi(inbox / f"{name}.hdr", np.tile(spectrum.astype("f4"), (200, 200, 1)), nm)
        elif kind == "table":
            known[:96].to_csv(inbox / f"{name}.csv", index=False)
        else:
            np.savetxt(inbox / f"{name}.txt", np.c_[nm, spectrum], header="nm reflectance")
        whole = time.perf_counter()
        while not (out.exists() and name in out.read_text()):
            time.sleep(0.005)
        return None, time.perf_counter() - whole

    threading.Thread(target=hsinet.predict, args=[model], kwargs=flags, daemon=True).start()
    time_one_file()
    return {"hsinet": Reported(time_one_file)}


def inspect_command(rows, bands, folder: Path):
    """Return the contender for the command ``inspect``, which has no peer."""
    file = trials.trial_file(folder, rows, bands)
    return {"hsinet": hsinet_command("inspect", file, "--by=block", "--overwrite", "--out", folder / "look")}


SIZES = ((200, 181), (1000, 2150), (10_000, 2150))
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
CASES += [
    Case(
        "predict pls",
        f"{rows:,} × {bands:,}",
        partial(prediction, rows, bands),
        {"scikit-learn": goal},
        check=Same(1e-4),
    )
    for (rows, bands), goal in zip((*SIZES, (1_000_000, 60)), (None, 2, 2, 2), strict=True)
]
CASES += [
    Case(
        "predict pls",
        f"{rows:,} × {bands:,}",
        partial(predict_command, rows, bands),
        {"pandas script": None, "imports alone": None},
        "command",
        Same(1e-4),
    )
    for rows, bands in SIZES
]
CASES += [
    Case(
        "predict pls, checked",
        "1,000,000 × 60",
        partial(checked_prediction, 1_000_000, 60),
        CHECKED_GOALS,
        check=Same(1e-6),
    )
]
CASES += [
    Case("predict --watch", size, partial(watched_file, kind))
    for kind, size in [("text", "one spectrum"), ("table", "96 × 200"), ("cube", "200 × 200 × 200 cube")]
]
CASES += [
    Case("inspect", f"{rows:,} × {bands:,}", partial(inspect_command, rows, bands), interface="command")
    for rows, bands in (SIZES[0], SIZES[-1], (1_000_000, 60))
]
