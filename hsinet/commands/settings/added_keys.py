"""Which keys a ``+`` may add to a config: only those that something reads."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

# Where a + may add a name that no config file lists. So it may under a _target_ of another package.
_OPEN = (
    "callbacks.*",
    "data.tissues.*",
    "data.design.h2",
    "data.design.shared_signal",
    "launcher.job.*",
    "learners.*",
    "model.loss.*",
    "model.optimizer.*",
    "model.scheduler.*",
    "roi.sections.*",
    "trainer.deterministic",
    "trainer.benchmark",
    "trainer.detect_anomaly",
)


def may_add(config: Mapping[str, Any], key: str, citations: Iterable[str]) -> bool:
    """Whether something reads this key: the config has or cites it, or it lies where any name is taken."""
    node: Any = config
    foreign = False
    names = key.split(".")
    for depth, name in enumerate(names):
        if not isinstance(node, Mapping) or name not in node:
            opened = any(fnmatchcase(key, pattern) and depth >= pattern.count(".") for pattern in _OPEN)
            return (
                foreign or opened or any(f"{key}.".startswith(f"{cite.rstrip('.')}.") for cite in citations)
            )
        if isinstance(node := node[name], Mapping) and "_target_" in node:
            foreign = not str(node["_target_"]).startswith("hsinet.")
    return True


def cited(config: Mapping[str, Any]) -> set[str]:
    """The names that a config's ``${...}`` refer to."""
    return set(re.findall(r"\$\{(?:[\w.]+:)?\s*([\w.]+)", repr(config)))
