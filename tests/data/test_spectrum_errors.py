import numpy as np
import pytest

from hsinet.data.spectrum_errors import Fault, find_faulty_spectra, find_spikes


def leaves(rng, rows=60, bands=200):
    shape = np.linspace(0.1, 0.5, bands)
    return rng.uniform(0.7, 1.3, (rows, 1)) * shape + rng.normal(0, 0.001, (rows, bands))


def strays(spectra):
    return list(find_spikes(spectra, np.ones(len(spectra), bool)))


@pytest.mark.parametrize("unit", [1, 100, 40_000])
def test_each_kind_of_faulty_spectrum_is_found(unit):
    spectra = unit * leaves(np.random.default_rng(4))
    spectra[0, 7] = 65535
    spectra[1, 9] = -9999
    spectra[2] = 0
    spectra[3] *= 100
    spectra[4] /= 100
    spectra[5, 100:] = 0
    spectra[6] = np.nan
    faults = find_faulty_spectra(spectra)
    assert [fault.kind for fault in faults.values()] == ["code", "code", "flat", "scale", "scale", "dead"]
    assert [faults[row].first_band for row in (0, 1, 5)] == [7, 9, 100]


@pytest.mark.parametrize("bands", [5, 30, 200])
@pytest.mark.parametrize("stretch", [(0, 0.4), (0.4, 0.8), (0.6, 1)])
@pytest.mark.parametrize("noise", [0, 2e-4])
@pytest.mark.parametrize("rows", [1, 25])
def test_a_dead_stretch_is_found_wherever_it_lies(bands, stretch, noise, rows):
    rng = np.random.default_rng(1)
    spectra = leaves(rng, bands=bands)
    first, stop = (round(share * bands) for share in stretch)
    spectra[:rows, first:stop] = rng.normal(0, noise, (rows, stop - first))
    assert find_faulty_spectra(spectra) == dict.fromkeys(range(rows), Fault("dead", first, stop - 1))


def test_a_dead_stretch_is_found_at_full_scale_and_in_centred_spectra():
    spectra = leaves(np.random.default_rng(2))
    spectra[3, 120:] = 1
    centred = (spectra - spectra.mean(1, keepdims=True))[4:]
    centred[3, 150:] = 0
    assert list(find_faulty_spectra(spectra)) == list(find_faulty_spectra(centred)) == [3]


def test_true_spectra_of_many_kinds_are_not_faulty():
    rng = np.random.default_rng(5)
    mixed, field, water, blanked = (leaves(rng) for _ in range(4))
    mixed[:5] /= 20
    field[:, 100:115] += 0.1 * rng.standard_cauchy((60, 15))
    water[:5] = (np.linspace(0.08, -0.08, 200) + rng.normal(0, 0.001, (5, 200))).clip(0)
    blanked[:, 80:130] = 0
    treated = mixed.round(2), mixed - mixed.mean(0), np.diff(mixed)
    for spectra in (mixed, field, water, blanked, *treated, mixed[:2], mixed[:, :1]):
        assert not find_faulty_spectra(spectra)
        assert not strays(spectra)


def test_a_reading_that_leaps_out_is_a_stray_and_no_faulty_scan():
    spectra = leaves(np.random.default_rng(8))
    spectra[0, 50] = -1
    spectra[1, [0, 90]] = 30, -0.5
    spectra[2, 20] *= 10
    spectra[3, 60:66] *= [1.5, 2.5, 4, 4, 2.5, 1.5]  # a peak of its own
    assert not find_faulty_spectra(spectra)
    assert strays(spectra) == [(0, 50), (1, 0), (1, 90), (2, 20)]


@pytest.mark.parametrize("bands", [3, 8, 20, 30, 100])
def test_noise_and_rounding_make_no_dead_stretch(bands):
    rng = np.random.default_rng(bands)
    for rows in (30, 300, 3000):
        uniform, normal = rng.random((rows, bands)), rng.normal(size=(rows, bands))
        for spectra in (
            uniform,
            normal,
            uniform.round(2),
            np.abs(normal),
            rng.integers(0, 256, (rows, bands)),
        ):
            assert "dead" not in [fault.kind for fault in find_faulty_spectra(1.0 * spectra).values()]
