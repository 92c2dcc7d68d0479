"""Run the benchmark cases and print a Markdown table. Each contender gets a process of its own."""

import argparse
import multiprocessing
import os
import pkgutil
import platform
import re
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module

import benchmarks
from benchmarks import manual
from benchmarks.checks import Mismatch
from benchmarks.harness import YARDSTICKS, Case
from benchmarks.timing import Measured, measure

# Every contender starts with these imported, so that a timing in Python holds no imports.
_LIBRARIES = [
    "torch._dynamo",
    "matplotlib.figure",
    "sklearn.ensemble",
    "sklearn.cross_decomposition",
    "scipy.signal",
]
_LIBRARIES += ["ikpls.fast_cross_validation.numpy", "hsinet.datamodules.table"]
_LIBRARIES += [f"hsinet.commands.{name}" for name in ("train", "predict", "sweep", "select", "extract")]
_HEADER = (
    "| work | size | through | hsinet | peer | peer's cost | speed-up | goal | answers |\n" + "|---" * 9 + "|"
)


def in_own_process(topic: str, index: int, folder: str, most_runs: int, contender: str) -> Measured | None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(measure, topic, index, contender, folder, most_runs).result()
        except Exception:
            traceback.print_exc()
            return None


def rows(case: Case, measured: Callable[[str], Measured | None]) -> list[list[str]]:
    """A row for each peer. One whose answer differs from hsinet's gets no speed-up, and says "failed"."""
    own = measured("hsinet")
    start = [case.name, case.size, case.interface, _cost(own)]
    table = []
    for peer, goal in case.peers.items():
        other = measured(peer)
        sampled = f" (timed on {other.share:.0%})" if other and other.share < 1 else ""
        verdict = _verdict(case, peer, goal, own, other) if own and other else ["", "", ""]
        table.append([*start, peer + sampled, _cost(other), *verdict])
        start = [""] * 4
    return table or [[*start, *[""] * 5]]


def _verdict(case: Case, peer: str, goal: float | None, own: Measured, other: Measured) -> list[str]:
    try:
        agreement = "" if peer in YARDSTICKS else case.check(own.answer, other.answer)
    except Mismatch as mismatch:
        return ["failed", "", f"**MISMATCH**: {mismatch}"]
    ratio = other.seconds / own.seconds
    aim = "" if goal is None else f"{goal:g}×" + ("" if ratio >= goal else " **missed**")
    return [f"{ratio:.{1 if ratio >= 1 else 2}f}×", aim, agreement]


def _cost(result: Measured | None) -> str:
    if result is None:
        return "failed"
    return f"{result.seconds:.3g} s" + (f", {result.megabytes:,.0f} MB" if result.megabytes >= 0 else "")


def listed(topics: list[str]) -> list[manual.Listed]:
    """The cases of these topics, or of all."""
    modules = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if not module.ispkg]
    return [
        (topic, index, case)
        for topic in topics or [name for name in modules if not name.startswith("_")]
        for index, case in enumerate(getattr(import_module(f"benchmarks.{topic}"), "CASES", ()))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("topics", nargs="*", help="modules in benchmarks/ (default: all)")
    parser.add_argument("-k", default="", help="a pattern that 'name size interface' must hold")
    parser.add_argument("--once", action="store_true", help="one run of each: enough to check the answers")
    parser.add_argument("--manual", action="store_true", help="the rows of docs/performance.md, as its table")
    given = parser.parse_args()
    if given.manual and given.topics:
        parser.error("--manual takes no topics; narrow it with -k")
    cases = listed(given.topics)
    chosen = [
        (topic, index, case)
        for topic, index, case in (manual.on_the_page(cases) if given.manual else cases)
        if re.search(given.k, f"{case.name} {case.size} {case.interface}")
    ]
    if not chosen:
        parser.error(f"no row matches {given.k!r}")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print(manual.HEADER if given.manual else _HEADER)
    failed = []
    for topic, index, case in chosen:
        with tempfile.TemporaryDirectory() as folder:
            table = rows(case, partial(in_own_process, topic, index, folder, 1 if given.once else 7))
        for row in [manual.page_row(table)] if given.manual else table:
            print("| " + " | ".join(row) + " |", flush=True)
        if any("failed" in row for row in table):
            failed.append(f"{case.name}, {case.size}")
    sys.exit(f"Failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
