"""The terms of a trial's model, as the user names them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

from hsinet.errors import InputError, one_of
from hsinet.formats.tables.read import Source

MOST_TERMS = 20
_REPEATABLE = ("block", "fixed", "covariate", "random", "ignore")


@dataclass(frozen=True, eq=False)
class Terms:
    """The columns and files that make a trial's model. Design columns are factors, and ``a:b`` is an interaction."""

    group: str  # families, clones or lines; with ``sire``, the dams
    block: tuple[str, ...] = ()  # fixed; each is nested in the site and in those before it
    site: str | None = None  # fixed, with a random group×site
    fixed: tuple[str, ...] = ()
    covariate: tuple[str, ...] = ()
    random: tuple[str, ...] = ()
    population: str | None = None  # random; it counts in a family's rank, and not in h²
    subject: str | None = None  # the individual that is measured repeatedly; random
    sire: str | None = None
    pedigree: Source | None = None
    markers: Source | None = None
    kinship: Source | None = None
    numbering: str | None = (
        None  # shared, if number 7 is the same individual as a tree and as a relative; or separate
    )
    ignore: tuple[str, ...] = ()  # columns that look like part of the design, and stay out
    plots: bool = True  # whether to fit group×block
    encoding: str | None = None  # of the files of relatives

    def __post_init__(self) -> None:
        one_of("plots", self.plots, (True, False))
        for source in self.sources:
            if not isinstance(source, Source):
                raise InputError(
                    f"{self.relatives_from} is a path or a DataFrame, not {type(source).__name__}. For an array, use "
                    "pd.DataFrame(values, index=names)."
                )
        if len(self.sources) > 1 or (self.sire and self.sources and self.pedigree is None):
            raise InputError(
                "Relatives come from --markers, from --kinship, or from --sire and --pedigree. Give one or the other."
            )
        if self.numbering is not None:
            one_of("--numbering", self.numbering, ("shared", "separate"))
            if not self.related:
                raise InputError("--numbering has no effect without relatives. Leave it out.")
        if len(self.block + self.fixed + self.covariate + self.random) > MOST_TERMS:
            raise InputError(
                f"A model has at most {MOST_TERMS} of --block, --fixed, --covariate and --random."
            )

    @classmethod
    def of(cls, group: str, block: str | Sequence[str] | None = None, **others: Any) -> "Terms":
        """From a command's arguments, where a repeatable one is a name, a list or None.

        >>> Terms.of("family", "rep", random=["rep:row"]).block
        ('rep',)
        """
        others["block"] = block
        for flag in _REPEATABLE:
            given = others.get(flag)
            others[flag] = (given,) if isinstance(given, str) else tuple(() if given is None else given)
        return cls(group, **others)

    @property
    def related(self) -> bool:
        return bool(self.sire or self.sources)

    @property
    def relatives_from(self) -> str:
        """Where relationships come from: ``markers``, ``kinship``, or else the ``pedigree``."""
        if self.markers is not None:
            return "markers"
        return "pedigree" if self.kinship is None else "kinship"

    @property
    def places(self) -> tuple[str, ...]:
        """The site and the blocks, from the widest down."""
        return (self.site, *self.block) if self.site else self.block

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.pedigree, self.markers, self.kinship) if source is not None]

    @property
    def flags(self) -> dict[str, Any]:
        """The flags that were given, for a run's record."""
        flags: dict[str, Any] = {"block": None}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Path | pd.DataFrame):
                value = str(value) if isinstance(value, Path) else "a DataFrame"
            if value and field.name not in ("plots", "encoding"):
                flags[field.name] = (
                    value if isinstance(value, str) else value[0] if len(value) == 1 else list(value)
                )
        return flags
