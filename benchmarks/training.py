"""Benchmarks of ``train`` with PLS and with networks. Every contender does the cross-validation and the refit.

Each function returns the contenders of one case, by name. A slow contender runs only some of its fits (``Sampled``),
and its time is scaled up.
"""

import sys
from functools import partial
from pathlib import Path
from pydoc import locate

import hsinet
from benchmarks import held_out
from benchmarks.harness import Case, Sampled, hsinet_command, process
from benchmarks.peers import pls
from benchmarks.trials import arrays, trial, trial_file
from hsinet.config.compose import compose_settings


def nested_pls(rows, bands, preprocess, folds, repeats, folder: Path):
    """Return the contenders for cross-validating PLS, with the number of components chosen on inner folds."""
    table = trial(rows, bands)
    overrides = ["model=pls", "model.max_components=20", f"preprocess={preprocess}"]
    overrides += [f"split.folds={folds}", f"split.repeats={repeats}"]
    x, y, groups = arrays(table)
    arguments = (x, y, groups, folds, repeats, 20, preprocess == "autoscale")
    fits = folds * repeats + 1
    is_large = rows * bands > 10**6
    sklearn_fits = min(fits, 3 if is_large else 10)
    ikpls_fits = min(fits, 10) if is_large else fits
    return {
        "hsinet": held_out.of_run(lambda: hsinet.train(table, "lignin", group="family", overrides=overrides)),
        "ikpls": Sampled(
            held_out.of_peer(lambda: pls.with_ikpls(*arguments, most=ikpls_fits)[0], y), ikpls_fits / fits
        ),
        "scikit-learn": Sampled(
            held_out.of_peer(partial(pls.with_sklearn, *arguments, most=sklearn_fits), y), sklearn_fits / fits
        ),
    }


def network(model, rows, bands, epochs, stride, folder: Path, device="cpu", components=None):
    """Return the contenders for training an MLP or, with a ``stride``, a 1D CNN on ten folds and all rows."""
    from benchmarks.peers import networks

    table = trial(rows, bands)
    overrides = [f"model={model}", "experiment=plain", "preprocess=autoscale", "model.batch_size=10"]
    overrides += ["model.patience=null"]
    overrides += ["split.folds=10", f"trainer.max_epochs={epochs}", f"trainer.accelerator={device}"]
    overrides += [f"model.stride={stride}"] if stride else []
    overrides += [f"preprocess.components={components or 'null'}"]
    layers = partial(networks.conv1d, stride=stride) if stride else networks.mlp
    x, y, groups = arrays(table)
    arguments = (layers, x, y, groups, epochs, 10, device, components)
    loss = {"loss": networks.with_pairs} if model.endswith("_rank") else {}
    return {
        "hsinet": held_out.of_run(lambda: hsinet.train(table, "lignin", group="family", overrides=overrides)),
        "Lightning": Sampled(held_out.of_peer(partial(networks.lightning, *arguments, most=2), y), 2 / 11),
        "plain loop": Sampled(
            held_out.of_peer(partial(networks.plain_loop, *arguments, most=3, **loss), y), 3 / 11
        ),
        "vmap": held_out.of_peer(partial(networks.vmap_ensemble, *arguments), y),
    }


def reference_architecture(model, rows, bands, steps, folder: Path, device="cpu"):
    """Return the contenders for training a reference architecture on ten folds and all rows.

    Each fit first tries four recipes. Both contenders get the autoscaled bands.
    """
    from benchmarks.peers import networks

    table = trial(rows, bands)
    overrides = [f"model={model}", "preprocess=autoscale", "model.pca=false", f"model.steps={steps}"]
    overrides += ["split.folds=10", f"trainer.accelerator={device}"]
    layers = locate(compose_settings("train", overrides)["model"]["module"]["_target_"])
    x, y, groups = arrays(table)
    peer = partial(networks.lightning_with_recipes, layers, x, y, groups, steps, device, most=2)
    return {
        "hsinet": held_out.of_run(lambda: hsinet.train(table, "lignin", group="family", overrides=overrides)),
        "Lightning": Sampled(held_out.of_peer(peer, y), 2 / 11),
    }


