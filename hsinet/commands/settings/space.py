"""The settings that a sweep or a benchmark may try, and each one's config."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any

from hsinet.building import Config, dotted
from hsinet.commands.settings.added_keys import cited, may_add
from hsinet.commands.settings.compose import composed, no_setting, options, resolved, typed, unread
from hsinet.commands.settings.idle import idle_error, reason_idle
from hsinet.commands.settings.uses import Use
from hsinet.errors import InputError
from hsinet.models.samples import Samples
from hsinet.tuning.dimensions import MAX_SETTINGS, Dimension, dimension, shown
from hsinet.tuning.settings import Choice, Point, SweepSettings

_COMMON = ("data", "split", "task", "outliers", "experiment", "logger", "launcher", "sweep", "benchmark")
_SPEED_ONLY = ("trainer.accelerator", "trainer.pack_gigabytes")


class Space:
    """A ``model.*`` override, swept or not, applies to those of the models that have the setting.

    Composing with Hydra is slow, so it is done once per choice of config files, and values are then filled in.
    """

    def __init__(self, command: str, overrides: Sequence[str] | None, config_dir: Path | str | None) -> None:
        self.command, self.config_dir = command, config_dir
        self.models: list[Choice] = [None]
        self._passed: list[str] = []  # to Hydra, as they are
        self._own: dict[str, Dimension] = {}
        self._typed: set[str] = set()
        self._templates: dict[tuple[str, ...], tuple[Config, Config, set[str]]] = {}
        self._dimensions: dict[Choice, list[Dimension]] = {}
        self._ignored: dict[Choice, list[Dimension]] = {}
        self._facts: dict[str, Any] = {}
        self._tasks: Sequence[Samples] = ()
        for line in [overrides] if isinstance(overrides, str) else overrides or ():
            each = dimension(line, self.options)
            if each and each.key == "model":
                self.models = list(dict.fromkeys(map(shown, each.values))) or self.models
            elif each and (each.swept or each.ordered or each.key.startswith("model.")):
                self._own[each.key] = _sweepable(each)
            else:
                self._passed.append(line)
                self._own.pop(each.key if each else "", None)
            self._typed.add(each.key if each else "")

    @property
    def base(self) -> Config:
        """The config without any swept value. It decides the data, the folds and the search."""
        return self._template(self.models[0])

    @property
    def sweep(self) -> SweepSettings:
        return SweepSettings.of(self.base)

    def options(self, group: str) -> list[str]:
        return options(group, self.config_dir)

    def check(self, models: Sequence[Choice]) -> None:
        """Refuse a setting that none of these models has."""
        used = {each.key for model in models for each in self._applied(model)}
        chosen = ([*self._passed, *[f"model={model}"] * bool(model)] for model in models)
        unknown = set.intersection(*(set(unread(self.command, lines, self.config_dir)) for lines in chosen))
        for key in sorted(unknown | (self._own.keys() - used)):
            names = ", ".join(self.name(model) for model in models)
            raise no_setting(self.command, key, map(self._template, models), f"with model={names}")

    def refuse_idle(
        self, models: Sequence[Choice], facts: Mapping[str, Any], tasks: Sequence[Samples]
    ) -> None:
        """Refuse a typed setting that changes no trial, and stop sweeping a model over what it ignores."""
        swept = [each for model in models for each in self.dimensions(model)]
        self._facts, self._tasks = {**facts, "interval": any(each.interval for each in swept)}, tasks
        self._facts["swept"] = self.command == "sweep"
        for model in models:
            ignored = [each for each in self.dimensions(model) if self._idle([model], each.key, None)]
            self._ignored[model] = ignored
        for key, value in typed(self._passed):
            if reason := self._idle(models, key, value, strict=False):
                raise idle_error(f"{key}={shown(value)}", reason)
        for key, own in self._own.items():
            having = [model for model in models if own in self._applied(model)]
            if not having:
                raise idle_error(own.line, "on the models that suit these targets.")
            if reason := self._idle(having, key, None if own.swept else own.values[0], own.swept):
                raise idle_error(own.line, reason)

    def effective(self, model: Choice, point: Point) -> tuple[Point, Config]:
        """A point and its config, less what its other values make idle, such as a window without a derivative."""
        use = self._use(model, point)
        kept = {key: value for key, value in point.items() if not reason_idle(key, None, use, strict=True)}
        return kept, use.config if len(kept) == len(point) else self.config(model, kept)

    def name(self, model: Choice) -> str:
        return model or self._template(model)["model"]["name"]

    def dimensions(self, model: Choice) -> list[Dimension]:
        """What is swept for this model."""
        return [
            each for each in self._applied(model) if each.swept and each not in self._ignored.get(model, ())
        ]

    def grid(self, models: Sequence[Choice]) -> Iterator[tuple[Choice, Point]]:
        for model in models:
            swept = self.dimensions(model)
            for values in product(*(each.values for each in swept)):
                yield model, {each.key: value for each, value in zip(swept, values, strict=True)}

    def config(self, model: Choice, point: Point) -> Config:
        values = {each.key: each.values[0] for each in self._applied(model) if not each.swept} | point
        groups = {key: values.pop(key) for key in list(values) if "." not in key and self.options(key)}
        template, final, citations = self._composed(model, groups)
        # Resolving is slow too, so it is done again only if a ${...} depends on one of these values.
        stale = "${" in repr(values) or any(
            name.startswith((".", key)) or key.startswith(name) for name in citations for key in values
        )
        config = copy.deepcopy(template if stale else final)
        for key, value in dotted(values):
            *path, leaf = key.split(".")
            node = config
            for name in path:
                if not isinstance(node := node.setdefault(name, {}), dict):
                    raise InputError(f"Cannot set {key}: {name} holds one value, not settings.")
            node[leaf] = value
        return resolved(config) if stale else config

    def _idle(self, models: Sequence[Choice], key: str, value: Any, strict: bool = True) -> str:
        """Why a setting changes none of these models' trials; empty if it changes one."""
        reason = ""
        for model in models:
            swept = self.dimensions(model)
            for values in islice(product(*(dimension.extremes for dimension in swept)), MAX_SETTINGS):
                use = self._use(model, {each.key: v for each, v in zip(swept, values, strict=True)})
                if not (reason := reason_idle(key, value, use, strict)):
                    return ""
        return reason

    def _use(self, model: Choice, point: Point) -> Use:
        facts = self._facts | ({"swept": True} if point else {})
        return Use(self.command, self.config(model, point), facts, self._tasks)

    def _applied(self, model: Choice) -> list[Dimension]:
        """The config's own ``sweep.params``, unless the user typed the same key, and then the user's."""
        if model not in self._dimensions:
            _, template, citations = self._composed(model, {})
            listed = (dimension(line, self.options) for line in template["sweep"]["params"])
            own = [_sweepable(each) for each in listed if each and each.key not in self._typed]
            own += self._own.values()
            self._dimensions[model] = [each for each in own if _takes(template, each, citations)]
        return self._dimensions[model]

    def _template(self, model: Choice) -> Config:
        return self._composed(model, {})[1]

    def _composed(self, model: Choice, groups: Mapping[str, Any]) -> tuple[Config, Config, set[str]]:
        """The config before and after resolving, and the names that its interpolations cite."""
        chosen = ({"model": model} if model else {}) | dict(groups)
        lines = tuple(f"{key}={shown(value)}" for key, value in chosen.items())
        if lines not in self._templates:
            raw = composed(self.command, [*self._passed, *lines], self.config_dir)
            self._templates[lines] = raw, resolved(raw), cited(raw)
        return self._templates[lines]


def _sweepable(each: Dimension) -> Dimension:
    if each.key.partition(".")[0] in _COMMON:
        raise InputError(
            f"{each.key} cannot be swept: all settings are compared on the same data and folds. "
            "Run the command once for each value."
        )
    if each.swept and each.key in _SPEED_ONLY:
        raise InputError(f"{each.key} cannot be swept: it changes the speed, and not the predictions.")
    return each


def _takes(config: Any, each: Dimension, citations: set[str]) -> bool:
    if each.added:
        return may_add(config, each.key, citations)
    for name in each.key.split("."):
        if not isinstance(config, Mapping) or name not in config:
            return False
        config = config[name]
    return True
