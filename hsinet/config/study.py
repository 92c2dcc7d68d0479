"""The flags that ``train``, ``sweep`` and ``benchmark`` share, and how a study is read from them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from hsinet.building import Config, build
from hsinet.config.space import Space
from hsinet.errors import InputError, first_few
from hsinet.evaluation.study import Study
from hsinet.extraction.method import find_scan_method
from hsinet.formats.bands import Bands
from hsinet.formats.tables.conditions import Conditions, normalise_conditions
from hsinet.formats.tables.read import TableInput
from hsinet.preprocessing.pipeline import Preprocess


@dataclass(frozen=True, eq=False)
class StudyInput:
    """A table, and the flags that say what to predict and what to hold out: see :func:`hsinet.train`.

    Each field is an argument of the data module, and is recorded with the run. The fields also help to decide which
    settings have no effect.
    """

    table: TableInput
    target: str | Sequence[str]
    group: str | None = None
    fold: str | None = None
    test: Conditions | None = None

    @property
    def flags(self) -> dict[str, Any]:
        """The fields by name, as keyword arguments of the data module."""
        return vars(self) | {"test": normalise_conditions("--test", self.test) or None}

    @property
    def recorded(self) -> dict[str, Any]:
        """The flags for a run's ``provenance.json``, with those that say how to read the table."""
        return {key: value for key, value in self.flags.items() if key != "table"} | self.table.flags

    def read(self, config: Config, tried: Iterable[Config] = ()) -> Study:
        """Read the table through the config's data module, and return the study: its spectra, targets and folds.

        Only the bands that one of the ``tried`` configs uses are checked for errors. The default is ``config`` alone.
        """
        common = {key: config[key] for key in ("seed", "task", "outliers")}
        in_use = partial(bands_in_use, list(tried) or [config])
        data = build(
            config["data"], splitter=build(config["split"]), bands_in_use=in_use, **common, **self.flags
        )
        if not getattr(data, "targets", True):
            table = data.read()
            raise InputError(
                f"Name a column to predict with --target. {table.source} has {first_few(table.facts)}."
            )
        data.setup()
        return replace(data.study, scan_method=find_scan_method(self.table.sources, data.study.table))


def band_choices(space: Space, models: Sequence[str | None]) -> Iterator[Config]:
    """Yield a config for each choice of band ranges that a search over these models may try."""
    for model in models:
        swept = {
            dimension.key: dimension.values
            for dimension in space.dimensions(model)
            if dimension.values and dimension.key in ("preprocess", "preprocess.keep", "preprocess.drop")
        }
        for values in product(*swept.values()):
            yield space.config(model, dict(zip(swept, values, strict=True)))


def bands_in_use(configs: Sequence[Config], bands: Bands) -> np.ndarray:
    """Return a mask (bands,) of the bands that ``preprocess.keep`` and ``drop`` leave in any of the configs.

    If no config leaves a band, all bands are marked.
    """
    in_use = np.zeros(len(bands), bool)
    for node in (config["preprocess"] for config in configs):
        with suppress(InputError):  # a setting's faults are reported when its model is built
            selection = Preprocess(keep=node.get("keep", ()), drop=node.get("drop", ()))
            selection.bind(bands)
            in_use[selection.columns] = True
    return in_use if in_use.any() else ~in_use
