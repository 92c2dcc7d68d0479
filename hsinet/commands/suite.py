"""``hsinet benchmark --suite``: fit each model on each table with each seed, and gather the results."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
from hsinet.config.space import BenchmarkSpace, suitable_models, summarise_names, treatment_name
from hsinet.config.study import band_choices
from hsinet.config.suite import Plan, Published, SuiteModel, SuiteTable, error_prefix, merge_overrides
from hsinet.errors import InputError
from hsinet.evaluation.comparison import (
    SIGNIFICANCE_LEVEL,
    RankComparison,
    compare_across_tables,
    judge_loss_reduction,
)
from hsinet.evaluation.resampling import benjamini_hochberg, sign_flip_test
from hsinet.progress import log
from hsinet.report.page import HasPage, Page
from hsinet.report.suite import NO_SKILL, SuiteReport, SuiteTables
from hsinet.runs.folder import RunFolder, run_folder
from hsinet.training.dispatch import Dispatcher, open_dispatcher
from hsinet.training.recipe import RECIPE_RECORD, fit_summary
from hsinet.training.settings import TrainerSettings
from hsinet.tuning.journal import Arrays, Journal, digest, has_journal, journal, write_pack
from hsinet.tuning.nested import Tuning
from hsinet.tuning.scheduler import Scheduler
from hsinet.tuning.search import Search

RESULTS = "results1"  # the run's folder that --reuse reads; the number is its format's version
_SIGN_FLIPS = 20_000  # random draws of the test; enough to resolve p-values near 0.001
File = Path | str


@dataclass(frozen=True, eq=False)
class Outcome:
    """One model's held-out errors for one target, with one seed."""

    table: str
    target: str
    model: str
    seed: int
    classes: bool
    counts: np.ndarray  # (groups,) the number of held-out rows
    losses: np.ndarray  # (groups,) the sum of squared errors, or the number of wrong classes
    # (groups,) the losses of predicting the mean or the commonest class; None in results of hsinet 0.2
    guess_losses: np.ndarray | None
    inputs: list[str]  # the preprocessing that each fold chose
    seconds: float  # for all of the table's targets
    published: Published | None
    place: tuple[int, int]  # the positions of the table and the target in the user's lists
    fold_records: list[Arrays]  # how a network was trained in each fold; empty in results of hsinet 0.2
    column: int  # the target's column in `fold_records`

    @property
    def metric(self) -> str:
        return "accuracy" if self.classes else "rmse"

    @property
    def score(self) -> float:
        """The accuracy for classes, or the RMSE for numbers, over all held-out rows."""
        loss = float(self.losses.sum() / self.counts.sum())
        return 1 - loss if self.classes else loss**0.5


def _verdict_vs_guess(seeds: Sequence[Outcome]) -> str:
    """Return in words whether a model beats always predicting the mean or the commonest class.

    ``seeds`` has the model's outcome for each seed, and their losses are summed. The result is "better", "within noise"
    or "no better". It is empty if the baseline's losses were not stored.
    """
    known = [
        (outcome.counts, outcome.guess_losses - outcome.losses)
        for outcome in seeds
        if outcome.guess_losses is not None
    ]
    if not known:
        return ""
    counts, gains = np.sum(known, 0)
    return judge_loss_reduction(gains[counts > 0])


