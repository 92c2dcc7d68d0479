"""Check hsinet on a real GPU: its commands, CUDA graphs, agreement with the CPU, recovery from failures, and speed."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import hsinet
from benchmarks import sweeps, training
from benchmarks.harness import Sampled
from benchmarks.trials import trial
from hsinet.config.compose import compose_settings, group_options
from hsinet.training import engine
from hsinet.training.epoch import TrainingLoop
from hsinet.training.graphs import Replayer
from hsinet.training.settings import resolve_device

LEAVES = Path(__file__).resolve().parents[2] / "shared/data/tables/ely_crops_leaf/data.csv.gz"
LARGEST_GAP = 1e-3  # the allowed difference between two runs, in SDs of the target or in probability
NETWORKS = [
    name for name in group_options("model") if "lr" in compose_settings("train", [f"model={name}"])["model"]
]
FIRST_USES = (
    "train",
    "train model=mlp",
    "train model=conv1d",
    "train model=transformer",
    "train model=pls +trainer.deterministic=true",  # torch's docs say that cumsum on CUDA then raises
    "sweep model=mlp model.hidden=[16],[32] model.lr=0.01,0.001 trainer.max_epochs=20",
    "select split.repeats=1",
)


def check_first_uses(device: str) -> bool:
    """Run each command in a fresh process, and return whether all succeeded on the device.

    Some faults show only in a process's first CUDA calls.
    """
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        simulated = Path(folder, "simulated.csv")
        trial(180, 1901).to_csv(simulated, index=False)
        for number, line in enumerate(FIRST_USES):
            command, *overrides = line.split()
            if LEAVES.exists() and command != "select":
                data = [LEAVES, "--target", "nitrogen", "--group", "species"]
            else:
                data = [simulated, "--target", "lignin", "--group", "family"]
            out = Path(folder, str(number))
            arguments = [sys.executable, "-m", "hsinet", command, *data, *overrides, "--out", out]
            done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
            if done.returncode:
                passed = False
                print(f"hsinet {line}: FAILED\n{done.stderr}", flush=True)
                continue
            used_device = json.loads((out / "provenance.json").read_text()).get("device")
            passed &= used_device == device
            print(f"hsinet {line}: ran on {used_device}", flush=True)
    return passed


def trial_with_classes(rows: int, bands: int):
    """Return a simulated trial with a class column ``grade``, which says whether lignin is above its median."""
    table = trial(rows, bands)
    return table.assign(grade=np.where(table["lignin"] > table["lignin"].median(), "high", "low"))


def predictions(table, target, overrides, command=hsinet.train, **flags) -> np.ndarray:
    """Run a command, and return its held-out predictions followed by the refitted model's predictions."""
    run = command(table, target, group="family", overrides=overrides, **flags)
    held_out = run.predictions["p_high" if target == "grade" else "predicted"]
    refitted = run.model.predict(table)["p_high" if target == "grade" else target]
    return np.concatenate([held_out, refitted])


def normed(bands, outputs):
    """Return a small network with batch norm and dropout, as an example of a user's module."""
    layers = nn.Linear(bands, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, outputs)
    return nn.Sequential(*layers)


class Counting(nn.Linear):
    """A layer that counts its calls in a Python attribute, which a CUDA graph would not update."""

    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * min(1, 0.1 + self.calls / 50)


class Caching(nn.Linear):
    """A layer whose first call makes a tensor that is neither a parameter nor a buffer."""

    positions = None

    def forward(self, x):
        if self.positions is None:
            self.positions = torch.linspace(0, 1, x.shape[1], device=x.device)
        return super().forward(x + self.positions)


