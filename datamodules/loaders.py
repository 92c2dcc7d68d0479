"""The dataloaders of one fold of a study, for a Trainer of the user's."""

from dataclasses import replace

import numpy as np
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from hsinet.errors import InputError, one_of, some, whole
from hsinet.evaluation.splits import Member, refit
from hsinet.models.data.samples import Samples
from hsinet.models.data.study import Study
from hsinet.models.lightning.rows import SampleRows, shuffled


class FoldLoaders(LightningDataModule):
    """Training, validation and test rows that share no group. A subclass gives :meth:`make_study`.

    A batch is raw spectra (batch, bands) with their targets (batch, targets), NaN where missing, both float32; or
    with their classes' codes (batch,).

    Args:
        test_fold: The number of the fold that is held out, from 0. None holds out nothing.
        batch_size: The rows in a batch.
        validate: Set aside one inner fold of the other groups for validation. False learns from them all.
    """

    study: Study

    def __init__(self, test_fold: int | None = 0, batch_size: int = 32, validate: bool = True) -> None:
        super().__init__()
        self.test_fold, self.batch_size = test_fold, whole("batch_size", batch_size)
        self.validate = one_of("validate", validate, (True, False))

    def make_study(self) -> Study:
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        if not hasattr(self, "study"):
            self.study = self.make_study()

    def train_dataloader(self) -> DataLoader:
        samples, member = self._fold()
        rows = SampleRows(samples, replace(member, train=member.train & ~self._validation(samples, member)))
        return shuffled(rows, self.batch_size)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        samples, member = self._fold()
        return self._in_order(self._validation(samples, member)) if self.validate else []

    def test_dataloader(self) -> DataLoader:
        if self.test_fold is None:
            raise InputError("test_fold=None holds out no rows to test on.")
        return self._in_order(~self._fold()[1].train)

    def predict_dataloader(self) -> DataLoader:
        """The test rows or, if there are none, all rows. ``dataset.rows`` are their places in ``study.table``."""
        return self._in_order(self._fold()[1].train) if self.test_fold is None else self.test_dataloader()

    def _fold(self) -> tuple[Samples, Member]:
        self.setup()
        (samples, *others), folds = self.study.tasks, self.study.folds
        if others:
            raise InputError(
                f"One model cannot learn both {some(samples.task.targets)} and {some(others[0].task.targets)}: it "
                "takes numbers of one tissue, or one column of classes. Make a data module for each."
            )
        if self.test_fold is None:
            return samples, refit(folds)
        return samples, folds[whole("test_fold", self.test_fold, least=0, most=len(folds) - 1)]

    def _validation(self, samples: Samples, member: Member) -> np.ndarray:
        if not self.validate:
            return np.zeros_like(member.train)
        folds = samples.inner_folds(member)
        if not len(spare := samples.spare_folds(folds)):
            raise InputError(
                "Only one group is left to learn from, and so none to validate on. Set validate=False."
            )
        return folds == spare[0]

    def _in_order(self, rows: np.ndarray) -> DataLoader:
        return DataLoader(SampleRows(self.study.tasks[0], Member(rows)), batch_size=self.batch_size)
