"""Terminal output: notes, progress bars and short tables. Python callers see notes only if they turn on logging.

Rich is imported only when something is drawn, so that short commands start quickly.
"""

import logging
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

log = logging.getLogger("hsinet")


@contextmanager
def progress(description: str, total: float, quiet: bool = False) -> Iterator[Callable[[float], None]]:
    """Show a progress bar if standard error is a terminal. Yield a function that advances the bar by an amount."""
    if quiet or not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


def log_to_stderr() -> None:
    """Send hsinet's notes and progress bars to standard error."""
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a short table of results, with floats to four significant digits. Cells are never read as markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(f"{cell:.4g}" if isinstance(cell, float) else str(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console = Console(width=200)  # wide enough that a redirected table is not folded
    console.print(table)


def command_line(*words: object) -> str:
    """Return an ``hsinet`` command with these arguments, quoted so that it can be pasted into this system's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(["hsinet", *map(str, words)])
