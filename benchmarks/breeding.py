"""Benchmarks of REML against lme4, and of ``select`` against a scikit-learn script of the slash pine paper's
protocol.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import hsinet
from benchmarks import held_out, trials
from benchmarks.checks import Same
from benchmarks.harness import Answered, Case, Reported, Sampled, hsinet_command, printed, process
from hsinet.breeding.family_model import Design, fit_reml
from hsinet.breeding.mixed_model import bootstrap_within_families
from hsinet.selection.outer_folds import FRCF
from hsinet.simulation.trial import simulate_trial

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"
FORMULA = "y ~ block + (1|family) + (1|family:block)"
SEED = 2027


def design_of(table):
    """The family and block codes of a table with the columns ``family`` and ``block``."""
    family, families = pd.factorize(table["family"])
    block, blocks = pd.factorize(table["block"])
    return Design(family, block, len(families), len(blocks))


def lme4(file, formula=FORMULA):
    """Fit ``formula`` to a CSV file with R's lme4. Returns the numbers that the script prints, and its seconds."""
    return printed(process("Rscript", Path(__file__).parent / "peers" / "lme4.R", file, formula)().stdout)


def one_fit(file, formula=FORMULA):
    """The benchmark of one REML fit of families in blocks, by hsinet and by lme4.

    The compared result is the family share of the variance, followed by the BLUPs in SDs of the values.
    """
    table = pd.read_csv(file)
    units = np.r_[1, np.full(table["family"].nunique(), table["y"].std())]

    def in_r():
        answer, seconds = lme4(file, formula)
        return answer / units, seconds

    return {
        "hsinet": Answered(
            lambda: fit_reml(design_of(table).cells(table[["y"]].to_numpy())),
            lambda fit: np.r_[fit.family_share, fit.blup[0]] / units,
        ),
        "lme4": Reported(in_r),
    }


def reference(name, folder):
    """The benchmark of one REML fit on the stored reference trial ``name``, with that trial's lme4 formula."""
    return one_fit(REFERENCE / f"{name}.csv", json.loads((REFERENCE / f"{name}.json").read_text())["formula"])


def lab_file(folder, families, trees):
    """The path of a simulated trial's CSV file (``family``, ``block``, ``y``),
    which is written if it is not there yet.
    """
    file = folder / f"lab-{families}-{trees}.csv"
    if not file.exists():
        table = simulate_trial(families, trees, blocks=5, bands=1, tissues=(), seed=SEED).table
        table[["family", "block", "lignin"]].rename(columns={"lignin": "y"}).to_csv(file, index=False)
    return file


def large(folder):
    """The benchmark of one REML fit on a simulated trial of 2,000 families with 50 trees each."""
    return one_fit(lab_file(folder, 2000, 50))


def whole_blup(families, trees, folder):
    """The benchmark of the whole ``hsinet blup`` command, from start to report, on a simulated trial."""
    file = lab_file(folder, families, trees)
    flags = ["--target=y", "--group=family", "--block=block", "--out", folder / "blup", "--overwrite"]
    return {"hsinet": hsinet_command("blup", file, *flags)}


def bootstrap(folder):
    """The benchmark of the bootstrap within families, by hsinet and by lme4.

    lme4 is timed on the first 20 of hsinet's 200 draws. The compared result is the interval from those 20.
    """
    trial = simulate_trial(families=26, bands=1, seed=SEED)
    design = design_of(trial.table)
    values = trial.table[trial.traits].to_numpy()
    rng = np.random.default_rng(0)
    table = pd.DataFrame(values, columns=["y", *(f"y{trait}" for trait in range(1, 6))])
    table = table.join(trial.table[["family", "block"]])
    draws = [
        table.iloc[8 * design.family + rng.integers(8, size=208)].assign(draw=draw) for draw in range(20)
    ]
    pd.concat(draws).to_csv(folder / "draws.csv", index=False)

    def in_r():
        answer, seconds = lme4(folder / "draws.csv")
        return np.quantile(answer[:120].reshape(20, 6), [0.025, 0.975], axis=0), 10 * seconds

    interval = partial(bootstrap_within_families, design, values)
    return {"hsinet": Answered(partial(interval, 200), lambda _: interval(20)), "lme4": Reported(in_r)}


