"""One module for each command. Each has the command's Python function and the class of its result."""

from pathlib import Path
from typing import Any

import hsinet


def get_model(run: Any, config_dir: Path | str | None) -> Any:
    """Return the model of a run folder or of a command's result. A loaded model is returned unchanged."""
    return hsinet.load(run, config_dir) if isinstance(run, str | Path) else getattr(run, "model", run)
