"""How near the large matrix work comes to this machine's matrix-multiply rate, and cubes to its copy rate."""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import hsinet
from benchmarks import scans, training


def seconds(work) -> float:
    return min(timeit.repeat(work, number=1, repeat=3))


def main() -> None:
    peak = {}
    for dtype in (torch.float32, torch.float64):
        square = torch.randn(2000, 2000, dtype=dtype)
        peak[dtype] = 2 * 2000**3 / seconds(lambda a=square: a @ a) / 1e9
        print(f"matrix multiply, {dtype}: {peak[dtype]:.0f} GFLOP/s")
    here = Path()
    for name, dtype, contenders in (
        ("PLS, 310 × 2,150", torch.float64, training.nested_pls(310, 2150, "autoscale", 5, 10, here)),
        ("PLS, 10,000 × 2,150", torch.float64, training.nested_pls(10_000, 2150, "autoscale", 5, 1, here)),
        ("PLS, 20,000 × 300", torch.float64, training.nested_pls(20_000, 300, "autoscale", 5, 10, here)),
        ("MLP, 310 × 2,150", torch.float32, training.network("mlp", 310, 2150, 15, None, here)),
    ):
        with FlopCounterMode(display=False) as counter:
            contenders["hsinet"]()
        rate = counter.get_total_flops() / seconds(contenders["hsinet"]) / 1e9
        print(f"{name}: {rate:.0f} GFLOP/s over the whole call, {rate / peak[dtype]:.0%}")

    source = np.ones(2**29, np.uint8)
    target = source.copy()
    copy = source.nbytes / seconds(lambda: np.copyto(target, source)) / 1e9
    print(f"copy in memory, one core: {copy:.1f} GB/s")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        mapping, size = scans.pls_map(folder, (4000, 640)), (folder / "scan0.img").stat().st_size
        for name, work in (
            ("extract", lambda: hsinet.extract(folder / "scan0.hdr", overrides=["roi=whole"])),
            ("map", mapping["hsinet"]),
        ):
            rate = size / seconds(work) / 1e9
            print(f"{name} of a cached {size / 1e9:.1f} GB cube: {rate:.1f} GB/s, {rate / copy:.0%}")


if __name__ == "__main__":
    main()
