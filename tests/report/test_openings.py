"""A report's first sentence is the decision, and each number in its opening is that of the run's own files."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

import hsinet
from hsinet.report.grades import grade_of
from hsinet.report.page import Mark, Verdict, terminal_paragraphs

pytestmark = pytest.mark.usefixtures("without_pictures")

PLS = ["model=pls", "model.components=1"]
NUMBER = r"(?<![\w.=])-?\d[\d,]*(?:\.\d+)?%?"


def scanned(seed=0, rows=200, offset=0.0):
    """Spectra of one signal. It explains 0.91 of ``good``, 0.8 of ``fair``, 0.6 of ``rough`` and 0.34 of ``weak``."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=rows)
    spectra = 5 + offset + np.outer(signal, np.linspace(0.2, 0.5, 12)) + 0.02 * rng.normal(size=(rows, 12))
    table = pd.DataFrame(spectra, columns=range(900, 1020, 10))
    for name, r2 in {"good": 0.91, "fair": 0.8, "rough": 0.6, "weak": 0.34}.items():
        noise = rng.normal(size=rows)
        noise -= signal * (signal @ noise) / (signal @ signal)
        table[name] = 20 + r2**0.5 * signal / signal.std() + (1 - r2) ** 0.5 * noise / noise.std()
    kind = np.where(table["good"] > 20, "high", "low")
    return table.assign(id=[f"s{seed}x{row}" for row in range(rows)], family=np.arange(rows) // 5, kind=kind)


def check_opening(result, folder, *expected):
    """The page opens with the marked answer, whose numbers are ``expected``, in order and to the digits shown."""
    page = (folder / "report.html").read_text("utf-8")
    opening = page[page.index('<div class="answer') : page.index("<h2>")]
    text = html.unescape(re.sub("<.*?>", "", opening.replace("</span>", " ")))
    assert text.split() == " ".join(terminal_paragraphs(result.answer())).split()
    assert isinstance(result.answer()[0], Verdict)
    shown = re.findall(
        NUMBER, re.sub(r"(?<!\w)'.*?'", "", " ".join(result.answer()))
    )  # not those in quoted names
    assert len(shown) == len(expected), (shown, result.answer())
    for word, value in zip(shown, expected, strict=True):
        digits = word.rstrip("%,").replace(",", "")
        assert float(digits) == pytest.approx(
            value * (100 if "%" in word else 1), abs=0.501 * 10.0 ** -len(digits.partition(".")[2])
        )


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def half_width(model, table):
    predicted = hsinet.predict(model, table).predictions
    return (predicted["good_upper"] - predicted["good"])[0]


def numbers_of_training(folder, target):
    scores = metrics(folder)["models"]["pls"][target]
    held = pd.read_csv(folder / "predictions.csv").query("target == @target")
    held = held[["predicted", "observed"]].astype(float)
    miss = (held["predicted"] - held["observed"]).abs().quantile(0.9)
    return scores["rmse"], metrics(folder)["baseline"][target]["rmse"], scores["r2"], scores["rpd"], miss


def numbers_of_classes(folder):
    found = metrics(folder)
    scores = found["models"]["pls"]["kind"]
    least = min(row[name] / sum(row.values()) for name, row in found["confusion"]["kind"].items())
    return scores["accuracy"], scores["kappa"], found["baseline"]["kind"]["accuracy"], least


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openings") / "train"
    return hsinet.train(scanned(), "good", overrides=PLS, out=folder)


def test_a_score_is_graded_as_it_is_shown():
    numbers = [grade_of(rpd, classes=False) for rpd in (np.nan, 1.39, 1.4, 1.99, 2, 2.99, 2.998)]
    classes = [grade_of(kappa, classes=True) for kappa in (np.nan, 0.39, 0.4, 0.59, 0.6, 0.79, 0.8)]
    assert numbers == classes
    assert [sorted(set(numbers)).index(grade) for grade in numbers] == [0, 0, 1, 1, 2, 2, 3]


def test_train_says_what_each_target_is_good_for():
    summary, *verdicts = hsinet.train(scanned(), ["weak", "rough", "fair", "good"], overrides=PLS).answer()[
        :5
    ]
    uses = [
        "too weak even for",
        "only for rough screening",
        "for ranking but not",
        "good enough for measuring",
    ]
    for verdict, use in zip(verdicts, uses, strict=True):
        error = re.search(r"error \(RMSE\) of ([\d.]+\d)", verdict.decision)[1]
        assert use in verdict.decision
        assert re.search(
            rf"{verdict.split()[1]} \(RMSE {error}\), this model is [^;]*{use}", summary.decision
        )
    assert [verdict.mark for verdict in verdicts] == [Mark.NO, Mark.LIMITED, Mark.YES, Mark.YES]
    assert summary.mark is Mark.LIMITED


def test_a_grade_from_few_groups_is_said_to_be_unsure():
    few, many = (hsinet.train(scanned(rows=rows), "fair", overrides=PLS).answer()[0] for rows in (30, 2000))
    assert "With more samples, the model may prove" in few and "may prove" not in many


def test_train_on_numbers(trained):
    check_opening(trained, trained.folder, *numbers_of_training(trained.folder, "good"))


def test_train_on_classes_and_the_terminal(cli, tmp_path):
    scanned().to_csv(tmp_path / "t.csv", index=False)
    printed = cli("train", "t.csv", "--target", "kind", *PLS, "--out", "run").out
    run = hsinet.train(tmp_path / "t.csv", "kind", overrides=PLS)
    assert printed.startswith("✓ For kind in new family groups, this model is good enough for ")
    assert printed.startswith(terminal_paragraphs(run.answer())[0])
    assert terminal_paragraphs(run.answer(), "cp1252")[0].startswith("[yes] For kind")
    check_opening(run, tmp_path / "run", *numbers_of_classes(tmp_path / "run"))


def test_transfer_and_its_validation(trained, tmp_path):
    old = scanned(1, 30)
    new = scanned(1, 30, offset=0.3)
    new[900] += 0.2 * np.random.default_rng(0).normal(size=30)
    moved = hsinet.transfer(trained, new, old, method="offset", out=tmp_path / "moved")
    found = metrics(tmp_path / "moved")["targets"]["good"]
    assert moved.answer()[0].startswith("For good on the new instrument, this model is good enough for ")
    widths = half_width(moved, new), half_width(trained, old)
    errors = found["rmse"]["offset"], found["rmse"]["none"]
    check_opening(moved, tmp_path / "moved", *found["expected"].values(), 30, *errors, 0.9, *widths)

    checked = hsinet.validate(moved, scanned(2, 200, 0.3), out=tmp_path / "checked")
    scores = metrics(tmp_path / "checked")["models"]["pls"]["good"]
    check_opening(checked, tmp_path / "checked", scores["rmse"], 200, scores["expected_rmse"])
    assert found["expected"]["rmse"] == pytest.approx(scores["rmse"], rel=0.1)
    assert "training found" not in checked.answer()[0]  # what is expected is now the transfer's error


def test_numbers_and_classes_together_through_train_transfer_and_validate(tmp_path):
    run = hsinet.train(scanned(), ["good", "kind"], overrides=PLS, out=tmp_path / "run")
    good = numbers_of_training(run.folder, "good")
    kind = numbers_of_classes(run.folder)
    check_opening(run, run.folder, good[0], kind[0], *good, *kind)

    old = scanned(1, 30)
    new = scanned(1, 30, offset=0.3)
    new[900] += 0.5 * np.random.default_rng(0).normal(size=30)
    moved = hsinet.transfer(run, new, old, method="offset", out=tmp_path / "moved")
    found = metrics(tmp_path / "moved")["targets"]
    good = [*found["good"]["expected"].values(), 30, *reversed(found["good"]["rmse"].values()), 0.9]
    standards = pd.read_csv(tmp_path / "moved/standards.csv").query("target == 'kind'")
    agreeing = [
        (standards[column] == standards["reference"]).mean() for column in ("corrected", "uncorrected")
    ]
    kind = [*found["kind"]["expected"].values(), 30, *agreeing]
    widths = half_width(moved, new), half_width(run, old)
    check_opening(moved, tmp_path / "moved", good[0], kind[0], *good, *widths, *kind)

    checked = hsinet.validate(moved, scanned(2, 200, 0.3), out=tmp_path / "checked")
    good, kind = metrics(checked.folder)["models"]["pls"].values()
    expected = good["rmse"], 200, good["expected_rmse"], kind["accuracy"], 200, kind["expected_accuracy"]
    check_opening(checked, checked.folder, *expected)
    assert (
        found["kind"]["expected"]["accuracy"] == kind["expected_accuracy"] < numbers_of_classes(run.folder)[0]
    )
    assert found["kind"]["expected"]["accuracy"] == pytest.approx(kind["accuracy"], abs=0.05)
    assert found["kind"]["expected"]["kappa"] == pytest.approx(kind["kappa"], abs=0.1)


def test_a_weak_classifier_stays_weak_however_well_it_is_moved():
    table = scanned().assign(kind=lambda table: np.where(table["weak"] > 20, "high", "low"))
    table["kind"] = table["kind"].mask(table.index % 3 == 0, table["kind"].iloc[::-1].to_numpy())
    run = hsinet.train(table, "kind", overrides=PLS)
    old, new = scanned(1, 30), scanned(1, 30, offset=0.3)
    verdict = hsinet.transfer(run, new, old, method="offset").answer()[0]
    assert run.answer()[0].mark is verdict.mark is Mark.NO
    assert "class in 100% of scans" in verdict
    high = old["good"] > 20.8
    verdict = hsinet.transfer(run, new[high], old[high], method="offset").answer()[0]
    assert verdict.mark is Mark.LIMITED and "all of one class" in verdict


def test_samples_of_one_class_do_not_make_a_classifier_weak():
    run = hsinet.train(scanned(), "kind", overrides=PLS)
    verdict = hsinet.validate(run, scanned(2).query("good > 20.5")).answer()[0]
    assert verdict.mark is Mark.LIMITED and "all have the same lab value" in verdict.decision


def test_a_failed_validation(trained, tmp_path):
    new = scanned(2, 60)
    checked = hsinet.validate(trained, new.assign(good=new["good"] + 1), out=tmp_path / "checked")
    scores = metrics(checked.folder)["models"]["pls"]["good"]
    rows = pd.read_csv(checked.folder / "predictions.csv")
    off_line = rows["observed"] - np.polyval(
        np.polyfit(rows["predicted"], rows["observed"], 1), rows["predicted"]
    )
    faults = -scores["bias"], 0.9, scores["coverage"]
    errors = scores["rmse"], scores["expected_rmse"], off_line.std(ddof=2)
    check_opening(checked, checked.folder, *faults, 60, *errors)
    assert checked.answer()[0].mark is Mark.NO and "too low" in checked.answer()[0].decision


def test_bands_say_what_they_are_good_for(tmp_path):
    found = hsinet.bands(scanned(), ["good", "kind"], 1, out=tmp_path / "run")
    scores = pd.read_csv(tmp_path / "run/scores.csv").set_index(["target", "method"])
    good = scores["rmse"]["good"][["chosen", "even", "full"]].tolist()
    kind = scores["accuracy"]["kind"][["chosen", "even", "full"]].tolist()
    band = pd.read_csv(tmp_path / "run/bands.csv")["wavelength"].item()
    check_opening(found, tmp_path / "run", 1, band, good[0], kind[0], *good, *kind)
    weak = hsinet.bands(scanned(), "weak", 1).answer()[0]
    assert weak.mark is Mark.NO and "too weak even for rough screening" in weak


def test_inspect(tmp_path):
    table = scanned().assign(kind=np.where(np.arange(200) < 100, "a", "b"))
    table.iloc[100:, :12] += 0.4
    table.iloc[:2, 3:12] = 0
    table.iloc[2:5, :12] = np.nan
    found = hsinet.inspect(table, "kind", out=tmp_path / "run")
    faulty = pd.read_csv(tmp_path / "run/outliers.csv")["row"].nunique()
    sound = table[5:]
    spectra = sound.iloc[:, :12]
    between = spectra.groupby(sound["kind"]).transform("mean").var().sum() / spectra.var().sum()
    check_opening(found, tmp_path / "run", faulty, 197, *[0, 930, 1010] * faulty, between, 3)


def test_a_sweep_and_a_benchmark_of_classes(tmp_path):
    settings = ["model=pls", "model.components=1,2"]
    swept = hsinet.sweep(scanned(), "kind", overrides=settings, out=tmp_path / "sweep")
    trials = pd.read_csv(swept.folder / "trials.csv")
    check_opening(
        swept,
        swept.folder,
        2,
        5,
        trials["folds_won"][trials["best"]].item(),
        *numbers_of_classes(swept.folder),
    )

    given = {"model": "kernel_ridge", "overrides": ["benchmark.inputs=null"]}
    board = hsinet.benchmark(scanned(), ["good", "kind"], **given, out=tmp_path / "board")
    good, kind = pd.read_csv(board.folder / "leaderboard.csv").query("rank == 1")["score"]
    guess = metrics(board.folder)["baseline"]
    check_opening(
        board, board.folder, good, kind, good, guess["good"]["rmse"], kind, guess["kind"]["accuracy"]
    )


def test_a_suite_counts_its_wins_and_names_what_no_model_predicts(tmp_path):
    table = scanned(rows=60).assign(noise=np.random.default_rng(5).normal(size=60))
    table.iloc[:, :12] += np.random.default_rng(1).normal(size=(60, 1))  # one component is not enough
    for number in range(2):
        table[number * 10 :].to_csv(tmp_path / f"{number}.csv", index=False)
    suite = {
        "tables": [
            {"name": name, "table": f"{number}.csv", "target": ["good", "noise"]}
            for number, name in enumerate(["north", "south"])
        ],
        "models": {"pls": {"model": "pls"}, "short": {"model": "pls", "overrides": PLS[1:]}},
    }
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    found = hsinet.benchmark(
        suite=tmp_path / "suite.yaml", seeds=1, overrides=["benchmark.inputs=null"], out=tmp_path / "run"
    )
    tested = metrics(found.folder)
    board = pd.read_csv(found.folder / "leaderboard.csv")
    worse = (board["vs_reference"] == "worse").sum()
    best = min(tested["mean_ranks"].values())
    check_opening(found, found.folder, 2, best, tested["friedman"]["p"], worse, 4)
    assert found.answer()[-1] == "No model clearly beats a guess on north noise and south noise."


def test_a_sweep_does_not_choose_by_the_seventh_digit(tmp_path):
    settings = ["model=kernel_ridge", "model.alpha=0.01,0.01000001", "model.gamma=0.01"]
    swept = hsinet.sweep(scanned(), "fair", overrides=settings)
    assert swept.answer()[0].startswith("It does not matter which of these 2 settings you use")
    mattered = next(section for section in swept.page().sections if section.heading == "What mattered")
    assert mattered.parts[0] == "No setting made a clear difference."


def test_a_sweep_on_few_groups_does_not_advise_a_setting_with_twice_the_error():
    table = scanned(rows=40).assign(family=np.arange(40) // 10)
    table.iloc[:, :12] += np.random.default_rng(1).normal(size=(40, 1))
    settings = ["model=pls", "model.components=1,2", "split.folds=4"]
    swept = hsinet.sweep(table, "good", group="family", overrides=settings)
    assert swept.trials["vs_best"][0] == "within noise"
    assert swept.trials["inner_rmse"][0] > 2 * swept.trials["inner_rmse"][1]
    assert swept.answer()[0].startswith("Of 2 settings, use model.components=2: it has the least loss, but")


def test_a_sweep_names_its_ties_and_counts_every_folds_components(tmp_path):
    table = scanned()
    table.iloc[:, :12] += np.random.default_rng(1).normal(
        size=(200, 1)
    )  # a baseline, which takes a component
    settings = ["model=pls", "model.components=1,2,3,4"]
    swept = hsinet.sweep(table, "good", overrides=settings, out=tmp_path / "run")
    trials, choices = (pd.read_csv(tmp_path / f"run/{name}.csv") for name in ("trials", "choices"))
    assert trials["vs_best"][0] == "worse" and (trials["vs_best"] == "within noise").sum() == 2
    for count in trials["model.components"]:
        assert (f"model.components={count}" in swept.answer()[0]) == (count > 1)
    won = trials["folds_won"][trials["best"]].item()
    check_opening(swept, tmp_path / "run", 4, 2, 1, 5, won, *numbers_of_training(tmp_path / "run", "good"))
    used = choices["model.components"]
    assert used.nunique() > 1
    assert f"{used.min()} to {used.max()} in the folds" in (tmp_path / "run/report.html").read_text("utf-8")


def test_a_benchmark_and_a_suite(cli, tmp_path):
    given = {"model": "kernel_ridge", "overrides": ["benchmark.inputs=null"]}
    board = hsinet.benchmark(scanned(), "good", **given, out=tmp_path / "board")
    first = pd.read_csv(tmp_path / "board/leaderboard.csv").iloc[0]
    assert board.answer()[0].startswith(
        f"For good, {first['model']} comes first, and is good enough for measuring"
    )
    check_opening(
        board, tmp_path / "board", first["score"], metrics(tmp_path / "board")["baseline"]["good"]["rmse"]
    )

    scanned().to_csv(tmp_path / "t.csv", index=False)
    flags = ["--target", "good", "--model", "kernel_ridge", "--seeds", "1", "benchmark.inputs=null"]
    printed = cli("benchmark", "t.csv", *flags, "--out", "suite").out
    first = pd.read_csv(tmp_path / "suite/ranks.csv")["model"][0]
    assert printed.startswith(f"! {first} has the least error for good, but is not shown to be better")
    page = (tmp_path / "suite/report.html").read_text("utf-8")
    assert "suite/paper" in printed and "paper/" in page
    assert {"scores.csv", "scores.tex", "ratios-figure.svg", "ratios-figure.pdf"} <= set(
        re.findall('download="(.*?)"', page)
    )


def test_an_underfitted_network_is_marked_wherever_it_is_ranked():
    idle = ["model.lr=1e-9", "model.steps=2", "model.ensemble=1", "split.folds=2", "benchmark.inputs=null"]
    given = {"table": scanned(rows=60), "target": "good", "model": "conv1d"}
    trained = hsinet.train(**given, overrides=idle[:-1])
    assert any(text.startswith("The network is underfitted for good") for text in trained.answer())
    board = hsinet.benchmark(**given, overrides=idle)
    assert "clearly ahead of conv1d (underfitted)" in board.answer()[0]
    assert board.summary()["model"].tolist() == ["pls", "conv1d (underfitted)"]
    suite = hsinet.benchmark(**given, overrides=idle, seeds=1)
    assert suite.summary()["conv1d"][0].endswith("†") and "†" not in suite.summary()["pls"][0]
    assert suite.leaderboard["recipe"].tolist()[1] == board.leaderboard["recipe"][1]


def test_blup_and_select(tmp_path):
    rng = np.random.default_rng(0)
    plots = pd.DataFrame({"variety": np.tile([f"V{n}" for n in range(20)], 8), "block": np.arange(160) // 20})
    plots["yield"] = 50 + np.tile(2 * rng.normal(size=20), 8) + 3 * rng.normal(size=160)
    fitted = hsinet.blup(plots, "yield", "variety", "block", out=tmp_path / "blup")
    components = pd.read_csv(tmp_path / "blup/components.csv").iloc[0]
    check_opening(fitted, tmp_path / "blup", components["h2"], components["reliability"], 1)

    chosen = hsinet.select(plots, "yield", "variety", "block", out=tmp_path / "select")
    ranking = pd.read_csv(tmp_path / "select/ranking.csv")
    kept = ranking[ranking["selected"]]
    count = len(kept)
    errors = (kept["index_upper"] - kept["index_lower"]) / (2 * 1.96)
    above_average = ndtr((kept["index"] - ranking["index"].mean()) / errors).sum()
    chances = kept["chance_top"]
    certainty = above_average, count, chances.sum(), count, chances.min(), chances.max()
    gain = pd.read_csv(tmp_path / "select/gain.csv").iloc[0]
    check_opening(chosen, tmp_path / "select", count, 20, *certainty, gain["gain"], gain["percent"] / 100)
    assert chosen.answer()[0].decision.endswith(f"varieties: {', '.join(kept['group'])}.")
