import json
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.cross_decomposition import PLSRegression

import hsinet
from hsinet.config.space import Space
from hsinet.config.study import StudyInput
from hsinet.formats.tables.read import TableInput
from hsinet.training import engine
from hsinet.tuning.search import Search

SMALL = ["model=mlp", "model.hidden=[4]", "model.patience=null", "trainer.max_epochs=9"]
FLAGS = ["--target", "lignin", "--group", "family"]
TPE = [
    "model.lr=tag(log,interval(1e-4,1))",
    "model.activation=relu,tanh",
    "sweep.search=tpe",
    "sweep.trials=11",
]


@pytest.fixture
def table(trial_table):
    return trial_table.assign(part=pd.factorize(trial_table["family"])[0] % 4)


@pytest.fixture
def packs(monkeypatch):
    """The members of each pack that is fitted."""
    seen, fit_pack = [], engine.fit_pack
    monkeypatch.setattr(engine, "fit_pack", lambda *given: seen.append(given[2]) or fit_pack(*given))
    return seen


def test_the_nested_predictions_are_those_of_scikit_learn(table):
    overrides = ["model=pls", "model.components=range(1,9)", "sweep.judging_folds=3"]
    run = hsinet.sweep(table, "lignin", group="family", fold="part", overrides=overrides)
    x, y, part = table.filter(regex=r"^\d").to_numpy(), table["lignin"].to_numpy(), table["part"].to_numpy()

    def predicted(count, train, test):
        return PLSRegression(count).fit(x[train], y[train]).predict(x[test])

    def error(count, outer, inner):
        return np.sum(
            (predicted(count, (part != outer) & (part != inner), part == inner) - y[part == inner]) ** 2
        )

    errors = np.array(
        [[sum(error(n, i, j) for j in range(4) if j != i) for i in range(4)] for n in range(1, 9)]
    )
    assert list(run.choices["model.components"]) == list(errors.argmin(0) + 1)
    for outer, count in enumerate(errors.argmin(0) + 1):
        ours = run.predictions.query("fold == @outer")["predicted"]
        np.testing.assert_allclose(ours, predicted(count, part != outer, part == outer))
    np.testing.assert_allclose(run.trials["inner_rmse"], np.sqrt(errors.sum(1) / (3 * len(y))))
    best = errors.sum(1).argmin() + 1
    assert run.best == [f"model.components={best}"]
    np.testing.assert_allclose(run.model.predict(table)["lignin"], predicted(best, part >= 0, part >= 0))


@pytest.mark.parametrize(
    "search", [["model.lr=tag(log,interval(1e-4,1))", "sweep.trials=9", "sweep.halving=3"], TPE]
)
def test_a_folds_targets_have_no_say_in_its_predictions(table, search):
    changed = table.assign(lignin=table["lignin"].where(table["part"] != 1, 900 - 3 * table["lignin"]))
    runs = [
        hsinet.sweep(each, "lignin", group="family", fold="part", overrides=SMALL + search)
        for each in (table, changed)
    ]
    before, after = (each.predictions.query("fold == 1")["predicted"] for each in runs)
    np.testing.assert_allclose(before, after, rtol=1e-5)
    assert runs[0].choices.loc[1].equals(runs[1].choices.loc[1])
    assert not runs[0].choices.equals(runs[1].choices)
    assert len(runs[0].trials) in (9, 11)


def test_a_hundred_settings_find_no_skill_in_noise(table):
    overrides = [
        *SMALL,
        "experiment=plain",  # whose networks are free to fit the noise
        "preprocess=savgol1_pca",
        "model.lr=tag(log,interval(1e-3,0.1))",
        "model.dropout=interval(0,0.5)",
        "sweep.trials=100",
    ]
    nested, chosen_on = [], []
    for seed in range(6):
        noise = np.random.default_rng(seed).permutation(np.repeat(["a", "b"], 30))
        more = ["sweep.classes_by=accuracy", f"seed={seed}"]
        run = hsinet.sweep(table.assign(noise=noise), "noise", overrides=overrides + more)
        nested.append(run.metrics["models"]["mlp"]["noise"]["accuracy"])
        chosen_on.append(run.trials["inner_accuracy"].max())
        assert len(run.trials) == 100
    assert np.mean(nested) < 0.55 < np.mean(chosen_on)  # chance is 0.5, with a standard error of 0.026


def test_settings_share_a_pack_and_a_diverged_one_harms_no_other(table, packs):
    swept = [*SMALL, "model.activation=relu,tanh", "model.optimizer=adam,rmsprop"]
    mixed = hsinet.sweep(table, "lignin", group="family", overrides=[*swept, "model.lr=1e30,0.01"])
    assert [len(each) for each in packs] == [8 * 5, 6]
    clean = hsinet.sweep(table, "lignin", group="family", overrides=[*swept, "model.lr=0.01"])
    failed = mixed.trials["status"] == "failed"
    assert list(failed) == list(mixed.trials["model.lr"] > 1)
    np.testing.assert_allclose(mixed.trials["loss"][~failed], clean.trials["loss"], rtol=1e-4)
    np.testing.assert_allclose(mixed.predictions["predicted"], clean.predictions["predicted"], rtol=1e-5)


