"""The settings and models that a sweep or a benchmark may try."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from pydoc import locate
from typing import Any

import yaml

from hsinet.building import Config, dotted
from hsinet.config import as_list
from hsinet.config.compose import (
    cited,
    composed,
    may_add,
    no_setting,
    options,
    resolved,
    settings,
    typed,
    unread,
)
from hsinet.errors import InputError, one_of, suggest, whole
from hsinet.evaluation.study import Samples, Study
from hsinet.idle import IdleRule, Use, idle_error
from hsinet.training.settings import FitSettings
from hsinet.tuning.dimensions import MAX_SETTINGS, Dimension, dimension, shown
from hsinet.tuning.scheduler import Setting
from hsinet.tuning.settings import INPUTS, Choice, Point, SweepSettings

_COMMON = ("data", "split", "task", "outliers", "experiment", "logger", "launcher", "sweep", "benchmark")
_BY_NAME_OR_TARGET = ("loss", "optimizer", "scheduler")
_SPEED_ONLY = ("trainer.cuda_graphs", "trainer.accelerator", "trainer.pack_gigabytes")
_IDLE_RULES = (
    IdleRule("benchmark.models", lambda use: use.has("model"), "when --model or model= names the models."),
    *SweepSettings.idle_rules,
    *FitSettings.idle_rules,
)
# The rest of preprocess, such as scaling and principal components, is part of a model's own recipe.
_TREATMENT = ("scatter", "detrend", "derivative", "window", "order")
_SCATTER = "preprocess.scatter"


class Space:
    """A ``model.*`` override, swept or not, applies to those of the models that have the setting.

    Composing with Hydra is slow, so it is done once per choice of config files, and values are then filled in.
    """

    def __init__(self, command: str, overrides: Sequence[str] | None, config_dir: Path | str | None) -> None:
        self.command, self.config_dir = command, config_dir
        self.models: list[Choice] = [None]
        self.seeds: list[int] = []  # if several are given: they are repeats, and never a setting to choose
        self._passed: list[str] = []  # to Hydra, as they are
        self._axes: dict[str, Dimension] = {}
        self._typed: set[str] = set()
        self._templates: dict[tuple[str, ...], tuple[Config, Config, set[str]]] = {}
        self._dimensions: dict[Choice, list[Dimension]] = {}
        self._ignored: dict[Choice, list[Dimension]] = {}
        self._release = ""  # an earlier one, whose defaults it has
        self._facts: dict[str, Any] = {}
        self._tasks: Sequence[Samples] = ()
        for line in as_list(overrides):
            axis = dimension(line, self.options)
            if axis and axis.key == "model":
                self.models = list(dict.fromkeys(map(shown, axis.values))) or self.models
            elif axis and axis.key == "seed" and axis.values:
                seeds = list(dict.fromkeys(whole("seed", seed, 0, 2**32 - 1) for seed in axis.values))
                self.seeds = seeds if len(seeds) > 1 else []
                self._passed.append(f"seed={seeds[0]}")
            elif axis and (axis.swept or axis.ordered or axis.key.startswith("model.")):
                self._axes[axis.key] = _sweepable(axis)
            else:
                self._passed.append(line)
                self._axes.pop(axis.key if axis else "", None)
            self._typed.add(axis.key if axis else "")

    @property
    def base(self) -> Config:
        """The config without any swept value. It decides the data, the folds and the search."""
        return self._template(self.models[0])

    @property
    def sweep(self) -> SweepSettings:
        return SweepSettings.of(self.base, self.seeds)

    def as_release(self, release: str) -> "Space":
        """The same settings over the defaults of ``0.1`` or ``0.2``, to finish a search that it began."""
        # A benchmark of 0.1 offered no choice of inputs.
        earlier = Space(self.command, [], self.config_dir) if release == "0.1" else copy.copy(self)
        vars(earlier).update(
            {key: getattr(self, key) for key in vars(earlier)}, _templates={}, _release=release
        )
        return earlier

    def options(self, group: str) -> list[str]:
        return options(group, self.config_dir)

    def check(self, models: Sequence[Choice]) -> None:
        """Refuse a setting that none of these models has."""
        used = {axis.key for model in models for axis in self._applied(model)}
        chosen = ([*self._passed, *[f"model={model}"] * bool(model)] for model in models)
        unknown = set.intersection(*(set(unread(self.command, lines, self.config_dir)) for lines in chosen))
        for key in sorted(unknown | (self._axes.keys() - used)):
            names = ", ".join(self.name(model) for model in models)
            raise no_setting(self.command, key, map(self._template, models), f"with model={names}")

    def refuse_idle(
        self, models: Sequence[Choice], facts: Mapping[str, Any], tasks: Sequence[Samples]
    ) -> None:
        """Refuse the first of the typed settings that change no trial."""
        for refusal in self.idle(models, facts, tasks).values():
            raise refusal

    def idle(
        self, models: Sequence[Choice], facts: Mapping[str, Any], tasks: Sequence[Samples]
    ) -> dict[str, InputError]:
        """The typed settings that change no trial, by key. A model is no longer swept over what it ignores."""
        refusals = {}
        swept = [axis for model in models for axis in self.dimensions(model)]
        self._facts, self._tasks = {**facts, "interval": any(axis.interval for axis in swept)}, tasks
        self._facts["swept"] = self.command == "sweep"
        for model in models:
            ignored = [axis for axis in self.dimensions(model) if self._idle([model], axis.key, None)]
            self._ignored[model] = ignored
        for key, value in typed(self._passed):
            if reason := self._idle(models, key, value, strict=False):
                refusals[key] = idle_error(f"{key}={shown(value)}", reason)
        for key, axis in self._axes.items():
            having = [model for model in models if axis in self._applied(model)]
            if not having:
                refusals[key] = idle_error(axis.line, "on the models that suit these targets.")
            elif reason := self._idle(having, key, None if axis.swept else axis.values[0], axis.swept):
                refusals[key] = idle_error(axis.line, reason)
        return refusals

    def effective(self, model: Choice, point: Point) -> tuple[Point, Config]:
        """A point and its config, less what its other values make idle, such as a window without a derivative."""
        use = self._use(model, point)
        kept = {key: value for key, value in point.items() if not use.reason_idle(key, "null", strict=True)}
        return kept, use.config if len(kept) == len(point) else self.config(model, kept)

    def name(self, model: Choice) -> str:
        return model or self._template(model)["model"]["name"]

    def dimensions(self, model: Choice) -> list[Dimension]:
        """What is swept for this model."""
        return [
            axis for axis in self._applied(model) if axis.swept and axis not in self._ignored.get(model, ())
        ]

    def grid(self, models: Sequence[Choice]) -> Iterator[tuple[Choice, Point]]:
        for model in models:
            swept = self.dimensions(model)
            for values in product(*(axis.values for axis in swept)):
                yield model, {axis.key: value for axis, value in zip(swept, values, strict=True)}

    def config(self, model: Choice, point: Point) -> Config:
        values = {axis.key: axis.values[0] for axis in self._applied(model) if not axis.swept} | point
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
                if name in _BY_NAME_OR_TARGET and not isinstance(node.get(name), dict):
                    node[name] = {}
                if not isinstance(node := node.setdefault(name, {}), dict):
                    raise InputError(f"Cannot set {key}: {name} holds one value, not settings.")
            node[leaf] = value
        return resolved(config) if stale else config

    def _idle(self, models: Sequence[Choice], key: str, value: Any, strict: bool = True) -> str:
        """Why a setting changes none of these models' trials; empty if it changes one."""
        reason = ""
        for model in models:
            swept = self.dimensions(model)
            for values in islice(product(*(axis.extremes for axis in swept)), MAX_SETTINGS):
                use = self._use(model, {axis.key: v for axis, v in zip(swept, values, strict=True)})
                if not (reason := use.reason_idle(key, shown(value), strict)):
                    return ""
        return reason

    def _use(self, model: Choice, point: Point) -> Use:
        facts = self._facts | ({"swept": True} if point else {})
        return Use(self.command, self.config(model, point), facts, self._tasks, _IDLE_RULES)

    def _applied(self, model: Choice) -> list[Dimension]:
        """The config's own ``sweep.params``, unless the user typed the same key, and then the user's."""
        if model not in self._dimensions:
            _, template, citations = self._composed(model, {})
            listed = (dimension(line, self.options) for line in template["sweep"]["params"])
            axes = [_sweepable(axis) for axis in listed if axis and axis.key not in self._typed]
            axes += self._axes.values()
            self._dimensions[model] = [axis for axis in axes if _takes(template, axis, citations)]
        return self._dimensions[model]

    def _template(self, model: Choice) -> Config:
        return self._composed(model, {})[1]

    def _composed(self, model: Choice, groups: Mapping[str, Any]) -> tuple[Config, Config, set[str]]:
        """The config before and after resolving, and the names that its interpolations cite."""
        chosen = ({"model": model} if model else {}) | dict(groups)
        lines = tuple(f"{key}={shown(value)}" for key, value in chosen.items())
        if lines not in self._templates:
            raw = composed(self.command, overrides := [*self._passed, *lines], self.config_dir)
            if self._release == "0.1" and "experiment" not in self._typed:
                raw = composed(self.command, [*_plain(raw), *overrides], self.config_dir)
            if self._release and "tune" in raw["model"]:
                raw = raw | {"model": _as_second_release(raw["model"])}
            self._templates[lines] = raw, resolved(raw), cited(raw)
        return self._templates[lines]


