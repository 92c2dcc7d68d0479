"""``hsinet benchmark --suite``: fit each model on each table with each seed, and gather the results."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.building import Config
from hsinet.config.space import FairSpace, count_names, suited_models, treatment_name
from hsinet.config.study import band_choices
from hsinet.config.suite import Entrant, Plan, Published, SuiteTable, merged, within
from hsinet.errors import InputError
from hsinet.evaluation.comparison import LEVEL, AcrossTables, across_tables, verdict_of_gains
from hsinet.evaluation.resampling import benjamini_hochberg, sign_flip_test
from hsinet.progress import log
from hsinet.report.page import HasPage, Page
from hsinet.report.suite import NO_SKILL, SuiteReport, SuiteTables
from hsinet.runs.folder import RunFolder, run_folder
from hsinet.training.dispatch import Dispatcher, dispatching
from hsinet.training.recipe import RECORD, fit_summary
from hsinet.training.settings import TrainerSettings
from hsinet.tuning.journal import Arrays, Journal, digest, has_journal, journal, write_pack
from hsinet.tuning.nested import Tuning
from hsinet.tuning.scheduler import Scheduler
from hsinet.tuning.search import Search

RESULTS = "results1"  # the run's folder that --reuse reads; the number is its format's version
File = Path | str


@dataclass(frozen=True, eq=False)
class Outcome:
    """One model's held-out errors for one target, with one seed."""

    table: str
    target: str
    model: str
    seed: int
    classes: bool
    counts: np.ndarray  # (groups,) of held-out rows
    losses: np.ndarray  # (groups,) their summed squared errors, or their wrong classes
    guess_losses: np.ndarray | None  # (groups,) the same for a guess; 0.2 kept none
    inputs: list[str]  # by fold
    seconds: float  # for all of the table's targets
    published: Published | None
    place: tuple[int, int]  # of the table and the target, as the user listed them
    fold_records: list[Arrays]  # of a network, how each fold was trained; 0.2 kept none
    column: int  # the target's place in those records

    @property
    def metric(self) -> str:
        return "accuracy" if self.classes else "rmse"

    @property
    def score(self) -> float:
        loss = float(self.losses.sum() / self.counts.sum())
        return 1 - loss if self.classes else loss**0.5


def _against_guess(seeds: Sequence[Outcome]) -> str:
    """Whether a model beats a guess, over all seeds whose guess is known; an empty text if there is none."""
    known = [(one.counts, one.guess_losses - one.losses) for one in seeds if one.guess_losses is not None]
    if not known:
        return ""
    counts, gains = np.sum(known, 0)
    return verdict_of_gains(gains[counts > 0])


