"""Every scheduler and worker here is started by the test, and listens on 127.0.0.1 alone."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

import hsinet
from hsinet.building import build
from hsinet.config.compose import compose_settings
from hsinet.parallel.cluster import job_cluster
from hsinet.tuning.journal import Journal

HERE = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def listening(process):
    every = [process, *process.children(recursive=True)]
    return {each.laddr.ip for one in every for each in one.net_connections() if each.status == "LISTEN"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler's address and two worker processes, each in a folder of its own."""
    file = tmp_path_factory.mktemp("scheduler") / "address.json"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:

        def start(*words):
            folder, quiet = tmp_path_factory.mktemp("node"), subprocess.DEVNULL
            command = [sys.executable, "-m", "dask", *words, *HERE]
            process = stack.enter_context(psutil.Popen(command, cwd=folder, env=environment, stderr=quiet))
            stack.callback(lambda: process.poll() is None and process.kill())
            return process

        scheduler = start("scheduler", "--port", "0", "--scheduler-file", file)
        while not (file.exists() and file.read_text().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.05)
        address = json.loads(file.read_text())["address"]
        workers = [start("worker", address, "--no-nanny", "--nthreads", "1") for _ in range(2)]
        with build(
            compose_settings("train", ["launcher=dask", f"launcher.address={address}"])["launcher"]
        ) as executor:
            executor.client.wait_for_workers(2, timeout=120)
            executor.client.run(exec, "import hsinet.training.dispatch")
        assert set.union(*map(listening, [scheduler, *workers])) == {"127.0.0.1"}
        yield ["launcher=dask", f"launcher.address={address}"], workers


@pytest.fixture
def one_thread():
    """As the workers have: the count of threads can change the rounding."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_train_spreads_its_folds_over_the_workers(cluster, trial_table):
    given = {"table": trial_table, "target": ["lignin", "cellulose"], "group": "family"}
    local, sent = (hsinet.train(**given, overrides=["model=pls", *where]) for where in ([], cluster[0]))
    pd.testing.assert_frame_equal(local.predictions, sent.predictions, rtol=1e-9)
    pd.testing.assert_frame_equal(
        local.model.predict(trial_table), sent.model.predict(trial_table), rtol=1e-9
    )


def test_select_fits_its_base_learners_on_the_workers(cluster, trial_table, monkeypatch):
    def selected(launcher):
        overrides = ["split.repeats=1", "library=[tt_pls_3]", "comparators=[]", *launcher]
        return hsinet.select(trial_table, "lignin", "family", overrides=overrides)

    local = selected([])
    with monkeypatch.context() as patch:
        patch.delattr("hsinet.training.engine._fit")  # so nothing can be fitted in this process
        sent = selected(cluster[0])
    for table in ("predictions", "ranking"):
        pd.testing.assert_frame_equal(getattr(local, table), getattr(sent, table), rtol=1e-9)
    pd.testing.assert_frame_equal(
        local.model.predict(trial_table), sent.model.predict(trial_table), rtol=1e-9
    )


def test_workers_get_the_users_latest_code_and_their_complaints_come_back(
    cluster, trial_table, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path / "restored afterwards")
    (tmp_path / "model").mkdir()
    (tmp_path / "a_script.py").write_text("raise ValueError('no config names this file')")
    (tmp_path / "only_here.py").write_text("from torch import nn\nclass Line(nn.Linear): pass\n")
    (tmp_path / "model/line.yaml").write_text(
        "defaults: [/training/module, _self_]\nmodule: {_target_: only_here.Line}"
    )
    given = {"table": trial_table, "target": "lignin", "config_dir": tmp_path}
    local, sent = (
        hsinet.train(**given, overrides=["model=line", "trainer.max_epochs=2", *on])
        for on in ([], cluster[0])
    )
    np.testing.assert_allclose(local.predictions["predicted"], sent.predictions["predicted"], rtol=1e-6)
    (tmp_path / "only_here.py").write_text("def Line(*_): raise KeyError('edited')")
    with pytest.raises(hsinet.InputError, match="edited"):
        hsinet.train(**given, overrides=["model=line", *cluster[0]])


def test_a_sweep_gives_the_local_results_even_if_a_worker_is_killed(
    cluster, trial_table, monkeypatch, one_thread
):
    (launcher, workers), recorded, record = cluster, [], Journal.record
    overrides = ["model=mlp", "model.hidden=range(2,14)", "model.lr=0.003,0.01", "trainer.max_epochs=8"]
    local = hsinet.sweep(trial_table, "lignin", group="family", overrides=overrides)

    def record_and_kill(journal, pack):
        record(journal, pack)
        recorded.append(pack)
        if len(recorded) == 6:  # of twelve, so the worker has one in hand
            workers[0].kill()

    monkeypatch.setattr(Journal, "record", record_and_kill)
    harmed = hsinet.sweep(trial_table, "lignin", group="family", overrides=overrides + launcher)
    assert workers[0].poll() == -9
    assert harmed.trials.equals(local.trials)
    assert harmed.predictions.equals(local.predictions)
    assert harmed.model.predict(trial_table).equals(local.model.predict(trial_table))


def test_without_an_address_each_gpu_gets_a_private_worker(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with build(compose_settings("train", ["launcher=dask"])["launcher"]) as executor:
        assert sorted(executor.client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["3", "5"]
        assert executor.submit(divmod, 7, 2).result() == (3, 1)
        assert listening(psutil.Process()) == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("jobqueue", "lines"),
    [
        (
            "slurm",
            ["#SBATCH -p long", "#SBATCH --gres=gpu:1", "#SBATCH --cpus-per-task=8", "#SBATCH -t 04:00:00"],
        ),
        ("pbs", ["#PBS -q long", "#PBS -l select=1:ncpus=8:mem=15GB:ngpus=1"]),
    ],
)
def test_the_job_script_asks_for_one_gpu_and_starts_one_worker(jobqueue, lines):
    overrides = ["launcher=dask", "launcher.job.queue=long", "launcher.job.cores=8"]
    overrides += [
        "+launcher.job.job_script_prologue=['module load cuda']",
        "+launcher.job.scheduler_options.host=127.0.0.1",
    ]
    with job_cluster(jobqueue, True, compose_settings("train", overrides)["launcher"]["job"]) as made:
        *script, worker = made.job_script().strip().splitlines()
    assert {*lines, "export OMP_NUM_THREADS=8", "module load cuda"} <= set(script)
    assert worker.rpartition("--nthreads ")[2].startswith("1 ")
    assert "--nworkers" not in worker


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["launcher=dask", "launcher.jobqueue=slrum"], "Did you mean 'slurm'"),
        (["launcher=dask", "launcher.workers=0"], "launcher.workers must be"),
        (["launcher.workers=2"], "Add launcher=dask"),
    ],
)
def test_a_mistake_is_named(trial_table, overrides, message):
    with pytest.raises(hsinet.InputError, match=message):
        hsinet.train(trial_table, "lignin", overrides=["model=pls", *overrides])
