"""A suite's entries: one model on one table with one seed. All are checked before any is fitted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hsinet.commands.settings.inputs import FairSpace
from hsinet.commands.settings.line_up import suited_models
from hsinet.commands.settings.study import band_choices
from hsinet.commands.suites.asking import merged
from hsinet.commands.suites.plan import Entrant, Plan, SuiteTable, within
from hsinet.errors import InputError
from hsinet.tuning.nested import Tuning
from hsinet.tuning.search import Search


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


def entries(plan: Plan, config_dir: Path | str | None) -> Iterator[Entry]:
    """Seed by seed, so that only the first seed's tables are held at once."""
    first = [entry for table in plan.tables for entry in _on_table(plan, table, plan.seeds[0], config_dir)]
    _refuse_idle(plan, first)
    yield from first
    for seed in plan.seeds[1:]:
        for table in plan.tables:
            yield from _on_table(plan, table, seed, config_dir)


def _on_table(plan: Plan, table: SuiteTable, seed: int, config_dir: Path | str | None) -> list[Entry]:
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
        for samples in study.tasks:
            for target, figure in table.published.items():
                if (
                    study.table.column(target) in samples.task.targets
                    and samples.task.classes
                    and figure.score > 1
                ):
                    raise InputError(f"The published accuracy of {target} is a share: write 0.78 for 78%.")
        found = []
        for entrant in plan.entrants:
            its, models = spaces[entrant.name], [entrant.model]
            if suited_models(its, models, study):
                with within(entrant.name):
                    idle = its.idle(models, table.given.flags | {"out": None}, study.tasks)
                    tuning = Tuning(its.sweep, study, [Search(its, models, study.tasks)], config_dir)
                found.append(
                    Entry(
                        table,
                        plan.tables.index(table),
                        entrant,
                        seed,
                        tuning,
                        tuning.digest(table.given.flags),
                        idle,
                    )
                )
        if not found:
            raise InputError(f"None of the models suits these targets. {study.table.notes[-1]}")
        return found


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
