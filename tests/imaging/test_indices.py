import numpy as np
import pytest

import hsinet
from hsinet.data.columns import role_of_header, trait_columns
from hsinet.errors import InputError
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.tables import read_table
from hsinet.imaging.indices import INDICES

# A leaf's reflectance, and each index worked out from it by its published formula.
LEAF = {
    480: 0.04,
    500: 0.05,
    531: 0.09,
    550: 0.1,
    570: 0.07,
    670: 0.05,
    680: 0.06,
    700: 0.125,
    709: 0.16,
    720: 0.25,
}
LEAF |= {750: 0.4, 754: 0.41, 790: 0.45, 800: 0.5, 860: 0.55, 900: 0.54, 970: 0.48, 1240: 0.45}
EXPECTED = {
    "ndvi": 9 / 11, "gndvi": 2 / 3, "ndre": 2 / 7, "cire": 1, "sr": 10, "savi": 9 / 14, "osavi": 45 / 71, "evi": 0.75,
    "mcari": 0.175, "mtci": 2.5, "pri": 0.125, "psri": 0.025, "ari": 2, "wi": 1.125, "ndwi": 0.1, "ngrdi": 1 / 3,
    "exg": 11 / 19,
}  # fmt: skip


def leaf(file, factor=1.0):
    write_envi(
        file, np.full((4, 6, len(LEAF)), list(LEAF.values()), np.float32) * np.float32(factor), list(LEAF)
    )
    return file


def test_indices_are_columns_of_traits_and_layers_of_maps(tmp_path):
    assert EXPECTED.keys() == INDICES.keys()
    every = [f"indices=[{','.join(INDICES).upper()}]"]
    table = read_table(hsinet.extract(leaf(tmp_path / "a.hdr"), overrides=every).table)
    assert table.facts[list(EXPECTED)].iloc[0].to_dict() == pytest.approx(EXPECTED, 1e-5)
    assert table.bands.wavelengths.tolist() == list(LEAF)
    assert set(EXPECTED) <= set(trait_columns(table)) and not any(map(role_of_header, EXPECTED))

    np.save(tmp_path / "mask.npy", np.arange(24).reshape(4, 6) > 0)
    out = tmp_path / "maps/a.hdr"
    files = hsinet.extract(tmp_path / "a.hdr", mask=tmp_path / "mask.npy", out=out, overrides=every).maps
    assert [file.name for file in files] == ["a.hdr", *(f"a_{name}.png" for name in EXPECTED)]
    layers = open_cube(out).values().reshape(24, -1)
    assert np.isnan(layers[0]).all()
    np.testing.assert_allclose(layers[1:], [list(EXPECTED.values())] * 23, 1e-5)


@pytest.mark.parametrize("out", ["t.csv", "map.hdr"])
def test_an_index_without_its_bands_or_its_scale_is_refused(tmp_path, out):
    write_envi(tmp_path / "five.hdr", np.ones((4, 4, 5), np.float32), [475, 560, 668, 717, 842])
    write_envi(tmp_path / "numbered.hdr", np.ones((4, 4, 900), np.float32), [])
    leaf(tmp_path / "counts.hdr", 10_000)
    for name, index, message in (
        ("five", "pri", "from 521 to 541 nm, and the nearest in .* is at 560"),
        ("five", "ndvii", "mean 'ndvi'"),
        ("numbered", "ndvi", "band_wavelengths="),
        ("counts", "evi", "scale=10000"),
    ):
        with pytest.raises(InputError, match=message):
            hsinet.extract(tmp_path / f"{name}.hdr", out=tmp_path / out, overrides=[f"indices=[{index}]"])
    hsinet.extract(tmp_path / "counts.hdr", out=tmp_path / out, overrides=["indices=[evi]", "scale=10000"])
