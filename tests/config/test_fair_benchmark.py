import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.config.space import BenchmarkSpace, treatment_name

pytestmark = pytest.mark.usefixtures("without_pictures")


def offered(model, *overrides):
    space = BenchmarkSpace(overrides, None)
    return [treatment_name(space.config(*place)) for place in space.grid([model])]


def test_every_model_is_offered_the_same_treatments():
    assert offered("mlp") == offered("conv1d") == ["as measured", "with and without SNV + 1st derivative"]
    assert offered("pls") == ["as measured", "1st derivative", "SNV + 1st derivative"]
    assert offered("auto") == ["its own views"]
    assert offered("mlp", "preprocess=snv") == offered("pls", "preprocess=snv") == ["SNV"]
    assert offered("pls", "experiment=eucalyptus") == ["2nd derivative"]
    assert offered("pls", "benchmark.inputs=null") == ["as measured"]


def test_pls_takes_the_treatment_that_it_needs_and_the_leaderboard_names_it():
    random, nm = np.random.default_rng(0), np.arange(1000, 1400, 10)
    y = random.random(60)
    spectra = np.sin(nm / 30) + y[:, None] * np.exp(-(((nm - 1200) / 30) ** 2))
    spectra = spectra * random.uniform(0.3, 3, (60, 1)) + random.normal(0, 1e-3, spectra.shape)
    table = pd.DataFrame(spectra, columns=nm).assign(y=y)
    fair, plain = (
        hsinet.benchmark(table, "y", model="pls", overrides=lines).leaderboard.iloc[0]
        for lines in ([], ["benchmark.inputs=null"])
    )
    assert (fair["inputs"], plain["inputs"]) == ("SNV + 1st derivative", "as measured")
    assert fair["score"] < plain["score"] / 3
    assert (
        hsinet.benchmark(table.iloc[:, -4:], "y", model="pls").leaderboard["score"].notna().all()
    )  # three bands
    with pytest.raises(hsinet.InputError, match="inputs has no effect"):
        hsinet.benchmark(table, "y", model="pls", overrides=["preprocess=snv", "benchmark.inputs=[msc]"])
