"""Settings that nothing reads, or that this call makes idle, are refused with the cure."""

from pydoc import locate

import numpy as np
import pytest
import torch

import hsinet
from hsinet import InputError
from hsinet.config.compose import compose_settings
from hsinet.formats.cubes.envi import write_envi
from hsinet.idle import ConfigContext, IdleRule
from hsinet.training.settings import FitSettings

pytestmark = pytest.mark.usefixtures("without_pictures")


def run(command, table, words, target="lignin", **flags):
    return getattr(hsinet, command)(table, target, group="family", overrides=words.split(), **flags)


@pytest.mark.parametrize(
    ("command", "words", "hint"),
    [
        ("train", "model=mlp +lr=5", "Did you mean 'model.lr'"),
        ("train", "+lr=5", "'model.lr', with model=mlp"),
        ("train", "++plugins=x", "no setting 'plugins'"),
        ("train", "+data.target=x", "no setting 'data.target'"),
        ("train", "+split.fold=3", "Did you mean 'split.folds'"),
        ("train", "+roi=disc", "no setting 'roi'"),
        ("train", "hydra.run.dir=x", "--out"),
        ("train", "protocol=eucalyptus", "no setting 'protocol'"),
        ("train", "~split.folds", "removes a setting"),
        ("train", "experiment=eucalyptus sweep.trials=3", "no setting 'sweep.trials'"),
        ("train", "model.preprocess.window=5", "Write 'preprocess.window'"),
        ("select", "+gate={trsut:1}", "Did you mean 'gate.trust'"),
        ("blup", "+launcher=dask", "no setting 'launcher'"),
        ("select", "+data.design.h2=[1,2]", "no setting 'data.design.h2'"),
        ("train", "+model@spare=pls", "no setting 'model@spare'"),
        ("train", "+trainer.min_epochs=1", "'trainer.max_epochs'"),
        ("blup", "+factor=2", "Did you mean 'heritability.factor'"),
        ("extract", "roi=disc +roi.margins=2", "Did you mean 'roi.margin'"),
    ],
)
def test_a_setting_that_nothing_reads_is_refused(command, words, hint):
    with pytest.raises(InputError, match=hint):
        compose_settings(command, words.split())


def test_a_plus_still_adds_what_is_read():
    config = compose_settings(
        "train", ["model=random_forest", "model.trees=${size}", "+size=7", "+data.tissues.bark=[N]"]
    )
    assert (config["model"]["trees"], config["data"]["tissues"]) == (7, {"bark": ["N"]})
    assert (
        compose_settings("blup", ["+experiment=slash_pine"])["heritability"]["interval"] == "within_families"
    )


