import numpy as np
import pytest

from hsinet.data.spectrum_errors import spectrum_slips
from hsinet.data.value_errors import value_slips

CLEAN = {
    "normal": lambda rng, n: rng.normal(25, 2, n),
    "both signs": lambda rng, n: rng.normal(0, 1, n),
    "lognormal": lambda rng, n: rng.lognormal(0, 1.5, n).round(2),
    "counts": lambda rng, n: rng.negative_binomial(0.3, 0.1, n),
    "score": lambda rng, n: rng.integers(0, 6, n),
    "score with a gap": lambda rng, n: rng.integers(5, 10, n) * (rng.random(n) > 0.1),
    "true zeros": lambda rng, n: rng.lognormal(2, 0.5, n) * (rng.random(n) > 0.3),
    "bimodal": lambda rng, n: rng.normal(rng.choice([10, 40], n), 1),
    "percent near 100": lambda rng, n: 100 * rng.beta(8, 1, n),
}


@pytest.mark.parametrize("draw", CLEAN.values(), ids=CLEAN)
def test_clean_traits_are_hardly_ever_doubted(draw):
    rng = np.random.default_rng(0)
    doubted = [value_slips(1.0 * draw(rng, n)).any() for n in (3, 6, 12, 40, 300) for _ in range(20)]
    assert sum(doubted) <= 1


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("rows", [15, 200])
@pytest.mark.parametrize(
    "slips", [[0, 0, 0], [238], [2.38], [0.238, 0.251], [-9, -99], [-999], [9999], [0, 238, 2380], [-23.8]]
)
def test_slips_are_found_and_nothing_else(slips, rows, sign):
    values = np.r_[slips, np.nan, np.random.default_rng(1).normal(25, 1.5, rows).round(1)]
    assert list(np.flatnonzero(value_slips(sign * values))) == list(range(len(slips)))


def test_many_slips_do_not_hide_each_other():
    rng = np.random.default_rng(2)
    for share, factor in ((0.7, 0), (0.2, 10), (0.4, 0.01)):
        wrong = np.arange(100) < 100 * share
        assert (value_slips(rng.normal(25, 2, 100) * np.where(wrong, factor, 1)) == wrong).all()


def test_slips_are_found_among_scores_and_skewed_values():
    rng = np.random.default_rng(3)
    for sound, slip in (
        (rng.integers(0, 6, 80), 44),
        (rng.integers(1, 10, 80), 99),
        (rng.lognormal(size=80), -9),
    ):
        assert list(np.flatnonzero(value_slips(np.r_[slip, 1.0 * sound]))) == [0]


def leaves(rng, rows=60, bands=200):
    return rng.uniform(0.7, 1.3, (rows, 1)) * np.linspace(0.1, 0.5, bands) + rng.normal(
        0, 0.001, (rows, bands)
    )


@pytest.mark.parametrize("unit", [1, 100, 40_000])
def test_each_kind_of_faulty_spectrum_is_found(unit):
    spectra = unit * leaves(np.random.default_rng(4))
    spectra[0, 7], spectra[1, 9], spectra[2], spectra[5, 3], spectra[6] = 65535, -9999, 0, 50 * unit, np.nan
    spectra[3] *= 100
    spectra[4] /= 100
    slips, bands = spectrum_slips(spectra)
    assert list(np.flatnonzero(slips)) == [0, 1, 2, 3, 4, 5]
    assert list(bands[[0, 1, 5]]) == [7, 9, 3]


def test_mixed_materials_and_noisy_water_bands_are_no_slips():
    rng = np.random.default_rng(5)
    mixed, field = leaves(rng), leaves(rng)
    mixed[:5] /= 20
    field[:, 100:115] += 0.1 * rng.standard_cauchy((60, 15))
    for spectra in (mixed, field, mixed - mixed.mean(0), np.diff(mixed), mixed[:2], mixed[:, :1]):
        assert not spectrum_slips(spectra)[0].any()


@pytest.mark.parametrize("sign", [1, -1])
def test_a_few_zeros_are_found_in_a_trait_that_varies_widely(sign):
    rng = np.random.default_rng(6)
    for trait in (rng.gamma(9, 4, 180).round(2), rng.normal(350, 95, 1500).clip(60).round()):
        assert list(np.flatnonzero(value_slips(sign * np.r_[0, 0, 0, trait]))) == [0, 1, 2]


def test_a_heavy_tail_is_no_slip_but_a_zero_in_it_is():
    traits = 25 + 2 * np.random.default_rng(7).standard_t(3, (60, 1000))
    assert sum(value_slips(trait).any() for trait in traits) <= 3
    assert value_slips(np.r_[0, 0, 0, traits[0].clip(12)])[:3].all()


def test_one_band_that_leaps_out_of_a_spectrum_is_a_slip():
    spectra = leaves(np.random.default_rng(8))
    spectra[0, 50], spectra[1, 90], spectra[2, 20] = -1, -0.5, 10 * spectra[2, 20]
    spectra[3, 60:66] *= [1.5, 2.5, 4, 4, 2.5, 1.5]  # a peak of its own
    slips, bands = spectrum_slips(spectra)
    assert list(np.flatnonzero(slips)) == [0, 1, 2]
    assert list(bands[:3]) == [50, 90, 20]
