"""A seeded progeny trial with known family effects."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hsinet.datamodules.table import TableDataModule
from hsinet.errors import InputError
from hsinet.formats.tables.read import TableInput
from hsinet.simulation.trial import simulate_trial


class SimulatedDataModule(TableDataModule):
    """``design`` holds the arguments of :func:`simulate_trial`, and ``trial.effects`` the truth."""

    def __init__(self, design: Mapping[str, Any], table: TableInput | None = None, **settings: Any) -> None:
        given = table or TableInput(None)
        if given.table is not None:
            raise InputError("data=simulated makes its own table. Name no other.")
        self.trial = simulate_trial(**design)
        settings["target"] = settings.get("target") or self.trial.traits
        settings["group"] = settings.get("group") or "family"
        super().__init__(replace(given, table=self.trial.table), **settings)
