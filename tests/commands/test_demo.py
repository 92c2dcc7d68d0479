import shlex

import pandas as pd
import pytest

from hsinet.simulation.trial import simulate_trial

pytestmark = pytest.mark.usefixtures("without_pictures")


def test_the_demo_finds_the_better_families_and_its_commands_work_as_printed(cli, tmp_path):
    done = cli("demo", "--out", "my demo")
    assert done.status == 0 and "my demo/report.html" in done.out
    ranking = pd.read_csv(tmp_path / "my demo/ranking.csv", index_col="group")
    assert (len(ranking), ranking["assayed"].sum(), ranking["selected"].sum()) == (28, 24, 6)
    truth = simulate_trial(28, 12, bands=61, unassayed=4, seed=1, h2=(0.6, 0.9)).effects
    merit = (truth / truth.std()).mul([-1 if "lignin" in name else 1 for name in truth]).mean(axis=1)
    assert ranking["index"].corr(merit) > 0.7
    assert "Spectra can rank" in done.out and ranking.index_lower.max() > ranking.index_upper.min()
    extract, select = (shlex.split(line)[2:] for line in done.err.splitlines() if line.startswith("$ hsinet"))
    assert (
        cli(*extract).status
        == cli(*select, "split.repeats=1", "comparators=[]", "--out", "again").status
        == 0
    )
    again = pd.read_csv(tmp_path / "again/ranking.csv", index_col="group")
    assert again["index"].corr(ranking["index"]) > 0.99