def _test_against_reference(
    by_model: Mapping[str, Sequence[Outcome]], reference: str, vs_guess: pd.Series
) -> tuple[pd.Series, pd.Series]:
    """Test each model against the reference, by a sign-flip test on the groups' losses summed over seeds.

    Returns:
        By model, the q-value (Benjamini-Hochberg), and "better", "worse" or "within noise" (not significant). The words
        are "no winner" if even the better model does not beat a constant prediction, according to ``vs_guess``.
    """
    was_held_out = sum(outcome.counts for outcome in by_model[reference]) > 0
    losses = pd.DataFrame(
        {
            name: np.sum([outcome.losses for outcome in seeds], 0)[was_held_out]
            for name, seeds in by_model.items()
        }
    )
    differences = losses.drop(columns=reference).sub(losses[reference], axis=0)
    q = pd.Series(
        benjamini_hochberg(sign_flip_test(differences.to_numpy(), _SIGN_FLIPS)), differences.columns
    )
    is_better = differences.sum() < 0
    leader_vs_guess = vs_guess[differences.columns].where(is_better, vs_guess[reference])
    verdicts = is_better.map({True: "better", False: "worse"})
    verdicts[leader_vs_guess.isin(NO_SKILL)] = "no winner"
    verdicts[q > SIGNIFICANCE_LEVEL] = "within noise"
    return q, verdicts


