"""Data modules for the user's own table."""

from typing import Any

from hsinet.datamodules.grouped import GroupedDataModule
from hsinet.errors import InputError, first_few
from hsinet.formats.tables import Table
from hsinet.formats.tables.read import Source, TableInput


class TableDataModule(GroupedDataModule):
    """A data module for a table with one row per sample and one column per band.

    Args:
        table: A CSV, TSV, Excel or Parquet file, or a DataFrame. A ``TableInput`` adds lab sheets and a row filter.
        **settings: ``target``, ``group``, ``test_fold``, ``batch_size`` and the other arguments of
            :class:`~hsinet.datamodules.grouped.GroupedDataModule`.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(tissues=()).table
        >>> data = TableDataModule(table, target="lignin", group="family", batch_size=8)
        >>> spectra, lignin = next(iter(data.train_dataloader()))
        >>> lignin.shape
        torch.Size([8, 1])
    """

    def __init__(self, table: TableInput | Source | None, **settings: Any) -> None:
        super().__init__(**settings)
        self.given = table if isinstance(table, TableInput) else TableInput(table)

    def read(self) -> Table:
        """Read the table, with any lab sheets joined and any row filter applied."""
        return self.given.read()


class PairedTissuesDataModule(TableDataModule):
    """A :class:`TableDataModule` whose table must have the spectra of two or more tissues in each row."""

    def read(self) -> Table:
        """Read the table, and raise InputError unless its bands belong to at least two tissues."""
        table = super().read()
        if len(tissues := table.bands.tissues) < 2:
            raise InputError(
                f"data=paired needs bands of two or more tissues, named like heartwood_1069.5 and sapwood_1069.5. "
                f"{table.source} has {first_few(filter(None, tissues)) or 'no such names'}."
            )
        return table
