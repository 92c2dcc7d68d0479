"""The closed forms take other routes on a GPU. Those routes must give what the CPU's own give."""

import numpy as np
import pytest
import torch
from scipy.signal import savgol_filter

from hsinet.config.compose import compose_settings
from hsinet.evaluation.splits import Splitter
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.preprocessing.treatments import savitzky_golay
from hsinet.solvers.ridge import dual_path, prefers_cholesky, ridge_solve
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings

X = np.random.default_rng(0).normal(size=(72, 40)).cumsum(1)
BANDS, GROUPS = Bands.from_wavelengths(np.arange(40) + 400), np.arange(72) // 4
NUMBERS = Samples(Task(BANDS, ("a", "b")), X, X[:, [5, 20]] + np.sin(X[:, [30, 9]] * 9), GROUPS)
CLASSES = Samples(Task(BANDS, ("c",), ("x", "y")), X, np.eye(2)[(NUMBERS.y[:, 0] > 0) * 1], GROUPS)
NUMBERS.y[::11, 0] = np.nan


@pytest.mark.parametrize(
    ("model", "samples"),
    [
        ("auto", NUMBERS),
        ("auto screen_rows=32 landmarks=16", CLASSES),
        ("kernel_ridge", NUMBERS),
        ("kernel_ridge landmarks=16", NUMBERS),
        ("kernel_ridge alpha=1 gamma=auto", NUMBERS),
        ("lda", CLASSES),
        ("rank_head", NUMBERS),
        ("pls", NUMBERS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_card_predicts_what_the_cpu_does(model, samples):
    name, *more = model.split()
    predictions = []
    for accelerator in ("gpu", "cpu"):
        overrides = [
            f"model={name}",
            f"trainer.accelerator={accelerator}",
            *(f"model.{setting}" for setting in more),
        ]
        fit = FitSettings.from_config(compose_settings("train", overrides))
        predictions.append(
            Dispatcher().fit_members(fit, samples, Splitter(4).members(GROUPS, 0)[:2]).predictions
        )
    np.testing.assert_allclose(*predictions, atol=1e-5)


def test_a_card_factorises_by_cholesky_and_a_cpu_only_for_few_strengths():
    kernel, strengths = torch.eye(5), torch.ones(11)
    assert prefers_cholesky(kernel.to("card"), strengths.to("card"))
    too_large_to_copy = torch.ones(1, device="card").expand(20_000, 20_000)
    assert not prefers_cholesky(too_large_to_copy, strengths.to("card"))
    assert prefers_cholesky(kernel, strengths[:1]) and not prefers_cholesky(kernel, strengths)


def test_a_strength_too_weak_to_factorise_is_never_the_best_and_alone_is_still_solved():
    kernel, y = torch.diag(torch.tensor([1.0, 1, 1, -1e-9])).double(), torch.ones(4, 1).double()
    strengths = torch.tensor([1e-10, 1.0]).double()
    weights, residuals = dual_path(kernel, y, [2, 2], strengths)
    assert residuals[0].isinf().all() and not weights[0].any()
    np.testing.assert_allclose(residuals[1], y)
    np.testing.assert_allclose(ridge_solve(kernel, y, strengths[0])[:3], 1)


@pytest.mark.parametrize(("window", "derivative"), [(5, 1), (39, 2), (11, 0)])
def test_a_card_filters_as_scipy_does(window, derivative):
    filtered = savitzky_golay(torch.tensor(X, device="card"), window, 2, derivative).cpu()
    np.testing.assert_allclose(filtered, savgol_filter(X, window, 2, derivative), atol=1e-10)
