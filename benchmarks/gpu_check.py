"""Run the default job on the GPU, compare every model with the CPU, then time the networks beside their peers."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch

import hsinet
from benchmarks import sweeps, training
from benchmarks.harness import Sampled
from benchmarks.trials import trial
from hsinet.commands.settings.compose import settings

LEAVES = Path(__file__).resolve().parents[2] / "shared/data/tables/ely_crops_leaf/data.csv.gz"
LARGEST_GAP = 1e-3  # from the CPU, in SDs of the target or in probability


def default_job(device: str) -> bool:
    """``hsinet train`` with default settings, in a fresh process: some faults show only in CUDA's first calls."""
    with tempfile.TemporaryDirectory() as folder:
        table = LEAVES
        if not table.exists():
            table = Path(folder, "simulated.csv")
            trial(180, 1901).rename(columns={"lignin": "nitrogen", "family": "species"}).to_csv(
                table, index=False
            )
        words = ["hsinet", "train", str(table), "--target", "nitrogen", "--group", "species"]
        print(*words, flush=True)
        environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
        if subprocess.run([sys.executable, "-m", *words], cwd=folder, env=environment).returncode:
            return False
        used = json.loads(next(Path(folder).rglob("provenance.json")).read_text())["device"]
    print(f"It ran on the device {used}.", flush=True)
    return used == device


def agreement(device: str) -> bool:
    """Held-out and refitted predictions must be near the CPU's, and the same to the bit in a second run."""
    table, good = trial(120, 100), True
    table["grade"] = np.where(table["lignin"] > table["lignin"].median(), "high", "low")
    for file in sorted(files("hsinet.configs").joinpath("model").iterdir(), key=str):
        model = file.name.removesuffix(".yaml")
        for target in ["lignin"] * (model != "lda") + ["grade"] * ("rank" not in model):
            results = []
            for where in ("cpu", device, device):
                overrides = [f"model={model}", f"trainer.accelerator={where}"]
                overrides += ["trainer.max_epochs=5"] * ("lr" in settings("train", overrides[:1])["model"])
                run = hsinet.train(table, target, group="family", overrides=overrides)
                held, refitted = ("p_high", "p_high") if target == "grade" else ("predicted", target)
                results.append(np.concatenate([run.predictions[held], run.model.predict(table)[refitted]]))
            gap = np.abs(results[0] - results[1]).max() / (1 if target == "grade" else table[target].std())
            repeats = np.array_equal(results[1], results[2])
            good &= bool(gap < LARGEST_GAP) and repeats
            verdict = "DOES NOT REPEAT" if not repeats else "ok" if gap < LARGEST_GAP else "DIFFERS"
            print(f"{model:14} {target:7} largest gap {gap:.1e} {verdict}", flush=True)
    overrides = ["model=mlp", f"trainer.accelerator={device}", "trainer.max_epochs=30"]
    full, half = (
        hsinet.train(table, "lignin", group="family", overrides=overrides + more).metrics["models"]["mlp"][
            "lignin"
        ]["rmse"]
        for more in ([], ["trainer.precision=bf16-mixed"])
    )
    print(f"mlp RMSE {full:.3f} in float32 and {half:.3f} in bfloat16")
    return good and half < 1.1 * full


def timings(device: str, epochs: int) -> None:
    cases = {
        f"{model}, 310 × {bands}": training.network(model, 310, bands, epochs, stride, Path(), device)
        for model, stride in (("mlp", None), ("conv1d", 3))
        for bands in (181, 2150)
    }
    cases["the Eucalyptus MLP grid"] = sweeps.eucalyptus_grid(310, 2150, epochs, Path(), device)
    for name, contenders in cases.items():
        seconds = {}
        for who, entry in contenders.items():
            work, share = (entry.work, entry.share) if isinstance(entry, Sampled) else (entry, 1)
            for _ in range(2):  # the first run warms the kernels; each ends by copying to the host
                started = time.perf_counter()
                work()
            seconds[who] = (time.perf_counter() - started) / share
        own = seconds.pop("hsinet")
        print(
            f"{name}: {own:.2f} s;",
            ", ".join(f"{each / own:.1f}× {who}" for who, each in seconds.items()),
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only rehearses the script"
    )
    parser.add_argument("--epochs", type=int, default=10)
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no CUDA GPU.")
    print(
        torch.cuda.get_device_name() if given.device == "cuda" else "CPU", "with PyTorch", torch.__version__
    )
    if not default_job(given.device):
        sys.exit("The default job failed.")
    agreed = agreement(given.device)
    timings(given.device, given.epochs)
    sys.exit(not agreed)
