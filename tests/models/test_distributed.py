"""Models under DDP, in a Trainer of the user's own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.cross_decomposition import PLSRegression
from sklearn.metrics import root_mean_squared_error

from hsinet.datamodules import TableDataModule
from hsinet.models import PLS
from hsinet.simulation.trial import simulate_trial


def run_script(strategy, tmp_path):
    simulate_trial(families=15, trees=5, bands=24, tissues=()).table.to_csv(
        tmp_path / "trial.csv", index=False
    )
    script = Path(__file__).with_name("two_processes.py")
    done = subprocess.run(
        [sys.executable, script, tmp_path, strategy], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return TableDataModule(tmp_path / "trial.csv", target="lignin", group="family")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
def test_a_fit_in_forked_processes_comes_back_to_the_users_model(tmp_path):
    observed = run_script("ddp_fork", tmp_path).test_dataloader().dataset.tensors[1]
    results = torch.load(tmp_path / "forked.pt")
    for scores, predicted in (results["own"], results["pls"]):
        assert scores["test_rmse"] == pytest.approx(root_mean_squared_error(observed, predicted), rel=1e-4)


def test_two_processes_learn_from_all_rows_and_score_each_row_once(tmp_path):
    data = run_script("ddp", tmp_path)
    x, y = data.train_dataloader().dataset.tensors
    spectra, observed = data.test_dataloader().dataset.tensors
    assert len(x) % 2 == len(spectra) % 2 == 1  # so DDP repeats a row, to make equal shares
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))

    for name in ("mlp", "own", "pls"):
        scores, predicted = first[name]
        torch.testing.assert_close(second[name][1], predicted)
        assert scores["test_rmse"] == pytest.approx(root_mean_squared_error(observed, predicted), rel=1e-4)
    expected = PLSRegression(3).fit(x.double().numpy(), y.numpy()).predict(spectra.double().numpy())
    np.testing.assert_allclose(first["pls"][1], expected, rtol=1e-4)
    torch.testing.assert_close(PLS.load_from_checkpoint(tmp_path / "pls.ckpt")(spectra), first["pls"][1])
    np.testing.assert_allclose(second["mean"][1], y.mean(), rtol=1e-6)
    assert first["mean"][0]["test_rmse"] == pytest.approx(y.std(correction=0).item(), rel=1e-4)
    for name in ("whole_stream", "shared_stream"):
        np.testing.assert_allclose([first[name][1], second[name][1]], y[:16].mean(), rtol=1e-6)