def _plain(config: Config) -> list[str]:
    """The overrides that give this config's model the defaults of 0.1."""
    if "lr" not in config["model"]:
        return []
    kind = config["model"]["_target_"].rpartition(".")[2]
    preprocess = {"MLP": "savgol1_pca", "Conv1D": "savgol1_auto"}.get(kind, "autoscale")
    return ["experiment=plain", f"preprocess={preprocess}"]


def _as_second_release(network: Config) -> Config:
    """A network's settings with the defaults of 0.2, which tried no recipes and blended with no ridge regression."""
    pca = True if network["pca"] == "auto" else network["pca"]
    return network | {"pca": pca, "tune": False, "ridge_blend": False}


def _sweepable(axis: Dimension) -> Dimension:
    if axis.key.partition(".")[0] in _COMMON:
        raise InputError(
            f"{axis.key} cannot be swept: all settings are compared on the same data and folds. "
            "Run the command once for each value."
        )
    if axis.key == "seed":
        raise InputError("Seeds are repeats, not a setting to choose. Type them as a list: seed=0,1,2.")
    if axis.swept and axis.key in _SPEED_ONLY:
        raise InputError(f"{axis.key} cannot be swept: it changes the speed, and not the predictions.")
    return axis


def _takes(config: Any, axis: Dimension, citations: set[str]) -> bool:
    if axis.added:
        return may_add(config, axis.key, citations)
    for name in axis.key.split("."):
        if not isinstance(config, Mapping) or name not in config:
            return False
        config = config[name]
    return True