class Suite(HasPage):
    """Models compared over tables and seeds, as :func:`hsinet.benchmark` returns them with ``suite`` or ``seeds``.

    A model's *error* is its RMSE, or its share of wrong classes.
    """

    def __init__(
        self, plan: Plan, outcomes: Sequence[Outcome], notes: list[str], folder: Path | None
    ) -> None:
        self.plan = plan
        self.notes = notes
        self.folder = folder
        self.models = [suite_model.name for suite_model in plan.suite_models]
        self._outcomes = sorted(
            outcomes, key=lambda outcome: (outcome.place, self.models.index(outcome.model), outcome.seed)
        )

    def __repr__(self) -> str:
        return self.summary().to_string(index=False)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A table with one row for each table, target, model and seed."""
        columns = ("table", "target", "model", "seed", "metric", "score", "seconds")
        return pd.DataFrame(
            {name: getattr(outcome, name) for name in columns} | {"inputs": summarise_names(outcome.inputs)}
            for outcome in self._outcomes
        )

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        """A table with one row for each table, target and model, with the score's mean and SD over seeds."""
        tasks = groupby(self._outcomes, lambda outcome: outcome.place)
        boards = [self._rank_on_target(list(outcomes)) for _, outcomes in tasks]
        return pd.concat([board for board in boards if len(board)], ignore_index=True)

    def _rank_on_target(self, outcomes: Sequence[Outcome]) -> pd.DataFrame:
        """Return the leaderboard's rows for one target of one table, from its outcomes sorted by model.

        An *outcome* has one model's held-out errors with one seed. A row has a model's mean score over the seeds, its
        test against the reference model, and its comparison with a published score.
        """
        by_model = {name: list(seeds) for name, seeds in groupby(outcomes, lambda outcome: outcome.model)}
        # A model that diverged with any seed is left out: its mean over the other seeds would be too good.
        by_model = {name: seeds for name, seeds in by_model.items() if len(seeds) == len(self.plan.seeds)}
        if not by_model:
            return pd.DataFrame()
        first = outcomes[0]
        reference = self.plan.reference
        scores = pd.DataFrame({name: [outcome.score for outcome in by_model[name]] for name in by_model})
        error = 1 - scores.mean() if first.classes else scores.mean()
        board = pd.DataFrame(
            {"table": first.table, "target": first.target, "model": scores.columns}, scores.columns
        )
        board = board.assign(
            rank=error.rank(), metric=first.metric, score=scores.mean(), sd=scores.std(), error=error
        )
        board[["ratio", "q_vs_reference", "vs_reference"]] = np.nan, np.nan, ""
        vs_guess = pd.Series({name: _verdict_vs_guess(seeds) for name, seeds in by_model.items()})
        if reference is not None and reference in by_model:
            board["ratio"] = error / (error[reference] or np.nan)
            if len(by_model) > 1:
                q, verdicts = _test_against_reference(by_model, reference, vs_guess)
                board = board.assign(
                    q_vs_reference=q, vs_reference=verdicts.reindex(board.index, fill_value="")
                )
        figure = first.published or Published(np.nan, "")
        summaries = [
            fit_summary([fold for outcome in seeds for fold in outcome.fold_records], first.column)
            for seeds in by_model.values()
        ]
        board = board.assign(
            published=figure.score,
            ratio_to_published=error / ((1 - figure.score if first.classes else figure.score) or np.nan),
            citation=figure.citation,
            inputs=[
                summarise_names([name for outcome in seeds for name in outcome.inputs])
                for seeds in by_model.values()
            ],
            seconds=[sum(outcome.seconds for outcome in seeds) for seeds in by_model.values()],
            vs_guess=vs_guess,
        )
        return board.join(pd.DataFrame(summaries, board.index))

    @cached_property
    def _test_across_tables(self) -> RankComparison:
        """The Friedman test and mean ranks across tables, for the models that have a score on every target."""
        errors = self.leaderboard.pivot(index=["table", "target"], columns="model", values="error")
        return compare_across_tables(errors.dropna(axis=1), self.plan.reference)

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """A table with one row for each model, best first. Ratios are geometric means over the numeric targets."""
        numeric = self.leaderboard[self.leaderboard["metric"] == "rmse"]
        across = self._test_across_tables
        with np.errstate(divide="ignore"):
            means = np.exp(np.log(numeric[["ratio", "ratio_to_published"]]).groupby(numeric["model"]).mean())
        tests = {"p_vs_reference": across.p_vs_reference, "q_vs_reference": across.q_vs_reference}
        table = pd.DataFrame({"mean_rank": across.mean_ranks, **means, **tests})
        table = table.reindex([name for name in self.models if name in set(self.leaderboard["model"])])
        return table.sort_values("mean_rank", kind="stable").rename_axis("model").reset_index()

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The content of ``metrics.json``: the seeds, the mean ranks and the Friedman test across tables."""
        across = self._test_across_tables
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
        """The object that writes the conclusions, and makes the report and the tables for a paper."""
        models = [name for name in self.models if name in set(self.ranks["model"])]
        tables = SuiteTables(self.leaderboard, self.ranks, models, self.plan.reference, len(self.plan.seeds))
        return SuiteReport(tables, self._test_across_tables)

    def answer(self) -> list[str]:
        """Return the opening paragraphs of the report."""
        return self._report.answer()

    def summary(self) -> pd.DataFrame:
        """Return the table of scores for the terminal."""
        return self._report.tables.by_name["scores"].cells

    def page(self) -> Page:
        """Return the HTML report."""
        return self._report.page(self.notes)

    def write(self, folder: RunFolder, file: Path | str | None, config: Config) -> None:
        """Write the tables, the scores, the report, the files for a paper and the settings into the run folder.

        ``file`` is the YAML file of ``--suite``, if any. ``config`` is the config of any one fit, and only gives the
        device.
        """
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
            | {"table": table.given.table.table if isinstance(table.given.table.table, str | Path) else None}
            for table in self.plan.tables
        ]
        settings = {
            "seeds": list(self.plan.seeds),
            "reference": self.plan.reference,
            "overrides": list(self.plan.overrides),
            "models": {
                outcome.name: {"model": outcome.model, "overrides": list(outcome.overrides)}
                for outcome in self.plan.suite_models
            },
        }
        sources = [file, *(source for table in self.plan.tables for source in table.given.table.sources)]
        device = TrainerSettings.from_config(config["trainer"]).device_type
        folder.record("benchmark", settings, {"suite": file, "tables": tables}, sources, device)


@dataclass(frozen=True, eq=False)
class Entry:
    """One unit of a suite's work: the validation of one model on one table with one seed."""

    table: SuiteTable
    place: int  # the table's position in the suite
    suite_model: SuiteModel
    seed: int
    tuning: Tuning
    key: str  # a hash that is equal for entries with identical results
    idle: dict[str, InputError]  # by key, the error for each setting that has no effect on this entry

    def __str__(self) -> str:
        targets = ", ".join(self.tuning.study.targets)
        return f"{self.suite_model.name} on {self.table.name} ({targets}), seed {self.seed}"


