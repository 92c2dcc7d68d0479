"""One network per fold: in Lightning, in a plain loop with fused Adam, and as a ``torch.func.vmap`` ensemble."""

import copy
import logging
import warnings
from functools import partial
from itertools import islice, product

import torch
from torch import nn
from torch.func import functional_call, stack_module_state, vmap
from torch.utils.data import BatchSampler, RandomSampler

from benchmarks.peers.pls import gathered, outer_folds


def mlp(bands):
    return nn.Sequential(nn.Linear(bands, 64), nn.ReLU(), nn.Linear(64, 1))


def conv1d(bands, stride=3):
    """The same layers as model=conv1d."""
    body = nn.Sequential(
        nn.Unflatten(1, (1, bands)),
        *(nn.Conv1d(1, 8, 9, stride), nn.ReLU(), nn.Conv1d(8, 16, 9, stride), nn.ReLU()),
        *(nn.Conv1d(16, 16, 1), nn.MaxPool1d(2), nn.ReLU(), nn.Flatten()),
    )
    return nn.Sequential(body, nn.Dropout(0.2), nn.Linear(body(torch.zeros(1, bands)).shape[1], 1))


def reduced(z, train, components):
    """Scores on the training rows' principal components, if any are asked for."""
    if not components:
        return z
    vectors = torch.linalg.eigh(z[train] @ z[train].T).eigenvectors[:, -components:]
    return z @ nn.functional.normalize(z[train].T @ vectors, dim=0) * (components / z.shape[1]) ** 0.5


def standardised_folds(x, y, groups, device, components, most=None):
    """Each fold's inputs, target and held-out inputs, and what turns its outputs into (test rows, predictions)."""
    x, y = (torch.tensor(each, dtype=torch.float32, device=device) for each in (x, y[:, None]))
    for train, test in islice(outer_folds(groups, 10, 1), most):
        z, target = ((each - each[train].mean(0)) / each[train].std(0) for each in (x, y))
        z = reduced(z, train, components)
        yield z[train], target[train], z[test], partial(in_units, y[train], test)


def in_units(known, test, outputs):
    return test, (outputs.detach()[: len(test), 0] * known.std() + known.mean()).cpu().numpy()


def with_pairs(predicted, target):
    """The squared error, and the logistic loss of every pair in the batch."""
    sign = (target - target.T).sign()
    pairs = nn.functional.softplus(-2 * sign * (predicted - predicted.T)) * sign.abs()
    return nn.functional.mse_loss(predicted, target) + pairs.sum() / sign.abs().sum().clamp(min=1) / 2


def plain_loop(
    network, x, y, groups, epochs, batch, device, components, most=None, loss=nn.functional.mse_loss
):
    predicted = []
    for inputs, target, held_out, answer in standardised_folds(x, y, groups, device, components, most):
        model = network(components or x.shape[1]).to(device)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for _ in range(epochs):
            for rows in torch.randperm(len(inputs), device=device).split(batch):
                optimizer.zero_grad()
                loss(model(inputs[rows]), target[rows]).backward()
                optimizer.step()
        predicted.append(answer(model.eval()(held_out)))
    return gathered(len(y), predicted)


def vmap_ensemble(network, x, y, groups, epochs, batch, device, components):
    """vmap needs one shape, so each epoch every fold draws as many rows as the average fold has."""
    inputs, targets, held_out, answers = zip(
        *standardised_folds(x, y, groups, device, components), strict=True
    )
    sizes = [len(each) for each in inputs]
    inputs, targets, held_out = (
        nn.utils.rnn.pad_sequence(each, True) for each in (inputs, targets, held_out)
    )
    models = [network(components or x.shape[1]).to(device) for _ in sizes]
    weights, template = stack_module_state(models)[0], copy.deepcopy(models[0]).to("meta")
    forward = vmap(lambda own, batch: functional_call(template, own, (batch,)), randomness="different")
    optimizer = torch.optim.Adam(weights.values(), fused=True)
    member = torch.arange(len(sizes), device=device)[:, None]
    for _ in range(epochs):
        order = torch.stack(
            [torch.randperm(sum(sizes) // len(sizes), device=device) % size for size in sizes]
        )
        for rows in order.split(batch, 1):
            optimizer.zero_grad()
            (forward(weights, inputs[member, rows]) - targets[member, rows]).square().mean(
                (1, 2)
            ).sum().backward()
            optimizer.step()
    template.eval()
    outputs = forward(weights, held_out)
    return gathered(len(y), [answer(fold) for answer, fold in zip(answers, outputs, strict=True)])


def fit_in_lightning(model, inputs, target, batches, make_optimizer, device, epochs=1):
    """With logging, checkpoints and the progress bar off, and ``batches`` of row numbers. Gives the model."""
    from lightning.pytorch import LightningModule, Trainer
    from torch.utils.data import DataLoader, TensorDataset

    class Regressor(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return nn.functional.mse_loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return make_optimizer(self.parameters(), fused=True)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    loader = DataLoader(TensorDataset(inputs, target), batch_size=None, sampler=batches)
    with warnings.catch_warnings(action="ignore"):
        Trainer(accelerator=device, devices=1, max_epochs=epochs, barebones=True).fit(Regressor(), loader)
    return model.to(device).eval()


def lightning(network, x, y, groups, epochs, batch, device, components, most=None):
    predicted = []
    for inputs, target, held_out, answer in standardised_folds(x, y, groups, device, components, most):
        batches = BatchSampler(RandomSampler(inputs), batch, False)
        model = network(components or x.shape[1])
        model = fit_in_lightning(model, inputs, target, batches, torch.optim.Adam, device, epochs)
        predicted.append(answer(model(held_out)))
    return gathered(len(y), predicted)


def lightning_with_recipes(network, x, y, groups, steps, device, most=None):
    """A reference architecture's fits in each fold: four recipes on an inner fold, and then two seeds by the best."""

    def fit(inputs, target, lr, weight_decay):
        batches = torch.randint(len(inputs), (steps, 32))
        optimizer = partial(torch.optim.AdamW, lr=lr, weight_decay=weight_decay)
        return fit_in_lightning(network(x.shape[1], 1), inputs, target, batches, optimizer, device)

    predicted = []
    for inputs, target, held_out, answer in standardised_folds(x, y, groups, device, None, most):
        cut, losses = len(inputs) // 5, {}
        for recipe in product((0.003, 0.03), (0.01, 1.0)):
            trial = fit(inputs[cut:], target[cut:], *recipe)
            losses[recipe] = nn.functional.mse_loss(trial(inputs[:cut]), target[:cut]).item()
        outputs = [fit(inputs, target, *min(losses, key=losses.get))(held_out) for _ in range(2)]
        predicted.append(answer(sum(outputs) / 2))
    return gathered(len(y), predicted)