def model_names(space: Space, given: str | Sequence[str], reference: str | None) -> list[str]:
    """The given models and the reference, each once. Unknown models and settings are refused."""
    listed = [*(given if isinstance(given, list) else [given]), *([reference] if reference else [])]
    names = list(dict.fromkeys(name.strip() for entry in listed for name in str(entry).split(",")))
    for name in names:
        if name not in (known := space.options("model")):
            raise InputError(f"There is no model {name!r}. {suggest(name, known)}")
    if not names:
        raise InputError("Name the models to compare with --model.")
    space.check(names)
    return names


def suited_models(space: Space, names: Sequence[str], study: Study) -> list[str]:
    """Those of the default models that can take these targets."""
    reasons = {name: _unsuited(space, name, study) for name in names}
    for name in filter(reasons.get, names):
        study.table.note(f"{name} is left out. {reasons[name]}")
    return [name for name in names if not reasons[name]]


def _unsuited(space: Space, name: str, study: Study) -> str:
    """Why the model fails even without the user's settings, if it does."""
    if not Setting.of({}, space.config(name, {}), study.tasks).fault:
        return ""
    return Setting.of({}, settings("train", [f"model={name}"], space.config_dir), study.tasks).fault


class FairSpace(Space):
    """A benchmark's settings, in which each model also chooses among the treatments of ``benchmark.inputs``.

    A typed ``preprocess.*`` changes each of the treatments. A ``preprocess=`` file takes their place.
    """

    def __init__(self, overrides: Sequence[str] | None, config_dir: Path | str | None) -> None:
        super().__init__("benchmark", overrides, config_dir)
        self._unusable: set[str] = set()

    def idle(
        self, models: Sequence[Choice], facts: Mapping[str, Any], tasks: Sequence[Samples]
    ) -> dict[str, InputError]:
        if "benchmark.inputs" not in self._typed:  # a few bands may be too few for a default treatment
            for name, treatment in list(self._offered.items())[1:]:
                if Setting.of({}, super().config("pls", treatment | {_SCATTER: None}), tasks).fault:
                    self._unusable.add(name)
        refusals = super().idle(models, facts, tasks)
        if "benchmark.inputs" in self._typed and (self._replaced or all(map(self._has_views, models))):
            refusals["benchmark.inputs"] = InputError(
                "benchmark.inputs has no effect where preprocess=, an experiment or the model itself chooses "
                "the treatment. Leave it out."
            )
        if not any(axis.key != INPUTS for model in models for axis in self.dimensions(model)):
            for key in self._typed & {"sweep.search", "sweep.trials"}:
                refusals[key] = idle_error(key, "when nothing is swept. Give a setting several values.")
        return refusals

    def dimensions(self, model: Choice) -> list[Dimension]:
        swept = super().dimensions(model)
        if len(names := list(self._treatments(model))) < 2:
            return swept
        return [Dimension(f"{INPUTS}={','.join(names)}", INPUTS, names), *swept]

    def config(self, model: Choice, point: Point) -> Config:
        point, treatments = dict(point), self._treatments(model)
        treatment = treatments[point.pop(INPUTS, next(iter(treatments)))] if treatments else {}
        return super().config(model, treatment | point)

    def _treatments(self, model: Choice) -> dict[str, Point]:
        """By name. Only a network takes two views side by side, so another model is offered each of the two."""
        treatments: dict[str, Point] = {}
        for name, treatment in ({} if self._has_views(model) else self._offered).items():
            if name in self._unusable:
                continue
            if treatment.get(_SCATTER) == "both" and Use(self.command, self._template(model)).closed_form:
                treatments[f"{name}_without_snv"] = treatment | {_SCATTER: None}
                treatments[f"{name}_with_snv"] = treatment | {_SCATTER: "snv"}
            else:
                treatments[name] = treatment
        return treatments

    def _has_views(self, model: Choice) -> bool:
        """Whether the model itself chooses among treatments, as ``auto`` does."""
        return getattr(locate(self._template(model)["model"]["_target_"]), "chooses_treatments", False)

    @cached_property
    def _replaced(self) -> bool:
        """Whether the user or an experiment has chosen the treatment of all models."""
        if "experiment" not in self._typed or "preprocess" in self._typed:
            return "preprocess" in self._typed
        chosen = self._template("pls")["preprocess"]
        return any(
            chosen.get(key) is not None for key in _TREATMENT[:3] if f"preprocess.{key}" not in self._typed
        )

    @cached_property
    def _offered(self) -> dict[str, Point]:
        """By file, the settings of each distinct treatment, less those that were typed."""
        names = self.base["benchmark"]["inputs"] or []
        offered: dict[str, Point] = {}
        for name in () if self._replaced else names if isinstance(names, list) else [names]:
            one_of("benchmark.inputs", name, self.options("preprocess"))
            section = self._composed("pls", {"preprocess": name})[1]["preprocess"]
            treatment = {f"preprocess.{key}": section.get(key) for key in _TREATMENT}
            treatment = {key: value for key, value in treatment.items() if key not in self._typed}
            if treatment not in offered.values():
                offered[name] = treatment
        return offered


