"""``InputError``, which reports a mistake in the user's input, and helpers that check settings and word messages."""

import difflib
from collections.abc import Iterable
from numbers import Integral, Real
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """A mistake in the input that the user can correct. The message says where it is and how to correct it."""

    def _render_traceback_(self) -> list[str]:
        """Make IPython show only the message, without a traceback, as the command line does."""
        return [f"InputError: {self}"]


def first_few(items: Iterable[object], most: int = 6) -> str:
    """Return the first ``most`` items as text for a message, followed by the count of the others.

    >>> first_few("abcd", most=2)
    "'a', 'b' and 2 more"
    """
    texts = [repr(str(item)) if isinstance(item, str) else str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to a mistyped word, or else lists the choices."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"The choices are {first_few(choices, most=12)}." if choices else ""


def check_integer(name: str, value: object, least: int = 1, most: int = 10**9) -> int:
    """Return the setting ``name`` as an int.

    Raise InputError unless it is a whole number from ``least`` to ``most``.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == 10**9 else f"from {least} to {most:,}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")
    return int(value)


def check_number(name: str, value: object, least: float = 0.0, below: float = float("inf")) -> float:
    """Return the setting ``name`` as a float. Raise InputError unless ``least <= value < below``."""
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < below:
        limit = "" if below == float("inf") else f" and under {below:g}"
        raise InputError(f"{name} must be a number of at least {least:g}{limit}, not {value!r}.")
    return float(value)


def check_choice(name: str, value: T, choices: Iterable[object]) -> T:
    """Return the value of the setting ``name``. Raise InputError unless it is one of the ``choices``."""
    choices = list(choices)
    if value not in choices:
        words = [str(choice).lower() if choice is not None else "null" for choice in choices]
        raise InputError(f"{name} cannot be {value!r}. {suggest_choice(str(value), words)}")
    return value
