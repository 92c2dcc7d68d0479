"""The GPU's code path, on a simulated GPU. That changes torch permanently, so each test starts a process."""

import json
import subprocess
import sys
from pathlib import Path

from tests.gpu.leaves import assert_run_agrees_with_the_cpu, train_arguments

CHECKOUT = Path(__file__).parents[2]


def run_module(*words):
    done = subprocess.run(
        [sys.executable, "-m", *map(str, words)], cwd=CHECKOUT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_tests_on_the_card_pass():
    run_module("pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider", "tests/gpu/on_card")


def test_train_with_default_settings_is_the_first_use_of_the_card_and_agrees_with_the_cpu(shared, tmp_path):
    done = run_module("tests.gpu.stand_in", *train_arguments(shared, tmp_path / "run"))
    record = json.loads(done.stderr.splitlines()[-1])
    assert record["operations"][0] > 1000 and record["threads"] == 1
    assert_run_agrees_with_the_cpu(shared, tmp_path / "run")
