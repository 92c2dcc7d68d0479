"""Fit a suite's entries, here or on a cluster, and keep each result as soon as it is there."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import numpy as np

from hsinet.commands.results.run_folder import run_folder
from hsinet.commands.results.suite import RESULTS, Outcome, Suite
from hsinet.commands.settings.inputs import treatment_name
from hsinet.commands.suites.entries import Entry, entries
from hsinet.commands.suites.plan import Plan
from hsinet.errors import InputError
from hsinet.progress import log
from hsinet.training.dispatch import Dispatcher, dispatching
from hsinet.tuning.journal import Arrays, Journal, digest, journal, write_pack
from hsinet.tuning.scheduler import Scheduler

_Folder = Path | str


def run_suite(
    plan: Plan,
    file: _Folder | None,
    reuse: _Folder | Sequence[_Folder] | None,
    config_dir: _Folder | None,
    out: _Folder | None,
    overwrite: bool,
) -> Suite:
    """Entries that a call which was cut short, or a run in ``reuse``, has finished are not fitted again."""
    earlier = _reused([reuse] if isinstance(reuse, str | Path) else reuse or ())
    with ExitStack() as until_published, run_folder(out, overwrite) as folder:
        waiting = entries(plan, config_dir)
        first = next(waiting)
        name = digest("suite", str(Path(file).resolve()) if file else first.key)
        finished = until_published.enter_context(journal(out, name))
        if finished.fits:
            log.info(f"Resuming: {len(finished.fits):,} results were there before.")
        finished.fits |= earlier
        outcomes, notes = [], dict[str, None]()
        for entry in _done(chain([first], waiting), finished, out):
            outcomes += _outcomes(entry, finished.fits[entry.key])
            notes |= dict.fromkeys(f"{entry.table.name}: {note}" for note in entry.tuning.study.table.notes)
            if not finished.fits[entry.key]["inputs"].size:
                notes[f"{entry} diverged, so that model has no score there. Lower model.lr."] = None
            if folder:
                write_pack(folder.path / RESULTS, entry.key, {entry.key: finished.fits[entry.key]})
        if not outcomes:
            finished.discard()
            raise InputError("Training diverged with every model. Lower model.lr.")
        suite = Suite(plan, outcomes, list(notes), Path(out) if out else None)
        if folder:
            suite.write(folder, file, first.tuning.searches[0].first[0].config)
    return suite


def _reused(runs: Iterable[_Folder]) -> dict[str, Arrays]:
    results: dict[str, Arrays] = {}
    for run in runs:
        if not (found := Journal(Path(run) / RESULTS).fits):
            raise InputError(f"--reuse {run} is not the run folder of a finished suite.")
        results |= found
    return results


def _done(waiting: Iterable[Entry], finished: Journal, out: _Folder | None) -> Iterator[Entry]:
    """Each entry, once its result is in ``finished``. One cluster serves them all, and starts only if needed."""
    with ExitStack() as stack:
        dispatcher, threads, running = None, None, {}
        for entry in waiting:
            if entry.key in finished.fits:
                yield entry
                continue
            if dispatcher is None:
                # Left last, so that after an interruption the cluster closes first, and wakes the threads.
                ending = stack.enter_context(ExitStack())
                dispatcher = stack.enter_context(
                    dispatching(entry.tuning.sweep.launcher, entry.tuning.config_dir, None)
                )
                if dispatcher.workers is not None:  # an entry alone has too few packs to fill a cluster
                    threads = ThreadPoolExecutor(max(2, len(dispatcher.workers)))
                    ending.callback(threads.shutdown, cancel_futures=True)
            if threads:
                running[threads.submit(_fit, entry, dispatcher, finished, out)] = entry
            else:
                _fit(entry, dispatcher, finished, out)
                yield entry
        for future in as_completed(running):
            future.result()
            yield running[future]


def _fit(entry: Entry, dispatcher: Dispatcher, finished: Journal, out: _Folder | None) -> None:
    """Record, for each target, the held-out rows and their summed loss in each group."""
    log.info(f"Fitting {entry}.")
    tuning, study = entry.tuning, entry.tuning.study
    with journal(out, entry.key) as fits:
        scheduler = Scheduler(study.tasks, entry.seed, fits, dispatcher, quiet=dispatcher.workers is not None)
        held, chosen = scheduler.run(tuning.held_out(fits, tuning.searches[0]))
        groups, codes = np.unique(study.groups, return_inverse=True)
        sums = [
            [np.bincount(codes[target.rows], part, len(groups)) for part in (None, target.loss)]
            for target in held
        ]
        inputs = "\n".join(treatment_name(setting.config) for setting in chosen).encode()
        seconds = np.array(sum(float(fit["seconds"]) for fit in fits.fits.values()))
        finished.record(
            {
                entry.key: {
                    "sums": np.array(sums, float),
                    "inputs": np.frombuffer(inputs, np.uint8),
                    "seconds": seconds,
                }
            }
        )


def _outcomes(entry: Entry, result: Arrays) -> list[Outcome]:
    study, inputs = entry.tuning.study, result["inputs"].tobytes().decode().splitlines()
    published = {study.table.column(target): figure for target, figure in entry.table.published.items()}
    targets = [(name, bool(samples.task.classes)) for samples in study.tasks for name in samples.task.targets]
    return [
        Outcome(
            entry.table.name,
            target,
            entry.entrant.name,
            entry.seed,
            classes,
            counts,
            losses,
            inputs,
            float(result["seconds"]),
            published.get(target),
            (entry.place, study.targets.index(target)),
        )
        for (target, classes), (counts, losses) in zip(targets, result["sums"], strict=False)
    ]
