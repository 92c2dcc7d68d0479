"""Parse an override in Hydra's sweep syntax into a dimension: the values that one setting may take."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import numpy as np
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException

from hsinet.errors import InputError

MAX_SETTINGS = 10_000  # values of one setting, or points of one search; more is most likely a mistake


@dataclass(frozen=True)
class Interval:
    """The range from which a setting's values are drawn, uniformly or on a ``log`` scale."""

    low: float
    high: float  # included; both ends are ints if only whole numbers are wanted
    log: bool


@dataclass(frozen=True, eq=False)
class Dimension:
    """One setting of a search, with listed ``values`` or an ``interval``. A plain override lists one value."""

    line: str  # the override, as it was typed
    key: str
    values: Sequence[Any] = ()
    interval: Interval | None = None
    ordered: bool = False  # whether the values have an order, as in a range
    added: bool = False  # written with a +, so the config need not have the key

    @property
    def swept(self) -> bool:
        """Whether the setting has several values or an interval."""
        return len(self.values) != 1

    @property
    def extremes(self) -> Sequence[Any]:
        """The values to check in place of all: the two ends of an interval or a range, or else every value."""
        if self.interval:
            return self.interval.low, self.interval.high
        return (self.values[0], self.values[-1]) if self.ordered else self.values

    def draw(self, rng: np.random.Generator) -> Any:
        """Draw one value at random, from the list or from the interval."""
        interval = self.interval
        if interval is None:
            return self.values[int(rng.integers(len(self.values)))]
        is_integer = isinstance(interval.low, int)
        low = interval.low
        # Add 1 for whole numbers, so that rounding down can give the upper end.
        high = interval.high + 1 if is_integer else interval.high
        share = rng.random()
        value = low * (high / low) ** share if interval.log else low + (high - low) * share
        return math.floor(value) if is_integer else self.rounded(value)

    def rounded(self, value: float) -> float:
        """Round a value to six significant digits within the interval, so that it can be typed as it is printed."""
        assert self.interval
        return min(max(float(f"{value:.6g}"), self.interval.low), self.interval.high)


def dimension(line: str, options: Callable[[str], Sequence[str]]) -> Dimension | None:
    """Parse an override into its key and the values to try. Return None for a deletion (``~key``).

    ``options`` returns the names in a config group, which ``glob(*)`` needs.

    >>> dimension("model.dropout=range(0,0.35,0.1)", list).values
    [0.0, 0.1, 0.2, 0.3]
    """
    if "=" not in line and not line.startswith("~"):
        raise InputError(f"{line!r} is not a setting: write key=value, such as model.lr=0.01,0.001.")
    try:
        parsed = OverridesParser.create().parse_override(quote_init_from(line))
        return None if parsed.is_delete() else _to_dimension(line, parsed, options)
    except HydraException as error:
        raise syntax_error(line, error) from error


def quote_init_from(line: str) -> str:
    """Quote the paths in a ``model.init_from`` override, so that Hydra takes them literally.

    Commas separate the paths of a sweep, unless the whole value is an existing path. Other overrides are unchanged.

    >>> print(quote_init_from("model.init_from=runs/Kernholz (2024),null,1e3"))
    model.init_from='runs/Kernholz (2024)',null,'1e3'
    """
    key, _, text = line.partition("=")
    is_one_path = os.path.exists(text)  # noqa: PTH110 (Path would raise on a long line)
    if key.lstrip("+") != "model.init_from" or (text.startswith(("'", '"', "${")) and not is_one_path):
        return line
    paths = [text] if is_one_path else text.split(",")
    return f"{key}={','.join(path if path == 'null' else _quote(path) for path in paths)}"


def _quote(text: str) -> str:
    """Put text in single quotes for Hydra's grammar.

    Backslashes are escaped only where Hydra interprets them: before a quote, before ``${``, and at the end.
    """
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    text = re.sub(r"(\\*)'", r"\1\1\\'", re.sub(r"(\\+)$", r"\1\1", text))
    return f"'{text}'"


def syntax_error(line: str, error: HydraException) -> InputError:
    """Return the error for an override that Hydra cannot parse. Most often a name in it needs quotes."""
    # The reason is worth showing only where a function, such as range, refused its arguments.
    reason = str(error).partition("while evaluating ")[2].partition("\n")[0]
    return InputError(
        f"Cannot read {reason or line}. A name with accents, brackets or other signs needs quotes of its own, "
        """inside the shell's: '+data.tissues.heartwood=["Kernholz_Ä","N (%)"]'. """
        "In a sweep, write a,b,c or range(1,10) or interval(0,0.5), in quotes."
    )


def format_value(value: Any) -> str:
    """Format a value as it is written in an override.

    >>> format_value([64, None, True])
    '[64,null,true]'
    """
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{format_value(item)}" for key, item in value.items()) + "}"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _to_dimension(line: str, parsed: Override, options: Callable[[str], Sequence[str]]) -> Dimension:
    """Convert an override that Hydra has parsed to a dimension: a key with the values that a sweep may try.

    The override may give a value, a list, a range, a glob or an interval. Raise InputError if it gives no values or too
    many.
    """
    key = parsed.key_or_group
    value = parsed.value()
    added = parsed.is_add() or parsed.is_force_add()
    if isinstance(value, IntervalSweep):
        low, high = cast(float, value.start), cast(float, value.end)
        log = "log" in value.tags
        if not -math.inf < low < high < math.inf or (log and low <= 0):
            raise InputError(
                f"{line}: an interval must rise from its start to its end. With tag(log, ...), it must start above 0."
            )
        return Dimension(line, key, interval=Interval(low, high, log), added=added)
    values: list[Any] = [value]
    if isinstance(value, RangeSweep):
        if not value.step:
            raise InputError(f"{line}: a range's step cannot be 0.")
        steps = islice(value.range(), MAX_SETTINGS + 1)
        values = [float(f"{item:.12g}") if isinstance(item, float) else item for item in steps]
        values = [item for item in values if item != value.stop]  # rounding can carry a float up to the end
    elif isinstance(value, ChoiceSweep):
        values = [Override._convert_value(item) for item in value.list]
    elif isinstance(value, Glob):
        values = value.filter(list(options(key)))
    if not values:
        raise InputError(f"{line} gives no values. A range stops before its end, so range(1,4) is 1, 2, 3.")
    if len(values) > MAX_SETTINGS:
        raise InputError(
            f"{line} exceeds the limit of {MAX_SETTINGS:,} values. Use a larger step, as in range(0,1000,10)."
        )
    return Dimension(line, key, values, ordered=isinstance(value, RangeSweep), added=added)
