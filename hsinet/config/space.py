"""The search space of a sweep or a benchmark: the models and the values of settings that it may try."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from pydoc import locate
from typing import Any

import yaml

from hsinet.building import Config, flatten_config
from hsinet.config import as_list
from hsinet.config.compose import (
    compose_settings,
    compose_unresolved,
    group_options,
    interpolated_keys,
    is_key_read,
    parse_overrides,
    resolve_interpolations,
    unknown_setting_error,
    unread_keys,
)
from hsinet.errors import InputError, check_choice, check_integer, suggest_choice
from hsinet.evaluation.study import Samples, Study
from hsinet.idle import ConfigContext, IdleRule, idle_error
from hsinet.training.settings import FitSettings
from hsinet.tuning.dimensions import MAX_SETTINGS, Dimension, dimension, format_value
from hsinet.tuning.scheduler import Setting
from hsinet.tuning.settings import INPUTS, Choice, Point, SweepSettings

_UNSWEEPABLE_SECTIONS = (
    "data",
    "split",
    "task",
    "outliers",
    "experiment",
    "logger",
    "launcher",
    "sweep",
    "benchmark",
)
_BY_NAME_OR_TARGET = ("loss", "optimizer", "scheduler")  # each is a word, or a node with a _target_
_SPEED_ONLY = ("trainer.cuda_graphs", "trainer.accelerator", "trainer.pack_gigabytes")
_IDLE_RULES = (
    IdleRule("benchmark.models", lambda use: use.has("model"), "when --model or model= names the models."),
    *SweepSettings.idle_rules,
    *FitSettings.idle_rules,
)
# The preprocess settings that a benchmark offers to all models alike. The others, such as scaling and principal
# components, stay as each model's own defaults.
_TREATMENT_KEYS = ("scatter", "detrend", "derivative", "window", "order")
_SCATTER = "preprocess.scatter"


class Space:
    """The models and the values of settings that a sweep may try, parsed from the user's overrides.

    A ``model.*`` override, swept or not, applies to those models that have the setting. Hydra is slow, so it composes
    once for each choice of config files, and the values are then filled in.

    Args:
        command: ``sweep`` or ``benchmark``.
        overrides: Settings, which may have several values in Hydra's sweep syntax.
        config_dir: A folder of the user's own config files.
    """

    def __init__(self, command: str, overrides: Sequence[str] | None, config_dir: Path | str | None) -> None:
        self.command = command
        self.config_dir = config_dir
        self.models: list[Choice] = [None]
        self.seeds: list[int] = []  # filled only if several are given; they are repeats, never a choice
        self._hydra_overrides: list[str] = []  # passed to Hydra unchanged
        self._typed_dimensions: dict[str, Dimension] = {}
        self._typed_keys: set[str] = set()
        self._templates: dict[tuple[str, ...], tuple[Config, Config, set[str]]] = {}
        self._dimensions: dict[Choice, list[Dimension]] = {}
        self._ignored: dict[Choice, list[Dimension]] = {}
        self._release = ""  # "0.1" or "0.2" to use the defaults of that release
        self._facts: dict[str, Any] = {}
        self._tasks: Sequence[Samples] = ()
        for line in as_list(overrides):
            axis = dimension(line, self.options)
            if axis and axis.key == "model":
                self.models = list(dict.fromkeys(map(format_value, axis.values))) or self.models
            elif axis and axis.key == "seed" and axis.values:
                seeds = list(dict.fromkeys(check_integer("seed", seed, 0, 2**32 - 1) for seed in axis.values))
                self.seeds = seeds if len(seeds) > 1 else []
                self._hydra_overrides.append(f"seed={seeds[0]}")
            elif axis and (axis.swept or axis.ordered or axis.key.startswith("model.")):
                self._typed_dimensions[axis.key] = _check_sweepable(axis)
            else:
                self._hydra_overrides.append(line)
                self._typed_dimensions.pop(axis.key if axis else "", None)
            self._typed_keys.add(axis.key if axis else "")

    @property
    def base(self) -> Config:
        """The config without any swept value. It determines the data, the folds and the type of search."""
        return self._template(self.models[0])

    @property
    def sweep(self) -> SweepSettings:
        """The checked settings of the search itself."""
        return SweepSettings.from_config(self.base, self.seeds)

    def as_release(self, release: str) -> "Space":
        """Return a copy with the defaults of hsinet ``0.1`` or ``0.2``, to resume a search begun by that release."""
        # A plain Space for 0.1, whose benchmarks offered no choice of treatments.
        earlier = Space(self.command, [], self.config_dir) if release == "0.1" else copy.copy(self)
        vars(earlier).update(
            {key: getattr(self, key) for key in vars(earlier)}, _templates={}, _release=release
        )
        return earlier

    def options(self, group: str) -> list[str]:
        """Return the names that a config group offers, with the user's own."""
        return group_options(group, self.config_dir)

    def check(self, models: Sequence[Choice]) -> None:
        """Raise InputError if the user typed a setting that none of these models has."""
        used = {axis.key for model in models for axis in self._applicable_dimensions(model)}
        chosen = (self._hydra_overrides + ([f"model={model}"] if model else []) for model in models)
        unknown = set.intersection(
            *(set(unread_keys(self.command, lines, self.config_dir)) for lines in chosen)
        )
        for key in sorted(unknown | (self._typed_dimensions.keys() - used)):
            names = ", ".join(self.name(model) for model in models)
            raise unknown_setting_error(self.command, key, map(self._template, models), f"with model={names}")

    def refuse_idle(
        self, models: Sequence[Choice], facts: Mapping[str, Any], tasks: Sequence[Samples]
    ) -> None:
        """Raise InputError for the first typed setting that has no effect on any trial of these models."""
        for refusal in self.idle(models, facts, tasks).values():
            raise refusal

    def idle(
        self, models: Sequence[Choice], facts: Mapping[str, Any], tasks: Sequence[Samples]
    ) -> dict[str, InputError]:
        """Return, by key, the error for each typed setting that has no effect on any trial of these models.

        This also changes the space: a model is no longer swept over the settings that have no effect on it.

        Args:
            models: The models that will be fitted.
            facts: The command's flags, on which a setting's effect may depend.
            tasks: The data of each task (the targets that one model predicts).
        """
        refusals = {}
        swept = [axis for model in models for axis in self.dimensions(model)]
        has_interval = any(axis.interval for axis in swept)
        self._facts = {**facts, "interval": has_interval, "swept": self.command == "sweep"}
        self._tasks = tasks
        for model in models:
            ignored = [axis for axis in self.dimensions(model) if self._idle_reason([model], axis.key, None)]
            self._ignored[model] = ignored
        for key, value in parse_overrides(self._hydra_overrides):
            if reason := self._idle_reason(models, key, value, strict=False):
                refusals[key] = idle_error(f"{key}={format_value(value)}", reason)
        for key, axis in self._typed_dimensions.items():
            with_setting = [model for model in models if axis in self._applicable_dimensions(model)]
            if not with_setting:
                refusals[key] = idle_error(axis.line, "on the models that suit these targets.")
            elif reason := self._idle_reason(
                with_setting, key, None if axis.swept else axis.values[0], axis.swept
            ):
                refusals[key] = idle_error(axis.line, reason)
        return refusals

    def effective(self, model: Choice, point: Point) -> tuple[Point, Config]:
        """Return a point (a value for each swept key) without the values that have no effect, and its config.

        For example, a filter's window has no effect without a derivative.
        """
        use = self._use(model, point)
        kept = {key: value for key, value in point.items() if not use.idle_reason(key, "null", strict=True)}
        return kept, use.config if len(kept) == len(point) else self.config(model, kept)

    def name(self, model: Choice) -> str:
        """Return a model's name. None stands for the default model."""
        return model or self._template(model)["model"]["name"]

    def dimensions(self, model: Choice) -> list[Dimension]:
        """Return the settings that are swept for this model."""
        return [
            axis
            for axis in self._applicable_dimensions(model)
            if axis.swept and axis not in self._ignored.get(model, ())
        ]

    def grid(self, models: Sequence[Choice]) -> Iterator[tuple[Choice, Point]]:
        """Yield every model with every combination of its swept values."""
        for model in models:
            swept = self.dimensions(model)
            for values in product(*(axis.values for axis in swept)):
                yield model, {axis.key: value for axis, value in zip(swept, values, strict=True)}

    def config(self, model: Choice, point: Point) -> Config:
        """Return the resolved config of one model at one point: a value for each swept key."""
        values = {
            axis.key: axis.values[0] for axis in self._applicable_dimensions(model) if not axis.swept
        } | point
        groups = {key: values.pop(key) for key in list(values) if "." not in key and self.options(key)}
        template, final, interpolated = self._compose_files(model, groups)
        # Resolving is slow, so it is done again only if a ${...} depends on one of these values.
        needs_resolving = "${" in repr(values) or any(
            name.startswith((".", key)) or key.startswith(name) for name in interpolated for key in values
        )
        config = copy.deepcopy(template if needs_resolving else final)
        for key, value in flatten_config(values):
            *path, leaf = key.split(".")
            node = config
            for name in path:
                if name in _BY_NAME_OR_TARGET and not isinstance(node.get(name), dict):
                    node[name] = {}
                node = node.setdefault(name, {})
                if not isinstance(node, dict):
                    raise InputError(f"Cannot set {key}: {name} holds one value, not settings.")
            node[leaf] = value
        return resolve_interpolations(config) if needs_resolving else config

    def _idle_reason(self, models: Sequence[Choice], key: str, value: Any, strict: bool = True) -> str:
        """Return why a setting has no effect on any trial of these models, or an empty string if it has one.

        For an interval or a range, only its two ends are tried. ``strict`` is as in
        :meth:`hsinet.idle.ConfigContext.idle_reason`.
        """
        reason = ""
        for model in models:
            swept = self.dimensions(model)
            for values in islice(product(*(axis.extremes for axis in swept)), MAX_SETTINGS):
                use = self._use(model, {axis.key: v for axis, v in zip(swept, values, strict=True)})
                reason = use.idle_reason(key, format_value(value), strict)
                if not reason:
                    return ""
        return reason

    def _use(self, model: Choice, point: Point) -> ConfigContext:
        """Return one trial's config with the command's flags and data, to check which settings have an effect."""
        facts = self._facts | ({"swept": True} if point else {})
        return ConfigContext(self.command, self.config(model, point), facts, self._tasks, _IDLE_RULES)

    def _applicable_dimensions(self, model: Choice) -> list[Dimension]:
        """Return the overrides that this model has a setting for: those in ``sweep.params``, then the typed ones.

        A typed key replaces the same key in ``sweep.params``.
        """
        if model not in self._dimensions:
            _, template, interpolated = self._compose_files(model, {})
            listed = (dimension(line, self.options) for line in template["sweep"]["params"])
            axes = [_check_sweepable(axis) for axis in listed if axis and axis.key not in self._typed_keys]
            axes += self._typed_dimensions.values()
            self._dimensions[model] = [axis for axis in axes if _has_setting(template, axis, interpolated)]
        return self._dimensions[model]

    def _template(self, model: Choice) -> Config:
        """Return a model's resolved config before any ``model.*`` or swept value is filled in."""
        return self._compose_files(model, {})[1]

    def _compose_files(self, model: Choice, groups: Mapping[str, Any]) -> tuple[Config, Config, set[str]]:
        """Compose and cache the config for a model. ``groups`` chooses other config files, as ``preprocess=snv`` does.

        Returns:
            The unresolved config, the resolved config, and the keys that its interpolations refer to.
        """
        chosen = ({"model": model} if model else {}) | dict(groups)
        lines = tuple(f"{key}={format_value(value)}" for key, value in chosen.items())
        if lines not in self._templates:
            overrides = [*self._hydra_overrides, *lines]
            raw = compose_unresolved(self.command, overrides, self.config_dir)
            if self._release == "0.1" and "experiment" not in self._typed_keys:
                raw = compose_unresolved(
                    self.command, [*_overrides_for_0_1(raw), *overrides], self.config_dir
                )
            if self._release and "tune" in raw["model"]:
                raw = raw | {"model": _with_defaults_of_0_2(raw["model"])}
            self._templates[lines] = raw, resolve_interpolations(raw), interpolated_keys(raw)
        return self._templates[lines]