@pytest.mark.usefixtures("without_pictures")
def test_halving_trains_only_the_best_in_full(table):
    rates = "model.lr=1e-6,3e-6,1e-5,3e-5,1e-4,3e-4,1e-3,3e-3,1e-2"
    run = hsinet.sweep(table, "lignin", group="family", overrides=[*SMALL, rates, "sweep.halving=3"])
    assert list(run.trials["epochs"]) == [1] * 6 + [3, 3, 9]
    assert list(run.trials["status"]) == ["dropped"] * 8 + ["complete"]
    assert run.best == ["model.lr=0.01"]
    assert "first round" in run.page().html()


def test_the_run_folder_of_a_sweep_over_models_and_preprocessing(cli, table, tmp_path):
    table.rename(columns={"grade": "<b>$x$"}).to_csv("trial.csv", index=False)
    swept = ["model=pls,kernel_ridge", "model.components=2,null", "preprocess=snv,savgol1"]
    done = cli("sweep", "trial.csv", *FLAGS, "--target", "<b>$x$", *swept, "--out", "run")
    assert done.status == 0, done.err
    trials = pd.read_csv("run/trials.csv", keep_default_na=False)
    assert list(trials["model.components"]) == ["2", "2", "null", "null", "", ""]
    assert trials["folds_won"].sum() == len(pd.read_csv("run/choices.csv")) == 5
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert config["model"]["name"] == trials["model"][trials["best"]].item()
    assert config["sweep"]["params"] == swept
    assert set(json.loads((tmp_path / "run/metrics.json").read_text())["models"]["sweep"]) == {
        "lignin",
        "<b>$x$",
    }
    assert "<b>" not in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert cli("predict", "run", "trial.csv", "--out", "new.csv").status == 0
    assert sorted(each.name for each in tmp_path.iterdir()) == [
        ".new.csv.hsinet",
        "new.csv",
        "run",
        "trial.csv",
    ]


