"""The inputs of a search: the checked ``sweep`` settings, and the interface of a search space."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from hsinet.building import Config
from hsinet.errors import check_choice, check_integer
from hsinet.idle import IdleRule
from hsinet.tuning.dimensions import MAX_SETTINGS, Dimension

Point = dict[str, Any]  # the swept settings' values, by their overrides' keys
#: The key of a point that names the treatment of the spectra, where a benchmark offers several.
INPUTS = "inputs"
Choice = str | None  # a file of configs/model, or None for the default model


@dataclass(frozen=True)
class SweepSettings:
    """The checked settings of ``configs/sweep.yaml``, with the seed, split and launcher that all trials share."""

    search: str
    trials: int
    halving: int | None
    judging_folds: int
    classes_by: str
    params: Sequence[str]
    seed: int
    split: Config
    launcher: Config
    seeds: Sequence[int] | None = None  # a setting is judged by its mean loss over these
    idle_rules = (
        IdleRule(
            "sweep.search sweep.trials sweep.halving sweep.judging_folds sweep.classes_by",
            lambda use: use.lacks("swept"),
            "when nothing is swept. Give a setting several values, as in model.lr=0.01,0.001.",
        ),
        IdleRule(
            "sweep.trials",
            lambda use: use["sweep.search"] in ("auto", "grid") and use.lacks("interval"),
            "on a grid, which tries every setting. Add sweep.search=random or tpe.",
        ),
        IdleRule(
            "sweep.halving",
            lambda use: use.closed_form,
            "except on networks, such as model=mlp.",
            unless="sweep.halving=null",
        ),
        IdleRule("sweep.classes_by", lambda use: use.has_only_numeric_targets, "on numeric targets."),
    )

    @classmethod
    def from_config(cls, config: Mapping[str, Any], seeds: Sequence[int] = ()) -> "SweepSettings":
        """Check the ``sweep`` section of a config, and return its settings."""
        sweep = config["sweep"]
        return cls(
            check_choice("sweep.search", sweep["search"], ("auto", "grid", "random", "tpe")),
            check_integer("sweep.trials", sweep["trials"], most=MAX_SETTINGS),
            None if sweep["halving"] is None else check_integer("sweep.halving", sweep["halving"], 2, 10),
            check_integer("sweep.judging_folds", sweep["judging_folds"], most=100),
            check_choice("sweep.classes_by", sweep["classes_by"], ("brier", "accuracy")),
            sweep["params"],
            config["seed"],
            config["split"],
            config["launcher"],
            seeds or None,
        )


class SearchSpace(Protocol):
    """The values that each model's settings may take. :class:`hsinet.config.space.Space` implements it."""

    @property
    def sweep(self) -> SweepSettings:
        """The checked settings of the search itself."""

    def as_release(self, release: str) -> "SearchSpace":
        """Return this space with the defaults of an earlier release, ``0.1`` or ``0.2``."""

    def dimensions(self, model: Choice) -> list[Dimension]:
        """Return the settings that are swept for this model."""

    def grid(self, models: Sequence[Choice]) -> Iterator[tuple[Choice, Point]]:
        """Yield every model with every combination of its swept values."""

    def effective(self, model: Choice, point: Point) -> tuple[Point, Config]:
        """Return a point (a value for each swept key) without the values that have no effect, and its config."""