def _overrides_for_0_1(config: Config) -> list[str]:
    """Return the overrides that give a config's network the defaults of hsinet 0.1. Other models need none."""
    if "lr" not in config["model"]:
        return []
    kind = config["model"]["_target_"].rpartition(".")[2]
    preprocess = {"MLP": "savgol1_pca", "Conv1D": "savgol1_auto"}.get(kind, "autoscale")
    return ["experiment=plain", f"preprocess={preprocess}"]


def _with_defaults_of_0_2(network: Config) -> Config:
    """Return a network's settings with the defaults of hsinet 0.2, which had no ``tune`` and no ``ridge_blend``."""
    pca = True if network["pca"] == "auto" else network["pca"]
    return network | {"pca": pca, "tune": False, "ridge_blend": False}


def _check_sweepable(axis: Dimension) -> Dimension:
    """Return the dimension. Raise InputError if its setting must be the same in all trials.

    A dimension is one setting with the values that a sweep may try for it.
    """
    if axis.key.partition(".")[0] in _UNSWEEPABLE_SECTIONS:
        raise InputError(
            f"{axis.key} cannot be swept: all settings are compared on the same data and folds. "
            "Run the command once for each value."
        )
    if axis.key == "seed":
        raise InputError(
            "Seeds are repeats, so seed cannot be drawn from an interval. List them: seed=0,1,2."
        )
    if axis.swept and axis.key in _SPEED_ONLY:
        raise InputError(f"{axis.key} cannot be swept: it changes the speed, and not the predictions.")
    return axis


