"""Which rows are the same sample, which belong to one group, and which are left out.

Rows are one sample if they share an id, have equal or nearly equal spectra, or carry copies of one lab value.
:mod:`hsinet.data.copies` weighs the evidence. Here it is put together for folds, and for a trial's mixed model.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from hsinet.data import copies
from hsinet.data.columns import lenient_numbers, trait_columns
from hsinet.data.copies import Neighbours, Ties, crossed, first_rows, joined, links_within
from hsinet.errors import InputError
from hsinet.formats.tables import Table

_MOST_TRAITS, _MOST_COLUMNS = 4, 8  # that are searched for copied values
_MOST_SEARCHED = 200_000  # samples among which nearly equal spectra are looked for
_SUFFIX = re.compile(r"\.[A-Za-z]{3}$")
_SCAN_NUMBER = re.compile(
    r"(?i)(?:[\W_]+(?:r|rep|s|scan)?[\W_]*(?:\d{1,5}|[a-z])\)?|(?<=\d)[a-z]|(?<=\d)(?:r|rep|scan)\d+)$"
)


@dataclass(frozen=True, eq=False)
class Rows:
    """All that tells whether rows are one sample.

    Attributes:
        spectra: (rows, bands), NaN for gaps. There may be no bands.
        targets: Columns (rows,) of floats, or of text for classes.
        ids: (rows,) text or None, if the table has ids.
        measurements: Other columns (rows,) of floats. Copies of a sample agree in these too.
    """

    spectra: np.ndarray
    targets: Sequence[np.ndarray] = ()
    ids: np.ndarray | None = None
    measurements: Sequence[np.ndarray] = ()

    @classmethod
    def of(cls, table: Table, targets: Sequence[np.ndarray] = (), bands: np.ndarray | None = None) -> "Rows":
        """A table's rows, with the values of its ``targets``. ``bands`` is a mask of those to look at."""
        spectra = table.spectra if bands is None or bands.all() else table.spectra[:, bands]
        others = trait_columns(table)[:_MOST_COLUMNS] if len(targets) else []
        return cls(spectra, targets, table.ids, [lenient_numbers(table.facts[name]) for name in others])

    def samples(self, *partitions: np.ndarray | None) -> np.ndarray:
        """(rows,) a code for each row's sample, in the order of first appearance.

        Args:
            partitions: Columns (rows,) such as the groups or the user's folds. Equal values in different parts need
                evidence of their own: repeats within families do not make copies of all ties.
        """
        samples, neighbours = self._by_spectra(self._by_id)
        if not len(self.targets):
            return samples
        given = [parts for parts in partitions if parts is not None]
        within = self._by_values(samples, neighbours, [*self.targets, *given])
        if not given:
            return self._by_runs(within, neighbours)
        across = self._by_values(within, neighbours, self.targets)
        first = first_rows(within)
        links = links_within(first, across[first])
        are_many = links.shape[1] >= len(first) / 3  # as if a second instrument scanned the samples again
        return across if are_many or (links.size and neighbours.share_nearer(links) <= 0.1) else within

    def records(
        self, known: np.ndarray, family: np.ndarray, place: np.ndarray, cell: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are one tree or plot of a trial. Only rows of one cell with the same values can be.

        Args:
            known: (rows,) codes of the rows that are known to be one, in the order of first appearance.
            family, place: (rows,) codes.
            cell: (rows,) codes for the family with its place and occasion.

        Returns:
            A code for each row's tree or plot, and which rows repeat the spectrum and values of another family's.
        """
        assayed = np.any([pd.notna(column) for column in self.targets], 0)
        samples = self._by_spectra(known)[0]
        misplaced = stray_rows(crossed(samples, *self.targets), family) & assayed
        # A line's one spectrum may stand on all of its plots, which then differ in their places or their values.
        merged = np.bincount(samples[first_rows(known)]) > 1
        differing = _differ(samples, [cell, *self.targets])
        if merged.any() and differing[merged].mean() > 0.2:
            samples = known
        else:
            samples = crossed(samples, np.where(differing[samples], known, -1))
        samples = self._by_values_in_cells(samples, place, cell)
        # A value that is the same in all of a family's rows is a fact about that family.
        replicated = len(np.unique(samples[assayed])) > len(np.unique(family[assayed]))
        return samples if replicated else known, misplaced

    def _by_spectra(self, samples: np.ndarray) -> tuple[np.ndarray, Neighbours]:
        """The samples, joined by their spectra; and their neighbours from before nearly equal ones were joined."""
        samples = joined(samples, copies.equal_spectra(self.spectra))
        points = copies.shape_scores(self.spectra)
        neighbours = Neighbours.of(points, samples)
        if not neighbours.complete and samples.max() < _MOST_SEARCHED and self._shows_repeats(neighbours):
            neighbours = Neighbours.of(points, samples, everything=True)
        samples = self._joined_within_classes(samples, neighbours.nearly_equal())
        # Without targets to confirm them, sets count only where most scans have clear repeats.
        may_be_sets = len(self.targets) > 0 or samples.max() < 0.75 * len(neighbours.rows)
        sets = neighbours.in_sets() if may_be_sets else copies.NO_LINKS
        for links in (self._numbered_scans(neighbours), sets):
            found = self._joined_within_classes(samples, links)
            if found is not samples and self._targets_agree(found):
                return found, neighbours
        return samples, neighbours

    def _shows_repeats(self, neighbours: Neighbours) -> bool:
        """Whether the few samples that were looked at call for a search among all."""
        own, nearest = neighbours.links(1)
        measured = [trait for trait in self._traits if len(np.unique(trait[own])) >= copies.LEAST_VALUES]
        copied = any(np.mean(trait[own] == trait[nearest]) > 0.2 for trait in measured)
        return copied or len(np.unique(neighbours.nearly_equal()[0])) > 1

    def _numbered_scans(self, neighbours: Neighbours) -> np.ndarray:
        """Links between ids such as S1_1 and S1_2, if most of them have each other's nearest spectra."""
        if self.ids is None or not len(neighbours.rows):
            return copies.NO_LINKS
        own, nearest = _stems(self.ids[neighbours.links(1).ravel()]).reshape(2, -1)
        agree = pd.notna(own) & (own == nearest)
        if agree.sum() < 10:
            return copies.NO_LINKS
        stems = id_codes(_stems(self.ids))
        sizes = np.bincount(stems)[stems]
        chance = sizes.mean() / len(stems)
        if agree.sum() < max(0.5, 10 * chance) * np.count_nonzero(sizes[neighbours.rows] > 1):
            return copies.NO_LINKS
        return links_within(np.arange(len(stems)), stems)

    def _targets_agree(self, samples: np.ndarray) -> bool:
        """Whether nearly all of these samples that have several values of a target have one and the same."""
        known = np.any([pd.notna(column) for column in self.targets], 0) if self.targets else samples >= 0
        several = np.bincount(samples, known) > 1
        return bool(several.any() and _differ(samples, self.targets)[several].mean() <= 0.1)

    def _joined_within_classes(
        self, samples: np.ndarray, links: np.ndarray, largest: float = copies.LARGEST_SHARE
    ) -> np.ndarray:
        """The samples, joined by the links. But the rows of a class are alike too, and are no sample.

        So a whole class stays apart if it has over ten rows. If most classes would be joined, nothing is.
        """
        found = joined(samples, links, largest)
        for column in (column for column in self.targets if column.dtype == object and links.size):
            by_class = pd.Series(found).groupby(column).agg(["min", "max", "size"])
            whole = by_class[by_class["min"] == by_class["max"]]
            if 2 * len(whole) > len(by_class):
                return samples
            found = crossed(found, np.where(np.isin(found, whole["min"][whole["size"] > 10]), samples, -1))
        return found

    def _by_values(
        self, samples: np.ndarray, neighbours: Neighbours, keys: Sequence[np.ndarray]
    ) -> np.ndarray:
        """The samples, joined where they agree in all ``keys`` and something shows that their values are copies.

        The most exact evidence comes first. What it joins counts once from then on, so ties by chance stay apart.
        """

        def confirmed(ties: Ties, links: np.ndarray) -> bool:
            has_repeats = samples.max() < 0.95 * self._by_id.max()
            return bool(has_repeats) or ties.confirm(links, neighbours.points)

        record = None
        for number, trait in enumerate(self._traits):
            ties = Ties.of(trait, samples)
            if ties is None:
                continue
            record = crossed(*keys) if record is None else record
            before = samples.max()
            for column in [*self._stem_codes, *self._witnesses[number]]:
                if ties and ties.go_with(column):
                    links = ties.links(record, column)
                    by_id = any(column is stems for stems in self._stem_codes)
                    if (by_id and not ties.lie_at_round_numbers()) or confirmed(ties, links):
                        samples = joined(samples, links)
                        ties = Ties.of(trait, samples)
            for count in (2, copies.NEIGHBOURS):
                links = ties.among(neighbours.links(count), samples) if ties else copies.NO_LINKS
                if links.size:
                    samples = joined(samples, links[:, record[links[0]] == record[links[1]]])
                    ties = Ties.of(trait, samples)
            if ties is None:
                continue
            are_the_last = samples.max() < before and ties.expected < 1  # of copies that were found above
            if are_the_last or (ties.are_too_fine() and confirmed(ties, ties.links(record))):
                samples = joined(samples, ties.links(record))
        return samples

    def _by_runs(self, samples: np.ndarray, neighbours: Neighbours) -> np.ndarray:
        """The samples, joined where rows with the same targets follow each other and look alike.

        This finds any number of scans or pixels, of classes too. The controls are the rows on both sides of a
        change of the targets, and the rows of other runs with the same targets. Neither may look alike.
        """
        rows = np.flatnonzero(np.any([pd.notna(column) for column in self.targets], 0))
        record = crossed(*self.targets)
        steps = np.stack([rows[1:], rows[:-1]])
        is_equal = record[steps[0]] == record[steps[1]]
        links = steps[:, is_equal & (samples[steps[0]] != samples[steps[1]])]
        changes = steps[:, ~is_equal]
        if links.shape[1] < max(6, len(rows) / 4) or changes.shape[1] < 4:
            return samples
        controls = [changes, links_within(changes[0], record[changes[0]])]
        nearer = neighbours.share_nearer(links)
        if nearer > 0.15 or min(map(neighbours.share_nearer, controls)) <= min(8 * nearer, 0.35):
            return samples
        return self._joined_within_classes(samples, links, largest=1 / 3)

    def _by_values_in_cells(self, samples: np.ndarray, place: np.ndarray, cell: np.ndarray) -> np.ndarray:
        """The samples, joined where equal values share a trial's cell beyond chance. This needs no spectra."""
        for number, trait in enumerate(self._traits):
            ties = Ties.of(trait, samples)
            if ties is None or ties.lie_at_round_numbers():
                continue
            # Each place may have rounded in its own way, so chance is judged within places.
            by_place = np.full(len(trait), np.nan)
            by_place[ties.rows] = place[ties.rows] * len(ties.values) + ties.ranks
            in_places = Ties.of(by_place, samples)
            if in_places is None or not in_places.go_with(cell):
                continue
            record = crossed(cell, *self.targets)
            for column in [*self._stem_codes, *self._witnesses[number], cell]:
                if ties and ties.go_with(column):
                    samples = joined(samples, ties.links(record, column))
                    ties = Ties.of(trait, samples)
        return samples

    @cached_property
    def _by_id(self) -> np.ndarray:
        return np.arange(len(self.spectra)) if self.ids is None else id_codes(self.ids)

    @property
    def _traits(self) -> list[np.ndarray]:
        """The numeric targets that are searched for copied values."""
        return [column for column in self.targets if column.dtype != object][:_MOST_TRAITS]

    @cached_property
    def _witnesses(self) -> list[list[np.ndarray]]:
        return copies.witnesses(self._traits, self.measurements or self._traits)

    @cached_property
    def _stem_codes(self) -> list[np.ndarray]:
        """The codes of the ids' stems, as one column or none."""
        if self.ids is None or len(self.ids) > _MOST_SEARCHED:
            return []
        return [pd.factorize(_stems(self.ids))[0]]


def id_codes(ids: np.ndarray) -> np.ndarray:
    """(rows,) codes in the order of first appearance. A row without an id has a code of its own."""
    codes = pd.factorize(ids)[0]
    if codes.min(initial=0) >= 0:
        return codes
    return pd.factorize(np.where(codes < 0, -1 - np.arange(len(ids)), codes))[0]


def _stems(ids: np.ndarray) -> np.ndarray:
    """The ids without a last number or letter, which may count the scans of a sample."""
    codes, distinct = pd.factorize(ids)
    stems = [_SCAN_NUMBER.sub("", _SUFFIX.sub("", str(name))) for name in distinct]
    return np.array([*stems, None], object)[codes]


def _differ(samples: np.ndarray, columns: Sequence[np.ndarray]) -> np.ndarray:
    """(samples,) which have two different values in one of the columns. A gap is no value."""
    differing = np.zeros(samples.max() + 1, bool)
    for column in columns:
        known = np.flatnonzero(pd.notna(column))
        distinct = known[first_rows(crossed(samples[known], column[known]))]
        differing |= np.bincount(samples[distinct], minlength=len(differing)) > 1
    return differing


def note_repeats(table: Table, samples: np.ndarray) -> None:
    """Say how many rows were found to be repeat scans or copies, beyond those that share an id."""
    by_id = np.arange(len(table)) if table.ids is None else id_codes(table.ids)
    if by_id.max() == samples.max():
        return
    first = first_rows(samples)[samples]
    found = np.flatnonzero(by_id != by_id[first])
    if len(found):
        table.note(
            f"The {len(table):,} rows are of {samples.max() + 1:,} samples, as their spectra or copied lab values "
            f"show. For example, {table.where(found[0])} repeats {table.where(first[found[0]])}."
        )


def sample_names(table: Table, samples: np.ndarray) -> np.ndarray:
    """(rows,) a name for each row's sample that does not depend on the order of the rows: its first id, or a digest."""
    if table.ids is None and len(table) > _MOST_SEARCHED:  # numbers are far quicker to make and to sort
        digests = pd.util.hash_pandas_object(pd.DataFrame(table.spectra, copy=False), index=False).to_numpy()
        return pd.Series(digests).groupby(samples).transform("min").to_numpy()
    names = np.full(len(table), None) if table.ids is None else table.ids.copy()
    for row in np.flatnonzero(pd.isna(names)):
        names[row] = hashlib.sha1(table.spectra[row].tobytes(), usedforsecurity=False).hexdigest()
    return names if samples.max() + 1 == len(samples) else lowest(names, samples)


def shown_names(table: Table, samples: np.ndarray) -> np.ndarray:
    """(rows,) the id of the first row of each row's sample, or else that row's number."""
    first = first_rows(samples)
    numbers = table.rows[first].astype(str).astype(object)
    if table.ids is None:
        return numbers[samples]
    return np.where(pd.isna(table.ids[first]), numbers, table.ids[first])[samples]


def lowest(labels: np.ndarray, units: np.ndarray) -> np.ndarray:
    """(rows,) the label that sorts first among those of each row's unit, or None if it has none."""
    codes, names = pd.factorize(labels, sort=True)
    least = np.full(units.max() + 1, len(names))
    np.minimum.at(least, units[codes >= 0], codes[codes >= 0])
    return np.append(np.asarray(names, object), np.array(None))[least[units]]


def group_names(table: Table, group: str | None) -> np.ndarray:
    """(rows,) what holds rows together: the group, or else the sample, as far as ids and spectra show it."""
    if group is None:
        return sample_names(table, Rows.of(table).samples())
    names = table.groups(group)
    refuse_id_in_two_groups(table, names, group)
    return shared_by_id(table, names)


def refuse_id_in_two_groups(table: Table, groups: np.ndarray, group: str) -> None:
    if table.ids is not None:
        cure = "Rows that share an id are repeat scans of one sample. Correct it, or name another column with --id."
        refuse_cut(table, table.ids, groups, "id", group, cure)


def shared_by_scans(labels: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """The labels (rows,), where a scan that has none takes that of its sample."""
    gaps = pd.isna(labels)
    return np.where(gaps, lowest(labels, samples), labels) if gaps.any() else labels


def shared_by_id(table: Table, labels: np.ndarray) -> np.ndarray:
    """The labels (rows,), where a scan that has none takes that of its id."""
    if table.ids is None or not pd.isna(labels).any():
        return labels
    return shared_by_scans(labels, id_codes(table.ids))


def linked_groups(groups: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """(rows,) group codes, where groups that share a sample take the lowest of their codes.

    Groups stay apart if they share under a twentieth of their rows. They also do if together they would hold over a
    third of all rows, and so leave too little to learn from.
    """
    links = links_within(np.arange(len(samples)), samples)
    links = links[:, groups[links[0]] != groups[links[1]]]
    pair = crossed(*np.sort(groups[links], 0))
    links = links[:, 20 * np.bincount(pair)[pair] >= np.bincount(groups)[groups[links]].min(0)]
    return lowest(groups, joined(crossed(groups), links, 1 / 3)).astype(int) if links.size else groups


def stray_rows(samples: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """(rows,) which rows lie outside the first of the parts, such as folds, that hold their sample."""
    if samples.max() + 1 == len(samples):
        return np.zeros(len(samples), bool)
    return np.asarray(parts != lowest(parts, samples))


def first_cut(units: np.ndarray, parts: np.ndarray) -> tuple[int, int] | None:
    """The first row whose unit, such as an id, already lay in another part, such as a group; then that earlier row.

    >>> first_cut(np.array(["a", "b", "a"]), np.array([1, 1, 2]))
    (2, 0)
    """
    rows = np.flatnonzero(pd.notna(units) & pd.notna(parts))
    unit = pd.factorize(units[rows])[0]
    earliest = rows[np.unique(unit, return_index=True)[1][unit]]
    cut = np.flatnonzero(parts[rows] != parts[earliest])
    return (int(rows[cut[0]]), int(earliest[cut[0]])) if len(cut) else None


def refuse_cut(table: Table, units: np.ndarray, parts: np.ndarray, unit: str, part: str, cure: str) -> None:
    """Refuse a unit whose rows lie in two parts."""
    if cut := first_cut(units, parts):
        row, earlier = cut
        raise InputError(
            f"{table.where(row)}: {unit} {units[row]!r} has {part!r} {parts[row]!r} here and {parts[earlier]!r} in "
            f"another row. {cure}"
        )


def complete_rows(
    table: Table, lacking: Mapping[str, np.ndarray], wording: Callable[[str, np.ndarray], str]
) -> np.ndarray:
    """(rows,) which rows lack nothing. A note counts the others, under the first thing that they lack."""
    complete = np.ones(len(table), bool)
    for what, rows in lacking.items():
        if (left_out := rows & complete).any():
            table.note(wording(what, left_out))
        complete &= ~rows
    return complete
