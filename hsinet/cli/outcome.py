"""What a command prints once its run is done."""

from pathlib import Path
from typing import TYPE_CHECKING

from hsinet.commands.results.terminal import command_line, print_table

if TYPE_CHECKING:
    from hsinet.commands.results.run import Run


def show_run(run: "Run", config_dir: Path | None) -> None:
    summary = run.summary()
    print_table(list(summary.columns), list(summary.itertuples(index=False)))
    if run.folder:
        own = ["--config-dir", config_dir] if config_dir else []
        print(f"\nReport: {run.folder / 'report.html'}")
        print("Next:  ", command_line("predict", run.folder, "NEW_SCANS", "--out", "predicted.csv", *own))
