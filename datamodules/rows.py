"""The dataset behind hsinet's dataloaders, and how a model recovers its training samples from any dataloader."""

from collections.abc import Iterable, Sized
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, TensorDataset

from hsinet.errors import InputError, first_few
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.preprocessing.pipeline import Preprocess


class SampleRows(TensorDataset):
    """A dataset of some of a task's rows: pairs of a raw spectrum (bands,) and its targets or class code.

    It keeps its ``samples``, so that a model can find the wavelengths and the groups from the dataloader.

    Args:
        samples: All rows of the task.
        member: Its ``train`` mask chooses the rows. Those without a target are left out.
        for_training: Append the unlabelled rows that may be used in training, if the samples have any.
    """

    def __init__(self, samples: Samples, member: Member, for_training: bool = False) -> None:

        self.samples = samples
        self.member = member
        self.rows = np.flatnonzero(member.train & samples.known)
        x = samples.x[self.rows]
        y = (samples.y if samples.labels is None else samples.labels)[self.rows]
        if for_training and samples.unlabelled:
            more_x, more_y = samples.unlabelled_rows(member.train)
            x = np.concatenate([x, more_x])
            y = np.concatenate([y, more_y])
        targets = torch.from_numpy(y)
        super().__init__(torch.from_numpy(x).float(), targets if samples.task.classes else targets.float())


def shuffled_loader(rows: TensorDataset, batch_size: int) -> DataLoader:
    """Return a shuffled training loader. A last batch of one row is dropped, since batch norm cannot take it."""
    has_single_last_row = len(rows) > batch_size > 1 and len(rows) % batch_size == 1
    return DataLoader(rows, batch_size=batch_size, shuffle=True, drop_last=has_single_last_row)


def training_rows(loader: Any, preprocess: Preprocess, processes: int) -> tuple[Samples, Member]:
    """Return the samples behind a training loader, and a ``Member`` whose ``train`` mask marks the rows it serves.

    Under DDP, the rows of all ``processes`` count. A loader that is not hsinet's is read completely.
    """
    dataset: Any = getattr(loader, "dataset", None)
    if isinstance(dataset, SampleRows):
        train = np.zeros_like(dataset.member.train)
        if not dataset.samples.task.targets:
            raise InputError(
                "hsinet's models need a target to learn. Give the data module one, as in target='lignin'."
            )
        served = np.array(_served_indices(loader, processes), int)
        train[dataset.rows[served[served < len(dataset.rows)]]] = True
        return dataset.samples, replace(dataset.member, train=train)
    if len(preprocess.band_choice.keep) or len(preprocess.band_choice.drop):
        raise InputError(
            "The preprocessing's keep and drop need wavelengths, which a plain dataloader lacks. Use TableDataModule."
        )
    if isinstance(loader, DataLoader) and isinstance(dataset, IterableDataset):
        loader = DataLoader(dataset, loader.batch_size, collate_fn=loader.collate_fn)  # without its workers
    elif isinstance(loader, DataLoader) and loader.batch_sampler is not None:
        indices = _served_indices(loader, processes)
        return _read_loader(DataLoader(dataset, 256, sampler=indices, collate_fn=loader.collate_fn))
    return _read_loader(loader, processes)


def _served_indices(loader: Any, processes: int) -> list[int]:
    """Return the dataset indices that a loader serves, in any of the processes."""
    served = [index for batch in loader.batch_sampler for index in batch]
    if isinstance(loader.sampler, RandomSampler):
        served = list(range(len(loader.dataset)))
    elif isinstance(loader.sampler, DistributedSampler):
        served = list(loader.sampler)
    return served if processes == 1 else sorted(set().union(*_gather_from_all(served, processes)))


def _gather_from_all(share: Any, processes: int) -> list[Any]:
    """Return the ``share`` of every DDP process, in order of rank."""
    shares = [share] * processes
    if processes > 1:
        torch.distributed.all_gather_object(shares, share)
    return shares


