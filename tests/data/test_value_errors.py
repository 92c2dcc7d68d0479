import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.studies.data_errors import CLEAN, Trial
from hsinet.data.value_errors import _PENALTIES, Evidence, Finding, _Ridge, judge_values


def errors(values, **evidence):
    findings = judge_values(np.asarray(values, float), Evidence(**evidence))
    return np.flatnonzero(findings >= Finding.CONTRADICTED_BY_SPECTRUM).tolist()


def spectra_of(values, rng):
    """Spectra with one band of the trait, on a baseline that varies."""
    band = np.exp(-(np.linspace(-3, 3, 30) ** 2))
    signal = values / np.median(values) + 0.05 * rng.normal(size=len(values))
    baseline = rng.normal(0.5, 0.02, (len(values), 1))
    return baseline + 0.05 * signal[:, None] * band + rng.normal(0, 1e-3, (len(values), 30))


@pytest.mark.parametrize("kind", CLEAN)
def test_clean_traits_are_seldom_doubted(kind):
    rng = np.random.default_rng(0)
    trials = [Trial(rng, 30, 5) for _ in range(15)]
    doubted = [
        bool(errors(np.round(draw(t), 2), groups=t.family)) for draw in CLEAN[kind].values() for t in trials
    ]
    assert np.mean(doubted) <= 0.03


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("rows", [15, 200])
@pytest.mark.parametrize(
    "wrong", [[0, 0, 0], [238], [2.38], [0.238, 0.251], [-9, -99], [-999], [9999], [0, 238, 2380], [-23.8]]
)
def test_errors_are_found_and_nothing_else(wrong, rows, sign):
    values = np.r_[wrong, np.nan, np.random.default_rng(1).normal(25, 1.5, rows).round(1)]
    assert errors(sign * values) == list(range(len(wrong)))


def test_many_errors_do_not_hide_each_other():
    rng = np.random.default_rng(2)
    for share, factor in ((0.7, 0), (0.2, 10), (0.4, 0.01)):
        for wrong in (np.arange(100) < 100 * share, rng.random(100) < share):
            values = rng.normal(25, 2, 100) * np.where(wrong, factor, 1)
            assert errors(values) == np.flatnonzero(wrong).tolist()


def test_errors_are_found_among_scores_and_skewed_values():
    rng = np.random.default_rng(3)
    for sound, wrong in (
        (rng.integers(0, 6, 80), 44),
        (rng.integers(1, 10, 80), 99),
        (rng.lognormal(size=80), -9),
    ):
        assert errors(np.r_[wrong, sound]) == [0]


def test_swapped_digits_are_found_in_a_narrow_trait():
    assert errors(np.r_[52.3, np.random.default_rng(4).normal(25, 2, 150)]) == [0]


def test_an_error_beyond_a_second_mode_is_found():
    trial = Trial(np.random.default_rng(5), 40, 5)
    values = np.where(trial.z > 1, 45 + 3 * trial.z, trial.lognormal(0.4, 0.5))
    values[row := int(trial.z.argmax())] *= 10
    assert errors(values, groups=trial.family) == [row]


def test_relatives_and_sites_show_an_error_that_the_column_hides():
    rng = np.random.default_rng(6)
    family, site = np.repeat(np.arange(30), 6), np.tile([0, 1], 90)
    values = np.exp(np.linspace(0, 2, 30)[family] + 1.2 * site + rng.normal(0, 0.15, 180))
    values[0] *= 10
    assert errors(values) == []
    assert errors(values, groups=family, places=site) == [0]


def test_relatives_confirm_a_mode_that_looks_like_another_unit():
    rng = np.random.default_rng(7)
    family = np.repeat(np.arange(30), 5)
    high = np.isin(family, [3, 11, 22])
    values = rng.normal(2, 0.2, 150) * np.where(high, 10, 1)
    assert errors(values, groups=family) == []
    assert errors(values, groups=rng.permutation(family)) == np.flatnonzero(high).tolist()


def test_a_run_of_rows_in_another_unit_is_not_confirmed_by_its_own_families():
    family = np.repeat(np.arange(30), 5)
    values = np.random.default_rng(8).normal(25, 2, 150) * np.where(family >= 20, 10, 1)
    assert errors(values, groups=family) == list(range(100, 150))


def test_a_spectrum_confirms_a_lone_value_or_does_not():
    rng = np.random.default_rng(9)
    ordinary = rng.normal(2, 0.2, 80)
    high = ordinary * np.where(np.arange(80) == 5, 10, 1)
    assert judge_values(high, Evidence(spectra=spectra_of(high, rng)))[5] == Finding.CONFIRMED_BY_SPECTRUM
    assert judge_values(high, Evidence(spectra=spectra_of(ordinary, rng)))[5] == Finding.CONTRADICTED


def test_a_spectrum_shows_a_lost_decimal_point_in_a_wide_trait():
    rng = np.random.default_rng(10)
    true = rng.lognormal(2, 0.8, 150)
    row = int(np.argsort(true)[60])
    values = true * np.where(np.arange(150) == row, 10, 1)
    assert errors(values) == []
    assert errors(values, spectra=spectra_of(true, rng)) == [row]


def test_zeros_in_a_wide_trait_are_named_and_their_spectra_decide():
    rng = np.random.default_rng(11)
    full = rng.gamma(12, 3, 180)
    values = np.where(np.arange(180) % 15 == 0, 0, full)
    for spectra, finding in (
        (None, Finding.UNUSUAL),
        (spectra_of(values, rng), Finding.ORDINARY),
        (spectra_of(full, rng), Finding.CONTRADICTED_BY_SPECTRUM),
    ):
        assert set(judge_values(values, Evidence(spectra=spectra))[values == 0]) == {finding}


def test_a_left_out_prediction_equals_a_refit_without_the_sample():
    from sklearn.linear_model import Ridge

    rng = np.random.default_rng(12)
    x = rng.normal(size=(25, 4))
    y = x @ [1, 2, 0, 0] + rng.normal(size=25)
    z = (x - x.mean(0)) / x.std(0)

    def refits(penalty):
        fits = (Ridge(25 * penalty).fit(np.delete(z, row, 0), np.delete(y, row)) for row in range(25))
        return np.array([fit.predict(z[[row]])[0] for row, fit in enumerate(fits)])

    best = min(map(refits, _PENALTIES), key=lambda predicted: np.abs(predicted - y).mean())
    np.testing.assert_allclose(_Ridge(x, np.arange(25)).predict(y), best, atol=1e-8)


@pytest.mark.filterwarnings("error")
@given(
    st.lists(
        st.sampled_from([0, 0, 1, 2.5, 3, 7, -4, 24, 25, 26, 27, 240, 1e9, 1e-9, -99, np.nan]), max_size=40
    ),
    st.integers(0, 99),
)
def test_any_column_can_be_judged_and_a_gap_is_never_an_error(values, seed):
    rng, values = np.random.default_rng(seed), np.array(values, float)
    evidence = Evidence(
        rng.integers(0, 4, len(values)), rng.integers(0, 2, len(values)), rng.random((len(values), 3))
    )
    assert not judge_values(values, evidence)[np.isnan(values)].any()