class Suite(HasPage):
    """Models compared over tables and seeds, as :func:`hsinet.benchmark` returns them with ``suite`` or ``seeds``.

    A model's *error* is its RMSE, or its share of wrong classes.
    """

    def __init__(
        self, plan: Plan, outcomes: Sequence[Outcome], notes: list[str], folder: Path | None
    ) -> None:
        self.plan, self.notes, self.folder = plan, notes, folder
        self.models = [entrant.name for entrant in plan.entrants]
        self._outcomes = sorted(outcomes, key=lambda one: (one.place, self.models.index(one.model), one.seed))

    def __repr__(self) -> str:
        return self.summary().to_string(index=False)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row per table, target, model and seed."""
        columns = ("table", "target", "model", "seed", "metric", "score", "seconds")
        return pd.DataFrame(
            {name: getattr(outcome, name) for name in columns} | {"inputs": count_names(outcome.inputs)}
            for outcome in self._outcomes
        )

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        """A row per table, target and model, with the mean and SD over seeds."""
        tasks = groupby(self._outcomes, lambda outcome: outcome.place)
        boards = [board for _, outcomes in tasks if len(board := self._board(list(outcomes)))]
        return pd.concat(boards, ignore_index=True)

    def _board(self, outcomes: Sequence[Outcome]) -> pd.DataFrame:
        by_model = {name: list(seeds) for name, seeds in groupby(outcomes, lambda outcome: outcome.model)}
        # A mean over only the seeds that did not diverge would flatter.
        by_model = {name: seeds for name, seeds in by_model.items() if len(seeds) == len(self.plan.seeds)}
        if not by_model:
            return pd.DataFrame()
        first, reference = outcomes[0], self.plan.reference
        scores = pd.DataFrame({name: [outcome.score for outcome in by_model[name]] for name in by_model})
        error = 1 - scores.mean() if first.classes else scores.mean()
        board = pd.DataFrame(
            {"table": first.table, "target": first.target, "model": scores.columns}, scores.columns
        )
        board = board.assign(
            rank=error.rank(), metric=first.metric, score=scores.mean(), sd=scores.std(), error=error
        )
        board[["ratio", "q_vs_reference", "vs_reference"]] = np.nan, np.nan, ""
        vs_guess = pd.Series({name: _against_guess(seeds) for name, seeds in by_model.items()})
        if reference in by_model:
            tested = sum(outcome.counts for outcome in by_model[reference]) > 0
            losses = pd.DataFrame(
                {name: np.sum([one.losses for one in by_model[name]], 0)[tested] for name in by_model}
            )
            gaps = losses.drop(columns=reference).sub(losses[reference], axis=0)
            board["ratio"] = error / (error[reference] or np.nan)
            if len(gaps.columns):
                q = pd.Series(benjamini_hochberg(sign_flip_test(gaps.to_numpy(), 20_000)), gaps.columns)
                is_ahead = gaps.sum() < 0
                leader_vs_guess = vs_guess[gaps.columns].where(is_ahead, vs_guess[reference])
                verdicts = is_ahead.map({True: "better", False: "worse"})
                verdicts[leader_vs_guess.isin(NO_SKILL)] = "no winner"
                verdicts[q > LEVEL] = "within noise"
                board = board.assign(
                    q_vs_reference=q, vs_reference=verdicts.reindex(board.index, fill_value="")
                )
        figure = first.published or Published(np.nan, "")
        summaries = [
            fit_summary([fold for one in seeds for fold in one.fold_records], first.column)
            for seeds in by_model.values()
        ]
        board = board.assign(
            published=figure.score,
            ratio_to_published=error / ((1 - figure.score if first.classes else figure.score) or np.nan),
            citation=figure.citation,
            inputs=[
                count_names([name for one in seeds for name in one.inputs]) for seeds in by_model.values()
            ],
            seconds=[sum(one.seconds for one in seeds) for seeds in by_model.values()],
            vs_guess=vs_guess,
        )
        return board.join(pd.DataFrame(summaries, board.index))

    @cached_property
    def _across(self) -> AcrossTables:
        """Of the models that have a score for every target."""
        errors = self.leaderboard.pivot(index=["table", "target"], columns="model", values="error")
        return across_tables(errors.dropna(axis=1), self.plan.reference)

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """A row per model, best first. The ratios are geometric means over the numeric targets."""
        numeric, across = self.leaderboard[self.leaderboard["metric"] == "rmse"], self._across
        with np.errstate(divide="ignore"):
            means = np.exp(np.log(numeric[["ratio", "ratio_to_published"]]).groupby(numeric["model"]).mean())
        tests = {"p_vs_reference": across.p_vs_reference, "q_vs_reference": across.q_vs_reference}
        table = pd.DataFrame({"mean_rank": across.mean_ranks, **means, **tests})
        table = table.reindex([name for name in self.models if name in set(self.leaderboard["model"])])
        return table.sort_values("mean_rank", kind="stable").rename_axis("model").reset_index()

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The seeds, and the test across tables."""
        across = self._across
        return {
            "seeds": list(self.plan.seeds),
            "reference": self.plan.reference,
            "tables": across.tables,
            "mean_ranks": across.mean_ranks.to_dict(),
            "friedman": {"statistic": across.friedman, "p": across.p},
            "critical_difference": across.critical_difference,
        }

    @cached_property
    def _report(self) -> SuiteReport:
        models = [name for name in self.models if name in set(self.ranks["model"])]
        tables = SuiteTables(self.leaderboard, self.ranks, models, self.plan.reference, len(self.plan.seeds))
        return SuiteReport(tables, self._across)

    def answer(self) -> list[str]:
        return self._report.answer()

    def summary(self) -> pd.DataFrame:
        return self._report.tables.by_name["scores"].cells

    def page(self) -> Page:
        return self._report.page(self.notes)

    def write(self, folder: RunFolder, file: Path | str | None, config: Config) -> None:
        """Fill the run folder. ``config`` is that of any one of the fits."""
        folder.write_tables({"scores": self.scores, "leaderboard": self.leaderboard, "ranks": self.ranks})
        folder.write_json("metrics.json", self.metrics)
        self.page().write(folder.path / "report.html")
        self._report.write_paper(folder.path / "paper")
        tables = [
            {
                "name": table.name,
                **table.given.flags,
                **table.given.table.flags,
                "overrides": list(table.overrides),
            }
            | {"table": source if isinstance(source := table.given.table.table, str | Path) else None}
            for table in self.plan.tables
        ]
        settings = {
            "seeds": list(self.plan.seeds),
            "reference": self.plan.reference,
            "overrides": list(self.plan.overrides),
            "models": {
                one.name: {"model": one.model, "overrides": list(one.overrides)} for one in self.plan.entrants
            },
        }
        sources = [file, *(source for table in self.plan.tables for source in table.given.table.sources)]
        device = TrainerSettings.of(config["trainer"]).device_type
        folder.record("benchmark", settings, {"suite": file, "tables": tables}, sources, device)


