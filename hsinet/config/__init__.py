"""Settings: composing them with Hydra, checking them, and the spaces that sweeps search."""

from collections.abc import Sequence


def as_list(given: str | Sequence[str] | None) -> list[str]:
    """A flag that may be repeated, as a list."""
    return [given] if isinstance(given, str) else list(() if given is None else given)
