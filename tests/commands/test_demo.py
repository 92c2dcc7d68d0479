"""The demo, and the manual's three tutorials. Two of them use the demo's files."""

import shlex
from pathlib import Path

import pandas as pd
import pytest

from hsinet.nn.network import NetworkModel
from hsinet.simulation.trial import simulate_trial
from tests.test_docs import ROOT, examples

pytestmark = pytest.mark.usefixtures("without_pictures")


def follow(tutorial, cli):
    """Run a tutorial's commands after its first, which is the demo. Returns its text and all that they print."""
    page = ROOT / "docs" / f"tutorial-{tutorial}.md"
    demo, *commands = (shlex.split(text) for _, text in examples(page))
    assert demo == ["hsinet", "demo", "--out", "demo"]
    printed = ""
    for _, *words in commands:
        done = cli(*words)
        assert done.status == 0, done.err
        printed += done.out
    return page.read_text("utf-8"), printed


def test_the_demo_finds_the_better_families_and_the_tutorials_continue_from_it(cli, tmp_path):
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

    Path("my demo").rename("demo")
    text, printed = follow("breeder", cli)
    assert "Keep these 5 of 28" in printed
    best = pd.read_csv("runs/best/ranking.csv", index_col="group").query("selected")
    assert list(best.index[~best["assayed"]]) == ["F26"] and "F26 has no lab values" in text
    h2 = pd.read_csv(next(Path("runs").glob("blup*")) / "components.csv")["h2"]
    assert all(f"is {value:.2f}" in text for value in h2)

    text, printed = follow("lab", cli)
    assert "RMSE) of 5.2" in printed and "error is 5.2 mg/g" in text
    assert "error of 6.0 mg/g" in text and "RMSE) of 5.97" in printed
    for claim in ("All 336 scans", "good enough for ranking but not", "still holds", "F28-2"):
        assert claim in printed


def test_the_researchers_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    few_steps = property(lambda self: 20, lambda self, steps: None)
    monkeypatch.setattr(NetworkModel, "steps", few_steps, raising=False)
    names = {}
    for _, code in examples(ROOT / "docs/tutorial-researcher.md"):
        exec(code, names)
    assert set(names["result"].leaderboard["model"]) == {"SmallCNN", "pls", "auto"}
    assert Path("runs/models/report.html").exists()
