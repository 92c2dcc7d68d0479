"""Each row's held-out error, as the answer of hsinet and of a peer. A class's error is 0 or 1."""

import numpy as np
import pandas as pd

from benchmarks.checks import LikeError
from benchmarks.harness import Answered

# Each side draws its own folds. Networks also draw their own weights and batches, and classes are a coarse measure.
CLOSE, ROUGH = LikeError(1.15), LikeError(1.3)


def of_run(work, scores="metrics"):
    """``work`` returns a run, whose ``scores`` are part of what is timed."""

    def scored():
        run = work()
        getattr(run, scores)
        return run

    return Answered(scored, lambda run: _errors(run.predictions))


def of_command(work, run_folder):
    return Answered(work, lambda _: _errors(pd.read_csv(run_folder / "predictions.csv")))


def of_peer(work, y):
    """``work`` returns predictions, (rows,) or (rows, models). A ``y`` of integers holds class codes."""

    def errors(predicted):
        misses = np.abs(predicted.T - y).T
        return np.sign(misses) if y.dtype.kind == "i" else misses

    return Answered(work, errors)


def of_script(work, table_file):
    """The script writes ``observed`` and then each model's predictions beside its table."""

    def errors(_):
        written = pd.read_csv(f"{table_file}.out.csv", index_col=0)
        return written.iloc[:, 1:].sub(written["observed"], axis=0).abs().to_numpy().squeeze()

    return Answered(work, errors)


def _errors(predictions):
    """Of the first repeat, with the models in alphabetical order."""
    first = predictions[predictions["repeat"] == predictions["repeat"].min()]
    observed, predicted = first["observed"], first["predicted"]
    error = (predicted - observed).abs() if observed.dtype.kind == "f" else predicted != observed
    return (
        first.assign(error=error)
        .pivot(index="row", columns="model", values="error")
        .to_numpy(float)
        .squeeze()
    )