def _has_setting(config: Any, axis: Dimension, interpolated: set[str]) -> bool:
    """Whether a config has the dimension's key or, for a key added with ``+``, would read it.

    ``axis`` is one typed setting with its values. ``interpolated`` lists the keys that a ``${...}`` refers to.
    """
    if axis.added:
        return is_key_read(config, axis.key, interpolated)
    for name in axis.key.split("."):
        if not isinstance(config, Mapping) or name not in config:
            return False
        config = config[name]
    return True


def model_names(space: Space, given: str | Sequence[str], reference: str | None) -> list[str]:
    """Return the names of the given models and the reference, each once. Refuse unknown models and settings."""
    listed = [*(given if isinstance(given, list) else [given]), *([reference] if reference else [])]
    names = list(dict.fromkeys(name.strip() for entry in listed for name in str(entry).split(",")))
    known = space.options("model")
    for name in names:
        if name not in known:
            raise InputError(f"There is no model {name!r}. {suggest_choice(name, known)}")
    if not names:
        raise InputError("Name the models to compare with --model, as in --model mlp.")
    space.check(names)
    return names


def suitable_models(space: Space, names: Sequence[str], study: Study) -> list[str]:
    """Return the named models that can be fitted to the study's bands and targets.

    For each other model, a note on the study's table says why it is left out.
    """
    reasons = {name: _unsuitable_reason(space, name, study) for name in names}
    for name in filter(reasons.get, names):
        study.table.note(f"{name} is left out. {reasons[name]}")
    return [name for name in names if not reasons[name]]


