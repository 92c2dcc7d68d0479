"""``sweep`` and ``benchmark``, and a user's own module. A peer gets as many fits as hsinet makes, or fewer."""

import sys
from functools import partial
from pathlib import Path

import pandas as pd

import hsinet
from benchmarks import held_out
from benchmarks.harness import Answered, Case, Sampled, hsinet_command, process
from benchmarks.peers import sweeps as peers
from benchmarks.trials import arrays, trial, trial_file

GRID = ["model.activation=relu,tanh,sigmoid", "model.hidden=[64],[64,64]"]
GRID += ["model.optimizer=adam,rmsprop", "model.batch_size=10,20,40"]
PLS_SWEEP = ["model=pls", "preprocess=autoscale,snv,savgol1,savgol2"]
COMPARED = ["pls", "kernel_ridge"]


def eucalyptus_grid(rows, bands, epochs, folder: Path, device="cpu", components=None):
    """36 settings × 10 folds. The peers fit one fold of 12 settings, which have every option equally often.

    hsinet's time includes its eleven final fits; the peers' does not. One fold has too few rows to compare
    counts of mistakes, so the error is the probability given to the wrong classes.
    """
    table = trial(rows, bands)
    table["lignin"] = pd.qcut(table["lignin"], 3, labels=["a", "b", "c"]).astype(str)
    overrides = ["model=mlp", "experiment=plain", *GRID, "model.patience=null"]
    overrides += ["preprocess=savgol2", "preprocess.window=37"]
    overrides += ["split.folds=10", f"trainer.max_epochs={epochs}", f"trainer.accelerator={device}"]
    overrides += [f"preprocess.components={components or 'null'}"]
    x, labels, groups = arrays(table)
    work = (x, pd.factorize(labels)[0], groups, epochs, device, components)
    sweep = held_out.of_run(lambda: hsinet.sweep(table, "lignin", group="family", overrides=overrides))

    def wrong(run):
        rows = run.predictions.sort_values("row")
        return 1 - sum(rows[f"p_{label}"] * (rows["observed"] == label) for label in "abc")

    return {
        "hsinet": Answered(sweep, wrong),
        "Lightning": Sampled(partial(peers.grid_sample, peers.lightning_fit, *work), 12 / 360),
        "plain loop": Sampled(partial(peers.grid_sample, peers.plain_fit, *work), 12 / 360),
    }


def pls_sweep(rows, bands, folder: Path):
    table = trial(rows, bands)
    x, y, groups = arrays(table)
    return {
        "hsinet": held_out.of_run(lambda: hsinet.sweep(table, "lignin", group="family", overrides=PLS_SWEEP)),
        "ikpls": held_out.of_peer(partial(peers.tuned_pls, x, y, groups), y),
    }


def comparison(rows, bands, folder: Path):
    table = trial(rows, bands)
    x, y, groups = arrays(table)
    some = 1 if rows > 500 else 6
    return {
        "hsinet": held_out.of_run(
            lambda: hsinet.benchmark(table, "lignin", group="family", model=COMPARED), "leaderboard"
        ),
        "scikit-learn": Sampled(
            held_out.of_peer(partial(peers.compared, x, y, groups, most=some), y), some / 6
        ),
    }


def own_module(rows, bands, epochs, folder: Path):
    from benchmarks.peers import networks

    (folder / "model").mkdir(exist_ok=True)
    text = "defaults: [/training/module, _self_]\nmodule: {_target_: benchmarks.peers.sweeps.own_network}\n"
    (folder / "model/own.yaml").write_text(text)
    table = trial(rows, bands)
    overrides = ["model=own", "experiment=plain", "preprocess=autoscale", "model.batch_size=10"]
    overrides += ["model.patience=null", "split.folds=10"]
    overrides += [f"trainer.max_epochs={epochs}", "trainer.accelerator=cpu"]
    x, y, groups = arrays(table)
    work = (partial(peers.own_network, outputs=1), x, y, groups, epochs, 10, "cpu", None)
    return {
        "hsinet": held_out.of_run(
            lambda: hsinet.train(table, "lignin", group="family", overrides=overrides, config_dir=folder)
        ),
        "plain loop": Sampled(held_out.of_peer(partial(networks.plain_loop, *work, most=3), y), 3 / 11),
        "vmap": held_out.of_peer(partial(networks.vmap_ensemble, *work), y),
    }


def command(name, words, rows, bands, folder: Path):
    file = trial_file(folder, rows, bands)
    flags = ["--target", "lignin", "--group", "family", "--out", folder / "run", "--overwrite"]
    return {
        "hsinet": held_out.of_command(hsinet_command(name, file, *flags, *words), folder / "run"),
        "script": held_out.of_script(
            process(sys.executable, "-m", "benchmarks.peers.sweeps", name, file), file
        ),
        "imports alone": process(sys.executable, "-c", "import lightning, hydra, pandas, matplotlib.figure"),
    }


def _size(rows, bands):
    return f"{rows:,} × {bands:,}"


SMALL, USUAL, LARGE = (200, 181), (1000, 2150), (10_000, 2150)
CASES = [
    Case(
        "sweep, Eucalyptus MLP grid on 128 principal components, 30 epochs",
        _size(310, 2150),
        partial(eucalyptus_grid, 310, 2150, 30, components=128),
        {"Lightning": 10, "plain loop": 2},
        check=held_out.ROUGH,
    ),
    *(
        Case(
            f"sweep, Eucalyptus MLP grid, {epochs} epochs",
            _size(*size),
            partial(eucalyptus_grid, *size, epochs),
            goals,
            check=held_out.ROUGH,
        )
        for size, epochs, goals in (
            ((310, 2150), 10, {"Lightning": 10, "plain loop": 2}),
            (SMALL, 30, {"Lightning": 10, "plain loop": 2}),
            (USUAL, 3, {"Lightning": 10, "plain loop": 2}),
        )
    ),
    *(
        Case(
            "sweep pls, 4 preprocessings",
            _size(*size),
            partial(pls_sweep, *size),
            {"ikpls": goal},
            check=held_out.CLOSE,
        )
        for size, goal in ((SMALL, None), (USUAL, 2), ((10_000, 300), 2))
    ),
    *(
        Case(
            "benchmark pls, kernel_ridge",
            _size(*size),
            partial(comparison, *size),
            {"scikit-learn": goal},
            check=held_out.CLOSE,
        )
        for size, goal in ((SMALL, None), (USUAL, 2))
    ),
    *(
        Case(
            f"train own module, {epochs} epochs",
            _size(*size),
            partial(own_module, *size, epochs),
            {"plain loop": 2, "vmap": None},
            check=held_out.ROUGH,
        )
        for size, epochs in ((SMALL, 50), (USUAL, 10), (LARGE, 1))
    ),
    *(
        Case(
            f"{name} pls",
            _size(*size),
            partial(command, name, words, *size),
            {"script": None, "imports alone": None},
            "command",
            held_out.CLOSE,
        )
        for name, words, size in (
            ("sweep", PLS_SWEEP, SMALL),
            ("sweep", PLS_SWEEP, USUAL),
            ("benchmark", [f"model={','.join(COMPARED)}"], SMALL),
        )
    ),
]
