import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hsinet
from hsinet.commands import suite as running
from hsinet.config.suite import read_plan
from hsinet.evaluation.comparison import compare_across_tables

pytestmark = pytest.mark.usefixtures("without_pictures")

SUITE = r"""
seeds: 2
overrides: [benchmark.inputs=null, split.folds=3]
models:
  - pls
  - {name: "one_& only", model: pls, overrides: [model.components=1]}
tables:
  - name: 50% of $site #1
    table: data/trial.csv
    target: lignin
    group: family
    published:
      lignin: {score: 0.01, citation: 'Smith & Co_{2020} \input{x}'}
  - {name: "[fixed]", table: data/trial.csv, target: [lignin, grade], group: family, test: {batch: 2}}
"""


@pytest.fixture(scope="module")
def file(trial_table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    (folder / "data").mkdir()
    trial_table.to_csv(folder / "data/trial.csv", index=False)
    (folder / "suite.yaml").write_text(SUITE)
    return folder / "suite.yaml"


@pytest.fixture(scope="module")
def suite(file):
    return hsinet.benchmark(suite=file, out=file.parent / "run")


def test_scores_are_those_of_train_with_each_seed(suite, trial_table):
    def trained(target, *overrides, **flags):
        run = hsinet.train(trial_table, target, group="family", overrides=["model=pls", *overrides], **flags)
        return run.metrics["models"]["pls"]

    board = pd.read_csv(suite.folder / "leaderboard.csv")
    plain, single = (
        [trained("lignin", "split.folds=3", f"seed={seed}", *more)["lignin"]["rmse"] for seed in (0, 1)]
        for more in ([], ["model.components=1"])
    )
    expected = [
        np.mean(single),
        np.std(single, ddof=1),
        np.mean(single) / np.mean(plain),
        np.mean(single) / 0.01,
    ]
    assert list(board.loc[1, ["score", "sd", "ratio", "ratio_to_published"]]) == pytest.approx(expected)
    fixed = suite.scores.query("table == '[fixed]' and model == 'pls' and seed == 0")
    found = trained(["lignin", "grade"], test="batch=2")
    assert list(fixed["score"]) == pytest.approx([found["lignin"]["rmse"], found["grade"]["accuracy"]])
    ratios = board.query("model != 'pls' and metric == 'rmse'")["ratio"]
    assert suite.ranks.set_index("model").loc["one_& only", "ratio"] == pytest.approx(stats.gmean(ratios))
    assert "behind the published figure on 50% of $site lignin" in suite.answer()[-1]
    assert (suite.folder / "paper/ranks.pdf").read_bytes().startswith(b"%PDF")
    assert (
        r"Smith \& Co\_\{2020\} \textbackslash{}input" in (suite.folder / "paper/published.tex").read_text()
    )


def test_a_suite_resumes_and_reuses_only_what_is_unchanged(cli, file, suite, monkeypatch):
    fit, fitted = running._fit, []

    def failing(entry, *rest):
        fitted.append(entry.key)
        if len(fitted) == 2:
            raise OSError("cut short")
        fit(entry, *rest)

    monkeypatch.setattr(running, "_fit", failing)
    words = [
        "benchmark",
        "--suite",
        file,
        "split.folds=4",
        "--seeds",
        1,
        "--reuse",
        suite.folder,
        "--out",
        "run",
    ]
    assert cli(*words).status == 2
    assert (done := cli(*words)).status == 0, done.err
    assert (len(fitted), len(set(fitted))) == (5, 4)  # only the one that was cut short is fitted again
    scores, before = pd.read_csv("run/scores.csv")["score"], suite.scores.query("seed == 0")["score"]
    assert list(np.isclose(scores, before)) == [False, False, True, True, True, True]
    assert not list(Path().glob(".journal*"))
    again = hsinet.benchmark(suite=file, seeds=1, reuse=suite.folder)
    assert (len(fitted), list(again.scores["score"])) == (5, list(before))


def test_seeds_on_one_table_are_repeats(cli, file):
    table = [file.parent / "data/trial.csv", "--target", "lignin", "--model", "pls"]
    assert (done := cli("benchmark", *table, "seed=3,5", "--out", "run")).status == 0, done.err
    assert json.loads(Path("run/metrics.json").read_text())["seeds"] == [3, 5]
    assert pd.read_csv("run/scores.csv")["score"].nunique() == 2
    assert "±" in done.out


@pytest.mark.parametrize("seed", range(4))
def test_the_tests_across_tables_agree_with_scipy(seed):
    errors = np.random.default_rng(seed).integers(1, 6 if seed % 2 else 10**6, (9, 4)) * [1, 1, 1, 2.0]
    frame = pd.DataFrame(errors, pd.MultiIndex.from_product([range(9), ["y"]]), list("abcd"))
    found = compare_across_tables(frame, "a")
    assert (found.friedman, found.p) == pytest.approx(tuple(stats.friedmanchisquare(*errors.T)))
    assert list(found.mean_ranks) == pytest.approx(stats.rankdata(errors, axis=1).mean(0))
    assert found.critical_difference == pytest.approx(
        2.569 * (4 * 5 / 54) ** 0.5, rel=1e-3
    )  # Demšar's table 5
    if not seed % 2:
        assert found.p_vs_reference["d"] == pytest.approx(
            stats.wilcoxon(np.log(errors[:, 3] / errors[:, 0])).pvalue
        )
    twice = pd.concat([frame, frame.rename({"y": "copy"}, level=1)])
    assert compare_across_tables(twice, "a").p == pytest.approx(found.p)


def test_values_stay_as_they_are_written(tmp_path):
    (file := tmp_path / "s.yaml").write_text(
        "tables: {a: {table: t.csv, target: N, where: {ok: no, tree: [007]}}}"
    )
    [table] = read_plan(file).tables
    assert (table.given.target, table.given.table.where) == (["N"], ["ok=no", "tree=007"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    group:", "    grup:", "table 1: There is no key 'grup'. Did you mean 'group'"),
        ("seeds: 2", "seeds: 2\nseeds: 3", "the key seeds is listed 2 times"),
        ("seeds: 2", "seeds: 0", "seeds must be a whole number"),
        ("seeds: 2", "seeds: [", "not valid YAML"),
        ("lignin: {", "lignon: {", "Did you mean 'lignin'"),
        ("  - pls", "  - plss", "There is no model 'plss'"),
        ("model.components=1", "model.component=1", "one_& only: benchmark has no setting"),
        ("model.components=1", "split.folds=4", "does not belong here"),
        ("model.components=1", "model._target_=my.Own", "could run code"),
        ("split.folds=3", "launcher=dask", "on the command line"),
        ("split.folds=3", "trainer.max_epochs=3", "has no effect except on networks"),
        ("{batch: 2}", "{batch: 9}", r"\[fixed\]: --test batch=9 matches no row"),
    ],
)
def test_a_mistake_is_named_before_any_fit(file, monkeypatch, old, new, message):
    monkeypatch.delattr(running, "_fit")
    (changed := file.with_name("changed.yaml")).write_text(SUITE.replace(old, new))
    with pytest.raises(hsinet.InputError, match=message):
        hsinet.benchmark(suite=changed)


def test_a_tables_flag_is_refused_beside_a_suite(cli, file):
    assert "each table has its own --group" in cli("benchmark", "--suite", file, "--group", "family").err
