"""Which rows are the same sample, which belong to one group, and which are left out.

Rows are one sample if they share an id, have equal or nearly equal spectra, or carry copies of one lab value.
:mod:`hsinet.data.copies` has the statistical tests, and explains *samples* and *links*. This module combines the tests
to make folds, and to find the observations (trees or plots) of a trial's mixed model.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from hsinet.data import copies
from hsinet.data.columns import to_numbers_or_nan, trait_columns
from hsinet.data.copies import (
    Neighbours,
    Ties,
    combination_codes,
    first_rows,
    link_equal_keys,
    merge_linked_units,
)
from hsinet.errors import InputError
from hsinet.formats.tables import Table

# These three limits bound the time that the search takes.
_MAX_TRAITS = 4  # targets that are searched for copied values
_MAX_COLUMNS = 8  # other measurements that can confirm a copy
_MAX_SEARCHED = 200_000  # samples among which nearly equal spectra are looked for
_SUFFIX = re.compile(r"\.[A-Za-z]{3}$")
_SCAN_NUMBER = re.compile(
    r"(?i)(?:[\W_]+(?:r|rep|s|scan)?[\W_]*(?:\d{1,5}|[a-z])\)?|(?<=\d)[a-z]|(?<=\d)(?:r|rep|scan)\d+)$"
)


@dataclass(frozen=True, eq=False)
class RepeatFinder:
    """The data that show which rows of a table are repeat scans of the same sample.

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
    def from_table(
        cls, table: Table, targets: Sequence[np.ndarray] = (), bands: np.ndarray | None = None
    ) -> "RepeatFinder":
        """Collect a table's spectra, ids and traits. ``targets`` are (rows,) each; ``bands`` masks the bands to use."""
        spectra = table.spectra if bands is None or bands.all() else table.spectra[:, bands]
        others = trait_columns(table)[:_MAX_COLUMNS] if len(targets) else []
        return cls(spectra, targets, table.ids, [to_numbers_or_nan(table.facts[name]) for name in others])

    def samples(self, *partitions: np.ndarray | None) -> np.ndarray:
        """Find the rows that are the same sample, and return a sample code for each row, shape (rows,).

        Codes are numbered in the order of first appearance.

        Args:
            partitions: Columns (rows,) such as the groups or the user's folds. Equal lab values in different parts
                need evidence of their own: repeats within families do not prove that equal values across families
                are copies.
        """
        samples, neighbours = self._merge_by_spectra(self._id_codes)
        if not len(self.targets):
            return samples
        given = [parts for parts in partitions if parts is not None]
        within = self._merge_by_values(samples, neighbours, [*self.targets, *given])
        if not given:
            return self._merge_adjacent_rows(within, neighbours)
        across = self._merge_by_values(within, neighbours, self.targets)
        first = first_rows(within)
        links = link_equal_keys(first, across[first])
        are_many = links.shape[1] >= len(first) / 3  # as if a second instrument scanned the samples again
        # Accept equal values across parts as copies if they are many, or if their spectra are among the nearest 10%.
        if are_many or (links.size and neighbours.median_share_nearer(links) <= 0.1):
            return across
        return within

    def records(
        self, known: np.ndarray, family: np.ndarray, place: np.ndarray, cell: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the rows that are the same tree or plot of a trial. They must agree in ``cell`` and in their targets.

        Args:
            known: (rows,) codes that already join the rows known to be one, in the order of first appearance.
            family: (rows,) the code of each row's family.
            place: (rows,) the code of each row's site and block.
            cell: (rows,) the code of each combination of family, place and occasion.

        Returns:
            A code (rows,) for each row's tree or plot, and a mask (rows,) of the rows that repeat the spectrum and
                values of a row in another family.
        """
        assayed = np.any([pd.notna(column) for column in self.targets], 0)
        samples = self._merge_by_spectra(known)[0]
        misplaced = rows_outside_first_part(combination_codes(samples, *self.targets), family) & assayed
        # A breeding line's one spectrum may be copied to all its plots, which differ in their places or values.
        # If over 20% of the merged samples differ like that, the spectra are not used as evidence.
        merged = np.bincount(samples[first_rows(known)]) > 1
        differing = _has_conflicting_values(samples, [cell, *self.targets])
        if merged.any() and differing[merged].mean() > 0.2:
            samples = known
        else:
            samples = combination_codes(samples, np.where(differing[samples], known, -1))
        samples = self._merge_by_values_in_cells(samples, place, cell)
        # A value that is the same in all of a family's rows describes the family, and shows no repeat scans.
        replicated = len(np.unique(samples[assayed])) > len(np.unique(family[assayed]))
        return samples if replicated else known, misplaced

    def _merge_by_spectra(self, samples: np.ndarray) -> tuple[np.ndarray, Neighbours]:
        """Merge samples that have equal or nearly equal spectra. ``samples`` (rows,) has each row's sample code.

        Two weaker signs of repeat scans are tried next, and are used only if the targets agree: numbered scans with
        similar spectra, and sets of similar spectra that all have the same number of rows.

        Returns the new codes, and the samples' nearest neighbours from before the nearly equal ones were merged.
        """
        samples = merge_linked_units(samples, copies.link_equal_spectra(self.spectra))
        points = copies.shape_scores(self.spectra)
        neighbours = Neighbours.search(points, samples)
        if not neighbours.complete and samples.max() < _MAX_SEARCHED and self._shows_repeats(neighbours):
            neighbours = Neighbours.search(points, samples, search_all=True)
        samples = self._merge_except_classes(samples, neighbours.link_nearly_equal())
        # Without targets to confirm them, the sets are merged only if a quarter of the samples were clear repeats.
        may_be_sets = len(self.targets) > 0 or samples.max() < 0.75 * len(neighbours.rows)
        sets = neighbours.link_equal_sized_sets() if may_be_sets else copies.NO_LINKS
        for links in (self._numbered_scan_links(neighbours), sets):
            found = self._merge_except_classes(samples, links)
            if found is not samples and self._targets_agree(found):
                return found, neighbours
        return samples, neighbours

    def _shows_repeats(self, neighbours: Neighbours) -> bool:
        """Whether a search of a random subset found signs of repeat scans, so that all samples should be searched."""
        own, nearest = neighbours.links(1)
        measured = [
            trait for trait in self._traits if len(np.unique(trait[own])) >= copies.MIN_DISTINCT_VALUES
        ]
        # A trait looks copied if over 20% of the samples have the same value as their nearest spectrum.
        copied = any(np.mean(trait[own] == trait[nearest]) > 0.2 for trait in measured)
        return copied or len(np.unique(neighbours.link_nearly_equal()[0])) > 1

    def _numbered_scan_links(self, neighbours: Neighbours) -> np.ndarray:
        """Return pairs of rows (2, pairs) with ids such as S1_1 and S1_2, if their spectra show them to be repeats.

        At least half of such rows, and ten times as many as by chance, must have their nearest spectrum under the same
        id stem (S1).
        """
        if self.ids is None or not len(neighbours.rows):
            return copies.NO_LINKS
        own, nearest = _id_stems(self.ids[neighbours.links(1).ravel()]).reshape(2, -1)
        agree = pd.notna(own) & (own == nearest)
        if agree.sum() < 10:
            return copies.NO_LINKS
        stems = id_codes(_id_stems(self.ids))
        sizes = np.bincount(stems)[stems]
        chance = sizes.mean() / len(stems)
        if agree.sum() < max(0.5, 10 * chance) * np.count_nonzero(sizes[neighbours.rows] > 1):
            return copies.NO_LINKS
        return link_equal_keys(np.arange(len(stems)), stems)

    def _targets_agree(self, samples: np.ndarray) -> bool:
        """Whether at least 90% of the ``samples`` with several measured rows have the same target values in all."""
        known = np.any([pd.notna(column) for column in self.targets], 0) if self.targets else samples >= 0
        several = np.bincount(samples, known) > 1
        return bool(several.any() and _has_conflicting_values(samples, self.targets)[several].mean() <= 0.1)

    def _merge_except_classes(
        self, samples: np.ndarray, links: np.ndarray, largest: float = copies.MAX_SAMPLE_SHARE
    ) -> np.ndarray:
        """Merge the ``samples`` that ``links`` (pairs of rows) connect, but do not mistake a class for one sample.

        The rows of a class are alike too. So a class of over ten rows is not merged into one sample, and if most
        classes would be, nothing is merged. No sample may have more than the fraction ``largest`` of the rows.
        """
        found = merge_linked_units(samples, links, largest)
        for column in (column for column in self.targets if column.dtype == object and links.size):
            by_class = pd.Series(found).groupby(column).agg(["min", "max", "size"])
            whole = by_class[by_class["min"] == by_class["max"]]
            if 2 * len(whole) > len(by_class):
                return samples
            found = combination_codes(
                found, np.where(np.isin(found, whole["min"][whole["size"] > 10]), samples, -1)
            )
        return found

    def _merge_by_values(
        self, samples: np.ndarray, neighbours: Neighbours, keys: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Merge the ``samples`` that agree in all ``keys``, where other evidence shows that the values are copies.

        The most exact evidence is used first: ids, other measurements, then spectra. Merged rows are one sample in all
        later tests, so values that are equal by chance stay apart.
        """

        def is_confirmed(ties: Ties, links: np.ndarray) -> bool:
            """Whether the equal values in ``links`` are copies: the table has repeat scans, or ``ties`` shows it."""
            has_repeats = samples.max() < 0.95 * self._id_codes.max()
            return bool(has_repeats) or ties.are_copies(links, neighbours.points)

        record = None
        for number, trait in enumerate(self._traits):
            ties = Ties.from_trait(trait, samples)
            if ties is None:
                continue
            record = combination_codes(*keys) if record is None else record
            before = samples.max()
            for column in [*self._stem_codes, *self._confirming_columns[number]]:
                if ties and ties.agree_in(column):
                    links = ties.links(record, column)
                    by_id = any(column is stems for stems in self._stem_codes)
                    if (by_id and not ties.lie_at_round_numbers()) or is_confirmed(ties, links):
                        samples = merge_linked_units(samples, links)
                        ties = Ties.from_trait(trait, samples)
            for count in (2, copies.MAX_NEIGHBOURS):
                links = ties.filter_links(neighbours.links(count), samples) if ties else copies.NO_LINKS
                if links.size:
                    samples = merge_linked_units(samples, links[:, record[links[0]] == record[links[1]]])
                    ties = Ties.from_trait(trait, samples)
            if ties is None:
                continue
            # If copies were found above and chance explains no tie, the remaining ties are copies too.
            rest_are_copies = samples.max() < before and ties.expected_by_chance < 1
            if rest_are_copies or (ties.exceed_rounding() and is_confirmed(ties, ties.links(record))):
                samples = merge_linked_units(samples, ties.links(record))
        return samples

    def _merge_adjacent_rows(self, samples: np.ndarray, neighbours: Neighbours) -> np.ndarray:
        """Merge the ``samples`` in runs of adjacent rows that have equal targets and similar spectra.

        This finds any number of scans or pixels of a sample, also if the targets are classes. There are two
        controls, whose spectra must not be similar: adjacent rows with different targets, and separate runs with
        equal targets.
        """
        rows = np.flatnonzero(np.any([pd.notna(column) for column in self.targets], 0))
        record = combination_codes(*self.targets)
        steps = np.stack([rows[1:], rows[:-1]])
        is_equal = record[steps[0]] == record[steps[1]]
        links = steps[:, is_equal & (samples[steps[0]] != samples[steps[1]])]
        changes = steps[:, ~is_equal]
        if links.shape[1] < max(6, len(rows) / 4) or changes.shape[1] < 4:
            return samples
        controls = [changes, link_equal_keys(changes[0], record[changes[0]])]
        nearer = neighbours.median_share_nearer(links)
        # The runs' spectra must be among the nearest 15%, and the controls' spectra must be clearly further apart.
        if nearer > 0.15 or min(map(neighbours.median_share_nearer, controls)) <= min(8 * nearer, 0.35):
            return samples
        return self._merge_except_classes(samples, links, largest=1 / 3)

    def _merge_by_values_in_cells(
        self, samples: np.ndarray, place: np.ndarray, cell: np.ndarray
    ) -> np.ndarray:
        """Merge the ``samples`` whose equal values fall in the same ``cell`` of a trial more often than by chance.

        ``place`` (rows,) codes the site and block. ``cell`` (rows,) codes the combination of family, place and
        occasion. This needs no spectra.
        """
        for number, trait in enumerate(self._traits):
            ties = Ties.from_trait(trait, samples)
            if ties is None or ties.lie_at_round_numbers():
                continue
            # Each place may have rounded in its own way, so chance is judged within places.
            by_place = np.full(len(trait), np.nan)
            by_place[ties.rows] = place[ties.rows] * len(ties.values) + ties.ranks
            in_places = Ties.from_trait(by_place, samples)
            if in_places is None or not in_places.agree_in(cell):
                continue
            record = combination_codes(cell, *self.targets)
            for column in [*self._stem_codes, *self._confirming_columns[number], cell]:
                if ties and ties.agree_in(column):
                    samples = merge_linked_units(samples, ties.links(record, column))
                    ties = Ties.from_trait(trait, samples)
        return samples

    @cached_property
    def _id_codes(self) -> np.ndarray:
        """A code (rows,) for each row's id. Without ids, each row has its own code."""
        return np.arange(len(self.spectra)) if self.ids is None else id_codes(self.ids)

    @property
    def _traits(self) -> list[np.ndarray]:
        """The numeric targets that are searched for copied values."""
        return [column for column in self.targets if column.dtype != object][:_MAX_TRAITS]

    @cached_property
    def _confirming_columns(self) -> list[list[np.ndarray]]:
        """For each searched trait, the codes of the other measurements that can confirm copies of it."""
        return copies.confirming_columns(self._traits, self.measurements or self._traits)

    @cached_property
    def _stem_codes(self) -> list[np.ndarray]:
        """A list with one array: codes (rows,) of the ids without their scan numbers. Empty if no ids are searched."""
        if self.ids is None or len(self.ids) > _MAX_SEARCHED:
            return []
        return [pd.factorize(_id_stems(self.ids))[0]]


def id_codes(ids: np.ndarray) -> np.ndarray:
    """Give each id an integer code (rows,), in order of first appearance. A row without an id gets its own code."""
    codes = pd.factorize(ids)[0]
    if codes.min(initial=0) >= 0:
        return codes
    return pd.factorize(np.where(codes < 0, -1 - np.arange(len(ids)), codes))[0]


def _id_stems(ids: np.ndarray) -> np.ndarray:
    """Strip a file suffix and a final scan number or letter from each id: ``S1_2.asd`` gives ``S1``."""
    codes, distinct = pd.factorize(ids)
    stems = [_SCAN_NUMBER.sub("", _SUFFIX.sub("", str(name))) for name in distinct]
    return np.array([*stems, None], object)[codes]


def _has_conflicting_values(samples: np.ndarray, columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return a mask (samples,) of the samples whose rows have different values in one of ``columns``, ignoring NaN."""
    differing = np.zeros(samples.max() + 1, bool)
    for column in columns:
        known = np.flatnonzero(pd.notna(column))
        distinct = known[first_rows(combination_codes(samples[known], column[known]))]
        differing |= np.bincount(samples[distinct], minlength=len(differing)) > 1
    return differing


def note_repeats(table: Table, samples: np.ndarray) -> None:
    """Add a note on how many samples the table has, if repeat scans were found among rows with different ids."""
    by_id = np.arange(len(table)) if table.ids is None else id_codes(table.ids)
    if by_id.max() == samples.max():
        return
    first = first_rows(samples)[samples]
    found = np.flatnonzero(by_id != by_id[first])
    if len(found):
        table.note(
            f"The {len(table):,} rows belong to {samples.max() + 1:,} samples, as their matching spectra or copied "
            f"lab values show. For example, {table.where(found[0])} repeats {table.where(first[found[0]])}."
        )


def sample_keys(table: Table, samples: np.ndarray) -> np.ndarray:
    """Return a key (rows,) for each row's sample that does not depend on the order of the rows.

    The key is the sample's alphabetically first id, or a hash of its spectrum if it has no id.
    """
    if table.ids is None and len(table) > _MAX_SEARCHED:  # numbers are far quicker to make and to sort
        digests = pd.util.hash_pandas_object(pd.DataFrame(table.spectra, copy=False), index=False).to_numpy()
        return pd.Series(digests).groupby(samples).transform("min").to_numpy()
    names = np.full(len(table), None) if table.ids is None else table.ids.copy()
    for row in np.flatnonzero(pd.isna(names)):
        names[row] = hashlib.sha1(table.spectra[row].tobytes(), usedforsecurity=False).hexdigest()
    return names if samples.max() + 1 == len(samples) else lowest_label_per_unit(names, samples)


def sample_display_names(table: Table, samples: np.ndarray) -> np.ndarray:
    """Return the name (rows,) to show for each row's sample: the id, or else the number, of the sample's first row."""
    first = first_rows(samples)
    numbers = table.rows[first].astype(str).astype(object)
    if table.ids is None:
        return numbers[samples]
    return np.where(pd.isna(table.ids[first]), numbers, table.ids[first])[samples]


def lowest_label_per_unit(labels: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Give each row the label that sorts first in its unit, or None if the unit has no label.

    ``labels`` (rows,) may hold None. ``units`` (rows,) are integer codes, such as those of samples.
    """
    codes, names = pd.factorize(labels, sort=True)
    least = np.full(units.max() + 1, len(names))
    np.minimum.at(least, units[codes >= 0], codes[codes >= 0])
    return np.append(np.asarray(names, object), np.array(None))[least[units]]


def group_names(table: Table, group: str | None) -> np.ndarray:
    """Return each row's group (rows,) from the column ``group``. Without a column, each sample is a group of its own.

    Raises InputError if rows with the same id are in different groups.
    """
    if group is None:
        return sample_keys(table, RepeatFinder.from_table(table).samples())
    names = table.groups(group)
    refuse_id_in_two_groups(table, names, group)
    return fill_labels_by_id(table, names)


def refuse_id_in_two_groups(table: Table, groups: np.ndarray, group: str) -> None:
    """Refuse a table in which rows with the same id have different ``groups`` (rows,) in the column ``group``."""
    if table.ids is not None:
        cure = (
            "Rows that share an id are repeat scans of one sample, and must be in one group. Correct the row, or name "
            "another column with --id."
        )
        refuse_split_unit(table, table.ids, groups, "id", group, cure)


def fill_labels_by_sample(labels: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Fill each missing label (rows,) from the other rows of the same sample."""
    gaps = pd.isna(labels)
    return np.where(gaps, lowest_label_per_unit(labels, samples), labels) if gaps.any() else labels


def fill_labels_by_id(table: Table, labels: np.ndarray) -> np.ndarray:
    """Fill each missing label (rows,) from the other rows with the same id."""
    if table.ids is None or not pd.isna(labels).any():
        return labels
    return fill_labels_by_sample(labels, id_codes(table.ids))


def merge_groups_sharing_samples(groups: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Merge the groups (integer codes, shape (rows,)) that share samples. A merged group takes its lowest code.

    Two groups stay apart if they share under 5% of the smaller one's rows. They also stay apart if together they
    would hold over a third of all rows, which would leave too few rows for training.
    """
    links = link_equal_keys(np.arange(len(samples)), samples)
    links = links[:, groups[links[0]] != groups[links[1]]]
    pair = combination_codes(*np.sort(groups[links], 0))
    links = links[:, 20 * np.bincount(pair)[pair] >= np.bincount(groups)[groups[links]].min(0)]
    return (
        lowest_label_per_unit(groups, merge_linked_units(combination_codes(groups), links, 1 / 3)).astype(int)
        if links.size
        else groups
    )


def rows_outside_first_part(samples: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Return a mask (rows,) of the rows that lie in a later part, such as a fold, than another row of their sample.

    ``samples`` and ``parts`` are codes (rows,). A sample's first part is the one with the lowest code.
    """
    if samples.max() + 1 == len(samples):
        return np.zeros(len(samples), bool)
    return np.asarray(parts != lowest_label_per_unit(parts, samples))


def find_split_unit(units: np.ndarray, parts: np.ndarray) -> tuple[int, int] | None:
    """Find the first unit, such as an id, whose rows lie in two different parts, such as groups.

    Returns the position of the conflicting row and that of the unit's first row, or None if no unit is split.

    >>> find_split_unit(np.array(["a", "b", "a"]), np.array([1, 1, 2]))
    (2, 0)
    """
    rows = np.flatnonzero(pd.notna(units) & pd.notna(parts))
    unit = pd.factorize(units[rows])[0]
    earliest = rows[np.unique(unit, return_index=True)[1][unit]]
    cut = np.flatnonzero(parts[rows] != parts[earliest])
    return (int(rows[cut[0]]), int(earliest[cut[0]])) if len(cut) else None


def refuse_split_unit(
    table: Table, units: np.ndarray, parts: np.ndarray, unit: str, part: str, cure: str
) -> None:
    """Raise an InputError if the rows of one unit, such as an id, lie in two parts, such as families.

    ``units`` and ``parts`` are labels (rows,). ``unit`` and ``part`` name them in the message, and ``cure`` is the
    advice at its end.
    """
    if cut := find_split_unit(units, parts):
        row, earlier = cut
        raise InputError(
            f"{table.where(row)}: {unit} {units[row]!r} has {part!r} {parts[row]!r} here and {parts[earlier]!r} in "
            f"another row. {cure}"
        )


def complete_rows(
    table: Table, lacking: Mapping[str, np.ndarray], wording: Callable[[str, np.ndarray], str]
) -> np.ndarray:
    """Return a mask (rows,) of the rows that have everything needed, and note how many rows are left out.

    Args:
        table: The table that gets the notes.
        lacking: For each needed thing, such as a trait, a mask (rows,) of the rows that lack it.
        wording: Makes the note from a thing's name and the mask of the rows that are left out for it. A row is
            counted only under the first thing that it lacks.
    """
    complete = np.ones(len(table), bool)
    for what, rows in lacking.items():
        if (left_out := rows & complete).any():
            table.note(wording(what, left_out))
        complete &= ~rows
    return complete