def select(overrides, folder, families=24, bands=181, command=False):
    """The benchmark of ``select`` on a simulated trial, against a scikit-learn script of the paper's protocol.

    The script has the nine learners of ``experiment=slash_pine``, so it is comparable only with that protocol. It is
    timed on one of its 25 outer folds, and is given the BLUPs. The compared result is the held-out error of each
    family and trait, in SDs of the BLUPs. With ``command``, hsinet runs as a command and not through Python.
    """
    trial = simulate_trial(families, bands=bands, seed=SEED)
    table = trial.table
    values = table[trial.traits].to_numpy()
    blups = fit_reml(design_of(table).cells(values)).blup.T
    held = np.arange(families) % 5 == 0

    def script():
        from benchmarks.peers.selection import outer_fold

        predicted = np.full(blups.shape, np.nan)
        scores = outer_fold(table.iloc[:, 9:].to_numpy(), values, blups, held, 8)
        predicted[held] = scores * blups[~held].std(0) + blups[~held].mean(0)
        return (np.abs(predicted - blups) / blups.std(0)).ravel()

    def ours():
        selection = hsinet.select(table, trial.traits, "family", "block", overrides=overrides)
        return selection, selection.metrics

    def errors(predictions):
        stacked = predictions[predictions["model"] == FRCF]
        stacked = stacked.assign(error=(stacked["predicted"] - stacked["observed"]).abs())
        by_family = stacked.pivot_table("error", "group", "target").loc[
            table["family"].unique(), trial.traits
        ]
        return (by_family.to_numpy() / blups.std(0)).ravel()

    work = Answered(ours, lambda result: errors(result[0].predictions))
    if command:
        table.to_csv(folder / "paper.csv", index=False)
        flags = [
            *(f"--target={trait}" for trait in trial.traits),
            "--group=family",
            "--block=block",
            "--overwrite",
        ]
        whole = hsinet_command("select", folder / "paper.csv", *flags, "--out", folder / "select", *overrides)
        work = Answered(whole, lambda _: errors(pd.read_csv(folder / "select/predictions.csv")))
    return {"hsinet": work, "scikit-learn": Sampled(script, 1 / 25)}


def select_alone(rows, bands, folder):
    """The benchmark of ``select`` with its defaults on a simulated trial of this size, without a peer."""
    frame = trials.trial(rows, bands)
    return {
        "hsinet": lambda: (
            hsinet.select(frame, ["lignin", "cellulose", "hemicellulose"], "family", "block").metrics
        )
    }


PAPER = "24 families × 8 trees, 6 traits"
CASES = [
    *(
        Case(
            "REML", file.stem.replace("_", " "), partial(reference, file.stem), {"lme4": 2}, check=Same(1e-3)
        )
        for file in sorted(REFERENCE.glob("*.json"))
    ),
    Case("REML", "2,000 families × 50 trees", large, {"lme4": 2}, check=Same(1e-3)),
    Case("REML bootstrap", "200 draws × 6 traits", bootstrap, {"lme4": 20}, check=Same(1e-3)),
    Case("blup", "200 families × 50 trees", partial(whole_blup, 200, 50), interface="command"),
    Case("blup", "2,000 families × 50 trees", partial(whole_blup, 2000, 50), interface="command"),
    Case("select", PAPER, partial(select, [])),
    Case("select", PAPER, partial(select, [], command=True), interface="command"),
    *(
        Case(
            "select, the paper's protocol",
            PAPER,
            partial(select, ["experiment=slash_pine"], command=interface == "command"),
            {"scikit-learn": 2},
            interface,
            held_out.ROUGH,
        )
        for interface in ("Python", "command")
    ),
    Case("select", "1,000 × 2,150", partial(select_alone, 1000, 2150)),
    Case("select", "2,000 × 181", partial(select_alone, 2000, 181)),
    Case("select", "20,000 × 181", partial(select_alone, 20_000, 181)),
]
