"""One override in Hydra's sweep syntax, as the values that a setting may take."""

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

MAX_SETTINGS = 10_000


@dataclass(frozen=True)
class Interval:
    """The span from which a setting's values are drawn."""

    low: float
    high: float  # included; both ends are ints if only whole numbers are wanted
    log: bool


@dataclass(frozen=True, eq=False)
class Dimension:
    """A setting with listed ``values``, or with an ``interval``. A plain override lists one value."""

    line: str  # as it was typed
    key: str
    values: Sequence[Any] = ()
    interval: Interval | None = None
    ordered: bool = False  # whether neighbouring values are alike, as in a range
    added: bool = False  # written with a +, so the config need not have the key

    @property
    def swept(self) -> bool:
        return len(self.values) != 1

    @property
    def extremes(self) -> Sequence[Any]:
        """The values that stand for all: the ends of an interval or a range, or else every one."""
        if self.interval:
            return self.interval.low, self.interval.high
        return (self.values[0], self.values[-1]) if self.ordered else self.values

    def draw(self, rng: np.random.Generator) -> Any:
        if not (span := self.interval):
            return self.values[int(rng.integers(len(self.values)))]
        low, high = span.low, span.high + isinstance(span.low, int)
        share = rng.random()
        value = low * (high / low) ** share if span.log else low + (high - low) * share
        return math.floor(value) if isinstance(span.low, int) else self.rounded(value)

    def rounded(self, value: float) -> float:
        """To six digits, so that a setting can be typed again as it is shown."""
        assert self.interval
        return min(max(float(f"{value:.6g}"), self.interval.low), self.interval.high)


def dimension(line: str, options: Callable[[str], Sequence[str]]) -> Dimension | None:
    """Parse an override; None if it deletes. ``options`` lists a config group's files, for ``glob(*)``.

    >>> dimension("model.dropout=range(0,0.35,0.1)", list).values
    [0.0, 0.1, 0.2, 0.3]
    """
    if "=" not in line and not line.startswith("~"):
        raise InputError(f"{line!r} is not a setting: write key=value, such as model.lr=0.01,0.001.")
    try:
        parsed = OverridesParser.create().parse_override(with_quoted_paths(line))
        return None if parsed.is_delete() else _dimension(line, parsed, options)
    except HydraException as error:
        raise syntax_error(line, error) from error


def with_quoted_paths(line: str) -> str:
    """An override in which Hydra takes a run's path as it stands. Commas part the paths of a sweep.

    >>> print(with_quoted_paths("model.init_from=runs/Kernholz (2024),null,1e3"))
    model.init_from='runs/Kernholz (2024)',null,'1e3'
    """
    key, _, text = line.partition("=")
    whole = os.path.exists(text)  # noqa: PTH110 (Path would raise on a long line)
    if key.lstrip("+") != "model.init_from" or (text.startswith(("'", '"', "${")) and not whole):
        return line
    paths = [text] if whole else text.split(",")
    return f"{key}={','.join(path if path == 'null' else _quoted(path) for path in paths)}"


def _quoted(text: str) -> str:
    """Backslashes count only before a quote, at the end, and before the ``${`` of an interpolation."""
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    text = re.sub(r"(\\*)'", r"\1\1\\'", re.sub(r"(\\+)$", r"\1\1", text))
    return f"'{text}'"


def syntax_error(line: str, error: HydraException) -> InputError:
    """The refusal of an override that Hydra cannot read, most often for a name that wants quotes."""
    # The reason is worth showing only where a function, such as range, refused its arguments.
    reason = str(error).partition("while evaluating ")[2].partition("\n")[0]
    return InputError(
        f"Cannot read {reason or line}. A name with accents, brackets or other signs needs quotes of its own, "
        """inside the shell's: '+data.tissues.heartwood=["Kernholz_Ä","N (%)"]'. """
        "In a sweep, write a,b,c or range(1,10) or interval(0,0.5), in quotes."
    )


def shown(value: Any) -> str:
    """A value as an override spells it.

    >>> shown([64, None, True])
    '[64,null,true]'
    """
    if isinstance(value, list):
        return f"[{','.join(map(shown, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{shown(item)}" for key, item in value.items()) + "}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _dimension(line: str, parsed: Override, options: Callable[[str], Sequence[str]]) -> Dimension:
    key, value, added = parsed.key_or_group, parsed.value(), parsed.is_add() or parsed.is_force_add()
    if isinstance(value, IntervalSweep):
        low, high, log = cast(float, value.start), cast(float, value.end), "log" in value.tags
        if not -math.inf < low < high < math.inf or (log and low <= 0):
            raise InputError(f"{line}: an interval must rise, and with tag(log, ...) it must start above 0.")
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
        raise InputError(f"{line} passes the limit of {MAX_SETTINGS:,} values. Use a step, or an interval.")
    return Dimension(line, key, values, ordered=isinstance(value, RangeSweep), added=added)
