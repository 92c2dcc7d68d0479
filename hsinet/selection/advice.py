"""Advice to add ``--check`` or ``--candidates``, for a trial that seems to hold checks or discontinued varieties."""

import shlex

import numpy as np

from hsinet.breeding.terms import encode_labels
from hsinet.breeding.trial import Trial
from hsinet.data.columns import Role, columns_with_role, header_words, scalar_columns
from hsinet.errors import first_few
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import as_text

_CHECK_WORDS = {
    "check",
    "checks",
    "control",
    "controls",
    "standard",
    "reference",
    "testigo",
    "témoin",
    "对照",
}
_YES_WORDS = {
    "1",
    "true",
    "yes",
    "y",
    "x",
}  # these mark a check in a column whose header is one of the words above
# A column with more distinct values does not hold types of entry, such as "check" and "new".
_MAX_ENTRY_TYPES = 12
# Checks are a minority. These are the largest shares of the groups that are taken for checks: those that a column
# marks, and those that only have more plots than the rest, which is weaker evidence.
_MAX_SHARE_MARKED = 0.4
_MAX_SHARE_REPLICATED = 0.2
_MAX_REPLICATED_CHECKS = 6  # each needs a flag of its own in the advice
_MIN_REPLICATION = 3  # a check has at least this many times the median number of plots


def advise_on_checks_and_candidates(trial: Trial, rows: Table, selected: np.ndarray) -> list[str]:
    """Paragraphs that suggest ``--candidates`` or ``--check``, where the user gave neither and one seems needed.

    Checks are established varieties that are grown only for comparison. ``--candidates`` limits what may be selected.

    Args:
        rows: The table from which ``trial`` was made.
        selected: A mask of the candidates that are kept, which begins with the trial's families.
    """
    if trial.terms.candidates:
        return []
    tree_rows = rows.take(trial.rows[: len(trial.design.family)])
    advice = [_advise_on_earlier_years(trial, tree_rows, selected[: len(trial.families)])]
    if not trial.terms.check:
        advice.append(_advise_on_marked_checks(trial, tree_rows) or _advise_on_replicated_checks(trial))
    return [text for text in advice if text]


def _advise_on_earlier_years(trial: Trial, tree_rows: Table, selected: np.ndarray) -> str | None:
    """Suggest ``--candidates`` if some ``selected`` families (families,) were not tested in the table's last year."""
    for header in columns_with_role(tree_rows, Role.YEAR):
        year_codes, years = encode_labels(
            tree_rows.facts[header].map(as_text, na_action="ignore").to_numpy(object)
        )
        if len(years) < 2:
            continue
        in_last_year = np.zeros(len(selected), bool)
        in_last_year[trial.design.family[year_codes == len(years) - 1]] = True
        discontinued = np.count_nonzero(selected & ~in_last_year)
        if discontinued:
            groups = trial.words.groups
            return (
                f"{discontinued:,} of the {selected.sum():,} {groups} to keep have no row in the last {header!r} "
                f"({years[-1]}), and the gain is measured against the {groups} of all years. To choose only among the "
                f"{in_last_year.sum():,} of the last year, add {_condition_flag('--candidates', header, years[-1])}."
            )
    return None


def _advise_on_marked_checks(trial: Trial, tree_rows: Table) -> str | None:
    """Suggest ``--check`` if a column marks a few groups as check varieties, by a word such as "control"."""
    for header, cells in scalar_columns(tree_rows).items():
        values = cells.dropna().unique()
        if header in trial.traits or len(values) > _MAX_ENTRY_TYPES:
            continue
        # In a column whose header is such a word, a cell like "yes" or "1" also marks a check.
        header_names_checks = _CHECK_WORDS.intersection(header_words(header))
        marks = _CHECK_WORDS | _YES_WORDS if header_names_checks else _CHECK_WORDS
        for value in values:
            if as_text(value).casefold() not in marks:
                continue
            is_marked = (cells == value).to_numpy(bool, na_value=False)
            checks = trial.families[np.unique(trial.design.family[is_marked])]
            if len(checks) <= max(1, _MAX_SHARE_MARKED * len(trial.families)):
                flag = _condition_flag("--check", header, as_text(value))
                return f"The column {header!r} marks {first_few(checks, 3)} as checks. {_how_to_name_checks(flag)}"
    return None


def _advise_on_replicated_checks(trial: Trial) -> str | None:
    """Suggest ``--check`` if a few groups have several times the usual number of plots, as in an augmented design."""
    # Each group's number of plots with a lab value. Check varieties are usually repeated in every block.
    plot_counts = trial.assays.max(1)
    usual_count = np.median(plot_counts[plot_counts > 0])
    has_more = plot_counts > usual_count
    checks = trial.families[has_more]
    are_few = 0 < len(checks) <= min(_MAX_REPLICATED_CHECKS, _MAX_SHARE_REPLICATED * len(plot_counts))
    if not are_few or plot_counts[has_more].min() < _MIN_REPLICATION * usual_count:
        return None
    flags = " ".join(_condition_flag("--check", trial.factors.group, name) for name in checks)
    verb = "has" if len(checks) == 1 else "have"
    return (
        f"{first_few(checks, _MAX_REPLICATED_CHECKS)} {verb} many more {trial.words.records} than the other "
        f"{trial.words.groups}, which is typical of checks. {_how_to_name_checks(flags)}"
    )


def _how_to_name_checks(flags: str) -> str:
    """The closing sentences of the advice on checks, which tell the user to add these ``--check`` flags."""
    return (
        "This run treats all entries as candidates. To exclude the checks from selection, and to get the gain over "
        f"the checks, add {flags}."
    )


def _condition_flag(flag: str, header: str, value: str) -> str:
    """The text ``FLAG header=value``, quoted for a shell where needed."""
    return f"{flag} {shlex.quote(f'{header}={value}')}"
