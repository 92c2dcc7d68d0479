"""Find and refuse idle settings: settings that the user typed but that would have no effect.

A class or function that a config names with ``_target_`` declares when its settings are idle, in a tuple of
:class:`IdleRule` named ``idle_rules``. A public model declares the tuple on its ``torch_class``::

    class PLSModel(TorchModel):
        idle_rules = (
            *TorchModel.idle_rules,
            IdleRule("model.max_components", lambda use: use["model.components"] is not None, "when ..."),
        )

Sections without a ``_target_``, such as ``trainer`` and ``sweep``, have their rules on the class that checks them. A
command passes those rules to :class:`ConfigContext`, after its own.

The first rule that applies gives the message. The order is the command's rules, the model's, and then all others.
Values that come from defaults or from an experiment are never refused.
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
    """A rule that says under which condition some settings have no effect.

    Attributes:
        settings: Space-separated glob patterns of ``key`` or ``key=value``.
        when: Returns True if the settings have no effect in the given use of a config.
        reason: The rest of the message "KEY has no effect ...". If the reason is a single sentence, "Leave it out."
            is added.
        unless: Space-separated ``key=value`` pairs that are accepted anyway, because they state what will happen.
    """

    settings: str
    when: Callable[["ConfigContext"], bool]
    reason: str
    unless: str = ""

    def covers(self, key: str, value: str) -> bool:
        """Whether a setting matches one of this rule's patterns. ``value`` is written as in an override."""
        patterns = self.settings.split()
        return any(fnmatchcase(text, pattern) for pattern in patterns for text in (key, f"{key}={value}"))


@dataclass(frozen=True, eq=False)
class ConfigContext:
    """A config and its context, from which an :class:`IdleRule` decides whether a setting has an effect.

    There is one for a command, for each trial of a sweep, and for each base learner of ``select``.
    ``use["split.folds"]`` returns a setting's value, or None if the config lacks it.

    Attributes:
        command: The command's name.
        config: The resolved settings.
        facts: The command's flags, and anything else that a rule asks about.
        tasks: The ``Samples`` of each task. Empty if no table has been read.
        rules: The rules of the command and of its settings classes.
        key: The key of the setting that is being checked.
    """

    command: str
    config: dict[str, Any]
    facts: Mapping[str, Any] = field(default_factory=dict)
    tasks: Sequence[Any] = ()
    rules: Sequence[IdleRule] = ()
    key: str = ""

    def __getitem__(self, key: str) -> Any:
        """Return the setting with this dotted key, or None if the config lacks it."""
        node: Any = self.config
        for name in key.split("."):
            node = node.get(name) if isinstance(node, Mapping) else None
        return node

    def has(self, fact: str) -> bool:
        """Whether the entry ``fact`` of ``facts`` (such as the command's flag ``fold``) is present and true."""
        return bool(self.facts.get(fact))

    def lacks(self, fact: str) -> bool:
        """Whether the entry ``fact`` of ``facts`` is present, and false or empty.

        This is not the opposite of :meth:`has`: both are False if the command did not supply the entry.
        """
        return fact in self.facts and not self.facts[fact]

    @property
    def model_class(self) -> Any:
        """The class of the config's torch model, or None if the config names none (as for ``family_spectra``)."""
        return _resolve_target(self["model._target_"])

    @property
    def closed_form(self) -> bool:
        """Whether the config's model is solved directly, rather than trained by gradient descent."""
        return self["model._target_"] is None or not getattr(self.model_class, "iterative", True)

    @property
    def may_have_training_step(self) -> bool:
        """Whether the model is a user's module with its own ``training_step``, or a function that may make one."""
        module = _resolve_target(self["model.module._target_"])
        return hasattr(module, "training_step") or inspect.isfunction(module)

    @property
    def needs_inner_folds(self) -> bool:
        """Whether the command or the model may use inner folds to choose a setting."""
        if self.command == "select" or self.has("swept") or self.model_class is None:
            return True
        # A user's subclass may read them in its own code, or have defaults that the config does not show.
        is_users = not self["model._target_"].startswith("hsinet.")
        return is_users or self.model_class.uses_inner_folds(self)

    @property
    def has_only_numeric_targets(self) -> bool:
        """Whether a table has been read, and all its targets are numbers rather than classes."""
        return bool(self.tasks) and not any(samples.task.classes for samples in self.tasks)

    @property
    def fits_traits_separately(self) -> bool:
        """Whether no two numeric targets are ever fitted together."""
        return self.lacks("several_traits") or (
            bool(self.tasks) and all(len(samples.task.targets) == 1 for samples in self.tasks)
        )

    @property
    def own_folds(self) -> bool:
        """Whether the user defines the outer folds, with ``--fold`` or ``--test``."""
        return self.has("fold") or self.has("test")

    def idle_reason(self, key: str, value: str, strict: bool = False) -> str:
        """Return why the setting ``key=value`` has no effect with this config, or an empty string if it has one.

        Two kinds of setting are accepted even without an effect: those in a rule's ``unless``, and those given to
        :func:`allow_idle_settings`. With ``strict``, these get a reason too.
        """
        if not strict and key in _REPEATED_KEYS.get():
            return ""
        use = self
        # A learner is one of the models that `select` combines. Its settings are checked as a model's settings.
        learner = self.facts.get("learner")
        if learner and key.startswith(f"learners.{learner}."):
            use = replace(self, facts={**self.facts, "pinned": ()})
            key = key.replace(f"learners.{learner}.settings.", "model.")
            key = key.replace(f"learners.{learner}.preprocess.", "preprocess.")
        model_first = {"model": None} | self.config
        for rule in (*self.rules, *_declared_rules(model_first)):
            is_harmless = not strict and f"{key}={value}" in rule.unless.split()
            if rule.covers(key, value) and not is_harmless and rule.when(replace(use, key=key)):
                return rule.reason
        return ""


