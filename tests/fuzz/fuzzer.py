"""Feed randomly damaged files to the parsers. Each must give a result or an InputError, within time and memory."""

import argparse
import random
import re
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from hsinet.errors import InputError
from tests.fuzz.targets import targets

SECONDS = 5  # of processor time, per input
MEMORY = 4 * 2**30
PIECES = [
    *(bytes([code]) for code in b"\0\xff\x80\n\r\t ,;\"'{}[]=#-+.e%_0S"),
    *b"nan inf -1 0 1e999 1e-320 99999999999999999999 2147483647 null true NA 2021 nm".split(),
    *(text.encode() for text in ("²", "٣", "\xa0", "\ufeff", "İ", "\u2028")),
    b"\xff\xff\xff\x7f",
    b"\0\0\xc0\x7f",
]


def mutate(content, rng):
    """Return the bytes ``content`` with one to six random changes, such as an inserted, deleted or repeated part."""
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 3, 6])):
        start = rng.randrange(len(data) + 1)
        stop = start + rng.choice([1, 1, 2, 4, 20])
        piece = rng.choice(PIECES)
        match rng.randrange(8):
            case 0:
                data[start : start + 1] = rng.randbytes(1)
            case 1:
                data[start : start + len(piece)] = piece
            case 2:
                data[start:start] = piece
            case 3:
                del data[start:stop]
            case 4:
                data[start:start] = data[start:stop] * rng.choice([1, 2, 50])
            case 5:
                del data[max(start, rng.randrange(len(data) + 1)) :]
            case 6 if numbers := list(re.finditer(rb"[0-9.]+", bytes(data))):
                data[slice(*rng.choice(numbers).span())] = piece
            case 7 if lines := data.splitlines(keepends=True):
                lines[rng.randrange(len(lines))] = rng.choice(lines) * rng.randrange(3)
                data = bytearray().join(lines)
    return bytes(data)


def fuzz(parse, path, valid, seeds):
    """Parse one mutation of a ``valid`` file for each seed, written to ``path``.

    Returns how many inputs were read, refused or raised another error; and for each place that raised another error,
    its message and the shortest input that caused it.
    """
    outcomes, faults = Counter(), {}
    for seed in seeds:
        rng = random.Random(seed)
        path.unlink(missing_ok=True)  # quicker than overwriting
        path.write_bytes(content := mutate(rng.choice(valid), rng))
        try:
            parse(path)
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
        except Exception as error:
            outcomes["faults"] += 1
            ours = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "hsinet" in frame.filename
            ]
            place = (
                f"{type(error).__name__} at {ours[-1].filename}:{ours[-1].lineno}" if ours else repr(error)
            )
            if place not in faults or len(content) < len(faults[place][1]):
                faults[place] = str(error)[:200], content
    return outcomes, faults


def with_time_limit(parse):
    """Wrap a parser so that it raises TimeoutError after ``SECONDS`` of processor time."""

    def expire(*_):
        raise TimeoutError(f"over {SECONDS} s")

    def run(path):
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            parse(path)
        finally:  # also catches a parser that took the TimeoutError for damage
            if signal.setitimer(signal.ITIMER_PROF, 0)[0] == 0:
                expire()

    signal.signal(signal.SIGPROF, expire)
    return run


def main():
    import resource

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", help="default: all")
    parser.add_argument("--count", type=int, default=100_000, help="inputs per parser")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        known = targets(Path(folder))
        for name in options.parsers or known:
            parse, file, valid = known[name]
            seeds = range(options.first_seed, options.first_seed + options.count)
            outcomes, faults = fuzz(with_time_limit(parse), Path(folder) / file, valid, seeds)
            print(name, dict(outcomes), flush=True)
            for place, (message, content) in faults.items():
                print(f"  {place}: {message}\n    {content!r}", flush=True)
            failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main())
