"""``--show-config``: the settings that a command would use."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from hsinet.commands.settings.compose import settings


def shown_config(
    command: str, overrides: Sequence[str], models: Sequence[str], config_dir: Path | str | None
) -> str:
    """The resolved settings as YAML. A sweep or benchmark has a document per model, with ``sweep.params`` filled in."""
    if command not in ("sweep", "benchmark"):
        return yaml.safe_dump(settings(command, overrides, config_dir), sort_keys=False, allow_unicode=True)
    from hsinet.commands.settings.inputs import FairSpace
    from hsinet.commands.settings.line_up import model_names
    from hsinet.commands.settings.space import Space

    space = Space(command, overrides, config_dir) if command == "sweep" else FairSpace(overrides, config_dir)
    chosen: Sequence[str | None] = space.models
    if command == "benchmark":
        named, section = [*models, *filter(None, chosen)], space.base["benchmark"]
        chosen = model_names(space, named or section["models"], section["reference"])
    space.check(chosen)
    configs = [space.config(model, {}) for model in chosen]
    for model, config in zip(chosen, configs, strict=True):
        config["sweep"]["params"] = [dimension.line for dimension in space.dimensions(model)]
    return yaml.safe_dump_all(configs, sort_keys=False, allow_unicode=True)