def run_suite(
    plan: Plan,
    file: File | None,
    reuse: File | Sequence[File] | None,
    config_dir: File | None,
    out: File | None,
    overwrite: bool,
) -> Suite:
    """Fit and compare the models of a suite, which is a benchmark over several tables and seeds.

    ``plan`` lists the models, tables and seeds, and was read from ``file`` if there is one. An *entry* is one model on
    one table with one seed. It is not fitted again if an interrupted call, or one of the runs in ``reuse``, has already
    finished it. If ``out`` is given, the run folder is written there.
    """
    earlier = _read_reused_results([reuse] if isinstance(reuse, str | Path) else reuse or ())
    with ExitStack() as until_published, run_folder(out, overwrite) as folder:
        waiting = _make_entries(plan, config_dir)
        first = next(waiting)
        name = digest("suite", str(Path(file).resolve()) if file else first.key)
        if (
            out and not file and has_journal(out, "*")
        ):  # hsinet 0.2 may have begun this suite, under another digest
            begun = digest("suite", _with_defaults_of_0_2(first).key)
            name = begun if has_journal(out, begun) else name
        # The journal stores finished results, so that an interrupted call can resume. It is deleted after the run
        # folder is complete.
        finished = until_published.enter_context(journal(out, name))
        if finished.fits:
            log.info(f"Resuming: {len(finished.fits):,} results were finished before the interruption.")
        finished.fits |= earlier
        outcomes = []
        notes: dict[str, None] = {}  # an ordered set
        for entry in _finish_entries(
            _match_earlier_defaults(chain([first], waiting), set(finished.fits)), finished, out
        ):
            outcomes += _read_outcomes(entry, finished.fits[entry.key])
            notes |= dict.fromkeys(f"{entry.table.name}: {note}" for note in entry.tuning.study.table.notes)
            if not finished.fits[entry.key]["inputs"].size:
                notes[
                    f"Training {entry} diverged, so that model has no score there. "
                    "Lower the learning rate, as in model.lr=0.0001."
                ] = None
            if folder:
                write_pack(folder.path / RESULTS, entry.key, {entry.key: finished.fits[entry.key]})
        if not outcomes:
            finished.discard()
            raise InputError(
                "Training diverged with every model. Lower the learning rate, as in model.lr=0.0001."
            )
        suite = Suite(plan, outcomes, list(notes), Path(out) if out else None)
        if folder:
            suite.write(folder, file, first.tuning.searches[0].first[0].config)
    return suite


def _make_entries(plan: Plan, config_dir: Path | str | None) -> Iterator[Entry]:
    """Yield the entries of a benchmark over several tables. An *entry* is one model on one table with one seed.

    They are made seed by seed, so that the tables of all seeds are never in memory together. A setting that has no
    effect raises InputError before the first entry is yielded.
    """
    first = [
        entry
        for table in plan.tables
        for entry in _make_table_entries(plan, table, plan.seeds[0], config_dir)
    ]
    _refuse_idle(plan, first)
    yield from first
    for seed in plan.seeds[1:]:
        for table in plan.tables:
            yield from _make_table_entries(plan, table, seed, config_dir)


