import re

import numpy as np
import pytest

from hsinet.imaging.review.view import border_path
from hsinet.imaging.seedlings import match_plant_numbers, separate_plants


@pytest.mark.parametrize("seed", range(5))
def test_a_border_encloses_exactly_its_region(seed):
    region = np.random.default_rng(seed).random((7, 9)) < 0.5
    for picture, pattern, swap in (
        (region, r"M(\d+) (\d+)H(\d+)", False),
        (region.T, r"M(\d+) (\d+)V(\d+)", True),
    ):
        crossings = np.zeros((len(picture) + 1, picture.shape[1]), int)
        for x, y, end in np.array(re.findall(pattern, border_path(region.astype(int))), int):
            start, line = (y, x) if swap else (x, y)
            crossings[line, start:end] += 1
        np.testing.assert_array_equal(crossings.cumsum(axis=0)[:-1] % 2, picture)


@pytest.mark.parametrize("seed", range(10))
def test_a_number_never_passes_to_another_plant(seed):
    random, known, given = np.random.default_rng(seed), {}, {}
    for _ in range(6):
        plant, spots = np.zeros((60, 60), bool), [spot for spot in np.ndindex(3, 3) if random.random() < 0.5]
        for row, column in spots:
            down, across = random.integers(5, 12, 2)
            plant[20 * row + 2 :][:down, 20 * column + 2 :][:, :across] = True
        place, numbers, known = match_plant_numbers(separate_plants(plant, 20)[0], known)
        for row, column in spots:
            number = numbers[place[20 * row + 3, 20 * column + 3] - 1]
            assert given.setdefault((row, column), number) == number
    assert len(set(given.values())) == len(given)
