"""What ``blup`` and ``select`` both make of their flags and settings."""

from collections.abc import Sequence

from hsinet.breeding.analysis import AnalysisSettings
from hsinet.building import Config


def analysis_settings(config: Config) -> AnalysisSettings:
    """The mixed model's settings, checked before any work starts."""
    return AnalysisSettings(**config["heritability"], tissues=config["tissues"], seed=config["seed"])


def names(given: str | Sequence[str] | None) -> list[str]:
    """A flag that may be repeated, as a list."""
    return [given] if isinstance(given, str) else list(() if given is None else given)