@pytest.mark.usefixtures("without_pictures")
@pytest.mark.usefixtures("without_pictures")
def test_a_sweep_killed_with_sigkill_resumes_to_the_same_files(cli, table, tmp_path, packs):
    table.to_csv("trial.csv", index=False)
    words = ["sweep", "trial.csv", *FLAGS, *SMALL, *TPE, "model.batch_size=16,32", "sweep.halving=2"]
    assert cli(*words, "--out", "whole").status == 0
    total = len(packs)
    with subprocess.Popen([sys.executable, "-m", "hsinet", *words], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and len(list(tmp_path.glob("runs/.journal*/pack-*"))) < total // 2:
            time.sleep(0.03)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    kept = len(list(tmp_path.glob("runs/.journal*/pack-*")))
    assert not list(tmp_path.glob("runs/sweep-*"))
    assert "Resuming" in cli(*words).err
    assert len(packs) == 2 * total - kept
    [resumed] = tmp_path.glob("runs/sweep-*")
    for name in ("predictions.csv", "trials.csv", "choices.csv", "metrics.json", "model/weights.safetensors"):
        assert (resumed / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert not list(tmp_path.glob("runs/.journal*"))


@pytest.mark.usefixtures("without_pictures")
def test_an_interrupted_sweeps_fits_are_not_used_for_other_data(table, tmp_path, monkeypatch):
    given = {"group": "family", "overrides": ["model=pls", "model.components=1,3"]}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hsinet.commands.sweep.Sweep.write", lambda *_: signal.default_int_handler(2, None))
        hsinet.sweep(table, "lignin", **given, out=tmp_path / "run")
    assert len(list(tmp_path.glob(".journal*/pack-*"))) >= 3
    other = table.assign(lignin=table["cellulose"])
    again = hsinet.sweep(other, "lignin", **given, out=tmp_path / "run")
    assert again.metrics == hsinet.sweep(other, "lignin", **given).metrics


def test_a_value_that_cites_a_swept_one_follows_it(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/tied.yaml").write_text("name: tied\nwidth: 1\ninner: ${.width}\nouter: ${model.width}")
    own = Space("sweep", ["model=tied", "model.width=2,3"], tmp_path).config("tied", {"model.width": 3})
    assert own["model"] == {"name": "tied", "width": 3, "inner": 3, "outer": 3}
    (tmp_path / "model/sized.yaml").write_text("name: sized\ntrees: ${oc.select:size,1}")
    forest = Space("sweep", ["model=sized", "+size=5,7"], tmp_path)
    assert [forest.config(*each)["model"]["trees"] for each in forest.grid(forest.models)] == [5, 7]


@pytest.mark.usefixtures("without_pictures")
def test_tpe_searches_across_models_when_groups_are_left_out_one_by_one(table):
    overrides = ["model=pls,kernel_ridge", "model.components=int(interval(1,12))", "split=leave_group_out"]
    run = hsinet.sweep(
        table, "lignin", group="family", overrides=[*overrides, "sweep.search=tpe", "sweep.trials=9"]
    )
    assert len(run.trials.drop_duplicates(["model", "model.components"])) == 9
    assert run.trials["model.components"].isna().equals(run.trials["model"] == "kernel_ridge")
    assert run.trials["loss"].min() == run.trials["loss"][run.trials["best"]].item()
    assert len(run.choices) == 12
    assert "model.components" in run.page().html()


def test_seeds_are_repeats_and_none_is_chosen(table):
    def swept(*overrides):
        return hsinet.sweep(table, "lignin", group="family", overrides=[*SMALL, *overrides])

    both, first = (swept("model.lr=0.01,0.0001", seeds) for seeds in ("seed=0,1", "seed=0"))
    assert "seed" not in both.trials
    assert both.config["seed"] == 0
    assert (both.trials["loss"] != first.trials["loss"]).all()
    np.testing.assert_allclose(both.trials["loss"], first.trials["loss"], rtol=0.3)  # a mean, not a sum
    assert both.predictions["fold"].equals(first.predictions["fold"])
    with pytest.raises(hsinet.InputError, match="Seeds are repeats"):
        swept("seed=0,1,2")


@pytest.mark.parametrize(("model", "layers"), [("mlp", [[64], [64, 64]]), ("conv1d", [[16], [16, 16]])])
def test_the_eucalyptus_grid_is_the_papers(table, model, layers):
    space = Space("sweep", ["experiment=eucalyptus", f"model={model}"], None)
    study = StudyInput(TableInput(table), "grade", "none").read(space.base)
    configs = [each.config for each in Search(space, space.models, study.tasks).first]
    swept = [
        [each["model"][key] for key in ("activation", "hidden", "optimizer", "batch_size")]
        for each in configs
    ]
    assert swept == [
        [activation, hidden, optimizer, batch]
        for activation in ("relu", "tanh", "sigmoid")
        for hidden in layers
        for optimizer in ("adam", "rmsprop")
        for batch in (10, 20, 40)
    ]
    own = configs[0]
    assert (own["preprocess"]["derivative"], own["preprocess"]["window"], own["trainer"]["max_epochs"]) == (
        2,
        37,
        500,
    )
    assert (own["model"]["patience"], own["model"]["lr"]) == (None, 1e-3)
    assert [round(each.train.mean(), 2) for each in study.folds] == [0.8] * 10


def test_a_pair_of_values_that_cannot_go_together_is_a_failed_trial(table):
    overrides = ["model=pls", "preprocess=savgol1", "preprocess.window=3,7", "preprocess.order=2,4"]
    trials = hsinet.sweep(table, "lignin", overrides=overrides).trials
    assert list(trials["status"]) == ["complete", "failed", "complete", "complete"]
    assert "preprocess.window" in trials["reason"][1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.lr=0.1", "nothing to sweep"),
        ("model.activation=relu,tahn", "Did you mean 'tanh'"),
        ("model.lr=0.1,fast", "model.lr must be a number"),
        ("model.activaton=relu,tanh", "Did you mean 'model.activation'"),
        ("model=mlp,pls2", "There is no model=pls2"),
        ("split.folds=3,5", "cannot be swept"),
        ("model.lr=range(0.1", "Cannot read model.lr"),
        ("model.lr=range(5,1)", "gives no values"),
        ("model.lr=tag(log,interval(0,1))", "start above 0"),
        ("model.lr=interval(0,1) sweep.search=grid", "A grid search cannot use"),
        ("model.lr=0.1,1 sweep.search=bayes", "sweep.search cannot be"),
        ("model.batch_size=interval(8,64)", "int(interval("),
        ("model.lr=1e5,1e6", "diverged with every setting"),
        ("model.lr=1e30,1e31", "diverged with every setting"),
        ("model.batch_size=range(1,1000000000000)", "limit of 10,000"),
        ("model.batch_size=range(1,999) model.ensemble=range(1,99) seed=range(9999)", "the limit is 10,000"),
        ("model.lr=interval(0,1) sweep.trials=10001", "from 1 to 10,000"),
        ("model.batch_size=range(1,9999) split.repeats=30", "the limit is 1,000,000"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(cli, table, tmp_path, words, message):
    table.to_csv("trial.csv", index=False)
    usual = [setting for setting in SMALL if setting.partition("=")[0] != words.partition("=")[0]]
    done = cli("sweep", "trial.csv", *FLAGS, *usual, *words.split(), "--out", "run")
    assert done.status == 2
    assert message in done.err
    assert [each.name for each in tmp_path.iterdir()] == ["trial.csv"]
