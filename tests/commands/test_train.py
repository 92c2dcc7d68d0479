import json
import os
import shlex
import subprocess
import sys
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import r2_score

import hsinet
from hsinet.training import engine as fitting

QUICK = ["--target", "lignin", "--group", "family", "model=pls"]
OPTIONS = [
    f"{group}={file.name.removesuffix('.yaml')}"
    for group in ("preprocess", "split", "trainer")
    for file in files("hsinet.configs").joinpath(group).iterdir()
]


@pytest.fixture
def file(trial_table, tmp_path):
    trial_table.to_csv(tmp_path / "trial.csv", index=False)
    return tmp_path / "trial.csv"


def test_the_run_folder_holds_what_the_manual_says(cli, file, tmp_path):
    done = cli("train", file, *QUICK, "split.repeats=2", "--out", "run")
    assert (done.status, done.err.count("\n")) == (0, 1)
    run = tmp_path / "run"
    names = {str(each.relative_to(run)) for each in run.rglob("*.*")}
    assert names == {
        "outliers.csv",
        "importance.csv",
        *(
            "predictions.csv",
            "metrics.json",
            "report.html",
            "config.yaml",
            "provenance.json",
            "coefficients.csv",
        ),
        *("model/model.json", "model/weights.safetensors"),
    }
    held, metrics = pd.read_csv(run / "predictions.csv"), json.loads((run / "metrics.json").read_text())
    assert list(held) == ["row", "id", "group", "repeat", "fold", "model", "target", "observed", "predicted"]
    assert metrics["models"]["pls"]["lignin"]["r2"] == pytest.approx(r2_score(held.observed, held.predicted))
    second = held.query("repeat == 1")
    assert metrics["repeats"]["pls"]["lignin"][1]["r2"] == pytest.approx(
        r2_score(second.observed, second.predicted)
    )
    guesses = [second.observed[second.fold != fold].mean() for fold in second.fold]
    np.testing.assert_allclose(
        hsinet.train(file, "lignin", group="family", overrides=["model=pls", "split.repeats=2"])
        .held_out()[0]
        .guessed[60:],
        guesses,
    )
    assert yaml.safe_load((run / "config.yaml").read_text())["split"]["repeats"] == 2
    assert json.loads((run / "provenance.json").read_text())["inputs"][str(file)].startswith("sha256:")


@pytest.mark.parametrize("option", OPTIONS)
def test_every_shipped_option_runs(trial_table, option):
    model = ["model=mlp", "model.steps=100"] if "pca" in option or "two_views" in option else ["model=pls"]
    run = hsinet.train(trial_table, "lignin", group="family", overrides=[*model, option])
    assert run.metrics["models"][run.name]["lignin"]["rmse"] < run.metrics["baseline"]["lignin"]["rmse"]


