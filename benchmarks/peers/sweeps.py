"""Searches and comparisons as a skilled user would script them. Run as a script, each is a whole job on a CSV file."""

import contextlib
import io
import logging
import sys
import warnings
from itertools import islice, product

import numpy as np
from scipy.signal import savgol_filter

from benchmarks.peers.pls import gathered, outer_folds, with_sklearn


def own_network(bands, outputs):
    from torch import nn

    return nn.Sequential(nn.Linear(bands, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, outputs))


def grid_sample(fit, x, labels, groups, epochs, device, components):
    """Every choice of layers, optimiser and batch size, with the activations in turn, on 80% of the groups.

    Returns the probability that they give, on average, to the wrong classes of each of the other rows.
    """
    import torch
    from torch import nn

    from benchmarks.peers.networks import reduced

    train, found = groups % 10 >= 2, []
    x = savgol_filter(x, 37, 2, deriv=2)
    x = torch.tensor((x - x[train].mean(0)) / x[train].std(0), dtype=torch.float32, device=device)
    x = reduced(x, train, components)
    optimizers = (
        lambda weights: torch.optim.Adam(weights, fused=True),
        lambda weights: torch.optim.RMSprop(weights, 1e-3, alpha=0.9, eps=1e-7),
    )
    for index, (layers, optimizer, batch) in enumerate(product((1, 2), optimizers, (10, 20, 40))):
        activation = (nn.ReLU, nn.Tanh, nn.Sigmoid)[(index + index // 3) % 3]
        second = [nn.Linear(64, 64), activation()] * (layers - 1)
        model = nn.Sequential(nn.Linear(x.shape[1], 64), activation(), *second, nn.Linear(64, 3))
        fit(model.to(device), optimizer, x[train], torch.tensor(labels[train], device=device), epochs, batch)
        found.append(model.to(device).eval()(x[~train]).detach().softmax(1).cpu().numpy())
    right = np.mean(found, 0)[np.arange((~train).sum()), labels[~train]]
    return gathered(len(labels), [(~train, 1 - right)])


def plain_fit(model, make_optimizer, x, labels, epochs, batch):
    import torch

    optimizer = make_optimizer(model.parameters())
    for _ in range(epochs):
        for rows in torch.randperm(len(x), device=x.device).split(batch):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), labels[rows]).backward()
            optimizer.step()


def lightning_fit(model, make_optimizer, x, labels, epochs, batch):
    """With logging, checkpoints and the progress bar off, and batches drawn by index."""
    from lightning.pytorch import LightningModule, Trainer
    from torch.nn.functional import cross_entropy
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

    class Classifier(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    data = TensorDataset(x, labels)
    loader = DataLoader(data, batch_size=None, sampler=BatchSampler(RandomSampler(data), batch, False))
    with warnings.catch_warnings(action="ignore"):
        Trainer(accelerator=x.device.type, max_epochs=epochs, barebones=True).fit(Classifier(), loader)


def tuned_pls(x, y, groups):
    """Each outer fold chooses among four preprocessings and 30 component counts by ikpls's fast validation."""
    from ikpls.fast_cross_validation.numpy import PLS as FastCV
    from ikpls.numpy import PLS

    snv = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    views = [x, snv, *(savgol_filter(x, 11, 2, deriv=order) for order in (1, 2))]
    algorithm, predicted = 1 if len(x) < 3 * x.shape[1] else 2, []
    for train, test in outer_folds(groups, 5, 1):
        inner = np.unique(groups[train], return_inverse=True)[1] % 5
        with contextlib.redirect_stdout(io.StringIO()):
            found = [
                FastCV(algorithm, copy=False).cross_validate(
                    view[train],
                    y[train],
                    30,
                    inner,
                    lambda y, p: ((p - y) ** 2).sum((1, 2)),
                    n_jobs=1,
                    verbose=0,
                )
                for view in views
            ]
        view, count = divmod(int(np.argmin([sum(each.values()) for each in found])), 30)
        model = PLS(algorithm, copy=False)
        model.fit(views[view][train], y[train], count + 1)
        predicted.append((test, model.predict(views[view][test], n_components=count + 1)[:, 0]))
    return gathered(len(y), predicted)


def compared(x, y, groups, most=None):
    """Tuned kernel ridge and tuned PLS on the same folds. Each kernel is computed once for all its strengths."""
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.metrics.pairwise import euclidean_distances
    from sklearn.model_selection import GroupKFold

    strengths, widths, predicted = 10.0 ** np.arange(-7, 3), (1 / 256, 1 / 32, 1 / 4, 1, 4), []
    for train, test in islice(outer_folds(groups, 5, 1), most):
        z, level = (x - x[train].mean(0)) / x[train].std(0), y[train].mean()
        distances, errors = euclidean_distances(z, squared=True) / x.shape[1], {}
        folds = [(train[a], train[b]) for a, b in GroupKFold(5).split(train, groups=groups[train])]

        def ridge(kernel, strength, fit, check, level=level):
            model = KernelRidge(strength, kernel="precomputed").fit(kernel[np.ix_(fit, fit)], y[fit] - level)
            return model.predict(kernel[np.ix_(check, fit)]) + level

        for width in widths:
            kernel = np.exp(-width * distances)
            for strength in strengths:
                errors[width, strength] = sum(
                    ((ridge(kernel, strength, a, b) - y[b]) ** 2).sum() for a, b in folds
                )
        width, strength = min(errors, key=errors.get)
        predicted.append((test, ridge(np.exp(-width * distances), strength, train, test)))
    return np.column_stack([gathered(len(y), predicted), with_sklearn(x, y, groups, 5, 1, 30, most=most)])


if __name__ == "__main__":
    import pandas as pd
    from matplotlib.figure import Figure

    from benchmarks.trials import arrays

    name, file = sys.argv[1:]
    x, y, groups = arrays(pd.read_csv(file, engine="pyarrow"))
    predicted = (tuned_pls if name == "sweep" else compared)(x, y, groups)
    pd.DataFrame({"observed": y}).join(pd.DataFrame(predicted)).to_csv(f"{file}.out.csv")
    figure = Figure()
    figure.add_subplot().plot(y, predicted, ".")
    figure.savefig(f"{file}.png")
