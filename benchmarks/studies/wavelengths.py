"""Importance and ``bands``: python -m benchmarks.studies.wavelengths peaks|cost|noise|open [DATA or MODEL ...]

``peaks`` checks that each model's importance peaks at the true bands of simulated tables. ``cost`` gives the share of
``train``'s CPU time that importance takes. ``noise`` counts how often ``bands`` advises bands for a random target.
``open`` sets 8 chosen bands beside 8 even ones on the open tables in the folder DATA: see ``open_suite.py``.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import hsinet
from benchmarks.studies.open_suite import CLASSES, SUITE, TASKS
from benchmarks.trials import trial
from hsinet.config.compose import file_options

NM = np.arange(1000, 2500, 10)
TRUE = {"a": 1330, "b": 2070, "grade": 2070}


def peak(centre: float, width: float) -> np.ndarray:
    return np.exp(-0.5 * ((NM - centre) / width) ** 2)


def simulated(seed: int, rows: int = 150) -> pd.DataFrame:
    """Two traits with a peak each, under scatter, and beside stronger peaks of four other things."""
    rng = np.random.default_rng(seed)
    amounts = rng.normal(size=(rows, 6))
    peaks = [0.03 * peak(TRUE[name], 22) for name in "ab"]
    peaks += [0.05 * peak(*other) for other in ((1180, 30), (1420, 35), (1930, 55), (2270, 30))]
    x = 0.5 + 0.15 * np.cos(NM / 170) + amounts @ peaks
    gain, offset, slope = rng.normal(size=(3, rows, 1))
    x = x * (1 + 0.05 * gain) + 0.02 * offset + 1e-5 * slope * (NM - 1750) + 0.001 * rng.normal(size=x.shape)
    a, b = (amounts[:, :2] + 0.1 * rng.normal(size=(rows, 2))).T
    grade = np.array(["low", "mid", "top"])[np.digitize(b, [-0.43, 0.43])]
    return pd.DataFrame(x, columns=NM.astype(str)).assign(a=a, b=b, grade=grade)


def peaks(*models: str) -> None:
    """How far from the true band the highest peak lies, in nm. The bands are 10 nm apart."""
    table = simulated(seed=41)
    treated = [f"{name} preprocess={way}" for name in ("pls", "extra_trees") for way in ("snv", "savgol2")]
    for model in models or [*file_options("model"), *treated]:
        targets = ["grade"] if model == "lda" else ["a", "b"] if "rank" in model else list(TRUE)
        run = hsinet.train(table, targets, overrides=[*f"model={model}".split(), "split.folds=3"])
        highest = run.importance.loc[run.importance.groupby("target")["importance"].idxmax()]
        distances = {row.target: row.wavelength - TRUE[row.target] for row in highest.itertuples()}
        print(model, distances, flush=True)


def cost(*models: str) -> None:
    for rows, bands in ((200, 200), (200, 2150), (20_000, 200)):
        table = trial(rows, bands)
        for model in models or ("pls", "auto", "mlp"):
            with tempfile.TemporaryDirectory() as folder:
                started = time.process_time()
                run = hsinet.train(table, "lignin", model=model, out=Path(folder, "run"))
                whole = time.process_time() - started
            del vars(run)["importance"], vars(run.models[model][0])["importance"]
            started = time.process_time()
            assert len(run.importance) == bands
            print(
                f"{rows} × {bands}, {model}: {time.process_time() - started:.2f} of {whole:.2f} s", flush=True
            )


def noise(tables: str = "40") -> None:
    advised, scores = 0, []
    for seed in range(int(tables)):
        table = trial(100, 100, seed).assign(noise=np.random.default_rng(seed).normal(size=100))
        found = hsinet.bands(table, "noise", 8, group="family")
        advised += found.answer()[0].startswith("Use")
        scores.append(found.chosen[-1].held_out[0].scores()["r2"])
    print(
        f"Bands advised for {advised} of {tables} tables. R² of 8: mean {np.mean(scores):.2f}, most {max(scores):.2f}"
    )


def open_tables(data: str) -> None:
    """The error of 8 chosen bands over that of even ones and of the full spectrum, on each set's test rows."""
    ratios = {}
    for name in [*SUITE, *CLASSES]:
        task = TASKS[name]
        table = pd.read_csv(Path(data, task.folder, "data.csv.gz"))
        table = table.query(task.where) if task.where else table
        table = table[table[task.split].isin(["train", "test"])] if task.split else table
        overrides = ["outliers=keep", f"task={'classification' if task.classes else 'regression'}"]
        test = task.split and f"{task.split}=test"
        found = hsinet.bands(
            table, task.target, 8, group=task.group or "none", test=test, overrides=overrides
        )
        results = (found.chosen[-1].held_out[0], found.even[-1].held_out[0], found.full[0])
        chosen, even, full = (held.loss.mean() ** (1 if task.classes else 0.5) for held in results)
        ratios[name] = {"over even": chosen / even, "over full": chosen / full}
    frame = pd.DataFrame(ratios).T
    frame.loc["geometric mean of the RMSE ratios"] = np.exp(np.log(frame.loc[SUITE]).mean())
    print(frame.round(2))


if __name__ == "__main__":
    {"peaks": peaks, "cost": cost, "noise": noise, "open": open_tables}[sys.argv[1]](*sys.argv[2:])