def check_graphs(device: str) -> bool:
    """Return whether training with CUDA graphs gives the results of training without, and uses graphs where
    expected.
    """
    cases = [
        (f"model={name} model.dropout=0.1 model.scheduler=cosine model.patience=3", True)
        for name in NETWORKS
        if name not in training.REFERENCE_ARCHITECTURES
    ]
    cases += [(f"model={name}", True) for name in training.REFERENCE_ARCHITECTURES]
    cases += [
        ("model=conv1d trainer.precision=bf16-mixed trainer.gradient_clip_val=0.5", True),
        ("model=mlp model.batch_size=1 trainer.max_epochs=3", True),  # an epoch in pieces
        (
            "model=mlp model.hidden=[8],[16] model.optimizer=adam,rmsprop model.lr=0.1,0.01 model.patience=1",
            True,
        ),
        ("model=normed", True),
        ("model=Caching", True),
        ("model=Counting", False),
    ]
    table = trial_with_classes(200, 100)
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").mkdir()
        for name in ("normed", "Caching", "Counting"):
            text = (
                f"defaults: [/training/module, _self_]\nname: own\nmodule:\n  _target_: {__name__}.{name}\n"
            )
            Path(folder, "model", f"{name}.yaml").write_text(text)
        for line, replayable in cases:
            overrides = [*line.split(), f"trainer.accelerator={device}"]
            overrides += ["trainer.max_epochs=25"] * ("max_epochs" not in line)
            command = hsinet.sweep if "," in line else hsinet.train
            fit = partial(predictions, table, "lignin", command=command, config_dir=folder)
            with mock.patch.object(Replayer, "run", autospec=True, side_effect=Replayer.run) as run:
                graphed = fit(overrides)
            replayers = {call.args[0] for call in run.call_args_list}
            replayed = bool(replayers) and not any(replayer.refusal for replayer in replayers)
            eager = fit([*overrides, "trainer.cuda_graphs=false"])
            gap = np.abs(graphed - eager).max() / table["lignin"].std()
            right = gap < LARGEST_GAP and replayed == (replayable and device == "cuda")
            passed &= bool(right)
            how = "replayed" if replayed else "eager"
            print(f"{line}: {how}, largest gap {gap:.1e}", "ok" if right else "WRONG", flush=True)
    return passed


def check_cpu_agreement(device: str) -> bool:
    """Return whether every model's predictions on the device are close to the CPU's, and identical in a second run.

    It also checks that training in bfloat16 raises the RMSE by less than 10%.
    """
    table = trial_with_classes(120, 100)
    passed = True
    for model in group_options("model"):
        for target in ["lignin"] * (model != "lda") + ["grade"] * ("rank" not in model):
            results = []
            for where in ("cpu", device, device):
                overrides = [f"model={model}", f"trainer.accelerator={where}"]
                overrides += ["trainer.max_epochs=5"] * (model in NETWORKS)
                results.append(predictions(table, target, overrides))
            gap = np.abs(results[0] - results[1]).max() / (1 if target == "grade" else table[target].std())
            repeats = np.array_equal(results[1], results[2])
            passed &= bool(gap < LARGEST_GAP) and repeats
            verdict = "ok" if gap < LARGEST_GAP else "DIFFERS"
            if not repeats:
                verdict = "DOES NOT REPEAT"
            print(f"{model:14} {target:7} largest gap {gap:.1e} {verdict}", flush=True)
    overrides = ["model=mlp", f"trainer.accelerator={device}", "trainer.max_epochs=30"]
    runs = [
        hsinet.train(
            table, "lignin", group="family", overrides=[*overrides, f"trainer.precision={precision}"]
        )
        for precision in ("32-true", "bf16-mixed")
    ]
    full, half = (run.metrics["models"]["mlp"]["lignin"]["rmse"] for run in runs)
    print(f"mlp RMSE {full:.3f} in float32 and {half:.3f} in bfloat16")
    return passed and half < 1.1 * full


def check_recovery(device: str) -> bool:
    """Return whether results stay the same after a sweep is interrupted by Ctrl-C, and when GPU memory runs short."""
    table = trial_with_classes(200, 100)
    overrides = ["model=mlp", "trainer.max_epochs=10", f"trainer.accelerator={device}"]
    sweep = partial(predictions, table, "lignin", [*overrides, "model.hidden=[8],[16],[32]"], hsinet.sweep)
    expected = sweep()
    with (
        mock.patch.object(TrainingLoop, "collect", side_effect=KeyboardInterrupt),
        suppress(KeyboardInterrupt),
    ):
        sweep()
    passed = np.array_equal(sweep(), expected)
    print("a sweep after Ctrl-C:", "ok" if passed else "WRONG", flush=True)
    if device == "cpu":
        return passed

    train = partial(predictions, table, "lignin", [*overrides, "model.hidden=[4096,4096]", "model.lr=0.0001"])
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    expected = train()
    limit = 0.7 * torch.cuda.max_memory_allocated()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties().total_memory)
    try:
        gap = np.abs(train() - expected).max() / table["lignin"].std()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    print(
        f"a pack in 70% of its memory: largest gap {gap:.1e}",
        "ok" if gap < LARGEST_GAP else "WRONG",
        flush=True,
    )
    return passed and bool(gap < LARGEST_GAP)


