"""A benchmark case: the same work, done by hsinet and by its peers."""

import compileall
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import hsinet
from benchmarks.checks import LikeError, Same

Work = Callable[[], object]
YARDSTICKS = {"imports alone", "reading the cube"}  # they show a floor on the time, and do not do the job
# The peers that make hsinet's checks, each with its threads, and the speed-up aimed at.
CHECKED_THREADS = {"checked script": 1, "the same in threads": os.cpu_count()}
CHECKED_GOALS = {"checked script": 2, "the same in threads": None}
PEAKS: list[int] = []
# A child's peak memory starts from its parent's, so a small process stands between them.
_WATCHER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", usage.ru_maxrss, file=sys.stderr)
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Answered:
    """Work whose answer ``read`` takes, untimed, from what it returned or wrote. Other work returns its answer."""

    work: Work
    read: Callable[[Any], object]

    def __call__(self) -> object:
        return self.work()


@dataclass(frozen=True)
class Sampled:
    """A slow peer, timed on a ``share`` of its work and scaled up."""

    work: Work
    share: float


@dataclass(frozen=True)
class Reported:
    """A peer in another language whose ``work`` returns its answer and its own seconds, without start-up."""

    work: Callable[[], tuple[object, float]]


Contenders = Mapping[str, Work | Sampled | Reported]


@dataclass(frozen=True)
class Case:
    """``prepare(folder)`` makes the inputs, untimed, and returns the work by name: "hsinet" and each peer.

    Every contender runs in a process of its own, so that its peak memory is its own. They share ``folder``:
    write a large input only if it is not there yet. ``check`` sets each peer's answer beside hsinet's.
    """

    name: str  # such as "train pls"
    size: str  # such as "1,000 × 2,150"
    prepare: Callable[[Path], Contenders]
    peers: Mapping[str, float | None] = field(default_factory=dict)  # the speed-up aimed at, by peer
    interface: str = "Python"  # or "command": a whole process, with reading and the report
    check: Same | LikeError | None = None

    def __post_init__(self) -> None:
        if self.peers.keys() - YARDSTICKS and not isinstance(self.check, Same | LikeError):
            raise TypeError(f"{self.name}, {self.size} has a peer, and so needs check=Same or LikeError.")


def hsinet_command(*words: object) -> Work:
    """The work of running ``hsinet ...`` as a whole process, with its bytecode compiled as pip leaves it."""
    compileall.compile_dir(Path(hsinet.__file__).parent, quiet=1)
    return process(sys.executable, "-m", "hsinet", *words)


def printed(output: bytes) -> tuple[np.ndarray, float]:
    """The answer and the seconds of a script that prints its seconds and then its answer."""
    numbers = np.array(output.split(), float)
    return numbers[1:], numbers[0]


def process(*words: object) -> Work:
    """The work of running a command. Its peak memory, in KiB, is added to ``PEAKS``."""

    def run() -> subprocess.CompletedProcess:
        done = subprocess.run([sys.executable, "-S", "-c", _WATCHER, *map(str, words)], capture_output=True)
        if done.returncode:
            raise RuntimeError(done.stderr.decode())
        PEAKS.append(int(done.stderr.split()[-1]))
        return done

    return run
