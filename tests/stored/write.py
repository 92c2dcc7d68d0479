"""Write a release's stored files. Run it with that release's Python, from a folder outside any checkout::

    python CHECKOUT/tests/stored/write.py CHECKOUT/tests/stored/0.3

Never write an older release's folder again.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from importlib.resources import files
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from lightning.pytorch import Trainer, seed_everything

import hsinet
from hsinet import models
from hsinet.commands.suite import Suite
from hsinet.commands.sweep import Sweep
from hsinet.datamodules import TableDataModule
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.centroids import Centroids, write_centroids
from hsinet.formats.stored.corrections import Corrections, Stroke, corrections_file, write_corrections
from hsinet.simulation.discs import simulate_disc, wood_spectra
from hsinet.simulation.trial import simulate_trial

JOB = {"table": "trial.csv", "target": "lignin", "group": "family"}
SMALL = {
    "mlp": ["model.hidden=[4]", "preprocess.components=4", "trainer.max_epochs=20"],
    "mlp_blend": ["model.hidden=[2]", "model.ranges=0", "model.steps=20"],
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
SUITE = {
    "model": ["pls", "mlp"],
    "seeds": 2,
    "overrides": ["model.hidden=[2]", "model.steps=4", "split.folds=2"],
}
OWN_CLASSES = """import torch
from lightning.pytorch import LightningModule
from torch import nn


class Narrow(nn.Sequential):
    def __init__(self, bands, outputs, width):
        super().__init__(nn.Linear(bands, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, outputs))


class NarrowWithSteps(LightningModule):
    def __init__(self, bands, outputs, width):
        super().__init__()
        self.layers = Narrow(bands, outputs, width)

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
"""
OWN_CONFIG = """defaults: [/training/module, _self_]
name: {name}
module:
  _target_: stored_nets.{module}
  width: 3
"""


def keep_model(folder, command, *arguments, **flags):
    """Run a command, and keep only its saved model, with the predictions for ``new.csv``."""
    with tempfile.TemporaryDirectory() as scratch:
        run = command(*arguments, **flags, out=Path(scratch, "run"))
        shutil.copytree(Path(scratch, "run/model"), folder)
    run.model.predict("new.csv").to_csv(Path(folder, "expected.csv"), index=False)


def simulated(families, seed):
    return simulate_trial(families, 4, bands=8, tissues=(), seed=seed, h2=(2, 3)).table


def graded(table):
    return table.assign(grade=np.where(table["lignin"] > table["lignin"].median(), "high", "low"))


def write_models():
    """Every shipped model, for numbers and for classes where it takes them, and the model of ``select``."""
    table = graded(pd.read_csv("trial.csv"))
    for file in files("hsinet.configs").joinpath("model").iterdir():
        name = file.name.removesuffix(".yaml")
        targets = ["lignin"] * (name != "lda") + ["grade"] * ("rank" not in name)
        settings = [f"model={name}", *SMALL.get(name.removesuffix("_rank"), ())]
        keep_model(name, hsinet.train, table, targets, overrides=settings)
    keep_model("high_effort", hsinet.train, **JOB, overrides=["model.effort=high", "split.folds=2"])
    keep_model("select", hsinet.select, table, ["lignin", "cellulose"], "family", "block")


def write_reused_models():
    """A fine-tuned network, and the stored run's model after each method of ``transfer``."""
    network = ["model=mlp", "model.hidden=[4]", "model.steps=20"]
    keep_model("pretrained", hsinet.train, **JOB, overrides=network)
    more = simulated(6, seed=11)
    more = more.assign(family="new " + more["family"], id="new " + more["id"])
    keep_model(
        "fine_tuned",
        hsinet.train,
        more,
        "lignin",
        group="family",
        overrides=[*network, "model.init_from=pretrained"],
    )

    old = simulated(5, seed=5)
    new = old.copy()
    bands = [name for name in old if name[0].isdigit()]
    new[bands] = 1.05 * old[bands] + 0.01
    for method in ("offset", "pds", "refit"):
        keep_model(f"transferred_{method}", hsinet.transfer, "run", new, old, method=method)
    for method in ("bias", "slope"):
        keep_model(f"transferred_{method}", hsinet.transfer, "run", new, method=method)


