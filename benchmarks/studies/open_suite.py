"""RMSE over tuned PLS's on 13 open tasks: python -m benchmarks.studies.open_suite DATA cv|test 'model=mlp ...' ...

DATA holds the tables, under ``benchmarks/`` and ``tables/``; docs/accuracy.md names their sources. ``cv`` is for
making decisions: it cross-validates the training rows alone. ``test`` scores each set's own test rows. Tables without
any are scored on grouped folds, which are dealt anew for ``test``. Tables and PLS's figures are cached in the folder
that the environment variable SUITE_CACHE names, if any.
"""

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory

from hsinet.config.compose import compose_settings
from hsinet.evaluation.splits import Member, Splitter
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings

cached = Memory(os.environ.get("SUITE_CACHE"), verbose=0).cache


@dataclass(frozen=True)
class OpenTask:
    """One target of one table. A table without a ``split`` column is scored on folds of its ``group``."""

    folder: str
    target: str
    where: str | None = None  # a pandas query
    split: str | None = "split"
    group: str | None = None
    classes: bool = False


_CORN, _LEAVES = "instrument == 'm5'", {"split": None, "group": "species"}
TASKS = {
    **{f"tecator {name}": OpenTask("benchmarks/tecator", name) for name in ("fat", "protein", "moisture")},
    **{f"soil {name}": OpenTask("benchmarks/nirsoil", name) for name in ("Nt", "Ciso", "CEC")},
    **{f"corn {name}": OpenTask("benchmarks/corn", name, _CORN) for name in ("oil", "protein")},
    "corn starch": OpenTask("benchmarks/corn", "starch", _CORN, "split_starch"),
    "tablets assay": OpenTask("benchmarks/tablets_idrc2002", "assay", "instrument == 1"),
    **{f"leaves {name}": OpenTask("tables/ely_crops_leaf", name, **_LEAVES) for name in ("nitrogen", "lma")},
    **{f"cassava {name}": OpenTask("tables/cassava_ikeogu", name, split=None) for name in ("dmc", "tcc")},
    "wheat yield": OpenTask("tables/wheat_cimmyt_htp", "yield_e1", split=None, group="trial"),
    "indian pines": OpenTask("benchmarks/indian_pines", "class", classes=True),
    "lemon myrtle": OpenTask("tables/lemon_myrtle_rust", "status", split=None, classes=True),
}
CLASSES = [name for name, task in TASKS.items() if task.classes]
SUITE = [name for name in TASKS if name not in (*CLASSES, "tecator moisture", "corn starch")]


@cached
def _table(folder: Path) -> pd.DataFrame:
    return pd.read_csv(folder / "data.csv.gz")


def prepared(data: Path, name: str, part: str) -> tuple[Samples, list[Member]]:
    """A task's rows, and the members that between them hold out the rows to be scored."""
    task = TASKS[name]
    table = _table(data / task.folder).dropna(subset=task.target)
    table = table.query(task.where) if task.where else table
    if task.split:
        table = table[table[task.split].isin(["train", "test"] if part == "test" else ["train"])]
    spectra = table.filter(regex=r"^\d")
    codes, classes = pd.factorize(table[task.target].astype(str), sort=True)
    y = np.eye(len(classes))[codes] if task.classes else table[[task.target]].to_numpy(float)
    groups = pd.factorize(table[task.group], sort=True)[0] if task.group else np.arange(len(table))
    asked = Task(
        Bands.from_wavelengths(spectra.columns.astype(float)), (task.target,), tuple(classes) * task.classes
    )
    samples = Samples(asked, spectra.to_numpy(float), y, groups)
    if task.split and part == "test":
        return samples, [Member((table[task.split] == "train").to_numpy())]
    return samples, Splitter(folds=4).members(groups, int(part == "cv"), samples.labels)


def error(data: Path, name: str, part: str, overrides: list[str]) -> float:
    """The held-out RMSE or, for classes, the share of errors."""
    samples, members = prepared(data, name, part)
    fitted = Dispatcher().fit_members(
        FitSettings.from_config(compose_settings("train", overrides)), samples, members, ()
    )
    held = np.stack([~member.train for member in members])
    predicted, observed = fitted.predictions[held], samples.y[held.nonzero()[1]]
    if samples.task.classes:
        return float(np.mean(predicted.argmax(1) != observed.argmax(1)))
    return float(np.sqrt(np.mean((predicted - observed) ** 2)))


@cached
def error_of_pls(data: Path, name: str, part: str) -> float:
    return error(data, name, part, ["model=pls"])


def ratios(data: Path, part: str, overrides: list[str], names: list[str] = SUITE) -> pd.Series:
    """Each task's error over PLS's, their geometric mean, and the CPU seconds."""
    reference, started = (
        pd.Series({name: error_of_pls(data, name, part) for name in names}),
        time.process_time(),
    )
    found = pd.Series({name: error(data, name, part, overrides) for name in names}) / reference
    found["geometric mean"], found["CPU seconds"] = (
        np.exp(np.log(found).mean()),
        time.process_time() - started,
    )
    return found


if __name__ == "__main__":
    data, part, *models = sys.argv[1:]
    found = {model: ratios(Path(data), part, model.split()) for model in models}
    print(pd.DataFrame(found).to_string(float_format="%.3f"))
