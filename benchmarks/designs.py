"""Benchmarks of the general REML against lme4 on real designs, and of large pedigrees and marker files."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.checks import Same
from benchmarks.harness import Answered, Case, Reported, hsinet_command, printed, process
from hsinet.breeding.from_table import build_trial
from hsinet.breeding.terms import Terms
from hsinet.formats.tables import read_table

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SEED = 2027
# The table, its trait and groups, hsinet's terms, and lme4's beside (1|group).
DESIGNS = {
    "six sites, blocks in replicates": (
        "trials/agridat/besag.met.txt", "yield", "gen",
        {"site": "county", "block": ["rep", "block"]}, "place + (1|group:county)",
    ),
    "alpha lattice": (
        "trials/agridat/john.alpha.txt", "yield", "gen",
        {"block": "rep", "random": "rep:block"}, "place + (1|rep:block)",
    ),
    "rows and columns": (
        "trials/agridat/kempton.slatehall.txt", "yield", "gen",
        {"random": ["rep", "rep:row", "rep:col"]}, "(1|rep) + (1|rep:row) + (1|rep:col)",
    ),
    "families in populations": (
        "tables/white_pine_progeny/data.csv.gz", "d13c", "family",
        {"block": "block", "population": "population"}, "place + (1|population)",
    ),
    "594 trees in 11 months": (
        "tables/slash_pine_uav/data.csv.gz", "height", "family",
        {"block": "block", "fixed": "month", "subject": "tree"}, "place + month + (1|tree)",
    ),
    "8,688 trees, 3 sites, 11 origins": (
        "tables/douglas_progeny/data.csv.gz", "circumference_2013", "family",
        {"site": "site", "block": "block", "population": "origin"}, "place + (1|origin) + (1|group:site)",
    ),
}  # fmt: skip
# lme4 takes about 0.02 s for these, so no speed-up is aimed at.
INSTANT = ("alpha lattice", "rows and columns", "families in populations")


def fit_trait(table, trait, terms):
    """Fit one trait of a table that has been read. Returns the fit, and the groups' BLUPs by name."""
    trial = build_trial(table, [trait], terms)
    fit = trial.fit()
    return fit, pd.Series(fit.blup[0], trial.families)


def against_lme4(design, folder):
    """The benchmark of one real design's REML fit, by hsinet and by lme4.

    The compared result is the variances and the BLUPs, scaled by the residual variance and its root.
    """
    file, trait, group, flags, formula = DESIGNS[design]
    table = read_table(DATA / file)
    terms = Terms.from_flags(group, plots=False, **flags)
    frame = table.facts.assign(y=table.numbers(trait), group=table.groups(group)).dropna(subset="y")
    frame["place"] = frame[list(terms.places)].astype(str).agg(":".join, axis=1) if terms.places else ""
    frame.to_csv(folder / "design.csv", index=False)
    fit = fit_trait(table, trait, terms)[0]
    units = np.repeat([fit.residual[0], fit.residual[0] ** 0.5], [len(fit.terms), frame["group"].nunique()])

    def in_r():
        script = Path(__file__).parent / "peers" / "lme4_design.R"
        answer, seconds = printed(
            process("Rscript", script, folder / "design.csv", f"y ~ (1|group) + {formula}")().stdout
        )
        return answer / units, seconds

    def answer(found):
        return np.r_[np.sort(found[0].variances[0]), found[1][frame["group"].unique()]] / units

    return {"hsinet": Answered(partial(fit_trait, table, trait, terms), answer), "lme4": Reported(in_r)}


def douglas_pedigree(folder):
    """The benchmark of breeding values for the Douglas fir trial's trees, related through their dams and sires."""
    table = read_table(DATA / "tables/douglas_progeny/data.csv.gz")
    terms = Terms.from_flags("family", "block", sire="sire", plots=False)
    return {"hsinet": lambda: fit_trait(table, "circumference_2013", terms)[0].individuals(1)}


def large_pedigree(folder):
    """The benchmark of ``hsinet blup --sire`` on 100,000 simulated trees.

    Each of 1,000 dams has 100 trees by any of 1,000 sires, in 200 blocks on 5 sites. h² is 0.3.
    """
    file = folder / "pedigree_trial.csv"
    if not file.exists():
        rng = np.random.default_rng(SEED)
        dam = np.arange(100_000) // 100
        sire = rng.integers(1000, 2000, 100_000)
        block = rng.integers(200, size=100_000)
        parents = rng.normal(0, 0.3**0.5, 2000)
        y = (
            (parents[dam] + parents[sire]) / 2
            + rng.normal(size=200)[block]
            + rng.normal(0, 0.85**0.5, 100_000)
        )
        trees = pd.DataFrame(
            {"id": np.arange(100_000), "dam": dam, "sire": sire, "site": block // 40, "block": block}
        )
        (trees.astype(str).radd(["T", "P", "P", "S", "B"])).assign(y=y).to_csv(file, index=False)
    flags = [
        "--target=y",
        "--group=dam",
        "--sire=sire",
        "--site=site",
        "--block=block",
        "--overwrite",
        "--out",
    ]
    return {"hsinet": hsinet_command("blup", file, *flags, folder / "blup")}


def many_markers(folder):
    """The benchmark of ``hsinet blup --markers`` on 5,000 simulated lines with 50,000 markers.

    The lines come from 50 crosses, and have one record each. 1% of the calls is missing, and h² is 0.5.
    """
    lines = 5_000
    count = 50_000
    table = folder / "lines.csv"
    markers = folder / "markers.csv"
    if not table.exists():
        rng = np.random.default_rng(SEED)
        parents = rng.integers(2, size=(51, count), dtype=np.uint8)
        effects = rng.normal(size=count)
        value = []
        with markers.open("wb") as file:
            file.write(("id," + ",".join(f"snp{marker}" for marker in range(count)) + "\n").encode())
            for line in range(lines):
                first, second = parents[line % 50 : line % 50 + 2]
                calls = 2 * np.where(np.repeat(rng.random(count // 500) < 0.5, 500), first, second)
                value.append(calls @ effects)
                cells = np.full((count, 2), ord(","), np.uint8)
                cells[:, 1] = calls + ord("0")
                cells[rng.integers(count, size=count // 100), 1] = ord("?")
                file.write(b"L%d%b\n" % (line, cells.tobytes().replace(b"?", b"NA")))
        y = np.array(value) / np.std(value) + rng.normal(size=lines)
        pd.DataFrame({"id": [f"L{line}" for line in range(lines)], "y": y}).to_csv(table, index=False)
    flags = ["--target=y", "--group=id", "--markers", markers, "--overwrite", "--out", folder / "blup"]
    return {"hsinet": hsinet_command("blup", table, *flags)}


CASES = [
    *(
        Case(
            "REML",
            design,
            partial(against_lme4, design),
            {"lme4": None if design in INSTANT else 2},
            check=Same(1e-3),
        )
        for design in DESIGNS
    ),
    Case("REML with a pedigree", "8,688 trees of 134 parents", douglas_pedigree),
    Case("blup --sire", "100,000 trees of 2,000 parents", large_pedigree, interface="command"),
    Case("blup --markers", "5,000 lines × 50,000 markers", many_markers, interface="command"),
]
