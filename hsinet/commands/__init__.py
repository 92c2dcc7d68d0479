"""One module for each command, and what only they share: settings on the way in, results on the way out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hsinet


def as_list(given: str | Sequence[str] | None) -> list[str]:
    """A flag that may be repeated, as a list."""
    return [given] if isinstance(given, str) else list(() if given is None else given)


def model_of(run: Any, config_dir: Path | str | None) -> Any:
    """The model of a run folder or of a command's result. A loaded model is returned as it is."""
    return hsinet.load(run, config_dir) if isinstance(run, str | Path) else getattr(run, "model", run)
