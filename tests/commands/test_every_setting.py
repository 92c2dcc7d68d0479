"""Change each setting in configs/, one at a time: the outcome must change, or the setting must be refused.

A new setting is found by itself. If a test here then fails, its message says what to add.
"""

import copy
import functools
import hashlib
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.building import flatten_config
from hsinet.config import compose as config
from hsinet.config.compose import compose_settings, compose_unresolved, file_options, parse_overrides
from hsinet.formats.cubes.envi import write_envi
from hsinet.nn import auto
from hsinet.simulation.discs import simulate_disc, wood_spectra
from hsinet.simulation.pots import simulate_pot
from hsinet.simulation.trays import simulate_tray
from hsinet.simulation.trial import simulate_trial

CONFIGS = Path(__file__).parents[2] / "configs"

# Other values for a setting, by its key or by its last name; one of them must make a difference. Without any, a
# truth value is turned round and a number is doubled and raised by 1.
OTHER = {
    "task": "classification", "outliers": "drop", "split.folds": "3", "split.inner_folds": "2 3 4 6",
    "data.tissues": "{sapwood:[heartwood_lignin]}", "data.design.tissues": "[]", "data.design.unassayed": "2",
    "preprocess.keep": "[1100,2000]", "drop": "[1100,1300]", "scatter": "snv", "derivative": "2", "window": "7",
    "detrend": "2", "order": "4", "components": "3", "precision": "bf16-mixed",
    "max_components": "1", "choose_by": "groups rows", "landmarks": "16", "screen_rows": "300", "finalists": "40",
    "alpha": "3", "gamma": "0.5", "shrinkage": "0.3", "rank": "1", "eta": "5", "model.loss": "logistic",
    "model.head.loss": "squared", "features": "0.3", "hidden": "[3]", "channels": "[3]", "activation": "tanh",
    "optimizer": "rmsprop", "lr": "0.02", "dropout": "0.5", "batch_size": "5", "patience": "null",
    "class_weight": "balanced", "thresholds": "random best", "iterations": "1",
    "effort": "high", "max_epochs": "1 9", "scheduler": "cosine", "gradient_clip_val": "0.001",
    "sweep.search": "random", "sweep.trials": "2", "halving": "2", "judging_folds": "1", "classes_by": "accuracy",
    "inputs": "[snv]",
    "sweep.params": "['preprocess.scale=true,false']", "benchmark.models": "[lda]", "reference": "kernel_ridge",
    "interval": "within_families", "level": "0.6", "tissues": "[bark,wood]", "keep": "0.5", "blups": "fixed",
    "stack": "families", "head.loss": "logistic", "alphas": "[0.001]", "etas": "[5]", "ranks": "[1]",
    "rank_weight": "50", "most": "0.25", "trust": "0", "improved": "1", "gain": "0.9", "library": "[both_pls]",
    "unit": "individuals", "max_per_family": "1", "index_sd": "blups",
    "factor": "2", "max_bands": "6", "noise": "0.5", "mixup": "0.9", "weight_decay": "9", "augment.scatter": "0.1",
    "blup:unit": "parents", "residual": "by_site", "blup:traits": "joint", "select:traits": "separate joint",
    "assumed_share": "0.3",
    "ranges": "3", "pool": "2", "pca": "true false", "model.module.hidden": "3", "model.module.channels": "3",
    "heads": "4",
    "comparators": "[pls2]", "wavelengths": "[500,1500]", "scale": "false", "extract:scale": "1.25",
    "saturation": "0.5", "joins": "[1000]", "min_contrast": "1000", "defect_limit": "null", "sections": "[1,2]",
    "threshold": "0.6", "misfit": "0.02", "min_pixels": "5000", "plants": "2", "roi.groups": "2",
    "pixels": "5", "band_axis": "last", "band_wavelengths": str(list(range(500, 512))).replace(" ", ""),
    "roi.names": "[1:wood]", "indices": "[ndvi]", "soil": "keep", "min_ndvi": "-0.9", "layer": "a",
    "spacing": "300",
    "roi.grid": "[3,3]", "cups": "true",
}  # fmt: skip

