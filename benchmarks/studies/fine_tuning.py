"""What a saved network is worth to a small table: python -m benchmarks.studies.fine_tuning NIRSOIL.csv.gz

A network learns nitrogen from 400 soils. Three draws of 30 other soils then train nitrogen or carbon, from that
network or from nothing, and the rest of the soils score them. The figure is the mean RMSE.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import hsinet
from hsinet.inference.saving import serialise_predictor


def main(file: str, *more: str) -> None:
    soils = pd.read_csv(file).dropna(subset=["Nt", "Ciso"]).sample(frac=1, random_state=0)
    soils = soils.filter(regex=r"^\d|^Nt$|^Ciso$")
    common, first, rest = ["model=mlp", "outliers=keep"], soils[:400], soils[400:].copy()
    with tempfile.TemporaryDirectory() as folder:
        run = hsinet.train(first, "Nt", group="none", overrides=[*common, "split.folds=2"])
        serialise_predictor(run.model).write(Path(folder) / "model")
        start = f"model.init_from={folder}"
        for lines in ([], [start], [start, "model.freeze=true"], *([start, *line.split()] for line in more)):
            for target in ("Nt", "Ciso"):
                errors = []
                for draw in range(3):
                    table = rest.assign(held=(np.arange(len(rest)) // 30 != draw).astype(int))
                    rows = hsinet.train(
                        table, target, group="none", test="held=1", overrides=[*common, *lines]
                    ).predictions
                    errors.append(np.sqrt(np.mean(np.square(rows["predicted"] - rows["observed"]))))
                print(
                    " ".join(lines).replace(folder, "RUN") or "from nothing", target, f"{np.mean(errors):.3f}"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
