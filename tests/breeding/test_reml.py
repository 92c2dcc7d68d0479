import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize, minimize_scalar

import hsinet
from hsinet.breeding.family_model import Design, fit_reml
from hsinet.breeding.mixed_model import profile_interval

SIMULATED = "balanced unbalanced single_tree_plots no_plot_variance"  # made by lme4/make.R
REFERENCE = "globulus white_pine douglas slash_pine_july bundleflower simulated_207 simulated_boundary"


def unbalanced(seed, families=8, blocks=3, trees=60):
    rng = np.random.default_rng(seed)
    design = Design(rng.integers(families, size=trees), rng.integers(blocks, size=trees), families, blocks)
    cell = design.family * blocks + design.block
    y = rng.normal(0, rng.choice([0, 1, 4]), families)[design.family] + rng.normal(size=trees) + design.block
    return design, y + rng.normal(0, rng.choice([0, 1]), families * blocks)[cell]


def dense_deviance(design, y, family, interaction):
    """The textbook restricted deviance from the trees' whole covariance, at given ratios to the residual."""
    same = design.family[:, None] == design.family
    v = np.eye(len(y)) + same * (family + interaction * (design.block[:, None] == design.block))
    x, inverse = np.eye(design.blocks)[design.block], np.linalg.inv(v)
    normal = x.T @ inverse @ x
    left = y - x @ np.linalg.solve(normal, x.T @ inverse @ y)
    freedom = len(y) - design.blocks
    squares = freedom * (1 + np.log(2 * np.pi * (left @ inverse @ left) / freedom))
    return squares + np.linalg.slogdet(v)[1] + np.linalg.slogdet(normal)[1]


@pytest.mark.parametrize("name", SIMULATED.split())
def test_the_fit_matches_lme4_on_simulated_trials(name):
    assert_matches_lme4(Path(__file__).parent / "lme4", name)


@pytest.mark.parametrize("name", REFERENCE.split())
def test_the_fit_matches_lme4_on_the_reference_trials(shared, name):
    assert_matches_lme4(shared / "reference", name)


def assert_matches_lme4(folder, name):
    lme4 = json.loads((folder / f"{name}.json").read_text())
    result = hsinet.blup(folder / f"{name}.csv", "y", "family", "block")
    components, scale = result.components.iloc[0], lme4["var_residual"]
    for term in ("var_group", "var_group_block", "var_residual"):
        assert components[term] == pytest.approx(lme4[term], abs=1e-5 * scale)
    assert components.h2 == pytest.approx(lme4["h2"], abs=1e-5)
    assert components.reml_deviance == pytest.approx(lme4["reml_deviance"], abs=1e-4)
    blups = result.blups.set_index("group").loc[pd.Index(lme4["group"]).astype(str)]
    np.testing.assert_allclose(blups.blup, lme4["blup"], atol=1e-5 * scale**0.5)
    np.testing.assert_allclose(blups.pev, lme4["pev"], atol=1e-5 * scale)


@given(st.integers(0, 10_000))
def test_no_search_on_the_dense_likelihood_does_better(seed):
    design, y = unbalanced(seed)
    fit = fit_reml(design.cells(y[:, None]))
    ratios = fit.variances[0, :2] / fit.variances[0, 2]
    assert fit.deviance[0] == pytest.approx(dense_deviance(design, y, *ratios))
    best = minimize(lambda at: dense_deviance(design, y, *at), [1, 1], bounds=[(0, None)] * 2)
    assert fit.deviance[0] <= best.fun + 1e-7


def test_units_offsets_and_neighbours_in_the_batch_change_nothing():
    design, y = unbalanced(1)
    gaps = np.where(np.arange(len(y)) % 3, y, np.nan)
    fit = fit_reml(design.cells(np.column_stack([y, 1e-9 * y, y + 1e7, gaps, 0 * y + 0.1])))
    np.testing.assert_allclose(fit.blup[1:3] * [[1e9], [1]], fit.blup[[0, 0]], atol=1e-6)
    alone = fit_reml(design[~np.isnan(gaps)].cells(y[~np.isnan(gaps), None]))
    np.testing.assert_allclose(fit.blup[3], alone.blup[0], atol=1e-9)
    assert not fit.variances[4].any() and fit.mean[4] == pytest.approx(0.1)


@pytest.mark.parametrize("seed", range(6))
def test_the_interval_ends_where_the_dense_profile_crosses_chi_squared(seed):
    design, y = unbalanced(seed)
    cells = design.cells(y[:, None])
    fit = fit_reml(cells)
    for share in profile_interval(cells, fit)[0][:, 0]:

        def profile(interaction, share=share):
            return dense_deviance(design, y, share / (1 - share) * (1 + interaction), interaction)

        rise = minimize_scalar(profile, bounds=(0, 50), options={"xatol": 1e-8}).fun - fit.deviance[0]
        assert rise == pytest.approx(3.8415, abs=1e-3) if share else rise < 3.8415


@pytest.mark.parametrize("h2", [0.2, 0.6])
def test_the_interval_covers_the_truth_at_the_papers_shape(h2):
    rng = np.random.default_rng(0)
    design = Design(np.arange(207) // 8, np.arange(207) % 2, 26, 2)
    y = rng.normal(0, (h2 / 4) ** 0.5, (26, 500))[design.family] + rng.normal(
        0, (1 - h2 / 4) ** 0.5, (207, 500)
    )
    cells = design.cells(y)
    lower, upper = 4 * profile_interval(cells, fit_reml(cells))[0]
    assert 0.92 < np.mean((lower <= h2) & (h2 <= upper)) < 0.995