def write_own_modules():
    """A user's plain module and a user's LightningModule, with the configs that loading them needs."""
    Path("own/configs/model").mkdir(parents=True)
    Path("own/configs/stored_nets.py").write_text(OWN_CLASSES)
    for folder, name, module in (
        ("model", "narrow", "Narrow"),
        ("with_steps", "with_steps", "NarrowWithSteps"),
    ):
        Path(f"own/configs/model/{name}.yaml").write_text(OWN_CONFIG.format(name=name, module=module))
        overrides = [f"model={name}", "trainer.max_epochs=5"]
        keep_model(f"own/{folder}", hsinet.train, **JOB, overrides=overrides, config_dir="own/configs")


def write_sweep():
    """The journal of a sweep that was stopped at its very end, and what the same sweep gives when it ends."""
    with patch.object(Sweep, "write", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        hsinet.sweep(**JOB, overrides=SWEEP, out="sweep/run")
    Path("sweep/overrides.json").write_text(json.dumps(SWEEP) + "\n")
    finished = hsinet.sweep(**JOB, overrides=SWEEP)
    finished.trials.to_csv("sweep/trials.csv", index=False)
    finished.model.predict("new.csv").to_csv("sweep/expected.csv", index=False)


def write_suite():
    """The journal of a suite that was stopped at its very end, and a finished suite for ``--reuse``."""
    hsinet.benchmark(**JOB, **SUITE, out="suite/finished").scores.to_csv("suite/expected.csv", index=False)
    # Last, or the finished suite would take this journal and delete it.
    with patch.object(Suite, "write", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        hsinet.benchmark(**JOB, **SUITE, out="suite/run")
    Path("suite/flags.json").write_text(json.dumps(SUITE) + "\n")


def write_receipts():
    """Files that have a hidden receipt beside them."""
    hsinet.predict("run", "new.csv", out="receipts/predictions.csv")
    hsinet.sample("trial.csv", 3, out="receipts/picks.csv")


def write_checkpoints():
    """Checkpoints of a plain Trainer after two epochs, each with its answers for ``new.csv``."""
    table = graded(pd.read_csv("trial.csv"))
    spectra = hsinet.read_table("new.csv").spectra
    cases = {
        "MLP": (models.MLP(hidden=[4]), "lignin"),
        "Conv1D": (models.Conv1D(hidden=[2], channels=[2]), "grade"),
        "PLS": (models.PLS(), "lignin"),
    }
    for name, (model, target) in cases.items():
        seed_everything(0)
        trainer = Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False)
        trainer.fit(model, datamodule=TableDataModule(table, target=target, group="family"))
        trainer.save_checkpoint(f"checkpoints/{name}.ckpt")
        np.savetxt(f"checkpoints/{name}.csv", model.eval()(spectra).detach(), delimiter=",")


def write_extraction():
    """A disc's scan, extracted with a stroke that leaves pixels out and one that takes some of them back."""
    wavelengths = np.linspace(1100, 2200, 4)
    cube = simulate_disc(48, wavelengths, *wood_spectra(wavelengths)).cube
    Path("scans").mkdir()
    write_envi(Path("scans/a.hdr"), (cube * 1e4).clip(0).astype(np.uint16), wavelengths)
    strokes = (Stroke(((20, 20), (26, 22)), 2), Stroke(((30, 30),), 3), Stroke(((30, 30),), 1, restores=True))
    corrections = Corrections((48, 48), "accepted", strokes, pith=(24, 24))
    write_corrections(corrections_file(Path("scans/spectra.csv"), "a"), corrections, "disc")
    hsinet.extract("scans/a.hdr", out="scans/spectra.csv", overrides=["roi=disc"])


def write_centroid_set():
    spectra = np.array([[0.04, 0.1, 0.05, 0.5], [0.1, 0.12, 0.14, 0.2], [0.05, 0.15, 0.1, 0.4]])
    centroids = Centroids(
        np.array([450.0, 550, 670, 800]), spectra, np.array([True, False, False]), {2: True}
    )
    write_centroids(centroids, Path("centroids.json"))


def main(folder):
    sys.dont_write_bytecode = True
    folder.mkdir()
    with chdir(folder):  # so that no file holds this folder's path
        simulated(7, seed=7).to_csv("trial.csv", index=False)
        simulated(2, seed=2).to_csv("new.csv", index=False)
        hsinet.train(**JOB, overrides=["model=pls"], out="run")
        write_models()
        write_reused_models()
        write_own_modules()
        write_sweep()
        write_suite()
        write_receipts()
        write_checkpoints()
        write_extraction()
        write_centroid_set()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