def _make_table_entries(
    plan: Plan, table: SuiteTable, seed: int, config_dir: Path | str | None
) -> list[Entry]:
    """Read one table of a suite, and return an entry for each model that can be fitted to it with this seed.

    An *entry* is the work of validating one model on one table with one seed. Raises InputError if no model suits the
    table's targets.
    """

    def space(*layers: Sequence[str]) -> BenchmarkSpace:
        """Return the settings from these lists of overrides, with this seed. A later list overrides an earlier one."""
        return BenchmarkSpace(list(merge_overrides(*layers, [f"seed={seed}"]).values()), config_dir)

    with error_prefix(table.name):
        shared = space(plan.overrides, table.overrides)
        shared.check([suite_model.model for suite_model in plan.suite_models])
        spaces = {}
        for suite_model in plan.suite_models:
            spaces[suite_model.name] = space(plan.overrides, table.overrides, suite_model.overrides)
            if suite_model.overrides:
                with error_prefix(suite_model.name):
                    space(suite_model.overrides).check([suite_model.model])
        tried = (
            band_choices(spaces[suite_model.name], [suite_model.model]) for suite_model in plan.suite_models
        )
        study = table.given.read(shared.base, [config for configs in tried for config in configs])
        with_classes = [samples.task.targets[0] for samples in study.tasks if samples.task.classes]
        for target, figure in table.published.items():
            if study.table.column(target) in with_classes and figure.score > 1:
                raise InputError(
                    f"The published accuracy of {target} must be from 0 to 1: write 0.78 for 78%."
                )
        entries = []
        for suite_model in plan.suite_models:
            model_space = spaces[suite_model.name]
            models = [suite_model.model]
            if suitable_models(model_space, models, study):
                with error_prefix(suite_model.name):
                    # The settings that have no effect on this model, each with its error.
                    idle = model_space.idle(models, table.given.flags | {"out": None}, study.tasks)
                    tuning = Tuning(
                        model_space.sweep, study, [Search(model_space, models, study.tasks)], config_dir
                    )
                key = tuning.digest(table.given.flags)
                entries.append(Entry(table, plan.tables.index(table), suite_model, seed, tuning, key, idle))
        if not entries:
            raise InputError(f"None of the models suits these targets. {study.table.notes[-1]}")
        return entries


def _with_defaults_of_0_2(entry: Entry) -> Entry:
    """Return the entry (one model on one table with one seed) with the network defaults of hsinet 0.2.

    An entry without a network is returned unchanged.
    """
    tuning = next(entry.tuning.as_earlier_releases(), None)
    if tuning is None:
        return entry
    return replace(entry, tuning=tuning, key=tuning.digest(entry.table.given.flags))


def _match_earlier_defaults(entries: Iterable[Entry], finished: Collection[str]) -> Iterator[Entry]:
    """Yield the entries (each is one model on one table with one seed), with older defaults where needed.

    ``finished`` has the keys of the stored results. If hsinet 0.2 made a stored result of a model, that entry and the
    model's later unfinished entries keep the defaults of 0.2, and get a note.
    """
    begun = set()
    for entry in entries:
        name = entry.suite_model.name
        earlier = _with_defaults_of_0_2(entry) if finished and entry.key not in finished else entry
        if earlier.key != entry.key and (earlier.key in finished or name in begun):
            begun.add(name)
            entry.tuning.study.table.note(
                f"{name} keeps the default settings of hsinet 0.2, since that version made its earlier results."
            )
            yield earlier
        else:
            yield entry


def _refuse_idle(plan: Plan, first: Sequence[Entry]) -> None:
    """Raise InputError for a setting of the whole benchmark, of a table or of a model that has no effect anywhere.

    ``first`` has the entries of the first seed: one for each model on each table. ``entry.idle`` names the settings
    that have no effect on one entry.
    """
    layers: list[Plan | SuiteTable | SuiteModel] = [plan, *plan.tables, *plan.suite_models]
    for layer in layers:
        covered = [
            entry for entry in first if any(layer is part for part in (plan, entry.table, entry.suite_model))
        ]
        for key, line in merge_overrides(layer.overrides).items():
            affected = [
                entry
                for entry in covered
                if merge_overrides(plan.overrides, entry.table.overrides, entry.suite_model.overrides)[key]
                == line
            ]
            if covered and not affected:
                raise InputError(
                    f"{line} has no effect, since the suite's tables or models set {key} themselves."
                )
            if affected and all(key in entry.idle for entry in affected):
                raise affected[0].idle[key]