def count_names(names: Sequence[str]) -> str:
    """The one name or, if the folds differ, how often each was used.

    >>> count_names(["SNV", "as measured", "SNV"])
    'SNV (2 of 3); as measured (1 of 3)'
    """
    if len(counts := Counter(names)) == 1:
        return names[0]
    return "; ".join(f"{name} ({count} of {len(names)})" for name, count in counts.most_common())


def treatment_name(config: Config) -> str:
    section = config["preprocess"]
    scatter = section.get("scatter")
    steps = ["with and without SNV" if scatter == "both" else scatter.upper()] if scatter else []
    steps += ["detrended"] * (section.get("detrend") is not None)
    if (order := section.get("derivative")) is not None:
        steps.append(
            {0: "smoothed", 1: "1st derivative", 2: "2nd derivative"}.get(order, f"derivative {order}")
        )
    if getattr(locate(config["model"]["_target_"]), "chooses_treatments", False):
        steps.append("its own views")
    return " + ".join(steps) or "as measured"


def shown_config(
    command: str, overrides: Sequence[str], models: Sequence[str], config_dir: Path | str | None
) -> str:
    """The resolved settings as YAML. A sweep or benchmark has a document per model, with ``sweep.params`` filled in."""
    if command not in ("sweep", "benchmark"):
        return yaml.safe_dump(settings(command, overrides, config_dir), sort_keys=False, allow_unicode=True)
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
