"""Calibrations moved to a second instrument: python -m benchmarks.studies.transfer DATA [DRAWS]

DATA holds ``benchmarks/corn``, ``benchmarks/tablets_idrc2002`` and ``tables/bundleflower_nir``. The standards are
drawn at random from the training rows, and the errors are those of other samples.
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import hsinet

STANDARDS = 15
PAIRS = [  # the set, its column of samples, the targets, and the two instruments
    ("corn", "sample", ["oil", "protein"], "m5", "mp5"),
    ("tablets_idrc2002", "tablet", ["assay"], 1, 2),
]


def scores(model, test: pd.DataFrame, target: str) -> dict[str, float]:
    predicted, observed = model.predict(test), test[target].to_numpy()
    errors = predicted[target] - observed
    covered = (predicted[f"{target}_lower"] <= observed) & (observed <= predicted[f"{target}_upper"])
    return {
        "rmse": np.sqrt(np.mean(errors**2)),
        "bias": errors.mean(),
        "coverage": covered.mean(),
        "outside": predicted["outside"].mean(),
    }


def compared(
    old: pd.DataFrame, new: pd.DataFrame, test: pd.DataFrame, targets: list[str], group: str, draws: int
) -> list[dict]:
    """``old`` and ``new`` are the training samples on each instrument, and ``test`` others on the new one."""
    run, there = (
        hsinet.train(table, targets, group=group, overrides=["outliers=keep"]) for table in (old, new)
    )
    models = [("no transfer", run), ("made there", there)]
    for draw in range(draws):
        ids = np.random.default_rng(draw).choice(
            np.intersect1d(old["id"], new["id"]), STANDARDS, replace=False
        )
        standards = new[new["id"].isin(ids)]
        for way, others in (("paired", old), ("lab values", None)):
            try:
                models.append((way, hsinet.transfer(run, standards, others)))
            except hsinet.InputError as error:
                print(f"Refused, {way}: {error}")
    return [
        {"target": target, "way": way, **scores(result.model, test, target)}
        | {"method": result.metrics.get("targets", {}).get(target, {}).get("method", "")}
        for way, result in models
        for target in targets
    ]


def instruments(data: Path, draws: int) -> list[dict]:
    rows = []
    for name, sample, targets, first, second in PAIRS:
        table = pd.read_csv(data / "benchmarks" / name / "data.csv.gz")
        parts = table.assign(id=table[sample].astype(str)).groupby(["instrument", "split"]).get_group
        rows += compared(
            parts((first, "train")), parts((second, "train")), parts((second, "test")), targets, "none", draws
        )
    return rows


def grinds(data: Path, draws: int) -> list[dict]:
    """Bundleflower from the 1 mm grind to the 10 mm, with each third of the accessions held out in turn."""
    files = (data / "tables/bundleflower_nir" / name for name in ("data.csv.gz", "data_10mm.csv.gz"))
    fine, coarse = (pd.read_csv(file).dropna(subset="ndf").assign(id=lambda t: t["plot"]) for file in files)
    accessions, rows = np.unique(coarse["accession"]), []
    for third in range(3):
        old, new = (table[~table["accession"].isin(accessions[third::3])] for table in (fine, coarse))
        rows += compared(old, new, coarse.drop(new.index), ["ndf"], "accession", draws)
    return rows


def refusals(data: Path, draws: int) -> pd.DataFrame:
    """The share of a PLS model's transfers that are refused, with right ids and with some of them one row off."""
    rows = []
    for name, sample, targets, first, second in PAIRS:
        table = pd.read_csv(data / "benchmarks" / name / "data.csv.gz").query("split == 'train'")
        parts = table.assign(id=table[sample].astype(str)).groupby("instrument").get_group
        old, new = parts(first), parts(second)
        model = hsinet.train(old, targets, group="none", overrides=["model=pls", "outliers=keep"]).model
        for count, draw, share in product((6, STANDARDS), range(draws), (0, 1 / 3, 1)):
            standards, order = new.sample(count, random_state=draw), np.arange(count)
            order[: round(share * count)] = np.roll(order[: round(share * count)], 1)
            labels = {column: standards[column].to_numpy()[order] for column in ("id", *targets)}
            for way, others in (("paired", old), ("lab values", None)):
                refused = False
                try:
                    hsinet.transfer(model, standards.assign(**labels), others)
                except hsinet.InputError:
                    refused = True
                rows.append(
                    {"set": name, "standards": count, "way": way, "off": round(share, 2), "refused": refused}
                )
    return pd.DataFrame(rows).pivot_table("refused", ["standards", "set", "way"], "off")


if __name__ == "__main__":
    data, draws = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 10
    print(refusals(data, 4 * draws).to_string(float_format="%.2f"))
    found = pd.DataFrame(instruments(data, draws) + grinds(data, draws))
    ways = found.groupby(["target", "way"], sort=False)
    table = ways.mean(numeric_only=True).assign(
        least_coverage=ways["coverage"].min(),
        methods=ways["method"].agg(lambda names: names.value_counts().to_dict()),
    )
    print(table.to_string(float_format="%.3f"))
    errors = table["rmse"].unstack().drop("ndf")
    print(
        "Over made there, as a geometric mean:",
        np.exp(np.log(errors.div(errors["made there"], axis=0)).mean()),
    )
