"""What the commands that write a run folder share: its name, and what is printed at the end."""

import time
import uuid
from pathlib import Path
from typing import Any

import hsinet


def new_folder(command: str) -> Path:
    """A folder under ``runs/`` that no other run will choose."""
    return Path("runs") / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def run_and_show(command: str, out: Path | None, **given: Any) -> None:
    """Call a command that returns a ``Run``, and print its answer, its scores and the next step."""
    from hsinet.commands.results.terminal import command_line, print_table

    out = out or new_folder(command)
    run = getattr(hsinet, command)(out=out, **given)
    if answer := run.answer():
        print(*answer, sep="\n", end="\n\n")
    summary = run.summary()
    print_table(list(summary.columns), list(summary.itertuples(index=False)))
    configs = ["--config-dir", given["config_dir"]] if given["config_dir"] else []
    print(f"\nReport: {out / 'report.html'}")
    print("Next:  ", command_line("predict", out, "NEW_SCANS", "--out", "predicted.csv", *configs))
