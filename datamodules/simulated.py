"""A data module for a simulated progeny trial, whose true family effects are known."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hsinet.datamodules.table import TableDataModule
from hsinet.errors import InputError
from hsinet.formats.tables.read import TableInput
from hsinet.simulation.trial import simulate_trial


class SimulatedDataModule(TableDataModule):
    """A simulated progeny trial. Its true family effects are in ``trial.effects``.

    Args:
        design: The arguments of :func:`~hsinet.simulation.trial.simulate_trial`, such as ``{"families": 24}``.
        table: Only flags such as ``where``. It must name no table.
        **settings: The arguments of :class:`~hsinet.datamodules.grouped.GroupedDataModule`. By default, all traits
            are targets and the groups are the families.
    """

    def __init__(self, design: Mapping[str, Any], table: TableInput | None = None, **settings: Any) -> None:
        given = table or TableInput(None)
        if given.table is not None:
            raise InputError("data=simulated makes its own table. Leave out the TABLE.")
        self.trial = simulate_trial(**design)
        settings["target"] = settings.get("target") or self.trial.traits
        settings["group"] = settings.get("group") or "family"
        super().__init__(replace(given, table=self.trial.table), **settings)
