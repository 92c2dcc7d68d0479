"""Slurm is played by shell scripts, and the one scheduler listens on 127.0.0.1 alone."""

import os

import dask
import pytest

from hsinet.building import build
from hsinet.config.compose import compose_settings
from hsinet.errors import InputError
from hsinet.parallel import cluster
from hsinet.parallel.cluster import all_ended, job_cluster

SLURM = ["launcher=dask", "launcher.jobqueue=slurm", "+launcher.job.scheduler_options.host=127.0.0.1"]


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Put these programs, given as shell code, first on the path."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def install(**programs):
        for name, code in ({"scancel": "true"} | programs).items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
            (tmp_path / name).chmod(0o755)

    return install


def test_a_refused_account_ends_the_command_with_slurms_words(slurm, cli, trial_table, caplog):
    slurm(sbatch="echo 'sbatch: error: Invalid account or account/partition combination' >&2; exit 1")
    trial_table.to_csv("trial.csv", index=False)
    done = cli("train", "trial.csv", "--target", "lignin", "model=pls", *SLURM)
    assert done.status == 2
    assert "Invalid account or account/partition" in done.err
    assert "Traceback" not in done.err + caplog.text


def test_the_work_goes_on_with_the_jobs_that_were_taken(slurm, tmp_path, caplog):
    slurm(sbatch=f"mkdir {tmp_path}/one 2>/dev/null && echo 71 || {{ echo 'too many jobs' >&2; exit 1; }}")
    with build(compose_settings("train", SLURM)["launcher"]):
        assert "took 1 of 4 jobs. It refused the others with: too many jobs" in caplog.text


def test_the_wait_ends_when_the_last_job_has(slurm, monkeypatch):
    slurm(sbatch="echo Submitted batch job 71", squeue="echo 710")
    monkeypatch.setattr(cluster, "_QUEUE_POLL_SECONDS", 0.05)
    with (
        pytest.raises(InputError, match=r"71.* ended before the work did"),
        build(compose_settings("train", [*SLURM, "launcher.workers=1"])["launcher"]) as workers,
    ):
        workers.submit(divmod, 7, 2).result(timeout=60)


@pytest.mark.parametrize("squeue", ["echo 71", "exit 1"])
def test_a_waiting_job_or_a_silent_queue_is_no_end(slurm, squeue):
    slurm(squeue=squeue)
    assert not all_ended("slurm", ["70", "71"])


def test_the_sites_own_lines_are_kept():
    site = {
        "jobqueue.slurm.job-script-prologue": ["module load python"],
        "jobqueue.slurm.job-extra-directives": ["--qos=normal"],
        "jobqueue.slurm.worker-extra-args": ["--lifetime", "3h"],
        "jobqueue.slurm.account": "forestry",
    }
    job = compose_settings("train", [*SLURM, "+launcher.job.job_script_prologue=['module load cuda']"])[
        "launcher"
    ]["job"]
    with dask.config.set(site), job_cluster("slurm", True, job) as made:
        *script, worker = made.job_script().strip().splitlines()
    assert {"#SBATCH --qos=normal", "#SBATCH --gres=gpu:1", "#SBATCH -A forestry"} <= set(script)
    assert script[-3:] == ["module load python", "export OMP_NUM_THREADS=4", "module load cuda"]
    assert "--lifetime 3h" in worker


def job_script(jobqueue, gpu, memory):
    job = compose_settings("train", [*SLURM, f"launcher.job.memory={memory}"])["launcher"]["job"]
    with job_cluster(jobqueue, gpu, job) as made:
        return made.job_script().splitlines()


@pytest.mark.parametrize(
    ("memory", "for_pbs", "for_slurm"),
    [
        ("16GiB", "16GB", "16G"),  # the queues' GB and G are 2³⁰ bytes
        ("'16 gib'", "16GB", "16G"),
        ("16GB", "15GB", "15G"),
        ("16g", "15GB", "15G"),
        ("1.5GiB", "1536MB", "2G"),
        ("512Mi", "512MB", "512M"),
        ("17179869184", "16GB", "16G"),
        ("16e9", "15GB", "15G"),
    ],
)
def test_memory_reaches_each_queue_in_its_own_units(memory, for_pbs, for_slurm):
    assert f"#PBS -l select=1:ncpus=4:mem={for_pbs}:ngpus=1" in job_script("pbs", True, memory)
    assert f"#PBS -l select=1:ncpus=4:mem={for_pbs}" in job_script("pbs", False, memory)
    assert f"#SBATCH --mem={for_slurm}" in job_script("slurm", True, memory)


@pytest.mark.parametrize("jobqueue", ["pbs", "slurm"])
@pytest.mark.parametrize("memory", ["16", "16000", "plenty", "-4GB", "null", "true"])
def test_memory_without_a_known_unit_is_refused(jobqueue, memory):
    with pytest.raises(InputError, match=r"launcher\.job\.memory must be .* such as 16GB"):
        job_script(jobqueue, True, memory)


def test_memory_may_be_left_to_the_site():
    with dask.config.set({"jobqueue.pbs.memory": "32GiB"}):
        assert "#PBS -l select=1:ncpus=4:mem=32GB:ngpus=1" in job_script("pbs", True, "null")
