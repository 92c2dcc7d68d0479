"""Drawing a report, and opening it in Chromium. Opening fails if the page is over 10 MB."""

import shutil
import time
from functools import partial

import numpy as np
import pandas as pd

import hsinet
from benchmarks.harness import Case, Reported

MOST_BYTES = 10_000_000
PAINTED = """
    Promise.all([...document.images].map(image => image.decode())).then(() => new Promise(requestAnimationFrame))
"""


def trees(count, traits, bands=0):
    """Families of 100 trees or 10, on three sites, with traits y0, y1, ... that the spectra partly show."""
    rng = np.random.default_rng(0)
    family = np.arange(count) % max(count // 100, 20)
    values = 50 + 0.4 * rng.normal(size=(count, traits))[family] + rng.normal(size=(count, traits))
    spectra = values @ rng.normal(size=(traits, bands)) + 3 * rng.normal(size=(count, bands))
    table = pd.DataFrame(np.hstack([values, spectra]))
    table.columns = [*(f"y{trait}" for trait in range(traits)), *range(1000, 1000 + bands)]
    block = rng.integers(30, size=count)
    return table.assign(
        id=[f"tree-{tree:06}" for tree in range(count)], family=family, site=block // 10, block=block
    )


def selection(count, traits):
    targets = [f"y{trait}" for trait in range(traits)]
    return hsinet.select(
        trees(count, traits), targets, "family", "block", site="site", overrides=["unit=individuals"]
    )


def training(count, traits):
    targets = [f"y{trait}" for trait in range(traits)]
    return hsinet.train(trees(count, traits, 50), targets, group="family", overrides=["model=pls"])


def drawing(run, folder):
    result = run()
    result.page()  # its tables are worked out once, and are not part of the drawing
    return {"hsinet": lambda: result.page().write(folder / "report.html")}


def opening(run, folder):
    from playwright.sync_api import sync_playwright

    file = folder / "report.html"
    run().page().write(file)
    if (size := file.stat().st_size) > MOST_BYTES:
        raise RuntimeError(f"The page has {size:,} bytes.")
    print(f"The page has {size / 1e6:.1f} MB.")

    def work():
        with sync_playwright() as playwright:
            tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            started = time.perf_counter()
            tab.goto(file.as_uri())
            tab.evaluate(PAINTED)
            return None, time.perf_counter() - started

    return {"hsinet": Reported(work)}


RUNS = {
    ("select", "10,000 trees, 4 traits"): partial(selection, 10_000, 4),
    ("train", "200 rows, 1 trait"): partial(training, 200, 1),
    ("train", "10,000 rows, 12 traits"): partial(training, 10_000, 12),
    ("train", "200,000 rows, 1 trait"): partial(training, 200_000, 1),
}
CASES = [
    Case(f"{verb} {command}'s report", size, partial(prepare, run))
    for verb, prepare in (("draw", drawing), ("open", opening))
    for (command, size), run in RUNS.items()
]
