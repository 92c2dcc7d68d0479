"""What the user sees while a command runs. Python callers see nothing unless they turn on logging."""

import logging
import os
import shlex
import subprocess
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hsinet.progress import log


def speak() -> None:
    """Send hsinet's notes and progress bars to standard error."""
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a short table of results; cells are text, never markup."""
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(f"{cell:.4g}" if isinstance(cell, float) else str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def command_line(*words: object) -> str:
    """An hsinet command, quoted so that it can be pasted into this system's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(["hsinet", *map(str, words)])