@dataclass(frozen=True, eq=False)
class Entry:
    """One model's validation on one table, with one seed."""

    table: SuiteTable
    place: int  # the table's, in the suite
    entrant: Entrant
    seed: int
    tuning: Tuning
    key: str  # the same for entries that give the same result
    idle: dict[str, InputError]  # by key, the settings that have no effect on it

    def __str__(self) -> str:
        return f"{self.entrant.name} on {self.table.name} ({', '.join(self.tuning.study.targets)}), seed {self.seed}"


def run_suite(
    plan: Plan,
    file: File | None,
    reuse: File | Sequence[File] | None,
    config_dir: File | None,
    out: File | None,
    overwrite: bool,
) -> Suite:
    """Fit and compare the models of a plan, which was read from ``file`` if there is one.

    Entries that a call which was cut short, or a run in ``reuse``, has finished are not fitted again.
    """
    earlier = _earlier_results([reuse] if isinstance(reuse, str | Path) else reuse or ())
    with ExitStack() as until_published, run_folder(out, overwrite) as folder:
        waiting = _entries(plan, config_dir)
        first = next(waiting)
        name = digest("suite", str(Path(file).resolve()) if file else first.key)
        if out and not file and has_journal(out, "*"):  # 0.2 may have begun it, under another name
            begun = digest("suite", _as_second_release(first).key)
            name = begun if has_journal(out, begun) else name
        finished = until_published.enter_context(journal(out, name))
        if finished.fits:
            log.info(f"Resuming: {len(finished.fits):,} results were there before.")
        finished.fits |= earlier
        outcomes, notes = [], dict[str, None]()
        for entry in _finish_entries(_as_begun(chain([first], waiting), set(finished.fits)), finished, out):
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


def _entries(plan: Plan, config_dir: Path | str | None) -> Iterator[Entry]:
    """Seed by seed, so that only the first seed's tables are held at once."""
    first = [
        entry for table in plan.tables for entry in _entries_on_table(plan, table, plan.seeds[0], config_dir)
    ]
    _refuse_idle(plan, first)
    yield from first
    for seed in plan.seeds[1:]:
        for table in plan.tables:
            yield from _entries_on_table(plan, table, seed, config_dir)


def _entries_on_table(plan: Plan, table: SuiteTable, seed: int, config_dir: Path | str | None) -> list[Entry]:
    def space(*layers: Sequence[str]) -> FairSpace:
        return FairSpace(list(merged(*layers, [f"seed={seed}"]).values()), config_dir)

    with within(table.name):
        shared = space(plan.overrides, table.overrides)
        shared.check([entrant.model for entrant in plan.entrants])
        spaces = {}
        for entrant in plan.entrants:
            spaces[entrant.name] = space(plan.overrides, table.overrides, entrant.overrides)
            if entrant.overrides:
                with within(entrant.name):
                    space(entrant.overrides).check([entrant.model])
        tried = (band_choices(spaces[entrant.name], [entrant.model]) for entrant in plan.entrants)
        study = table.given.read(shared.base, [config for configs in tried for config in configs])
        with_classes = [samples.task.targets[0] for samples in study.tasks if samples.task.classes]
        for target, figure in table.published.items():
            if study.table.column(target) in with_classes and figure.score > 1:
                raise InputError(f"The published accuracy of {target} is a share: write 0.78 for 78%.")
        found = []
        for entrant in plan.entrants:
            own = spaces[entrant.name]
            models = [entrant.model]
            if suited_models(own, models, study):
                with within(entrant.name):
                    idle = own.idle(models, table.given.flags | {"out": None}, study.tasks)
                    tuning = Tuning(own.sweep, study, [Search(own, models, study.tasks)], config_dir)
                key = tuning.digest(table.given.flags)
                found.append(Entry(table, plan.tables.index(table), entrant, seed, tuning, key, idle))
        if not found:
            raise InputError(f"None of the models suits these targets. {study.table.notes[-1]}")
        return found


