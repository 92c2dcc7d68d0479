"""``hsinet rerun``."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import hsinet
from hsinet.report.page import Page
from hsinet.runs.call import input_checksum

STORED = Path(__file__).parents[1] / "stored"
SELECT = "split.folds=2 split.repeats=1 split.inner_folds=2 gate.partitions=1 library=[tt_pls] comparators=[]"
NET = (
    "from rerun_parts.layers import Linear\n\ndef line(bands, outputs):\n    return Linear(bands, outputs)\n"
)


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    """Drawing takes longer than these fits."""
    for result in ("train.Run", "sweep.Sweep", "benchmark.Benchmark", "suite.Suite", "select.Selection"):
        monkeypatch.setattr(f"hsinet.commands.{result}.page", lambda self: Page("", [], []))


@pytest.fixture
def project(trial_table, tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    trial_table.drop(columns="lignin").to_csv(folder / "spectra.csv", index=False)
    trial_table[["id", "lignin"]].to_csv(folder / "lab.csv", index=False)
    (folder / "suite.yaml").write_text("tables: [{table: spectra.csv, join: lab.csv, target: lignin}]")
    monkeypatch.chdir(folder)
    return folder


def train(**more):
    more = {"model": "pls", "out": "run"} | more
    return hsinet.train("spectra.csv", "lignin", join="lab.csv", **more)


def edit_record(run, change):
    provenance = json.loads((run / "provenance.json").read_text())
    change(provenance)
    (run / "provenance.json").write_text(json.dumps(provenance))


@pytest.mark.parametrize(
    ("command", "overrides", "more"),
    [
        ("train", "model=mlp model.steps=2 split.folds=2 seed=3", {"where": {"batch": [0, 1]}}),
        ("sweep", "model=pls model.components=1,2 preprocess=snv split.folds=2", {}),
        ("benchmark", "split.folds=2 benchmark.inputs=null", {"model": ["kernel_ridge"]}),
        (
            "benchmark",
            "split.folds=2 benchmark.inputs=null",
            {"model": "pls", "suite": "suite.yaml", "seeds": 2},
        ),
        ("select", SELECT, {"group": "family", "lower": "lignin"}),
    ],
)
def test_a_moved_run_repeats_from_another_folder(command, overrides, more, project, tmp_path, monkeypatch):
    table = {} if "suite" in more else {"table": "spectra.csv", "target": "lignin", "join": "lab.csv"}
    getattr(hsinet, command)(**table, **more, overrides=overrides.split(), out="runs/first")
    monkeypatch.chdir(tmp_path)
    first = project.rename(tmp_path / "moved") / "runs" / "first"
    again = hsinet.rerun(first, "again")
    assert (again.same, again.changes) == (True, [])
    name = "scores.csv" if "suite" in more else "predictions.csv"
    then, now = (pd.read_csv(run / name).filter(regex="^(?!seconds)") for run in (first, Path("again")))
    pd.testing.assert_frame_equal(then, now, check_exact=True)
    assert str(tmp_path) not in str(getattr(again.result, "notes", ""))


@pytest.mark.parametrize("run", ["0.1/run", "0.2/run", "0.2/suite/finished"])
def test_a_released_run_repeats(run):
    again = hsinet.rerun(STORED / run)
    assert again.same, again.answer()[0]


def test_it_says_that_the_data_changed(cli, project, tmp_path, monkeypatch):
    monkeypatch.chdir(project)
    train()
    lab = pd.read_csv("lab.csv")
    lab.assign(lignin=lab["lignin"] + (lab.index == 0)).to_csv("lab.csv", index=False)
    shutil.move("spectra.csv", "elsewhere.csv")
    assert "spectra.csv, which is no longer there" in cli("rerun", "run").err
    done = cli("rerun", "run", "--table", "elsewhere.csv", "--out", "again")
    assert done.status == 0
    assert "results differ" in done.out
    assert "lab.csv is not as it was" in done.out
    assert "elsewhere.csv is not as it was" not in done.out
    assert cli("rerun", "run", "--out", "run", "--overwrite").status == 2


@pytest.mark.usefixtures("without_pictures")
def test_the_command_repeats_a_run_that_has_no_table_of_scores(cli, trial_table, tmp_path):
    trial_table[["id", "family", "lignin"]].to_csv("trial.csv", index=False)
    hsinet.blup("trial.csv", "lignin", "family", out="run")
    done = cli("rerun", "run", "--out", "again")
    assert done.status == 0, done.err
    assert "results are the same" in done.out and "Report: again" in done.out


@pytest.mark.usefixtures("without_pictures")
def test_own_code_must_be_named_again_and_is_compared(project, monkeypatch):
    config = "defaults: [/training/module, _self_]\nname: line\nsteps: 2\nmodule: {_target_: rerun_nets.line}"
    files = {
        "model/my_line.yaml": config,
        "rerun_nets.py": NET,
        "rerun_parts/layers.py": "from torch.nn import Linear",
    }
    for name, text in files.items():
        (project / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (project / "mine" / name).write_text(text)
    monkeypatch.syspath_prepend(project / "mine")
    small = ["split.folds=2", "model.tune=false"]
    train(model="my_line", config_dir="mine", overrides=small)
    train(model=(line := __import__("rerun_nets").line), overrides=small, out="given")
    with pytest.raises(hsinet.InputError, match="add --config-dir"):
        hsinet.rerun("run")
    for name, text in files.items():
        (project / "mine" / name).write_text(text + "\n# edited\n")
    changed = "Your code has changed since the first run: "
    (found,) = hsinet.rerun("run", config_dir="mine").changes
    assert found.startswith(changed) and all(name in found for name in files)
    (found,) = hsinet.rerun("given", model=line).changes
    assert found.startswith(changed) and "rerun_parts/layers.py" in found and "yaml" not in found


@pytest.mark.usefixtures("without_pictures")
def test_it_says_that_a_saved_model_or_a_file_of_weights_changed(project, trial_table, monkeypatch):
    def make_starts(components):
        train(overrides=[f"model.components={components}"], overwrite=True)
        torch.save(torch.nn.Linear(40, 1).state_dict(), "my start.pt")

    def line(bands, outputs):
        return torch.nn.Linear(bands, outputs)

    make_starts(1)
    standards = trial_table.filter(regex=r"^id$|^\d")[::4].set_index("id")
    standards.to_csv("old.csv")
    (standards + 0.01).to_csv("new.csv")
    hsinet.transfer("run", "new.csv", "old.csv", method="offset", out="transferred")
    tuning = [
        "model.steps=2,3",
        "split.folds=2",
        "split.inner_folds=2",
        "model.pca=false",
        "preprocess=autoscale",
    ]
    hsinet.sweep(
        trial_table,
        "lignin",
        model=line,
        overrides=[*tuning, "model.init_from=my start.pt,null"],
        out="tuned",
    )
    make_starts(2)
    monkeypatch.chdir(project.parent)
    for run, file, more in [
        ("transferred", "run/model/model.json", {}),
        ("tuned", "my start.pt", {"table": trial_table, "model": line}),
    ]:
        changes = hsinet.rerun(project / run, **more).changes
        assert (
            changes[0] == f"The data have changed: {Path('project', file)} is not as it was in the first run."
        )
        assert "init_from" not in str(changes)


@pytest.mark.usefixtures("without_pictures")
def test_it_says_that_the_training_table_of_a_transferred_model_changed(project, trial_table):
    train(overrides=["model.components=3", "split.folds=2"])
    standards = trial_table.filter(regex=r"^id$|^\d")[::4].set_index("id")
    standards.to_csv("old.csv")
    standards.iloc[:, ::2].pow(2).to_csv("new.csv")
    first = hsinet.transfer("run", "new.csv", "old.csv", out="transferred")
    assert "refit" in first.metrics["targets"]["lignin"]["rmse"]
    assert hsinet.rerun("transferred").changes == []
    original = Path("lab.csv").read_text()
    Path("lab.csv").write_text(original + "\n")
    again = hsinet.rerun("transferred", "without_refit")
    assert "refit" not in again.metrics["targets"]["lignin"]["rmse"]
    assert "this run could not. The model was trained on lab.csv, which has changed" in again.changes[0]
    Path("lab.csv").unlink()
    assert "lab.csv, which is no longer there" in hsinet.rerun("transferred").changes[0]
    Path("lab.csv").write_text(original)
    assert "the first run could not" in hsinet.rerun("without_refit").changes[0]


def test_a_folder_of_scans_changes_with_its_scans_alone(tmp_path):
    (tmp_path / "a.asd").write_text("1")
    before = input_checksum(tmp_path)
    (tmp_path / "run").mkdir()
    for name in ("run/provenance.json", ".lock"):
        (tmp_path / name).touch()
    assert input_checksum(tmp_path) == before
    (tmp_path / "a.asd").write_text("2")
    assert input_checksum(tmp_path) != before


def test_a_run_folder_chooses_no_code_and_no_launcher(project):
    train()
    run, marker = project / "run", project / "marker"
    (project / "evil.yaml").write_text(f"# @package _global_\nsplit: {{_target_: os.mkdir, path: {marker}}}")
    for line in [
        f"+callbacks.mine={{_target_:os.mkdir,path:'{marker}'}}",
        "split._target_=os.mkdir",
        r"seed=$\{oc.env:HOME\}",
        f"experiment={'../' * 12}{project}/evil",
        f"sweep.params=['experiment={'../' * 12}{project}/evil']",
        f"+{'../' * 12}{project}=evil",
    ]:
        edit_record(run, lambda record, line=line: record["call"]["arguments"].update(overrides=[line]))
        with pytest.raises(hsinet.InputError, match="could run code"):
            hsinet.rerun(run)
    ignored = {"overrides": ["launcher=missing", "logger=missing"], "out": str(marker)}
    edit_record(run, lambda record: record["call"]["arguments"].update(ignored))
    assert hsinet.rerun(run).same
    assert not marker.exists()
    for damage in ({"call": {"arguments": 3}}, {"command": "review"}):
        edit_record(run, lambda record, damage=damage: record.update(damage))
        with pytest.raises(hsinet.InputError, match=r"not as the run wrote it|cannot repeat"):
            hsinet.rerun(run)