def _unsuitable_reason(space: Space, name: str, study: Study) -> str:
    """Return why a model cannot be built for the study even with its default settings, or an empty string."""
    if not Setting.from_config({}, space.config(name, {}), study.tasks).fault:
        return ""
    return Setting.from_config(
        {}, compose_settings("train", [f"model={name}"], space.config_dir), study.tasks
    ).fault


class BenchmarkSpace(Space):
    """A benchmark's search space, in which every model also chooses among the same treatments of the spectra.

    The treatments are the files in ``benchmark.inputs``. A typed ``preprocess.*`` setting changes each of them, and a
    typed ``preprocess=`` file replaces them.
    """

    def __init__(self, overrides: Sequence[str] | None, config_dir: Path | str | None) -> None:
        super().__init__("benchmark", overrides, config_dir)
        self._unusable: set[str] = set()  # the treatments that need more bands than the table has

    def idle(
        self, models: Sequence[Choice], facts: Mapping[str, Any], tasks: Sequence[Samples]
    ) -> dict[str, InputError]:
        """Return, by key, the error for each typed setting that has no effect on any trial of these models.

        This also removes from the space each default treatment (preprocessing) that needs more bands than the table
        has.
        """
        if "benchmark.inputs" not in self._typed_keys:  # the table may have too few bands for a default
            for name, treatment in list(self._offered_treatments.items())[1:]:
                if Setting.from_config({}, super().config("pls", treatment | {_SCATTER: None}), tasks).fault:
                    self._unusable.add(name)
        refusals = super().idle(models, facts, tasks)
        if "benchmark.inputs" in self._typed_keys and (
            self._is_treatment_fixed or all(map(self._chooses_treatments, models))
        ):
            refusals["benchmark.inputs"] = InputError(
                "benchmark.inputs has no effect where preprocess=, an experiment or the model itself chooses "
                "the treatment. Leave it out."
            )
        if not any(axis.key != INPUTS for model in models for axis in self.dimensions(model)):
            for key in self._typed_keys & {"sweep.search", "sweep.trials"}:
                refusals[key] = idle_error(
                    key, "when nothing is swept. Give a setting several values, as in model.lr=0.01,0.001."
                )
        return refusals

    def dimensions(self, model: Choice) -> list[Dimension]:
        """Return the settings that are swept for this model.

        If the model may choose among several treatments (preprocessings), that choice comes first, as ``inputs``.
        """
        swept = super().dimensions(model)
        names = list(self._treatments(model))
        if len(names) < 2:
            return swept
        return [Dimension(f"{INPUTS}={','.join(names)}", INPUTS, names), *swept]

    def config(self, model: Choice, point: Point) -> Config:
        """Return the resolved config of one model at one point: a value for each swept key.

        The point's ``inputs`` names the treatment (preprocessing). Without it, the model's first treatment is used.
        """
        point = dict(point)
        treatments = self._treatments(model)
        treatment = treatments[point.pop(INPUTS, next(iter(treatments)))] if treatments else {}
        return super().config(model, treatment | point)

    def _treatments(self, model: Choice) -> dict[str, Point]:
        """Return the ``preprocess`` settings of each treatment that this model may choose, by name.

        Only a network can take a spectrum and its SNV side by side. Any other model is offered the two separately.
        """
        treatments: dict[str, Point] = {}
        for name, treatment in ({} if self._chooses_treatments(model) else self._offered_treatments).items():
            if name in self._unusable:
                continue
            if (
                treatment.get(_SCATTER) == "both"
                and ConfigContext(self.command, self._template(model)).closed_form
            ):
                treatments[f"{name}_without_snv"] = treatment | {_SCATTER: None}
                treatments[f"{name}_with_snv"] = treatment | {_SCATTER: "snv"}
            else:
                treatments[name] = treatment
        return treatments

    def _chooses_treatments(self, model: Choice) -> bool:
        """Whether the model itself chooses how to preprocess the spectra, as ``model=auto`` does."""
        return _has_own_views(self._template(model))

    @cached_property
    def _is_treatment_fixed(self) -> bool:
        """Whether ``preprocess=`` or an ``experiment=`` file has set one preprocessing for all models."""
        if "experiment" not in self._typed_keys or "preprocess" in self._typed_keys:
            return "preprocess" in self._typed_keys
        chosen = self._template("pls")["preprocess"]
        return any(
            chosen.get(key) is not None
            for key in _TREATMENT_KEYS[:3]
            if f"preprocess.{key}" not in self._typed_keys
        )

    @cached_property
    def _offered_treatments(self) -> dict[str, Point]:
        """The settings of each distinct treatment (preprocessing) in ``benchmark.inputs``, by file name.

        Settings that the user typed are left out, so that the typed values apply to every treatment.
        """
        if self._is_treatment_fixed:
            return {}
        names = self.base["benchmark"]["inputs"] or []
        offered: dict[str, Point] = {}
        for name in names if isinstance(names, list) else [names]:
            check_choice("benchmark.inputs", name, self.options("preprocess"))
            section = self._compose_files("pls", {"preprocess": name})[1]["preprocess"]
            treatment = {f"preprocess.{key}": section.get(key) for key in _TREATMENT_KEYS}
            treatment = {key: value for key, value in treatment.items() if key not in self._typed_keys}
            if treatment not in offered.values():
                offered[name] = treatment
        return offered


