import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import hsinet
from hsinet.calibration.sampling import Pool, kennard_stone, pick_samples

NM = np.arange(1100, 1400, 10)
STORED = Path(__file__).parents[1] / "stored/0.1"


def mixtures(rows, seed=0, fourth=0.0):
    rng = np.random.default_rng(seed)
    amounts = np.c_[rng.normal(1, 0.1, (rows, 3)), fourth * rng.normal(1, 0.2, rows)]
    x = amounts @ np.exp(-(((NM - np.c_[[1150, 1240, 1340, 1290]]) / 30) ** 2)) + rng.normal(
        0.5, 1e-3, (rows, 30)
    )
    facts = pd.DataFrame({"id": [f"{seed}-{row}" for row in range(rows)], "oil": amounts[:, 0]})
    return facts.join(pd.DataFrame(x, columns=NM.astype(str)))


def test_each_pick_lowers_the_summed_variance_most():
    scores = np.random.default_rng(0).normal(size=(18, 3))
    unit = scores / np.sqrt(np.median((scores**2).sum(1)))
    reach = 3**0.5 * cdist(unit, unit) / 1.5
    prior, noise = 1 + (unit @ unit.T + (1 + reach) * np.exp(-reach)) / 2, 0.15 * (1 + (unit**2).sum(1))

    def left(rows):
        return np.trace(
            prior - prior[:, rows] @ np.linalg.solve(prior[rows][:, rows] + np.diag(noise[rows]), prior[rows])
        )

    expected = [0, 1]
    for _ in range(8):
        expected.append(min(set(range(18)) - set(expected), key=lambda row: left([*expected, row])))
    assert pick_samples(Pool(scores, np.zeros(18, int), np.arange(18) < 2), 8)[0].tolist() == expected[2:]


def test_kennard_stone_takes_the_farthest():
    assert list(kennard_stone(np.c_[[0.0, 1, 4, 6, 10]], 4)) == [4, 0, 2, 3]


def test_a_large_pool_keeps_its_rare_kinds_and_small_groups():
    scores = np.random.default_rng(0).normal(size=(20_000, 4))
    scores[:15] += 12
    groups = np.r_[np.zeros(19_998, int), 1, 2]
    picked = pick_samples(Pool(scores, groups, np.zeros(20_000, bool)), 12)[0]
    assert len(set(picked)) == 12 and (picked < 15).any() and set(groups[picked]) == {0, 1, 2}


def test_picks_are_samples_spread_over_the_groups_and_no_bad_scans():
    table = mixtures(60).assign(family=np.repeat(list("abcd"), [45, 5, 5, 5]))
    table.loc[0, NM.astype(str)] = 0.0
    table.loc[1, "1200"] = np.nan
    table.loc[2, NM.astype(str)] += np.random.default_rng(0).normal(0, 0.3, 30)
    result = hsinet.sample(pd.concat([table, table]), 12)
    assert result.picks["group"].value_counts().tolist() == [3] * 4 and result.picks["id"].is_unique
    assert not {"0-0", "0-1", "0-2"} & set(result.picks["id"]) and "'0-2'" in result.notes[-1]


def test_assayed_samples_come_last():
    table = mixtures(30)
    table.loc[:4, "oil"] = np.nan
    result = hsinet.sample(table, 7, target="oil")
    assert sorted(result.picks["row"][:5]) == [0, 1, 2, 3, 4] and "last 2 picks" in result.notes[-1]


@pytest.mark.parametrize("assay", [lambda oil: oil, lambda oil: np.where(oil > 1, "rich", "poor")])
def test_the_samples_of_a_lab_sheet_are_skipped_without_a_target(assay):
    table = mixtures(60)
    scans = table.drop(columns="oil")
    first = hsinet.sample(scans, 10).picks["id"]
    lab = table.assign(oil=assay(table["oil"])).loc[table["id"].isin(first), ["id", "oil"]]
    field = table[["id"]].assign(height=table["oil"].mask(table.index < 3), block=table.index % 4)
    right = hsinet.sample(scans, 10, join=lab, target="oil").picks["id"]
    assert not right.isin(first).any()
    for sheets in ([lab], [field, lab]):
        assert hsinet.sample(scans, 10, join=sheets).picks["id"].equals(right)


def test_a_model_prefers_what_it_has_not_seen():
    run = hsinet.train(mixtures(40), "oil", overrides=["model=pls", "split.folds=2"])
    table = pd.concat([mixtures(40), mixtures(200, 1), mixtures(20, 2, fourth=0.05)]).drop(columns="oil")
    guided, blind = (hsinet.sample(table, 10, model=model).picks["id"].str[0] for model in (run, None))
    assert (guided == "2").sum() >= 8 > 4 > (blind == "2").sum()
    assert not (hsinet.sample(table, 220, model=run).picks["id"].str[0] == "0").any()


def test_a_ranking_prefers_the_families_in_doubt(tmp_path):
    chances = {"007": 1.0, "b": 0.97, "c": 0.5, "d": 0.4, "e": 0.0}
    ranking = {"group": chances.keys(), "chance_top": chances.values(), "index_lower": 0, "index_upper": 1}
    pd.DataFrame(ranking).to_csv(tmp_path / "ranking.csv", index=False)
    table = mixtures(50).assign(family=np.repeat(list(chances), 10))
    assert hsinet.sample(table, 6, model=tmp_path).picks["group"].value_counts().to_dict() == {"c": 3, "d": 3}
    with pytest.raises(hsinet.InputError, match="none of the run's families"):
        hsinet.sample(table.assign(family="x" + table["family"]), 6, model=tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"), [(["-n", "31"], "more than the 30"), (["-n", "0"], "whole number")]
)
def test_a_count_that_cannot_be_met_is_refused(cli, flags, message):
    mixtures(30).to_csv("scans.csv", index=False)
    done = cli("sample", "scans.csv", *flags, "--out", "picks.csv")
    assert done.status == 2 and message in done.err


def test_it_runs_without_torch(tmp_path):
    code = f"import sys, hsinet; hsinet.sample({str(STORED / 'trial.csv')!r}, 5); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
