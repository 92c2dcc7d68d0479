"""Write a new version's stored files: ``python tests/stored/write.py tests/stored/0.2``. Never redo an old folder."""

import json
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from importlib.resources import files
from pathlib import Path
from unittest.mock import patch

import numpy as np

import hsinet
from hsinet.commands.sweep import Sweep
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.centroids import Centroids, write_centroids
from hsinet.formats.stored.corrections import Corrections, Stroke, corrections_file, write_corrections
from hsinet.simulation.discs import simulate_disc, wood_spectra
from hsinet.simulation.trial import simulate_trial

SMALL = {
    "mlp": ["model.hidden=[4]", "preprocess.components=4", "trainer.max_epochs=20"],
    "conv1d": ["model.hidden=[2]", "model.channels=[2]", "trainer.max_epochs=20"],
    "random_forest": ["model.trees=5"],
    "extra_trees": ["model.trees=5"],
    "pls": ["preprocess=msc"],
}
SWEEP = [
    "model=pls,mlp,kernel_ridge",
    "model.components=1,2",
    "model.lr=0.01,0.001",
    "model.hidden=[2]",
    "trainer.max_epochs=3",
    "split.folds=2",
]
OWN_CLASS = """from torch import nn


class Narrow(nn.Sequential):
    def __init__(self, bands, outputs, width):
        super().__init__(nn.Linear(bands, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, outputs))
"""
OWN_CONFIG = """defaults: [/training/module, _self_]
name: narrow
module:
  _target_: stored_nets.Narrow
  width: 3
"""


def keep(work, folder, new):
    with tempfile.TemporaryDirectory() as scratch:
        run = work(Path(scratch) / "run")
        shutil.copytree(Path(scratch) / "run/model", folder)
    run.model.predict(new).to_csv(folder / "expected.csv", index=False)


def write_runs(folder):
    """A whole run folder, a user's own module, and the journal of a sweep that was killed at its very end."""
    with chdir(folder):  # so that no file holds this folder's path
        simulate_trial(7, 4, bands=8, tissues=(), seed=7, h2=(2, 3)).table.to_csv("trial.csv", index=False)
        job = {"table": "trial.csv", "target": "lignin", "group": "family"}
        hsinet.train(**job, overrides=["model=pls"], out="run")

        Path("own/configs/model").mkdir(parents=True)
        Path("own/configs/stored_nets.py").write_text(OWN_CLASS)
        Path("own/configs/model/narrow.yaml").write_text(OWN_CONFIG)
        own = {"overrides": ["model=narrow", "trainer.max_epochs=5"], "config_dir": "own/configs"}
        keep(lambda out: hsinet.train(**job, **own, out=out), Path("own/model"), "new.csv")

        with patch.object(Sweep, "write", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
            hsinet.sweep(**job, overrides=SWEEP, out="sweep/run")
        Path("sweep/overrides.json").write_text(json.dumps(SWEEP) + "\n")
        finished = hsinet.sweep(**job, overrides=SWEEP)
        finished.trials.to_csv("sweep/trials.csv", index=False)
        finished.model.predict("new.csv").to_csv("sweep/expected.csv", index=False)


def write_centroid_set(folder):
    spectra = np.array([[0.04, 0.1, 0.05, 0.5], [0.1, 0.12, 0.14, 0.2], [0.05, 0.15, 0.1, 0.4]])
    centroids = Centroids(
        np.array([450.0, 550, 670, 800]), spectra, np.array([True, False, False]), {2: True}
    )
    write_centroids(centroids, folder / "centroids.json")


def main(folder):
    table, new = (simulate_trial(n, 4, bands=8, tissues=(), seed=n, h2=(2, 3)).table for n in (7, 2))
    table["grade"] = np.where(table["lignin"] > table["lignin"].median(), "high", "low")
    folder.mkdir()
    new.to_csv(folder / "new.csv", index=False)
    for file in files("hsinet.configs").joinpath("model").iterdir():
        name = file.name.removesuffix(".yaml")
        targets = ["lignin"] * (name != "lda") + ["grade"] * ("rank" not in name)
        settings = [f"model={name}", *SMALL.get(name.removesuffix("_rank"), ())]
        keep(
            lambda out, t=targets, s=settings: hsinet.train(table, t, overrides=s, out=out),
            folder / name,
            new,
        )
    keep(
        lambda out: hsinet.select(table, ["lignin", "cellulose"], "family", "block", out=out),
        folder / "select",
        new,
    )

    nm, scans = np.linspace(1100, 2200, 4), folder / "scans"
    scans.mkdir()
    write_envi(
        scans / "a.hdr", (simulate_disc(48, nm, *wood_spectra(nm)).cube * 1e4).clip(0).astype(np.uint16), nm
    )
    corrected = Corrections((48, 48), "accepted", (Stroke(((20, 20), (26, 22)), 2),), pith=(24, 24))
    write_corrections(corrections_file(scans / "spectra.csv", "a"), corrected)
    hsinet.extract(scans / "a.hdr", out=scans / "spectra.csv", overrides=["roi=disc"])
    write_runs(folder)
    write_centroid_set(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