def refuse_idle_settings(settings: Iterable[tuple[str, str]], uses: Sequence[ConfigContext]) -> None:
    """Raise InputError for the first (key, value) pair that has no effect in any of the ``uses``.

    Each use is one config that the command will run, such as one trial of a sweep. If the uses give different reasons,
    the message has the rarest reason.
    """
    for key, value in settings:
        reasons = [use.idle_reason(key, value) for use in uses]
        if all(reasons):
            most_specific = min(reasons, key=reasons.count)
            raise idle_error(f"{key}={value}", most_specific)


@contextmanager
def allow_idle_settings(keys: Iterable[str]) -> Iterator[None]:
    """Within the block, accept the settings with these keys even if they have no effect.

    ``rerun`` does this for the settings that it repeats from an earlier run.
    """
    token = _REPEATED_KEYS.set(frozenset(keys))
    try:
        yield
    finally:
        _REPEATED_KEYS.reset(token)


def idle_error(override: str, reason: str) -> InputError:
    """Return the error for an override that has no effect. A one-sentence ``reason`` gets the advice to omit it."""
    return InputError(f"{override} has no effect {reason}" + ("" if ". " in reason else " Leave it out."))


def _declared_rules(node: Mapping[str, Any]) -> Iterator[IdleRule]:
    """Yield the ``idle_rules`` of every ``_target_`` in a config node, outer nodes first.

    Each rule says when some of that class's settings have no effect.
    """
    yield from getattr(_resolve_target(node.get("_target_")), "idle_rules", ())
    for child in node.values():
        if isinstance(child, dict):
            yield from _declared_rules(child)


def _resolve_target(target: Any) -> Any:
    """Import and return the object that a ``_target_`` names, or None if that fails.

    For a Lightning wrapper such as ``hsinet.models.PLS``, return the torch model's class that it wraps.
    """
    if not isinstance(target, str):
        return None
    try:  # only hsinet's classes are cached, since a user may redefine a class
        named = _resolve_once(target) if target.startswith("hsinet.") else resolve_name(target)
    except Exception:  # a user's module may raise anything, which building the class will report
        return None
    return getattr(named, "torch_class", named)


_resolve_once = cache(resolve_name)
