"""The export command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import hsinet
from hsinet.cli import flags

app = typer.Typer()


@app.command()
def export(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that holds a saved model.")],
    out: Annotated[Path, Option(metavar="FILE", help="The file to write, such as model.onnx.")],
    config_dir: flags.ConfigDir = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Write a saved model as ONNX, for programs without Python."""
    exported = hsinet.export(run, out, config_dir=config_dir, overwrite=overwrite)
    print(f"Wrote {out}.\n{exported.summary}")
