"""One module for each command, and what only they share: settings on the way in, results on the way out."""

from pathlib import Path
from typing import Any

import hsinet


def model_of(run: Any, config_dir: Path | str | None) -> Any:
    """The model of a run folder or of a command's result. A loaded model is returned as it is."""
    return hsinet.load(run, config_dir) if isinstance(run, str | Path) else getattr(run, "model", run)
