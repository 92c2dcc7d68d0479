"""Time one contender, and find its peak memory."""

import re
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from benchmarks.harness import PEAKS, YARDSTICKS, Answered, Case, Reported, Sampled

_ENOUGH_SECONDS = 6.0


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float  # negative if unknown
    share: float  # of the work that was timed
    answer: object


def measure(topic: str, index: int, contender: str, folder: str, most_runs: int) -> Measured:
    """The best of up to ``most_runs`` runs, until six seconds are spent, and the last one's answer.

    Memory is a command's whole peak or, in Python, the peak over what the inputs and imports already took.
    """
    case: Case = import_module(f"benchmarks.{topic}").CASES[index]
    entry = case.prepare(Path(folder))[contender]
    work = entry.work if isinstance(entry, Sampled | Reported) else entry
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak that making the inputs reached
    before, begun, times = _peak(), time.perf_counter(), []
    while len(times) < most_runs and (started := time.perf_counter()) - begun < _ENOUGH_SECONDS:
        result = None  # or two results would count towards the peak
        result = work()
        times.append(time.perf_counter() - started)
        if isinstance(entry, Reported):
            result, times[-1] = result
    peak = max(PEAKS, default=-1 if isinstance(entry, Reported) else _peak() - before)
    share = entry.share if isinstance(entry, Sampled) else 1
    if contender in YARDSTICKS or not case.peers.keys() - YARDSTICKS:
        result = None
    elif isinstance(work, Answered):
        result = work.read(result)
    return Measured(min(times) / share, peak / 1024, share, result)


def _peak() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