def count_own_rows(loader: Any) -> int | None:
    """Return how many rows a DDP process serves before its padding, or None without a DistributedSampler.

    The sampler pads with repeated rows, so that all processes get the same number.
    """
    sampler: Any = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return None
    return len(range(sampler.rank, len(cast(Sized, sampler.dataset)), sampler.num_replicas))


def _read_loader(loader: Iterable[Any], processes: int = 1) -> tuple[Samples, Member]:
    """Read all batches of a plain loader, and return the samples and a ``Member`` that marks all as training rows.

    The bands are numbered from 1. A plain loader has no groups, so only identical spectra share a group.
    """
    shares = _gather_from_all(
        [[tensor.cpu() for tensor in split_batch(batch)] for batch in loader], processes
    )
    batches = [batch for share in shares for batch in share]
    if not batches:
        raise InputError("The training dataloader serves no rows.")
    x, y = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
    if x.ndim != 2 or not x.isfinite().all():
        raise InputError(
            f"Spectra must be finite, of shape (batch, bands), but a row has shape {tuple(x.shape[1:])} "
            "or contains NaN or infinity."
        )
    bands = Bands.from_wavelengths(np.arange(1, x.shape[1] + 1))
    if y.is_floating_point():
        count = y[0].numel()
        task = Task(bands, ("y",) if count == 1 else tuple(f"y{column}" for column in range(count)))
    else:
        task = Task(bands, ("y",), tuple(map(str, range(max(int(y.max()), 1) + 1))))
    _, first_rows, groups = np.unique(x.double().numpy(), axis=0, return_index=True, return_inverse=True)
    groups = groups.ravel()
    # A stream may serve each process its own rows, or all rows. Keep each spectrum from the first process with it.
    ranks = np.repeat(np.arange(processes), [sum(len(spectra) for spectra, _ in share) for share in shares])
    kept = np.flatnonzero(ranks == ranks[first_rows][groups])
    order = kept[groups[kept].argsort(kind="stable")]  # so that shuffling changes nothing
    samples = Samples(task, x.double().numpy()[order], as_outputs(y, task).numpy()[order], groups[order])
    return samples, Member(np.ones(len(order), bool))


def split_batch(batch: Any) -> tuple[Tensor, Tensor]:
    """Return a batch's spectra and targets. Raise InputError if the batch is not such a pair."""
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise InputError("Each batch must be a pair: spectra (batch, bands), and their targets.")
    return batch[0], batch[1]


def as_outputs(y: Tensor, task: Task) -> Tensor:
    """Convert a batch's targets to float64 (batch, outputs): numbers or one-hot classes, with NaN if missing."""
    if task.classes and not y.is_floating_point():
        codes = y.reshape(len(y), 1)
        return (
            (codes == torch.arange(task.outputs, device=y.device)).double().masked_fill(codes < 0, torch.nan)
        )
    if y[0].numel() != task.outputs:
        wanted = "a class's code, as an integer" if task.classes else f"values of {first_few(task.targets)}"
        raise InputError(f"Each row of a batch needs {wanted}, but the targets' shape is {tuple(y.shape)}.")
    return y.reshape(len(y), task.outputs).double()


def require_task(task: Task, other: Task) -> None:
    """Raise InputError unless the data (``other``) have the bands and targets that the model (``task``) has."""
    if task.bands.headers != other.bands.headers:
        raise InputError(
            f"The model was fitted on {len(task.bands)} bands ({first_few(task.bands.headers, 3)}), but the data have "
            f"{len(other.bands)} ({first_few(other.bands.headers, 3)})."
        )
    if other.targets and (task.targets, task.classes) != (other.targets, other.classes):
        raise InputError(
            f"The model was fitted on {first_few([*task.targets, *task.classes])}, but the data have "
            f"{first_few([*other.targets, *other.classes])}. Make a new model for them."
        )
