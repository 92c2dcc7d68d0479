import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import hsinet
from hsinet import InputError
from hsinet.runs.folder import run_folder
from hsinet.training.epoch import TrainingLoop

KILLED_RUN = """
import os, signal, sys
from pathlib import Path
from hsinet.runs.folder import run_folder

renames, rename = 0, Path.rename
def dying(self, target):
    global renames
    if (renames := renames + 1) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(self, target)
Path.rename = dying
with run_folder(sys.argv[1], overwrite=True) as run:
    run.write_json("mark.json", "killed")
    run.record("train", {}, {}, [])
"""


def finish(out, mark, overwrite=False):
    with run_folder(out, overwrite) as run:
        run.write_json("mark.json", mark)
        run.record("train", {}, {}, [])


def test_a_finished_run_is_replaced_only_when_asked(tmp_path):
    finish(tmp_path / "run", 1)
    with pytest.raises(InputError, match="--overwrite"):
        finish(tmp_path / "run", 2)
    finish(tmp_path / "run", 3, overwrite=True)
    assert [each.read_text() for each in tmp_path.glob("*/mark*")] == ["3\n"]


def test_a_folder_of_other_files_is_never_replaced(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(InputError, match="not an hsinet run"):
        finish(tmp_path, 1, overwrite=True)


def test_files_put_into_an_empty_folder_during_the_run_are_kept(tmp_path):
    (tmp_path / "run").mkdir()
    with pytest.raises(InputError, match="not an hsinet run"), run_folder(tmp_path / "run"):
        (tmp_path / "run/thesis.tex").touch()
    assert (tmp_path / "run/thesis.tex").exists()


def test_overwrite_never_deletes_the_input(trial_table, tmp_path):
    finish(tmp_path / "run", 1)
    trial_table.rename(columns={"lignin": "band"}).to_csv(table := tmp_path / "run/trial.csv", index=False)
    with pytest.raises(InputError, match="holds the input"):
        hsinet.train(table, "band", overrides=["model=pls"], out=tmp_path / "run", overwrite=True)
    assert table.exists()


def test_two_runs_cannot_write_one_folder(tmp_path):
    with pytest.raises(InputError, match="Another run"), run_folder(tmp_path / "run"):
        finish(tmp_path / "run", 1, overwrite=True)


@pytest.mark.parametrize(("rename", "mark"), [(1, "earlier"), (2, "earlier"), (4, "killed")])
def test_sigkill_while_replacing_loses_nothing(tmp_path, rename, mark):
    finish(tmp_path / "run", "earlier")
    for name in ("a.txt", "b.txt"):
        (tmp_path / "run" / name).write_text("mine")
    done = subprocess.run([sys.executable, "-c", KILLED_RUN, tmp_path / "run", str(rename)], check=False)
    assert done.returncode == -signal.SIGKILL
    with pytest.raises(InputError, match="finished run"):
        finish(tmp_path / "run", "next")
    assert (tmp_path / "run/mark.json").read_text() == f'"{mark}"\n'
    assert [file.read_text() for file in tmp_path.glob("run/*.txt")] == ["mine", "mine"]


def test_a_full_disk_leaves_the_earlier_run(cli, trial_table, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    trial_table.to_csv(tmp_path / "trial.csv", index=False)
    finish(tmp_path / "run", "earlier")
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(Path, "write_bytes", full)
    done = cli("train", "trial.csv", "--target", "lignin", "model=pls", "--out", "run", "--overwrite")
    assert done.status == 2 and "No space left" in done.err
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("sent", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_in_training_is_no_success_and_leaves_nothing(
    trial_table, tmp_path, monkeypatch, sent, raised
):
    monkeypatch.setattr(TrainingLoop, "run_epoch", lambda *_, **__: signal.raise_signal(sent))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(raised) as ended:
        hsinet.train(trial_table, "lignin", overrides=["model=mlp"], out=tmp_path / "run")
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert getattr(ended.value, "code", 143) == 143
    assert not list(tmp_path.iterdir())
