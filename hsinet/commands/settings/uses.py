"""What decides whether a setting has an effect: the rest of the config, the flags and the targets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pydoc import locate
from typing import TYPE_CHECKING, Any

from hsinet.building import Config
from hsinet.tuning.dimensions import shown

if TYPE_CHECKING:
    from hsinet.models.data.samples import Samples


@dataclass(frozen=True, eq=False)
class Use:
    """One use of a config: by a command, by one trial of a sweep, or by one of ``select``'s learners.

    ``use["split.folds"]`` is a setting, and None if the config lacks it. ``facts`` holds the command's flags
    and whatever else a rule asks about.
    """

    command: str
    config: Config
    facts: Mapping[str, Any] = field(default_factory=dict)
    tasks: Sequence["Samples"] = ()
    key: str = ""  # the setting in question

    def __getitem__(self, key: str) -> Any:
        node: Any = self.config
        for name in key.split("."):
            node = node.get(name) if isinstance(node, Mapping) else None
        return node

    def has(self, fact: str) -> bool:
        return bool(self.facts.get(fact))

    def lacks(self, fact: str) -> bool:
        """Whether the command knows this fact, and it is false or empty."""
        return fact in self.facts and not self.facts[fact]

    def model_is(self, *classes: str) -> bool:
        package, _, name = str(self["model._target_"]).rpartition(".")
        return package.startswith("hsinet.") and name in classes

    @property
    def closed_form(self) -> bool:
        target = self["model._target_"]  # select's family-spectrum learner has none
        return target is None or not getattr(locate(str(target)), "iterative", True)

    @property
    def numbers_only(self) -> bool:
        return bool(self.tasks) and not any(samples.task.classes for samples in self.tasks)

    @property
    def single_traits(self) -> bool:
        """Whether no two numeric targets are ever fitted together."""
        return self.lacks("several_traits") or (
            bool(self.tasks) and all(len(samples.task.targets) == 1 for samples in self.tasks)
        )

    @property
    def own_folds(self) -> bool:
        return self.has("fold") or self.has("test")

    @property
    def chooses_nothing(self) -> bool:
        """Whether neither the model nor the command looks at inner folds."""
        if self.command == "select" or self.has("swept"):
            return False
        kernel_is_fixed = None not in (self["model.alpha"], self["model.gamma"]) and self.numbers_only
        budgeted = self["trainer.max_epochs"] is None
        stops = self["model.patience"] is not None and not (budgeted and self["model.patience"] == "auto")
        piloted = "auto" in (self["model.weight_decay"], self["model.augment.noise"])
        return (
            self.model_is("Forest")
            or (self.model_is("PLS") and self["model.components"] is not None)
            or (self.model_is("LDA") and self["model.shrinkage"] is not None)
            or (self.model_is("RankHead") and self["model.alpha"] is not None)
            or (self.model_is("KernelRidge") and kernel_is_fixed)
            or (self.model_is("MLP", "Conv1D", "OwnModule") and not (stops or piloted))
        )


@dataclass(frozen=True)
class IdleRule:
    """A rule that some settings are idle, and have no effect, ``when`` a condition holds.

    Attributes:
        settings: Patterns of ``key`` or ``key=value``, with spaces between them.
        reason: It follows "KEY has no effect", and names the cure unless that is to leave the setting out.
        unless: Those ``key=value`` that pass all the same, because they say just what will happen.
    """

    settings: str
    when: Callable[[Use], bool]
    reason: str
    unless: str = ""

    def covers(self, key: str, value: Any) -> bool:
        spellings = key, f"{key}={shown(value)}"
        return any(fnmatchcase(text, pattern) for pattern in self.settings.split() for text in spellings)