# Settings that choose where or how fast work is done, or need a saved run, and the test file that shows their effect.
NOT_IN_THE_RESULT = {
    "callbacks": "training/test_callbacks.py",
    "launcher.*": "parallel/test_cluster.py",
    "logger.*": "training/test_logs.py",
    "model.init_from": "inference/test_fine_tuning.py",
    "model.freeze": "inference/test_fine_tuning.py",
    "trainer.accelerator": "commands/test_idle_settings.py",
    "trainer.cuda_graphs": "gpu/on_card/test_graphs.py",
    "trainer.pack_gigabytes": "models/test_every_model.py",
}


@dataclass
class Scene:
    """A call, and patterns of the settings to change in it."""

    command: str
    overrides: str
    settings: str
    flags: dict = field(default_factory=dict)
    skip: str = ""

    @functools.cached_property
    def values(self):
        fixed = [line for line in self.overrides.split() if "," not in line or "[" in line]
        found = dict(leaves(compose_settings(self.command, fixed)))
        skipped = f"{self.skip} {' '.join(NOT_IN_THE_RESULT)}"
        return {key: found[key] for key in found if matches(key, self.settings) and not matches(key, skipped)}


def leaves(node):
    return (
        (key, value)
        for key, value in flatten_config(node)
        if "._" not in key and not matches(key, "model.name model.augment*")
    )


def matches(key, patterns):
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


TRAITS = ["heartwood_lignin", "heartwood_cellulose"]
PLS = "model=pls split.folds=2"
SELECT = "split.folds=2 split.repeats=1 split.inner_folds=2 gate.partitions=1 library=[tt_pls] comparators=[]"
SMALL = {
    "trees": "model.trees=2",
    "ranges": "model.steps=2",
    "stride": "model.stride=1",
    "lr": "trainer.max_epochs=2 model.batch_size=8 model.ridge_blend=false",
    "module": "model.tune=false model.ensemble=1 model.batch_size=24",
    "screen_rows": "model.screen_rows=32 model.finalists=2",
}
SHARED = "augment.* preprocess.max_bands preprocess.scale preprocess.components trainer.* split.inner_folds"


def scenes():
    yield Scene("train", PLS, "*", skip="task outliers")
    yield Scene("train", PLS, "task", {"target": "score"})
    yield Scene("train", f"{PLS} outliers=keep", "outliers", {"target": "mistyped"})
    yield Scene("blup", "outliers=keep", "outliers", {"target": "mistyped"})
    yield Scene("train", f"{PLS} preprocess=savgol1", "preprocess.window preprocess.order")
    yield Scene("train", f"{PLS} model.components=2", "model.* split.inner_folds", {"target": "grade"})
    yield Scene("train", "model=pls model.components=2", "split.* seed", {"fold": "half"})
    yield Scene("train", "model=pls", "split.folds split.r*", {"test": "half=1"})
    yield Scene("train", "model=pls split=leave_group_out", "split.repeats")
    simulated = {"table": None, "target": (), "group": None}
    yield Scene(
        "train", f"{PLS} data=simulated data.design.bands=8 data.design.trees=2", "data.design.*", simulated
    )
    tried = set()
    for name in file_options("model"):
        model = compose_unresolved("train", [f"model={name}"], None)["model"]
        small = " ".join(lines for key, lines in SMALL.items() if key in model)
        keys = {(model["_target_"], key) for key, _ in leaves({"model": model})}
        new = " ".join(key for _, key in keys - tried) + f" {SHARED}" * keys.isdisjoint(tried)
        tried |= keys
        if new and name != "pls":
            target = {"target": "grade"} if name == "lda" else {}
            yield Scene(
                "train", f"model={name} split.folds=2 split.rotate=false {small}", new, target, "*effort"
            )
    yield Scene("train", "model=auto split.folds=2", "model.effort", {"target": "heartwood_step"})
    yield Scene("train", "model=mlp split.folds=2 model.steps=4", "model.steps trainer.max_epochs")
    yield Scene("sweep", f"{PLS} model.components=1,2,3", "sweep.*", skip="sweep.search sweep.judging_folds")
    yield Scene("sweep", f"{PLS} model.components=1,2,3 sweep.search=grid", "sweep.j*")
    yield Scene(
        "benchmark",
        "split.folds=2 benchmark.models=[pls]",
        "benchmark.* sweep.*",
        {"target": "grade"},
        "*params",
    )
    yield Scene(
        "bands", "split.folds=2", "spacing preprocess.* split.inner_folds", {"target": TRAITS[0], "n": 3}
    )
    yield Scene("blup", "", "*", {"block": "block"}, skip="outliers")
    yield Scene("select", SELECT, "*", skip="learners.* heritability.* preprocess.* outliers tissues plots")
    yield Scene("select", f"{SELECT} unit=individuals keep=10", "max_per_family")
    yield Scene("select", SELECT, "learners.tt_pls_5.*")
    yield Scene("extract", "", "*", skip="indices")
    yield Scene("extract", "roi=objects roi.grid=[2,3]", "roi.grid roi.cups seed", {"scans": "tray.hdr"})
    yield Scene("extract", "roi=objects roi.count=6", "roi.count", {"scans": "tray.hdr"})
    yield Scene("extract", "roi=plots", "roi.* indices", {"scans": "field.hdr", "plots": "plots.geojson"})
    for name in file_options("roi"):
        if (
            name not in ("objects", "plots")
            and len(compose_unresolved("extract", [f"roi={name}"], None)["roi"]) > 1
        ):
            scans = {"scans": "pot.hdr"} if name == "seedlings" else {}
            yield Scene("extract", f"roi={name}", "roi.* seed", scans, "roi.iterations")
    plain = "roi=seedlings roi.refine=false roi.sections=[2,2] roi.threshold=0.02 roi.clusters=6"
    yield Scene("extract", plain, "roi.iterations", {"scans": "pot.hdr"})


