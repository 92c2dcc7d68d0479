"""hsinet on machines unlike the usual one: network disks, read-only installs, and systems that lack a wheel."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import hsinet
from hsinet.errors import InputError
from hsinet.formats.atomic import lock_output
from hsinet.solvers.trees import compiler


@pytest.fixture
def no_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)


def test_a_disk_without_locks_still_has_one_writer_at_a_time(tmp_path, no_flock):
    for _ in range(2):
        with (
            lock_output(tmp_path / "run"),
            pytest.raises(InputError, match="Another run"),
            lock_output(tmp_path / "run"),
        ):
            pass
    assert not list(tmp_path.iterdir())


def test_such_a_lock_lapses_with_its_process(tmp_path, no_flock):
    code = "import filelock, os, sys; lock = filelock.SoftFileLock(sys.argv[1]); lock.acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, tmp_path / ".run.held"], check=True)
    assert (tmp_path / ".run.held").exists()
    with lock_output(tmp_path / "run"):
        pass
    assert not list(tmp_path.iterdir())


def test_trees_compile_where_no_cache_can_be_written(monkeypatch):
    def twice(value):
        return 2 * value

    def read_only(_):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", read_only)
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(twice)
    assert compiler()(twice)(21) == 42


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_a_name_in_another_language_gets_a_hint_to_quote_it(command, trial_table):
    with pytest.raises(InputError, match="needs quotes of its own"):
        getattr(hsinet, command)(trial_table, "lignin", overrides=["+data.tissues.heartwood=[Kernholz_Ä]"])


@pytest.mark.parametrize(
    ("system", "gpu", "lacking", "torch"),
    [
        ("Linux", False, "nothing", "torch==2.13.0+cpu"),
        ("Linux", False, "+cpu", "whl/cpu torch==2.13.0"),
        ("Linux", False, "cpu", "--no-deps torch==2.13.0"),
        ("Linux", True, "nothing", "--no-deps torch==2.13.0"),
        ("Darwin", False, "torch==", None),
    ],
)
def test_setup_takes_the_smallest_torch_that_suits_the_machine(tmp_path, system, gpu, lacking, torch):
    """pip is played by a script that notes what it installed, and fails on any request that holds ``lacking``."""
    programs = {
        "pip": f'case "$*" in show*|*{lacking}*) exit 1;; esac; echo "$*" >> installed',
        "uname": f"echo {system}",
        "nvidia-smi": f"exit {int(not gpu)}",
    }
    (folder := tmp_path / ".venv/bin").mkdir(parents=True)
    for name, code in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{code}\n")
        (folder / name).chmod(0o755)
    (tmp_path / "scripts").mkdir()
    (tmp_path / "pyproject.toml").touch()
    setup = shutil.copy(Path(__file__).parents[1] / "scripts/setup", tmp_path / "scripts")
    subprocess.run([setup], env={"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}, check=True)
    *first, last = (tmp_path / "installed").read_text().splitlines()
    assert last == "install --editable ."
    assert [line.endswith(torch) for line in first] == ([True] if torch else [])
