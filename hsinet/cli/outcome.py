"""What the commands that write a run folder share: its name, and what is printed at the end."""

import time
import uuid
from pathlib import Path
from typing import Any

import hsinet


def new_folder(command: str) -> Path:
    """A folder under ``runs/`` that no other run will choose."""
    return Path("runs") / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def show(result: Any, out: Path) -> None:
    """Print a result's answer and scores, and where its report is."""
    from hsinet.commands.results.terminal import print_table

    print(*result.answer(), sep="\n", end="\n\n")
    summary = result.summary()
    print_table(list(summary.columns), list(summary.itertuples(index=False)))
    print(f"\nReport: {out / 'report.html'}")


def run_and_show(command: str, out: Path | None, **given: Any) -> None:
    """Call a command that returns a ``Run``, and print its answer, its scores and the next step."""
    from hsinet.commands.results.terminal import command_line

    out = out or new_folder(command)
    show(getattr(hsinet, command)(out=out, **given), out)
    if not (out / "model").is_dir():  # a suite saves none
        return
    configs = ["--config-dir", given["config_dir"]] if given["config_dir"] else []
    print("Next:  ", command_line("predict", out, "NEW_SCANS", "--out", "predicted.csv", *configs))
