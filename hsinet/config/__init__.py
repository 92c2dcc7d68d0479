"""Settings: how they are composed with Hydra and checked, and which values sweeps and benchmarks may try."""

from collections.abc import Sequence


def as_list(given: str | Sequence[str] | None) -> list[str]:
    """Return a repeatable argument as a list: empty for None, and with one item for a single string."""
    return [given] if isinstance(given, str) else list(() if given is None else given)