@pytest.mark.parametrize(("logger", "pattern"), [("csv", "metrics.csv"), ("tensorboard", "events.*")])
@pytest.mark.usefixtures("without_pictures")
def test_loggers_write_into_the_run_folder(cli, file, tmp_path, logger, pattern):
    done = cli(
        "train",
        file,
        "--target",
        "grade",
        "model=mlp",
        "trainer.max_epochs=3",
        f"logger={logger}",
        "--out",
        "run",
    )
    assert done.status == 0
    (log,) = (tmp_path / "run/logs").rglob(pattern)
    assert b"validation_loss" in log.read_bytes()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--target", "lignine"], "Did you mean 'lignin'"),
        ([*QUICK, "split.folds=13"], "only 12"),
        ([*QUICK, "model.componets=3"], "Did you mean 'model.components'"),
        ([*QUICK, "modle=mlp"], "Did you mean 'model'"),
        (["--target", "lignin", "model=mpl"], "There is no model=mpl"),
        ([*QUICK, "model.components=many"], "whole number"),
        ([*QUICK, "model.components=2,3"], "sweep"),
        ([*QUICK, "+model.colour=red"], "colour"),
        ([*QUICK, "+trainer.colour=red"], "colour"),
        ([*QUICK, "+trainer.devices=2"], "devices"),
        ([*QUICK, "+trainer.max_steps=2"], "max_steps"),
        ([*QUICK, "split=null"], "split=null"),
        ([*QUICK, "~seed"], "removes a setting"),
        ([*QUICK, "data.tissues=5"], "data.tissues"),
        ([*QUICK, "split.rotate=no"], "split.rotate"),
        ([*QUICK, "split.folds=[1"], "split.folds"),
        ([*QUICK, "seed=-1"], "seed"),
        ([*QUICK, "preprocess=savgol1_pca"], "for networks"),
        ([*QUICK, "pls"], "key=value"),
        (["--target", "lignin", "model=mlp", "model.lr=1e30"], "diverged"),
        (["--target", "lignin", "model=mlp", "model.activation=rleu"], "relu"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing(cli, file, tmp_path, words, message):
    done = cli("train", file, *words, "--out", "run")
    assert done.status == 2 and message in done.err
    assert list(tmp_path.iterdir()) == [file]


def test_an_empty_table_and_a_gap_in_a_spectrum(cli, trial_table, tmp_path):
    gappy = trial_table.copy()
    gappy.iloc[4, 6] = np.nan
    for table, message in ((trial_table[:0], "no rows"), (gappy, "line 6 (id 'F01-5'): at band 1069.5")):
        table.to_csv(tmp_path / "table.csv", index=False)
        done = cli("train", "table.csv", *QUICK, "--out", "run")
        assert done.status == 2 and message in done.err
    assert not (tmp_path / "run").exists()


def test_users_text_stays_text_and_the_printed_command_works(cli, trial_table, tmp_path):
    target, name = "N (%) ${oc.env:HOME} $x^$", "<script>alert(1)</script>"
    table = trial_table.rename(columns={"lignin": target}).replace({"F01": name, "F02": "=1+1", "F03": "$_$"})
    table = table.rename(columns={"family": "<b>famille</b>"})
    (tmp_path / "données").mkdir()
    table.to_csv(path := tmp_path / "données/essai 1,2.csv", index=False)
    done = cli(
        "train", path, "--target", target, "--group", "<b>famille</b>", "model=pls", "--out", "runs/lr=0.1 b"
    )
    assert done.status == 0 and target in done.out
    page = (tmp_path / "runs/lr=0.1 b/report.html").read_text()
    assert "<script>" not in page and "<b>" not in page and "${oc.env:HOME}" in page
    assert ",=1+1" not in (tmp_path / "runs/lr=0.1 b/predictions.csv").read_text().replace('"', "")
    printed = shlex.split(done.out.partition("Next:")[2])
    assert cli(*(path if word == "NEW_SCANS" else word for word in printed[1:])).status == 0
    assert target in pd.read_csv(tmp_path / "predicted.csv")


@pytest.mark.usefixtures("without_pictures")
def test_runs_without_out_get_folders_of_their_own(cli, file, tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "20270101-120000")
    assert [cli("train", file, *QUICK).status for _ in range(2)] == [0, 0]
    assert len(list(tmp_path.glob("runs/train-20270101-120000-*/report.html"))) == 2


def test_without_out_nothing_is_written_or_printed(trial_table, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    hsinet.train(trial_table, "lignin", overrides=["model=mlp", "trainer.max_epochs=2"])
    assert (list(tmp_path.iterdir()), *capfd.readouterr()) == ([], "", "")


def test_a_pack_that_runs_out_of_memory_is_halved(trial_table, monkeypatch):
    def train():
        return hsinet.train(trial_table, "lignin", group="family", overrides=["model=pls"])

    def small_memory(jobs, advance):
        if len(jobs[0].members) > most:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return fit(jobs, advance)

    whole, fit, most = train(), fitting._fit, 2
    monkeypatch.setattr(fitting, "_fit", small_memory)
    monkeypatch.setattr("gc.collect", lambda: 0)  # slow in a process that has run many tests
    halved = train()
    pd.testing.assert_frame_equal(halved.predictions, whole.predictions)
    pd.testing.assert_frame_equal(halved.model.predict(trial_table), whole.model.predict(trial_table))
    most = 0
    with pytest.raises(hsinet.InputError, match="fit in memory"):
        train()


def test_help_loads_no_heavy_library():
    code = "import sys, hsinet.cli; print(*{'numpy', 'pandas', 'torch', 'hydra'} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, text=True).stdout
        == "\n"
    )


@pytest.fixture(scope="module")
def cassava(shared):
    """The cassava table, and the RMSE of tuned PLS on it."""
    table = hsinet.read_table(shared / "data/tables/cassava_ikeogu/data.csv.gz")
    table = pd.DataFrame(table.spectra, columns=table.bands.headers).assign(
        id=table.ids, dmc=table.numbers("dmc")
    )
    return table, hsinet.train(table, "dmc", overrides=["model=pls"]).held_out()[0].scores()["rmse"]


@pytest.mark.parametrize("model", ["mlp", "conv1d"])
def test_networks_come_near_pls_on_cassava(cassava, model):
    table, pls_rmse = cassava
    network = hsinet.train(table, "dmc", overrides=[f"model={model}"]).held_out()[0]
    assert network.scores()["rmse"] < 1.2 * pls_rmse
    assert network.scores()["rmse"] < 0.5 * network.baseline.scores()["rmse"]


def test_a_terminal_that_lacks_a_letter_still_gets_the_result(file, tmp_path):
    words = ["train", file, *QUICK, "--out", tmp_path / "run"]
    narrow = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-m", "hsinet", *words], env=narrow, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert rb"R\xb2" in done.stdout