def train_command(rows, bands, folder: Path):
    """Return the contenders for the whole ``hsinet train`` command with PLS, including start-up and imports."""
    file = trial_file(folder, rows, bands)
    flags = ["--target", "lignin", "--group", "family", "--out", folder / "run", "--overwrite"]
    return {
        "hsinet": held_out.of_command(hsinet_command("train", file, *flags, "model=pls"), folder / "run"),
        "ikpls script": held_out.of_script(process(sys.executable, "-m", "benchmarks.peers.pls", file), file),
        "imports alone": process(sys.executable, "-c", "import lightning, hydra, pandas, matplotlib.figure"),
    }


def _size(rows, bands):
    """Format a table's size for a case's label."""
    return f"{rows:,} × {bands:,}"


SIZES = ((200, 181), (1000, 2150), (10_000, 2150))
# A goal is how many times as fast as that contender hsinet should be.
PLS_GOALS = {"ikpls": 2, "scikit-learn": 10}
MLP_GOALS = {"Lightning": 10, "plain loop": 4, "vmap": 2}
NETWORKS = [  # model, rows, bands, epochs, stride, goals
    ("mlp", 310, 181, 50, None, MLP_GOALS),
    ("mlp", 310, 2150, 50, None, MLP_GOALS),
    ("mlp", 1000, 2150, 15, None, MLP_GOALS),
    ("mlp", 10_000, 2150, 2, None, MLP_GOALS),
    ("conv1d", 310, 181, 30, 3, {"plain loop": 4, "vmap": 2}),
    ("conv1d", 310, 2150, 10, 3, {"plain loop": 2, "vmap": 2}),
    ("conv1d", 310, 181, 15, 1, {"plain loop": 4}),
    ("conv1d", 310, 2150, 3, 1, {"plain loop": 2}),
    ("conv1d", 1000, 2150, 3, 3, {"plain loop": 2, "vmap": 2}),
    ("conv1d", 10_000, 2150, 1, 3, {"plain loop": 2}),
    ("mlp_rank", 1000, 2150, 15, None, {"plain loop": 2}),
    ("conv1d_rank", 1000, 2150, 3, 3, {"plain loop": 2}),
]
REFERENCE_ARCHITECTURES = ("wide_cnn", "deepspectra", "resnet", "transformer", "gru")
CASES = [
    *(
        Case(
            f"train pls, 10 × 5 folds, {how}",
            _size(*size),
            partial(nested_pls, *size, how, 5, 10),
            PLS_GOALS,
            check=held_out.CLOSE,
        )
        for size in ((310, 2150), (20_000, 300))
        for how in ("autoscale", "center")
    ),
    *(
        Case(
            "train pls, 5 folds",
            _size(*size),
            partial(nested_pls, *size, "autoscale", 5, 1),
            {"ikpls": goal},
            check=held_out.CLOSE,
        )
        for size, goal in zip(SIZES, (None, 2, 2), strict=True)
    ),
    *(
        Case(
            f"train {model}{f', stride {stride}' if stride else ''}, {epochs} epochs",
            _size(rows, bands),
            partial(network, model, rows, bands, epochs, stride),
            goals,
            check=held_out.ROUGH,
        )
        for model, rows, bands, epochs, stride, goals in NETWORKS
    ),
    *(
        Case(
            f"train {model}, folds and recipes, 200 steps",
            _size(310, 500),
            partial(reference_architecture, model, 310, 500, 200),
            {"Lightning": 2},
            check=held_out.ROUGH,
        )
        for model in REFERENCE_ARCHITECTURES
    ),
    *(
        Case(
            f"train mlp on 128 principal components, {epochs} epochs",
            _size(rows, 2150),
            partial(network, "mlp", rows, 2150, epochs, None, components=128),
            MLP_GOALS,
            check=held_out.ROUGH,
        )
        for rows, epochs in ((310, 100), (1000, 50))
    ),
    *(
        Case(
            "train pls",
            _size(*size),
            partial(train_command, *size),
            {"ikpls script": None, "imports alone": None},
            "command",
            held_out.CLOSE,
        )
        for size in SIZES
    ),
]