def time_contender(contender) -> float:
    """Return the seconds that a contender takes for all its work, scaled up if it runs only a sample.

    No synchronisation is needed: each contender ends by copying its results from the GPU.
    """
    work, share = (contender.work, contender.share) if isinstance(contender, Sampled) else (contender, 1)
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) / share


def print_timings(device: str, epochs: int) -> None:
    """Print a Markdown table of hsinet's training times, and of how much faster it is than its peers.

    Networks train on 310 rows, in ten folds and a refit. The goals are those for an H100 and 200 epochs.
    """
    cases = {
        f"{name}, {bands:,} bands": (
            partial(training.network, name.lower(), 310, bands, stride=stride, folder=Path(), device=device),
            goals,
        )
        for name, stride, goals in (
            ("MLP", None, {"Lightning": 70, "vmap": 7}),
            ("Conv1D", 3, {"Lightning": 30, "vmap": 4}),
        )
        for bands in (181, 2150)
    }
    grid = partial(sweeps.eucalyptus_grid, 310, 2150, folder=Path(), device=device)
    cases["the Eucalyptus MLP grid, 2,150 bands"] = grid, {"Lightning": 250}
    print("| work | hsinet | times as fast as | goal |\n|---|---|---|---|")
    for name, (make, goals) in cases.items():
        for count in (min(epochs, 3), epochs):  # the first round warms the kernels
            contenders = make(epochs=count)
            own, *peers = (time_contender(contenders[who]) for who in ("hsinet", *goals))
        ratios = ", ".join(f"{peer / own:.1f}× {who}" for who, peer in zip(goals, peers, strict=True))
        print(
            f"| {name} | {own:.2f} s | {ratios} | {' and '.join(f'{n}×' for n in goals.values())} |",
            flush=True,
        )
    for name in training.REFERENCE_ARCHITECTURES:
        for steps in (min(epochs, 3), epochs):
            contenders = training.reference_architecture(name, 310, 500, steps, Path(), device)
            own, peer = (time_contender(contenders[who]) for who in ("hsinet", "Lightning"))
        print(
            f"| `{name}` and its recipes, {steps} steps | {own:.2f} s | {peer / own:.1f}× Lightning | 2× |",
            flush=True,
        )
    overrides = ["model=auto", f"trainer.accelerator={device}"]
    auto = partial(hsinet.train, trial(1000, 2150), "lignin", group="family", overrides=overrides)
    print(f"| `auto`, 1,000 × 2,150 | {min(time_contender(auto) for _ in range(2)):.2f} s | | 1 s |")

    # The fastest of two runs each, on the same packs. Where none overlap, as on a CPU, the ratio is only noise.
    contender = grid(epochs=epochs)["hsinet"]
    together = min(time_contender(contender) for _ in range(2))
    with mock.patch.object(engine, "_concurrent_groups", lambda jobs: ([job] for job in jobs)):
        in_turn = min(time_contender(contender) for _ in range(2))
    print(
        f"| the grid's packs on streams of their own | {together:.2f} s | {in_turn / together:.1f}× in turn | over 1× |"
    )


CHECKS = {
    "first": check_first_uses,
    "graphs": check_graphs,
    "cpu": check_cpu_agreement,
    "recovery": check_recovery,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="use cpu to try this script without a GPU"
    )
    parser.add_argument(
        "--epochs", type=int, default=200, help="how many epochs the timed networks train for"
    )
    parser.add_argument("--only", choices=[*CHECKS, "speed"], help="run only this check")
    args = parser.parse_args()
    try:
        resolve_device(args.device)
    except hsinet.InputError as error:
        sys.exit(str(error))
    print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU", "with PyTorch", torch.__version__)
    failed = [name for name, check in CHECKS.items() if args.only in (None, name) and not check(args.device)]
    if args.only in (None, "speed"):
        print_timings(args.device, args.epochs)
    sys.exit(f"These checks failed: {', '.join(failed)}." if failed else 0)