SCENES = list(scenes())


@pytest.fixture(scope="module")
def table():
    table = simulate_trial(families=12, trees=8, bands=24, h2=(1, 1.5), seed=1).table
    score = (table["heartwood_lignin"].rank() // 33 + 1).astype(int)
    table["mistyped"] = table["heartwood_lignin"] * np.where(table.index == 5, 10, 1)
    bands = table.filter(regex=r"heartwood_\d")
    table["heartwood_step"] = (
        bands.iloc[:, 5] - bands.iloc[:, 6]
    )  # a view that learns its bands gets a share here
    return table.assign(grade=score.map(str).radd("grade "), score=score, half=table.index // 48)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, nm = tmp_path_factory.mktemp("scans"), np.linspace(1069, 2284, 12)
    write_envi(folder / "disc.hdr", simulate_disc(64, nm, *wood_spectra(nm)).cube, nm)
    np.save(folder / "disc_mask.npy", np.ones((64, 64), int))
    nm, rng = np.linspace(450, 900, 46), np.random.default_rng(0)
    needle = 0.05 + 0.08 * np.exp(-(((nm - 550) / 30) ** 2)) + 0.5 / (1 + np.exp((715 - nm) / 10))
    needles, soil = needle * rng.uniform(0.6, 1.3, (6, 1)), np.outer([0.1, 0.2], nm / 700)
    write_envi(folder / "pot.hdr", simulate_pot(needles, soil, (60, 70), noise=0.02).cube, nm)
    place = {"map info": ["Geographic Lat/Lon", 1, 1, 0, 1, 1, 1, "WGS-84"]}
    write_envi(folder / "field.hdr", np.array([[needles[0], soil[0]]]), nm, place)
    (folder / "plots.geojson").write_text(
        '{"type": "Polygon", "coordinates": [[[0, 0], [2, 0], [2, 1], [0, 1]]]}'
    )
    write_envi(folder / "tray.hdr", simulate_tray(nm, (2, 3), empty=0).cube, nm)
    return folder


@pytest.fixture(autouse=True)
def brief_effort(monkeypatch):
    monkeypatch.setattr(auto, "LEARNT", auto.LEARNT[:1])
    monkeypatch.setitem(auto.NETWORKS, "steps", 2)


@pytest.fixture
def quick_hydra(monkeypatch):
    """Hydra takes longer than these fits, so it chooses the files and the values are filled in here."""
    by_hydra = config._compose_packaged

    def packaged(command, overrides):
        choices = tuple(line for line in overrides if file_options(line.partition("=")[0]))
        filled = copy.deepcopy(by_hydra(command, choices))
        for key, value in parse_overrides([line for line in overrides if line not in choices]):
            *path, last = key.split(".")
            functools.reduce(dict.get, path, filled)[last] = value
        return filled

    monkeypatch.setattr(config, "_compose_packaged", packaged)


def outcome(scene, table, scans, *more):
    """A digest of the tables that the call gives."""
    overrides = [*scene.overrides.split(), *more]
    if scene.command == "extract":
        files = {flag: scans / name for flag, name in ({"scans": "disc.hdr"} | scene.flags).items()}
        result = hsinet.extract(**files, overrides=overrides)
    else:
        flags = {"table": table, "target": TRAITS, "group": "family"} | scene.flags
        result = getattr(hsinet, scene.command)(**flags, overrides=overrides)
    names = ("table", "predictions", "trials", "ranking", "gates", "components", "tissue_contrasts")
    tables = [frame for name in names if isinstance(frame := getattr(result, name, None), pd.DataFrame)]
    return hashlib.sha256("".join(frame.to_csv(float_format="%.9g") for frame in tables).encode()).digest()


def other_values(command, key, value):
    if (key, value) == ("model.loss", None):  # a network's, not the rank head's
        return ["mae"]
    for name in (f"{command}:{key}", key, key.rpartition(".")[2]):
        if others := [
            text for text in OTHER.get(name, "").split() if parse_overrides([f"x={text}"]) != [("x", value)]
        ]:
            return others
    if isinstance(value, bool):
        return [str(not value).lower()]
    return [2 * value + 1] if isinstance(value, int | float) else []


@pytest.mark.usefixtures("quick_hydra")
@pytest.mark.parametrize("scene", SCENES, ids=lambda scene: f"{scene.command} {scene.overrides[:30]}")
def test_a_setting_changes_the_outcome_or_is_refused(scene, table, scans):
    before, faults = outcome(scene, table, scans), []
    for key, value in scene.values.items():
        if not (others := other_values(scene.command, key, value)):
            faults.append(f"{key}: add a value other than {value!r} to OTHER in this file.")
            continue
        prefix = "++" if value == {} else ""  # Hydra adds entries to an empty mapping only with a plus
        try:
            if all(outcome(scene, table, scans, f"{prefix}{key}={other}") == before for other in others):
                faults.append(
                    f"{key}={others[0]} is accepted and changes nothing. If it is idle in this call, declare that as "
                    "hsinet/idle.py describes. If it should matter, give it a stronger value in OTHER, or "
                    "a Scene where it does. If it changes only the speed, add it to NOT_IN_THE_RESULT."
                )
        except hsinet.InputError as error:
            if "has no effect" not in str(error):
                faults.append(f"{key}: add a usable value to OTHER in this file. ({error})")
    assert not faults, "\n".join(faults)


def test_every_setting_in_the_configs_is_tried():
    tried = {key for scene in SCENES for key in scene.values}
    found = set()
    for command in (file.stem for file in CONFIGS.glob("*.yaml")):
        found |= {key for key, _ in leaves(compose_unresolved(command, [], None))}
    for group in {file.parent.name for file in CONFIGS.glob("*/*.yaml")} - {"experiment", "training"}:
        for name in file_options(group):
            chosen = compose_unresolved("extract" if group == "roi" else "train", [f"{group}={name}"], None)
            found |= {key for key, _ in leaves(chosen)}
    # A learner holds the settings of a model, which are tried as such.
    untried = [key for key in found - tried if not matches(key, f"learners.* {' '.join(NOT_IN_THE_RESULT)}")]
    assert not untried, f"Add a Scene to this file that changes {sorted(untried)}."
    assert all((CONFIGS.parent / "tests" / file).is_file() for file in NOT_IN_THE_RESULT.values())