@pytest.mark.parametrize(
    ("command", "words", "message"),
    [
        ("train", "preprocess.window=51", "Add preprocess.derivative=1"),
        ("train", "model=mlp logger=csv logger.name=mine", "without a run folder"),
        ("train", "launcher=dask launcher.job.cores=2", "Add launcher.jobqueue"),
        ("sweep", "model=pls preprocess.window=5,7,9", "Add preprocess.derivative=1"),
        ("sweep", "model=mlp model.class_weight=null,balanced", "on numbers"),
        ("sweep", "model=pls model.components=1,2 +lr=1,2", "no setting 'lr'"),
        ("sweep", "model=pls model.components=1,2 +ckpt_path=x", "no setting 'ckpt_path'"),
        ("sweep", "model=pls model.components=2,2", "gives only one distinct model"),
        ("sweep", "model=pls trainer.pack_gigabytes=1,2", "changes the speed"),
        ("sweep", "model=kernel_ridge model.landmarks=100,200 split.folds=2", "the same predictions"),
        ("benchmark", "model=pls,kernel_ridge trainer.max_epochs=3", "except on networks"),
        ("select", "+learners.tt_pls_5.settings.max_components=2", "count of components is fixed"),
        ("select", "head.loss=logistic", "head.etas"),
        ("select", "library=[tt_pls] comparators=[] preprocess.window=7", "Add preprocess.derivative=1"),
    ],
)
def test_an_idle_setting_is_refused_and_leaves_nothing(trial_table, tmp_path, command, words, message):
    with pytest.raises(InputError, match=message):
        run(command, trial_table, words, out=None if "logger" in words else tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_what_an_experiment_sets_or_what_says_the_truth_passes(trial_table):
    words = "experiment=eucalyptus model=pls preprocess=snv split.repeats=1 preprocess.components=null"
    assert run("train", trial_table, words, "grade", fold="batch").config["trainer"]["max_epochs"] == 500


@pytest.mark.parametrize("search", ["", "sweep.search=tpe sweep.trials=3"])
def test_a_sweep_tries_an_idle_value_once_and_its_winner_can_be_trained(trial_table, search):
    words = f"model=pls split.folds=2 preprocess.derivative=null,1 preprocess.window=11,21 {search}"
    swept = run("sweep", trial_table, words)
    windows = swept.trials.groupby("preprocess.derivative")["preprocess.window"].agg(sorted)
    assert windows["1"] == [11, 21]
    assert np.isnan(windows["null"]).tolist() == [True]
    assert run("train", trial_table, f"model=pls {' '.join(swept.best)}").config["model"]["name"] == "pls"


def test_a_benchmark_tunes_only_the_models_that_a_setting_changes(trial_table):
    board = run(
        "benchmark", trial_table, "model=pls,mlp split.folds=2 trainer.max_epochs=1,2 benchmark.inputs=null"
    )
    assert board.trials["model"].tolist() == ["mlp", "mlp"]


def test_a_sweep_names_the_values_that_tied(trial_table):
    swept = run(
        "sweep", trial_table, "model=kernel_ridge split.folds=2 model.landmarks=100,200 model.alpha=1,9"
    )
    assert sum("values of model.landmarks all gave the same" in note for note in swept.notes) == 1


def test_the_loggers_name_and_the_accelerator_take_effect(trial_table, tmp_path, monkeypatch):
    run(
        "train",
        trial_table,
        "model=mlp trainer.max_epochs=1 logger=csv logger.name=mine",
        out=tmp_path / "run",
    )
    assert (tmp_path / "run/logs/mine").is_dir()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="no CUDA GPU"):
        run("train", trial_table, "model=pls trainer.accelerator=gpu")


def test_estimators_and_scans_refuse_idle_settings_too(tmp_path):
    with pytest.raises(InputError, match="except on networks"):
        hsinet.SpectralRegressor("pls", ["trainer.max_epochs=3"]).fit(np.eye(6), np.arange(6.0))
    for name, level in (("scan", 5), ("white", 9)):
        write_envi(tmp_path / f"{name}.hdr", np.full((4, 4, 2), level, np.uint16), [500, 600])
    with pytest.raises(InputError, match="white reference"):
        hsinet.extract(tmp_path / "scan.hdr", white=tmp_path / "white.hdr", overrides=["scale=10"])


def test_a_class_declares_when_its_own_settings_are_idle(trial_table, monkeypatch):
    rule = IdleRule("model.max_components", lambda use: use["split.folds"] == 3, "with three folds.")
    public = locate(compose_settings("train", ["model=pls"])["model"]["_target_"])
    monkeypatch.setattr(public.torch_class, "idle_rules", [rule])
    assert run("train", trial_table, "model=pls model.max_components=2").metrics
    with pytest.raises(
        InputError, match=r"model.max_components=2 has no effect with three folds\. Leave it out"
    ):
        run("train", trial_table, "model=pls model.max_components=2 split.folds=3")


def test_a_users_class_inherits_rules_and_may_read_inner_folds(tmp_path, monkeypatch):
    (tmp_path / "idle_nets.py").write_text(
        "from hsinet.models.network import Network\nclass Net(Network): ..."
    )
    (tmp_path / "idle_broken.py").write_text("1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    config = compose_settings("train", ["trainer.max_epochs=3"]) | {
        "model": {"_target_": "idle_nets.Net", "steps": 5},
        "callbacks": {"mine": {"_target_": "idle_broken.Callback"}},  # left for building to report
    }
    use = ConfigContext("train", config)
    assert "trainer.max_epochs sets the length" in use.idle_reason("model.steps", "5")
    assert not use.idle_reason("split.inner_folds", "3")


def test_the_networks_of_high_effort_take_cuda_graphs_and_no_epochs():
    use = ConfigContext(
        "train", compose_settings("train", ["model.effort=high"]), rules=FitSettings.idle_rules
    )
    assert not use.idle_reason("trainer.cuda_graphs", "false")
    assert use.idle_reason("trainer.max_epochs", "3")