def summarise_names(names: Sequence[str]) -> str:
    """Summarise the name that each fold chose: the name itself if all agree, or else each name with its count.

    >>> summarise_names(["SNV", "as measured", "SNV"])
    'SNV (2 of 3); as measured (1 of 3)'
    """
    counts = Counter(names)
    if len(counts) == 1:
        return names[0]
    return "; ".join(f"{name} ({count} of {len(names)})" for name, count in counts.most_common())


def treatment_name(config: Config) -> str:
    """Describe a config's preprocessing of the spectra in words, such as ``SNV + 1st derivative``."""
    section = config["preprocess"]
    steps = []
    scatter = section.get("scatter")
    if scatter:
        steps.append("with and without SNV" if scatter == "both" else scatter.upper())
    if section.get("detrend") is not None:
        steps.append("detrended")
    order = section.get("derivative")
    if order is not None:
        filter_names = {0: "smoothed", 1: "1st derivative", 2: "2nd derivative"}
        steps.append(filter_names.get(order, f"derivative {order}"))
    if _has_own_views(config):
        steps.append("its own views")
    return " + ".join(steps) or "as measured"


def _has_own_views(config: Config) -> bool:
    """Whether the config's model tries several preprocessings (views) of the spectra by itself, as ``auto`` does."""
    return getattr(locate(config["model"]["_target_"]), "chooses_treatments", False)


def config_as_yaml(
    command: str, overrides: Sequence[str], models: Sequence[str], config_dir: Path | str | None
) -> str:
    """Return a command's resolved settings as YAML, for ``--show-config``.

    A sweep or a benchmark has one document for each model, with the swept overrides in ``sweep.params``.
    """
    if command not in ("sweep", "benchmark"):
        return yaml.safe_dump(
            compose_settings(command, overrides, config_dir), sort_keys=False, allow_unicode=True
        )
    space = (
        Space(command, overrides, config_dir) if command == "sweep" else BenchmarkSpace(overrides, config_dir)
    )
    chosen: Sequence[str | None] = space.models
    if command == "benchmark":
        named = [*models, *filter(None, chosen)]
        section = space.base["benchmark"]
        chosen = model_names(space, named or section["models"], section["reference"])
    space.check(chosen)
    configs = [space.config(model, {}) for model in chosen]
    for model, config in zip(chosen, configs, strict=True):
        config["sweep"]["params"] = [dimension.line for dimension in space.dimensions(model)]
    return yaml.safe_dump_all(configs, sort_keys=False, allow_unicode=True)
