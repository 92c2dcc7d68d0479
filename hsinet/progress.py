"""Notes and progress bars. Python callers see none unless they turn on logging."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

log = logging.getLogger("hsinet")


@contextmanager
def progress(description: str, total: float, quiet: bool = False) -> Iterator[Callable[[float], None]]:
    """Show a bar on a terminal, and yield the function that advances it."""
    console = Console(stderr=True)
    hidden = quiet or not (console.is_terminal and log.isEnabledFor(logging.INFO))
    with Progress(console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)
