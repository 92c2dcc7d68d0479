"""Every architecture on the open tables: python -m benchmarks.studies.leaderboard TABLES

TABLES is a folder with one folder per table, each holding ``data.csv.gz``; docs/accuracy.md names their sources.
It prints each model's RMSE as a share of tuned PLS's; for the classes, its errors as a share of PLS-DA's.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import hsinet
from benchmarks.studies.auto import REGRESSIONS

MARKS = {"better": " ▼", "worse": " ▲"}


def leaderboard(tables: Path) -> pd.DataFrame:
    boards = []
    for name, (targets, group) in (REGRESSIONS | {"lemon_myrtle_rust": (["status"], None)}).items():
        boards.append(hsinet.benchmark(tables / name / "data.csv.gz", targets, group=group).leaderboard)
        print(boards[-1].to_string(), file=sys.stderr, flush=True)
    return pd.concat(boards, ignore_index=True)


def against_pls(board: pd.DataFrame) -> pd.DataFrame:
    error = board["score"].where(board["metric"] == "rmse", 1 - board["score"])
    pls = board["target"].map(error[board["model"] == "pls"].set_axis(board["target"].unique()))
    ratio, numeric = error / pls, board["metric"] == "rmse"
    cells = board.assign(cell=ratio.map("{:.2f}".format) + board["vs_pls"].map(MARKS).fillna(""))
    table = cells.pivot(index="target", columns="model", values="cell").loc[board["target"].unique()]
    means = np.exp(np.log(ratio[numeric]).groupby(board["model"]).mean()).sort_values()
    table.loc["geometric mean of the RMSE ratios"] = means.map("{:.2f}".format)
    table["pls"] = pls.groupby(board["target"]).first().map("{:.3g}".format)
    return table[list(dict.fromkeys(["pls", *means.index, *table.columns]))].fillna("")


if __name__ == "__main__":
    print(against_pls(leaderboard(Path(sys.argv[1]))).to_csv(sep="|"))
