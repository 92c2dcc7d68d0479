"""Idle settings: those that the user typed and that would change nothing. They are refused.

Whatever takes a setting says when it is idle, in a tuple of :class:`IdleRule` named ``idle_rules``. The tuple is
found on each class or function that the config names with ``_target_``. A public model's is on its ``torch_class``::

    class PLSModel(TorchModel):
        idle_rules = (
            *TorchModel.idle_rules,
            IdleRule("model.max_components", lambda use: use["model.components"] is not None, "when ..."),
        )

Settings without a ``_target_``, such as ``trainer.*`` and ``sweep.*``, have their rules on the class that checks
them. A command hands those to :class:`Use`, after its own.

The first rule that holds gives the message: the command's rules come first, then the model's, then all others.
Defaults and experiments are never refused.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pkgutil import resolve_name
from typing import Any

from hsinet.errors import InputError

_REPEATED_KEYS: ContextVar[frozenset[str]] = ContextVar("repeated_keys", default=frozenset())


@dataclass(frozen=True)
class IdleRule:
    """A rule that some settings are idle, and have no effect, ``when`` a condition holds.

    Attributes:
        settings: Patterns of ``key`` or ``key=value``, with spaces between them.
        reason: It follows "KEY has no effect", and names the cure unless that is to leave the setting out.
        unless: Those ``key=value`` that pass all the same, because they say just what will happen.
    """

    settings: str
    when: Callable[["Use"], bool]
    reason: str
    unless: str = ""

    def covers(self, key: str, value: str) -> bool:
        """Whether the rule is about this setting. ``value`` is spelt as in an override."""
        patterns = self.settings.split()
        return any(fnmatchcase(text, pattern) for pattern in patterns for text in (key, f"{key}={value}"))


@dataclass(frozen=True, eq=False)
class Use:
    """One use of a config: by a command, by one trial of a sweep, or by one of ``select``'s learners.

    ``use["split.folds"]`` is a setting, and None if the config lacks it. ``facts`` holds the command's flags
    and whatever else a rule asks about.
    """

    command: str
    config: dict[str, Any]
    facts: Mapping[str, Any] = field(default_factory=dict)
    tasks: Sequence[Any] = ()  # the samples of each task
    rules: Sequence[IdleRule] = ()  # those of the command and its settings classes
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

    @property
    def model_class(self) -> Any:
        """The torch model's class. None if the config names no class, as for select's family-spectrum learner."""
        return _class_named(self["model._target_"])

    @property
    def closed_form(self) -> bool:
        return self["model._target_"] is None or not getattr(self.model_class, "iterative", True)

    @property
    def may_have_training_step(self) -> bool:
        """Whether the model is a user's module with its own ``training_step``, or a function that may make one."""
        module = _class_named(self["model.module._target_"])
        return hasattr(module, "training_step") or inspect.isfunction(module)

    @property
    def needs_inner_folds(self) -> bool:
        """Whether the command or the model may choose anything on inner folds."""
        if self.command == "select" or self.has("swept") or self.model_class is None:
            return True
        # A user's subclass may read them in its own code, or have defaults that the config does not show.
        is_users = not self["model._target_"].startswith("hsinet.")
        return is_users or self.model_class.uses_inner_folds(self)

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

    def reason_idle(self, key: str, value: str, strict: bool = False) -> str:
        """Why the setting would change nothing here; empty if it would. ``strict`` ignores a rule's ``unless``."""
        if not strict and key in _REPEATED_KEYS.get():
            return ""
        use = self
        learner = self.facts.get("learner")
        if learner and key.startswith(f"learners.{learner}."):  # to the rules it is the model's own setting
            use = replace(self, facts={**self.facts, "pinned": ()})
            key = key.replace(f"learners.{learner}.settings.", "model.")
            key = key.replace(f"learners.{learner}.preprocess.", "preprocess.")
        model_first = {"model": None} | self.config
        for rule in (*self.rules, *_declared_rules(model_first)):
            is_harmless = not strict and f"{key}={value}" in rule.unless.split()
            if rule.covers(key, value) and not is_harmless and rule.when(replace(use, key=key)):
                return rule.reason
        return ""


def refuse_idle_settings(settings: Iterable[tuple[str, str]], uses: Sequence[Use]) -> None:
    """Refuse the first of these keys and values that has an effect in none of the uses."""
    for key, value in settings:
        reasons = [use.reason_idle(key, value) for use in uses]
        if all(reasons):
            raise idle_error(f"{key}={value}", min(reasons, key=reasons.count))  # the least general


@contextmanager
def repeating(keys: Iterable[str]) -> Iterator[None]:
    """Within the block, these settings are never refused: they come from a run that is being repeated."""
    token = _REPEATED_KEYS.set(frozenset(keys))
    try:
        yield
    finally:
        _REPEATED_KEYS.reset(token)


def idle_error(override: str, reason: str) -> InputError:
    return InputError(f"{override} has no effect {reason}" + ("" if ". " in reason else " Leave it out."))


def _declared_rules(node: Mapping[str, Any]) -> Iterator[IdleRule]:
    """The ``idle_rules`` of all that a config's node names with ``_target_``, from the outside in."""
    yield from getattr(_class_named(node.get("_target_")), "idle_rules", ())
    for child in node.values():
        if isinstance(child, dict):
            yield from _declared_rules(child)


def _class_named(target: Any) -> Any:
    """What a ``_target_`` names or, for a public model, its ``torch_class``. None if there is no such thing."""
    if not isinstance(target, str):
        return None
    try:  # a user's class may be defined again, and hsinet's are not
        named = _resolve_once(target) if target.startswith("hsinet.") else resolve_name(target)
    except Exception:  # a user's module may raise anything, which building the class will report
        return None
    return getattr(named, "torch_class", named)


_resolve_once = cache(resolve_name)
