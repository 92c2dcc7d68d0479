from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from hsinet.nn.rank_head import LowRankHead, Pairs, RankLoss, solve_rank_head


def problem(rows=15, features=5, targets=3, missing=0.0, members=2, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(members, rows, features))
    y = x @ rng.normal(size=(features, targets)) / features**0.5 + rng.normal(
        0.3, 0.5, (members, rows, targets)
    )
    y[rng.random(y.shape) < missing] = np.nan
    return torch.tensor(x), torch.tensor(y)


def settings(*rows):
    alpha, eta, rank = torch.tensor(rows, dtype=torch.float64).T[..., None]
    return alpha[..., None], eta, rank


@given(rows=st.integers(1, 14), missing=st.sampled_from([0, 0.4, 1]), seed=st.integers(0, 99))
def test_pair_losses_equal_a_loop_over_all_pairs(rows, missing, seed):
    predicted, y = (each.round() for each in problem(rows, 3, missing=missing, seed=seed))
    pairs = Pairs(y)
    found = torch.stack(
        [pairs.squared(predicted), pairs.logistic(predicted, 0.5), pairs.discordance(predicted)]
    )
    for member, target in np.ndindex(2, 3):
        known = [
            (a, b)
            for a, b in zip(y[member, :, target].tolist(), predicted[member, :, target].tolist(), strict=True)
            if a == a
        ]
        gaps = [(a[0] - b[0], a[1] - b[1]) for a, b in combinations(known, 2)]
        margins = np.array([np.sign(d) * guess for d, guess in gaps if d])
        terms = (
            [(d - guess) ** 2 for d, guess in gaps],
            np.log1p(np.exp(-2 * margins)),
            (1 - np.sign(margins)) / 2,
        )
        expected = [np.mean(each) if len(each) else 0 for each in terms]
        np.testing.assert_allclose(found[:, member, target], expected, atol=1e-8)


def test_many_rows_use_an_even_sample_of_the_pairs():
    noise, y = problem(1000, 3)
    sampled, every = Pairs(y), Pairs(y, partners=500)
    np.testing.assert_allclose(sampled.logistic(y + noise, 0.5), every.logistic(y + noise, 0.5), rtol=0.02)


def test_rows_whose_square_would_not_fit_in_memory():
    y = torch.arange(200_000.0).view(1, -1, 1)  # all pairs would take 160 GB
    assert Pairs(y).discordance(-y).item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("form", ["logistic", "squared"])
def test_gradcheck(form):
    x, y = problem(8, missing=0.2)
    head = LowRankHead(form, alpha=0.1, rank=2)
    shapes = {name: each.shape for name, each in head.initial(5, 3, np.random.default_rng(0)).items()}
    start = [torch.randn(2, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes.values()]

    def loss(features, *tensors):
        weights = dict(zip(shapes, tensors, strict=True))
        return head.loss(weights, head(weights, features), y.nan_to_num(), (~y.isnan()).double())

    assert torch.autograd.gradcheck(loss, (x.requires_grad_(), *start))


@pytest.mark.parametrize("features", [5, 40])
def test_at_full_rank_the_squared_form_is_ridge_with_a_rescaled_penalty(features):
    x, y = problem(features=features, missing=0.3)
    weight, intercept = solve_rank_head(x, y, *settings((2.0, 0.5, 3)), RankLoss("squared"))
    for member, target in np.ndindex(2, 3):
        known = ~y[member, :, target].isnan()
        n = int(known.sum())
        ridge = Ridge(2 / (1 + n / (n - 1))).fit(x[member, known], y[member, known, target])
        np.testing.assert_allclose(weight[0, member, :, target], ridge.coef_, atol=1e-9)
        assert intercept[0, member, 0, target].item() == pytest.approx(ridge.intercept_)


@pytest.mark.parametrize("form", ["squared", "logistic"])
@pytest.mark.parametrize(("features", "missing", "rank"), [(5, 0, 2), (30, 0, 1), (5, 0.2, 2), (5, 0.2, 3)])
def test_plain_gradient_descent_on_low_rank_factors_reaches_the_same_answer(form, features, missing, rank):
    x, y = problem(features=features, missing=missing, members=1)
    loss, pairs = RankLoss(form), Pairs(y)
    torch.manual_seed(0)
    u, v, b = (
        torch.randn(shape).double().div(9).requires_grad_() for shape in ((features, rank), (rank, 3), (3,))
    )
    descent = torch.optim.LBFGS(
        [u, v, b], max_iter=500, tolerance_change=1e-15, line_search_fn="strong_wolfe"
    )

    def objective():
        descent.zero_grad()
        value = loss(x @ u @ v + b, pairs, 0.5).sum() + 2.0 * (u @ v).square().sum()
        value.backward()
        return value

    descent.step(objective)
    weight, intercept = solve_rank_head(x, y, *settings((2.0, 0.5, rank)), loss, steps=1000)
    np.testing.assert_allclose(weight[0, 0], (u @ v).detach(), atol=1e-5)
    np.testing.assert_allclose(intercept[0, 0, 0], b.detach(), atol=1e-5)


def test_members_and_settings_are_independent():
    x, y = problem(missing=0.2, members=3)
    together = solve_rank_head(x, y, *settings((0.1, 0, 3), (5, 1, 2)), RankLoss())[0]
    alone = solve_rank_head(x[1:2], y[1:2], *settings((5, 1, 2)), RankLoss())[0]
    np.testing.assert_allclose(together[1, 1], alone[0, 0], atol=1e-6)


def test_the_gradient_of_a_sample_of_pairs_with_gaps_and_ties_is_right():
    rng = np.random.default_rng(0)
    y = torch.tensor(np.where(rng.random((2, 12, 2)) < 0.25, np.nan, rng.integers(6, size=(2, 12, 2))))
    y[1, 2:, 1] = torch.nan
    predicted = torch.tensor(rng.normal(size=(2, 2, 12, 2)), requires_grad=True)
    assert torch.autograd.gradcheck(lambda values: Pairs(y, partners=3).logistic(values, 0.5), predicted)