def _as_second_release(entry: Entry) -> Entry:
    tuning = next(entry.tuning.as_earlier_releases(), None)
    return (
        entry if tuning is None else replace(entry, tuning=tuning, key=tuning.digest(entry.table.given.flags))
    )


def _as_begun(entries: Iterable[Entry], finished: Collection[str]) -> Iterator[Entry]:
    """The entries. A model of which 0.2 has ``finished`` results goes on with the defaults that it had then."""
    begun = set()
    for entry in entries:
        name = entry.entrant.name
        earlier = _as_second_release(entry) if finished and entry.key not in finished else entry
        if earlier.key != entry.key and (earlier.key in finished or name in begun):
            begun.add(name)
            entry.tuning.study.table.note(
                f"{name} has the defaults of hsinet 0.2, which made its earlier results."
            )
            yield earlier
        else:
            yield entry


def _refuse_idle(plan: Plan, first: Sequence[Entry]) -> None:
    """Refuse a setting that has no effect on any of the entries that it is meant for."""
    layers: list[Plan | SuiteTable | Entrant] = [plan, *plan.tables, *plan.entrants]
    for layer in layers:
        meant = [
            entry for entry in first if any(layer is part for part in (plan, entry.table, entry.entrant))
        ]
        for key, line in merged(layer.overrides).items():
            reached = [
                entry
                for entry in meant
                if merged(plan.overrides, entry.table.overrides, entry.entrant.overrides)[key] == line
            ]
            if meant and not reached:
                raise InputError(
                    f"{line} has no effect, since the suite's tables or models set {key} themselves."
                )
            if reached and all(key in entry.idle for entry in reached):
                raise reached[0].idle[key]


def _earlier_results(runs: Iterable[File]) -> dict[str, Arrays]:
    results: dict[str, Arrays] = {}
    for run in runs:
        if not (found := Journal(Path(run) / RESULTS).fits):
            raise InputError(f"--reuse {run} is not the run folder of a finished suite.")
        results |= found
    return results


def _finish_entries(waiting: Iterable[Entry], finished: Journal, out: File | None) -> Iterator[Entry]:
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


def _fit(entry: Entry, dispatcher: Dispatcher, finished: Journal, out: File | None) -> None:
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
        guesses = [np.bincount(codes[target.rows], target.baseline.loss, len(groups)) for target in held]
        inputs = "\n".join(treatment_name(setting.config) for setting in chosen).encode()
        seconds = np.array(sum(float(fit["seconds"]) for fit in fits.fits.values()))
        result = {
            "sums": np.array(sums, float),
            "guesses": np.array(guesses, float),
            "inputs": np.frombuffer(inputs, np.uint8),
            "seconds": seconds,
        }
        for task, folds in enumerate(tuning.fold_diagnostics(fits, chosen)):
            result |= {f"{RECORD}.{task}.{n}": fold[RECORD] for n, fold in enumerate(folds) if RECORD in fold}
        finished.record({entry.key: result})


def _outcomes(entry: Entry, result: Arrays) -> list[Outcome]:
    study, inputs = entry.tuning.study, result["inputs"].tobytes().decode().splitlines()
    published = {study.table.column(target): figure for target, figure in entry.table.published.items()}
    targets = [
        (name, bool(samples.task.classes), task, column)
        for task, samples in enumerate(study.tasks)
        for column, name in enumerate(samples.task.targets)
    ]
    guesses = result.get("guesses", [None] * len(targets))
    return [
        Outcome(
            entry.table.name,
            target,
            entry.entrant.name,
            entry.seed,
            classes,
            counts,
            losses,
            guess_losses,
            inputs,
            float(result["seconds"]),
            published.get(target),
            (entry.place, study.targets.index(target)),
            [{RECORD: result[name]} for name in sorted(result) if name.startswith(f"{RECORD}.{task}.")],
            column,
        )
        for (target, classes, task, column), (counts, losses), guess_losses in zip(
            targets, result["sums"], guesses, strict=False
        )
    ]