def _read_reused_results(runs: Iterable[File]) -> dict[str, Arrays]:
    """Read the stored results from the run folders of ``--reuse``.

    Each result is that of one model on one table with one seed, and its key is a hash of the data and settings.
    """
    results: dict[str, Arrays] = {}
    for run in runs:
        found = Journal(Path(run) / RESULTS).fits
        if not found:
            raise InputError(
                f"--reuse {run} is not the run folder of a finished suite (benchmark --suite or --seeds)."
            )
        results |= found
    return results


def _finish_entries(waiting: Iterable[Entry], finished: Journal, out: File | None) -> Iterator[Entry]:
    """Fit the entries that have no result yet, and yield each entry once its result is in ``finished``.

    An *entry* is one model on one table with one seed. All entries share one cluster of workers, which starts only if
    something must be fitted.
    """
    with ExitStack() as stack:
        dispatcher = None
        threads = None
        running = {}
        for entry in waiting:
            if entry.key in finished.fits:
                yield entry
                continue
            if dispatcher is None:
                # The threads shut down last: after an interruption, closing the cluster is what wakes them.
                ending = stack.enter_context(ExitStack())
                dispatcher = stack.enter_context(
                    open_dispatcher(entry.tuning.sweep.launcher, entry.tuning.config_dir, None)
                )
                if dispatcher.workers is not None:  # one entry has too few jobs to keep all workers busy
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
    """Cross-validate one entry, and record in ``finished`` each target's row counts and losses by group.

    An *entry* is one model on one table with one seed. ``finished`` and ``fits`` are *journals*: stores of finished
    work, from which an interrupted call resumes. How each fold's network was trained is stored too.
    """
    log.info(f"Fitting {entry}.")
    tuning = entry.tuning
    study = tuning.study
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
            result |= {
                f"{RECIPE_RECORD}.{task}.{n}": fold[RECIPE_RECORD]
                for n, fold in enumerate(folds)
                if RECIPE_RECORD in fold
            }
        finished.record({entry.key: result})


def _read_outcomes(entry: Entry, result: Arrays) -> list[Outcome]:
    """Return an outcome for each target from an entry's stored result. There are none if training diverged.

    An *entry* is one model on one table with one seed, and an *outcome* has its held-out errors for one target. A
    *task* is a set of targets that are fitted together. In ``result``, ``sums`` has each target's row counts and losses
    by group. ``guesses``, if stored, has the losses of a guess, which always predicts the mean or the most common
    class. ``inputs`` names the preprocessing that each fold chose. After divergence there are no held-out predictions,
    so these arrays are empty.
    """
    study = entry.tuning.study
    inputs = result["inputs"].tobytes().decode().splitlines()
    published = {study.table.column(target): figure for target, figure in entry.table.published.items()}
    targets = [
        (name, task, column)
        for task, samples in enumerate(study.tasks)
        for column, name in enumerate(samples.task.targets)
    ]
    guesses = result.get("guesses", [None] * len(targets))
    outcomes = []
    for (target, task, column), (counts, losses), guess_losses in zip(
        targets, result["sums"], guesses, strict=False
    ):
        record_names = [name for name in sorted(result) if name.startswith(f"{RECIPE_RECORD}.{task}.")]
        outcome = Outcome(
            table=entry.table.name,
            target=target,
            model=entry.suite_model.name,
            seed=entry.seed,
            classes=bool(study.tasks[task].task.classes),
            counts=counts,
            losses=losses,
            guess_losses=guess_losses,
            inputs=inputs,
            seconds=float(result["seconds"]),
            published=published.get(target),
            place=(entry.place, study.targets.index(target)),
            fold_records=[{RECIPE_RECORD: result[name]} for name in record_names],
            column=column,
        )
        outcomes.append(outcome)
    return outcomes
