"""Run a command that writes a run folder, and print its result."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hsinet
from hsinet.progress import command_line, print_table


def run_and_show(command: str, out: Path | None, **given: Any) -> None:
    """Call a command that writes a run folder, and print its conclusions, its scores and the next step."""
    out = out or new_run_path(command)
    result = getattr(hsinet, command)(out=out, **given)
    print_answer(result.answer())
    print()
    summary = result.summary()
    print_table(list(summary.columns), list(summary.itertuples(index=False)))
    print(f"\nReport: {out / 'report.html'}")
    if (out / "paper").is_dir():
        print(f"Paper:  {out / 'paper'} has the tables as CSV and LaTeX, and the figures as PDF")
    if (out / "model").is_dir():
        configs = ["--config-dir", given["config_dir"]] if given["config_dir"] else []
        print("Next:  ", command_line("predict", out, "NEW_SCANS", "--out", "predicted.csv", *configs))


def print_answer(answer: Sequence[str], sep: str = "\n") -> None:
    """Print the opening paragraphs of a report, with a yes, no or caution mark before each verdict."""
    from hsinet.report.page import terminal_paragraphs

    print(*terminal_paragraphs(answer, sys.stdout.encoding), sep=sep)


def new_run_path(command: str) -> Path:
    """Return a unique path under ``runs/``, made of the command's name, the time and a random suffix."""
    return Path("runs") / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
