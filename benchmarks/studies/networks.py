"""The networks' recipes on the open tables: python -m benchmarks.studies.networks DATA guests|small cv|test

``guests`` sets users' modules, trained by hsinet, beside the same modules in a well-set plain loop of as many steps.
``small`` sets ``mlp`` beside PLS, when both learn from 40 rows. ``open_suite.py`` explains DATA, ``cv`` and ``test``.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.signal import savgol_filter
from scipy.stats import gmean, zscore

from benchmarks.peers import guests
from benchmarks.studies.open_suite import CLASSES, TASKS, prepared
from hsinet.config.compose import compose_settings
from hsinet.config.given_modules import add_model_override
from hsinet.evaluation.splits import Member
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings

GUESTS = (guests.pooled_cnn, guests.normed_mlp, guests.ClassToken, guests.LastState)
GUEST_TASKS = ("tecator fat", "corn protein", "tablets assay", "soil Ciso", "cassava dmc", "leaves nitrogen")
STEPS = 300
PLAIN_RATES = (0.003, 0.01, 0.03)
SUBSETS = 4


def rmse_of_hsinet(overrides, samples, members, held_out):
    """Each member's RMSE on the ``held_out`` rows."""
    fitted = Dispatcher().fit_members(
        FitSettings.from_config(compose_settings("train", overrides)), samples, members
    )
    return np.sqrt(np.mean((fitted.predictions - samples.y)[:, held_out] ** 2, (1, 2)))


def rmse_of_plain_loop(guest, samples, train, lr):
    """AdamW with a warm-up and a cosine, on the autoscaled derivative of the SNV at no more than 256 bands."""
    bands = samples.x.shape[1]
    x = savgol_filter(zscore(samples.x, 1), max(5, int(0.03 * bands)) | 1, 2, deriv=1)[:, :: -(-bands // 256)]
    x, y = ((values - values[train].mean(0)) / values[train].std(0) for values in (x, samples.y))
    x, y, rows = torch.tensor(x).float(), torch.tensor(y).float(), torch.tensor(np.flatnonzero(train))
    torch.manual_seed(0)
    network = guest(x.shape[1], 1)
    optimizer = torch.optim.AdamW(network.parameters(), lr, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, STEPS, pct_start=0.1, cycle_momentum=False)
    for _ in range(STEPS):
        batch = rows[torch.randperm(len(rows))[:64]]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(network(x[batch]), y[batch]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return float((network.eval()(x[~train]) - y[~train]).square().mean().sqrt()) * samples.y[train].std()


def compare_guests(data, part):
    """hsinet's error over the plain loop's: at a rate of 0.01, and at the rate that is best on the scored rows."""
    found = {}
    for guest in GUESTS:
        for name in GUEST_TASKS:
            samples, (member, *_) = prepared(data, name, part)
            overrides = add_model_override(guest, [f"model.steps={STEPS}"])
            (ours,) = rmse_of_hsinet(overrides, samples, [member], ~member.train)
            plain = {lr: rmse_of_plain_loop(guest, samples, member.train, lr) for lr in PLAIN_RATES}
            found[guest.__name__, name] = {
                "at 0.01": ours / plain[0.01],
                "at the best": ours / min(plain.values()),
            }
    table = pd.DataFrame(found).T
    print(table.round(2), table.groupby(level=0).agg(gmean).round(2), table.agg(gmean).round(3), sep="\n\n")


def compare_on_small_tables(data, part):
    """The error of ``mlp`` over that of PLS, for a few draws of 40 training rows."""
    found = {}
    for name in sorted(TASKS.keys() - CLASSES):
        samples, (fold, *_) = prepared(data, name, part)
        members = []
        for seed in range(100, 100 + SUBSETS):
            rows = np.random.default_rng(seed).permutation(np.flatnonzero(fold.train))[:40]
            members.append(Member(np.isin(np.arange(len(samples.x)), rows), seed))
        mlp, pls = (
            rmse_of_hsinet([f"model={model}"], samples, members, ~fold.train) for model in ("mlp", "pls")
        )
        found[name] = mlp / pls
    table = pd.DataFrame(found).T
    print(
        table.round(2),
        f"geometric mean {gmean(table, None):.3f}, worst {table.max(axis=None):.2f}",
        sep="\n\n",
    )


if __name__ == "__main__":
    data, study, part = sys.argv[1:]
    {"guests": compare_guests, "small": compare_on_small_tables}[study](Path(data), part)
