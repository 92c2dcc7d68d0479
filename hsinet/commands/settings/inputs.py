"""The treatments of the spectra that a benchmark offers to every model alike, and their names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from pydoc import locate
from typing import Any

from hsinet.building import Config
from hsinet.commands.settings.idle import idle_error
from hsinet.commands.settings.space import Space
from hsinet.commands.settings.uses import Use
from hsinet.errors import InputError, one_of
from hsinet.models.data.samples import Samples
from hsinet.tuning.dimensions import Dimension
from hsinet.tuning.scheduler import Setting
from hsinet.tuning.settings import INPUTS, Choice, Point

# The rest of preprocess, such as scaling and principal components, is part of a model's own recipe.
_TREATMENT = ("scatter", "detrend", "derivative", "window", "order")
_SCATTER = "preprocess.scatter"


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


def inputs_used(chosen: Sequence[Setting]) -> str:
    """What the folds' models were given, in words."""
    return tallied([treatment_name(setting.config) for setting in chosen])


def tallied(names: Sequence[str]) -> str:
    """The one name or, if the folds differ, how often each was used.

    >>> tallied(["SNV", "as measured", "SNV"])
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
