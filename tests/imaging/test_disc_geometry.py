import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import block_reduce, points_in_poly

from hsinet.imaging.discs.geometry import (
    best_closed_path,
    downsample,
    mean_distance,
    outline,
    polygon_mask,
    ray_directions,
    roundness,
    sample_polar,
    upsample_point,
)

seeds = st.integers(0, 10_000)


@given(seeds)
def test_inside_agrees_with_scikit_image(seed):
    polygon = np.random.default_rng(seed).uniform(-10, 40, (7, 2))
    y, x = np.indices((25, 30))
    expected = points_in_poly(np.column_stack([x.ravel(), y.ravel()]), polygon)
    assert (polygon_mask(polygon, (25, 30)).ravel() == expected).all()


@given(seeds)
def test_unfolding_agrees_with_scipy(seed):
    rng = np.random.default_rng(seed)
    image, radii = rng.random((20, 24, 2)), rng.uniform(0, 20, (12, 5))
    values, framed = sample_polar(image, 11.3 + 8.6j, radii)
    points = 11.3 + 8.6j + radii * ray_directions(12)[:, None]
    expected = ndimage.map_coordinates(image[..., 1], [points.imag, points.real], order=1, mode="nearest")
    np.testing.assert_allclose(values[..., 1], expected, atol=2e-3)
    assert framed[radii < 8].all()
    assert not framed[radii > 18].any()


@given(seeds)
def test_the_path_is_the_best_closed_one_through_its_start(seed):
    score = np.random.default_rng(seed).normal(size=(6, 4))

    def worth(paths):
        moves = paths - np.roll(paths, 1, axis=1)
        total = score[range(6), paths].sum(axis=1) - 0.3 * (moves**2).sum(axis=1)
        return np.where(abs(moves).max(axis=1) <= 2, total, -np.inf)

    path = best_closed_path(score, 0.3, reach=2)
    every = np.indices([4] * 6).reshape(6, -1).T
    assert worth(path[None])[0] == pytest.approx(worth(every[every[:, 0] == path[0]]).max())


def test_a_spiral_does_not_tempt_the_path_open():
    score = np.zeros((40, 50))
    score[range(40), range(5, 45)] = 1
    score[:, 2] = 0.7
    assert (best_closed_path(score, 0.05)[1:] == 2).all()  # the first row is the open path's choice


def test_distance_and_roundness_of_known_shapes():
    small, large = (outline(3j, np.full(360, radius)) for radius in (10.0, 13.0))
    assert mean_distance(small, large) == pytest.approx(3, abs=0.01)
    assert roundness(small * [1.4, 1]) == 1
    assert roundness(small / np.abs(small - [0, 3]).max(1, keepdims=True)) < 0.5


def test_a_shrunken_pixel_is_the_mean_of_the_block_round_its_centre():
    y, x = np.indices((12, 14))
    small = downsample(x + 1j * y, 3)
    np.testing.assert_allclose(small.real, block_reduce(x[:, :12], 3, np.mean))
    assert small[2, 3] == upsample_point(3 + 2j, 3)
