"""What each column of a table is, where the user has not said so.

A header is split into words, and its last words give the column's :class:`Role`. The cells then say whether it holds
measurements or levels. These are guesses, so nothing here refuses a table or leaves out a row. To teach every command
a new column name, add the word to its role.
"""

import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache

import numpy as np
import pandas as pd

from hsinet.errors import InputError
from hsinet.formats.numbers import MISSING
from hsinet.formats.tables import Table
from hsinet.formats.tables.labels import as_text, header_key, to_labels
from hsinet.formats.tables.numbers import NO_NAME, mostly_numbers

_MOTHERS = (
    "mother mothertree dam female femaleparent seedparent maternal maternalparent maternalline parenttree plustree "
    "mum mom mutter mutterbaum madre mãe matriz mère 母本"
)


class Role(Enum):
    """What a header says that its column holds. Each value lists the words, joined where there are several."""

    FAMILY = (
        "family families fam familia família famille familie famiglia familj 家系 progeny progenie progênie cross "
        f"seedlot halfsib fullsib sibship sib hsfam fsfam {_MOTHERS}"
    )
    FATHER = "father fathertree sire dad male maleparent pollenparent paternal vater padre père 父本"
    PARENT = "parent pedigree"
    GENOTYPE = (
        "genotype geno gen genotipo genótipo génotype 基因型 accession acc germplasm clone clon klon 无性系 ortet "
        "genet line linie 品系 gid inbred ril hybrid entry strain variety varieties variedad variété sorte 品种 "
        "cultivar cv landrace"
    )
    POPULATION = "provenance prov population pop ecotype seedsource herkunft procedencia procedência 种源"
    PLOT = "plot"
    INDIVIDUAL = (
        "tree plant seedling ramet individual indiv subject animal tag baum arbol árbol árvore arbre 单株"
    )
    SAMPLE = "sample specimen"
    ORIGIN = "origin source region country valley island race subrace geneticgroup"
    SPECIES = "species subspecies"
    SITE = (
        "site loc location locality env environment county field farm station trial test experiment study "
        "standort sitio 地点"
    )
    YEAR = "year yr season jahr año ano année 年份"
    DATE = "date datetime timestamp time day doy das dap datum fecha jour 日期"
    OCCASION = "week month timepoint harvest cut flight campaign session monat mes mois 月份"
    REPLICATE = "rep replicate replication set"
    BLOCK = "block blk bloc bloque bloco bench 区组"
    ROW = "row"
    COLUMN = "col column range"
    BATCH = (
        "batch lot run tray plate lab laboratory operator instrument device spectrometer scanner treatment trt "
        "批次"
    )
    MATERIAL = "tissue organ plantpart sampletype material crop age stage"
    FOLD = "fold split"
    SEX = "sex gender"
    REMARK = "note remark comment barcode photo"
    TRAIT = (
        "heading flowering anthesis silking maturity ripening budburst budset emergence senescence grade class "
        "category quality score rating rank status severity count color colour"
    )


# Each kind is as a rule made of those after it.
RELATIVES = (Role.FAMILY, Role.FATHER, Role.PARENT, Role.GENOTYPE, Role.POPULATION)
REPEATS = (Role.PLOT, Role.INDIVIDUAL, Role.SAMPLE)
TIMES = (Role.YEAR, Role.DATE, Role.OCCASION)
DESIGN = (Role.SITE, *TIMES, Role.REPLICATE, Role.BLOCK, Role.ROW, Role.COLUMN, Role.BATCH)

_MAY_BE_TRAITS = (None, Role.MATERIAL, Role.SEX)  # if they hold numbers, as an age does
_ROLES = {word: role for role in Role for word in role.value.split()}
_FILLER = r"id|ids|identifier|no|nr|num|number|code|name|label|\d+|号|编号"
_AMBIGUOUS = {"set", "test", "source", "range", "season"}  # as in "fruit set" and "germination test"
_OF_MEASUREMENTS = {"per", "n", "to", "in", "by", "within", "is", "mean", "total", "count"}
_OF_PICTURES = {"scan", "image", "pixel"}  # whose lines and samples are no plants
_ONTOLOGY_TERM = r"\|\w+:\d+"  # as Breedbase ends a trait's name
_TIME_OF_DAY = r"(?<=\d)[ T]\d{1,2}:\d\d.*"
_PIXEL_SCAN = "pixel_scan"  # extract writes these three with pixels=
_PIXEL_PLACES = ("pixel_line", "pixel_sample")
_GROUP_NOUNS = "family clone line variety cultivar hybrid cross accession entry genotype provenance animal"
_RECORD_NOUNS = "tree plant seedling ramet animal"
# The words of a trait with two states. An answer says nothing of which is wanted; a state is good or bad.
_YES = "yes y true t present positive ja oui si sí sim 是"
_NO = "no n false f absent negative nein non não 否"
_GOOD = "alive live living survived healthy resistant tolerant standing pass vivo"
_BAD = "dead died diseased infected sick susceptible lodged fail muerto morto"
_LEAST_GROUPS = 3  # one to hold out, and two on which a model can choose its settings


def header_words(header: str) -> list[str]:
    """A header's words in lower case, without a unit in brackets and without such words as "id" and "number".

    >>> header_words("motherTree No. (2021)")
    ['mother', 'tree']
    """
    spaced = re.sub(r"[(\[].*?[)\]]|(?<=[a-z])(?=[A-Z][a-zA-Z]|\d)", " ", header).casefold()
    return [word for word in re.findall(r"[^\W_]+", spaced) if not re.fullmatch(_FILLER, word)]


@lru_cache(maxsize=4096)
def role_of(header: str) -> Role | None:
    """The role that a header names, or None.

    >>> [role_of(name).name for name in ("Half-sib family", "TreeNo", "date of scan", "heading date")]
    ['FAMILY', 'INDIVIDUAL', 'DATE', 'TRAIT']
    """
    words = header_words(header)
    is_count = re.match(r"(?i)(number|num|no|nr)[\W_]*of[\W_]", header)
    if is_count or re.search(_ONTOLOGY_TERM, header) or _OF_MEASUREMENTS.intersection(words):
        return Role.TRAIT
    subject = words[: words.index("of")] if "of" in words[1:] else [word for word in words if word != "of"]
    role = _role_of_ending(subject)
    if role in (*RELATIVES, *REPEATS):
        return None if _OF_PICTURES.intersection(words) else role
    return Role.TRAIT if any(_ROLES.get(word) is Role.TRAIT for word in words) else role


def is_ambiguous(header: str) -> bool:
    """Whether a header may name a trait as well as its role: it has a word of no role, or only one of two meanings.

    >>> [is_ambiguous(name) for name in ("trial site", "seed source", "wound site", "season")]
    [False, False, True, True]
    """
    words = [word for word in header_words(header) if word != "of"]
    is_known = "".join(words) in _ROLES or all(_role_of_ending([word]) for word in words)
    return not is_known or _AMBIGUOUS.issuperset(words)


def parent_side(header: str) -> str | None:
    """``dam`` or ``sire``, if a pedigree's header names one.

    >>> [parent_side(name) for name in ("Mother ID", "male parent accession", "Parent 1", "family")]
    ['dam', 'sire', 'dam', None]
    """
    if side := {"mat": "dam", "♀": "dam", "pat": "sire", "♂": "sire"}.get(header_key(header)):
        return side
    if numbered := re.fullmatch("(?:id)?(?:parent|par|p)([12])(?:id|name)?", header_key(header)):
        return "dam" if numbered[1] == "1" else "sire"
    word = re.sub("^id|(accession|id)$", "", "".join(header_words(header)))
    if word in _MOTHERS.split():
        return "dam"
    return "sire" if _ROLES.get(word) is Role.FATHER else None


def groups_by_header(header: str) -> str | None:
    """What the name of the groups' column says that they are: ``parents``, ``families``, ``genotypes``, or None."""
    name = header.rpartition(":")[2]
    key = header_key(name)
    role = role_of(name)
    if key in ("id", "name") or re.search("cross|pedigree", key):  # a cross of lines is one hybrid
        return "genotypes"
    if role in (Role.FAMILY, Role.FATHER, Role.PARENT):
        names_families = re.search("^(?!half|hs|op|mater).*(fam|prog|sib|seedlot|家系)", key)
        return "families" if names_families else "parents"
    return "genotypes" if role in (Role.GENOTYPE, *REPEATS) else None


def _role_of_ending(words: list[str]) -> Role | None:
    """The role of the longest run of last words that has one, also in the plural or joined to "id"."""
    for start in range(len(words)):
        ending = "".join(words[start:])
        bare = re.sub(f"^id|(?:{_FILLER})$", "", ending)
        for word in (ending, bare, bare.removesuffix("s")):
            if word in _ROLES and not (start and word in _AMBIGUOUS):
                return _ROLES[word]
    return Role.DATE if words and words[-1].endswith("date") and words[-1] != "candidate" else None


def columns_with_role(table: Table, *roles: Role) -> list[str]:
    """The headers that name one of these roles, in the order of the roles."""
    names = [name for role in roles for name in table.facts if role_of(name) is role]
    return [name for name in names if _is_plain(table.facts[name])]


def plain_columns(table: Table) -> dict[str, pd.Series]:
    """The columns beside the bands, but for those of lists or records, which a Parquet file may have."""
    return {name: cells for name, cells in table.facts.items() if _is_plain(cells)}


def _is_plain(cells: pd.Series) -> bool:
    return cells.dtype != object or cells.iloc[:10_000].dropna().map(pd.api.types.is_hashable).all()


def trait_columns(table: Table) -> list[str]:
    """The columns that are named like a trait, or that hold numbers and have no other role."""
    names = [name for name in plain_columns(table) if header_words(name) and name not in _PIXEL_PLACES]
    numeric = [
        name for name in names if role_of(name) in _MAY_BE_TRAITS and mostly_numbers(table.facts[name])
    ]
    return [name for name in names if role_of(name) is Role.TRAIT or name in numeric]


def material_columns(table: Table) -> list[str]:
    """The columns that say what was measured, such as the species or the tissue.

    True values may differ tenfold by these. So may they by the date, where the same plants were measured as they grew.
    """
    is_repeated = bool(grouping_columns(table, (Role.INDIVIDUAL, Role.PLOT)))
    return columns_with_role(table, Role.MATERIAL, Role.SPECIES, *(TIMES if is_repeated else ()))


def target_values(table: Table, name: str) -> np.ndarray:
    """(rows,) a trait as floats, or as text if it has classes."""
    return table.numbers(name) if table.is_numeric(name) else table.classes(name)


def assay_columns(table: Table) -> list[str]:
    """The columns that seem to hold lab values for some of the rows, where the user named no target.

    They are traits, or any column of a joined sheet that has no other role. Of these, those that most rows lack; if
    there is none, those of a joined sheet that any row lacks.
    """
    joined = [name for name in table.joined if role_of(name) in (Role.TRAIT, *_MAY_BE_TRAITS)]
    shares = {name: table.facts[name].notna().mean() for name in [*trait_columns(table), *joined]}
    mostly_empty = [name for name in shares if 0 < shares[name] <= 0.5]
    return mostly_empty or [name for name in joined if 0 < shares[name] < 1]


def has_decimals(cells: pd.Series) -> bool:
    """Whether most of a column's distinct values are numbers with decimals, as measurements are."""
    distinct = pd.Series(cells.iloc[:10_000].dropna().unique()[:200]).astype(str)
    return bool(distinct.str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").mean() > 0.5)


def lenient_numbers(cells: pd.Series) -> np.ndarray:
    """(rows,) NaN for any cell that is no number: a column that the user did not name may hold anything."""
    if not pd.api.types.is_numeric_dtype(cells):
        cells = pd.to_numeric(cells.astype(str).str.replace(",", "."), errors="coerce")
    values = cells.to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def positions_in(cells: pd.Series) -> np.ndarray | None:
    """(rows,) the places along a field that cells such as 7, R07 or G stand for; NaN where empty. None for other text.

    >>> positions_in(pd.Series(["R2", "R10", None])), positions_in(pd.Series(["B", "AA"]))
    (array([ 2., 10., nan]), array([ 2., 27.]))
    """
    codes, distinct = pd.factorize(cells)
    numbers = lenient_numbers(pd.Series(distinct))
    if 2 * np.isnan(numbers).sum() < len(numbers):
        return np.append(numbers, np.nan)[codes]
    names = pd.Series([as_text(cell).casefold() for cell in distinct], dtype=str)
    names = names[~names.isin(MISSING)]
    numbered = names.str.extract(r"^(\D*)([0-9]{1,9})$")
    if numbered[1].notna().all() and numbered[0].nunique() == 1:
        places = numbered[1].astype(float)
    elif len(names) and names.str.fullmatch("[a-z]{1,2}").all():  # as a spreadsheet counts its columns
        places = names.map(
            lambda name: sum((ord(letter) - 96) * 26**power for power, letter in enumerate(name[::-1]))
        )
    else:
        return None
    return np.append(places.reindex(range(len(distinct))).to_numpy(float), np.nan)[codes]


def with_yes_or_no_as_numbers(table: Table, traits: Collection[str], lowered: Collection[str] = ()) -> Table:
    """The table, in which each of these traits that holds words such as yes and no, or alive and dead, holds 1 and 0.

    Yes counts as 1. So does the good state, except in the traits that are to be ``lowered``: less mortality or less
    rust means fewer dead or susceptible plants.
    """
    for name in map(table.column, traits):
        if table.is_numeric(name):
            continue
        codes, distinct = pd.factorize(table.cells(name))
        words = [as_text(cell).casefold() for cell in distinct]
        states = (_BAD, _GOOD) if name in lowered else (_GOOD, _BAD)
        for ones, zeros in ((_YES, _NO), states):
            value_of = dict.fromkeys(ones.split(), 1.0) | dict.fromkeys(zeros.split(), 0.0)
            values = np.array([value_of.get(word, np.nan) for word in [*words, ""]])[codes]
            is_other = np.isnan(values) & ~np.array([word in MISSING for word in [*words, ""]])[codes]
            if np.count_nonzero(~np.isnan(values)) <= is_other.sum():
                continue
            one, zero = (
                next(word for word in [*words, *own.split()] if word in own.split()) for own in (ones, zeros)
            )
            if is_other.any():
                row = int(is_other.argmax())
                raise InputError(
                    f"{table.where(row)}: {name!r} holds {as_text(distinct[codes[row]])!r}, which is neither "
                    f"{one!r} nor {zero!r}. Type one of those, or leave the cell empty."
                )
            table = replace(table, facts=table.facts.assign(**{name: values}))
            table.note(
                f"In {name!r}, {one!r} counts as 1 and {zero!r} as 0, so its values are shares of {one!r}."
            )
            break
    return table


@dataclass(frozen=True)
class Words:
    """What the user calls a trial's groups and its records, in the singular and in the plural."""

    group: str = "family"
    record: str = "tree"

    @classmethod
    def of(cls, table: Table, group: str, of_crosses: bool = False) -> "Words":
        """From the header of the groups, and those of the other columns.

        >>> from hsinet.formats.tables import read_table
        >>> words = Words.of(read_table(pd.DataFrame({"Variety ID": ["a"]})), "Variety ID")
        >>> words.groups, words.records
        ('varieties', 'plots')
        """
        own = group.rpartition(":")[2]
        noun = _noun_in(own, _GROUP_NOUNS) or (
            "genotype" if groups_by_header(own) == "genotypes" else "family"
        )
        if of_crosses and noun != "hybrid":
            noun = "cross"
        singles = [_noun_in(name, _RECORD_NOUNS) or "individual" for name in individual_columns(table)]
        if singles:
            return cls(noun, singles[0])
        is_sown = of_crosses or noun not in ("family", "clone", "provenance")
        if is_sown or any(table.facts[name].is_unique for name in columns_with_role(table, Role.PLOT)):
            return cls(noun, "plot")
        return cls(noun, "tree")

    @property
    def groups(self) -> str:
        return re.sub("y$", "ie", self.group) + ("es" if self.group.endswith("s") else "s")

    def reworded(self, text: str) -> str:
        """A fixed text about families and trees, in these words. Text in quotes is the user's, and stays.

        >>> Words("line", "plot").reworded("Families differ in 'tree' for each family's trees.")
        "Lines differ in 'tree' for each line's plots."
        """
        own = {"family": self.group, "families": self.groups, "tree": self.record, "trees": self.records}
        own |= {word.capitalize(): other.capitalize() for word, other in own.items()}
        text = re.sub(r"(?<!\w)'[^']*'|[A-Za-z_]+", lambda word: own.get(word[0], word[0]), text)
        return re.sub(r"\b([Aa]) (?=(entry|accession|animal|individual)\b)", r"\1n ", text)

    @property
    def records(self) -> str:
        return self.record + "s"


def individual_columns(table: Table) -> list[str]:
    """The columns that are named for single trees, plants or animals."""
    return [name for name in columns_with_role(table, Role.INDIVIDUAL) if not is_ambiguous(name)]


def _noun_in(header: str, nouns: str) -> str | None:
    """The last of a header's words that is one of the ``nouns``, also in the plural."""
    singular = [re.sub("ies$", "y", word) for word in reversed(header_words(header))]
    return next((noun for word in singular for noun in nouns.split() if word in (noun, noun + "s")), None)


def count_cut(units: np.ndarray, parts: np.ndarray) -> int:
    """How many of the units, such as families, lie in more than one of the parts, such as folds."""
    return int((pd.Series(parts).groupby(units).nunique() > 1).sum())


# Groups


def grouping_columns(table: Table, roles: Collection[Role] = (*RELATIVES, *REPEATS)) -> list[str]:
    """The columns of relatives or repeats in which some value repeats, the widest kind first."""
    found = []
    for name in columns_with_role(table, *roles):
        cells = table.facts[name]
        distinct = cells.nunique()
        filled = cells.count()
        is_measurement = distinct > filled / 2 and has_decimals(cells)  # as under the header CV
        if distinct < filled and not is_measurement:
            found.append(name)
    return found


def relatives_column(table: Table) -> str | None:
    """The column that is named like the widest kind of relatives, and has several groups of several rows."""
    names = [name for name in grouping_columns(table, RELATIVES) if table.facts[name].nunique() > 1]
    return names[0] if names else None


def guessed_groups(table: Table, name: str) -> np.ndarray:
    """(rows,) ``table.groups(name)`` for a column that the user did not name: a doubtful name is kept as it is."""
    try:
        return table.groups(name)
    except InputError:
        return to_labels(table.facts[name], MISSING, lambda _: None)


def find_group(
    table: Table, values: dict[str, np.ndarray], parts: np.ndarray | None = None
) -> tuple[str | None, np.ndarray | None]:
    """The column to validate by, where the user named none. The notes say why others were passed over.

    Args:
        values: Each target's values: floats, or text for classes.
        parts: (rows,) the user's own folds, if there are any.

    Returns:
        The header and each row's group, or None twice. A row that is empty there takes its group from the next
        column that could serve, or else has None.
    """
    measured = np.any([np.full(len(table), not values), *map(pd.notna, values.values())], 0)
    usable: dict[str, np.ndarray] = {}
    for name in grouping_columns(table):
        if name in values:
            continue
        if any(role_of(name) != role_of(other) and pd.notna(usable[other]).all() for other in usable):
            break
        labels = guessed_groups(table, name)
        if role_of(name) in REPEATS and table.ids is not None:
            numbers_scans = count_cut(table.ids, labels)
            if numbers_scans or (pd.notna(table.ids).all() and not count_cut(labels, table.ids)):
                continue
        if not pd.Series(labels[measured]).dropna().duplicated().any():
            continue
        if reason := _why_not_held_out(name, np.where(measured, labels, np.array(None)), values, parts):
            table.note(f"{name!r} is not used as the group: {reason}")
        else:
            usable[name] = labels
    if not usable:
        return _scans_of_pixels(table) if table.find(_PIXEL_SCAN) and parts is None else (None, None)

    # Of the widest kind, the column that cuts the fewest groups of the others, and then the fullest.
    rivals = [name for name in usable if role_of(name) is role_of(next(iter(usable)))]
    cuts = {
        name: sum(count_cut(usable[other], usable[name]) for other in rivals if other != name)
        for name in rivals
    }
    chosen = min(rivals, key=lambda name: (cuts[name] > 0, pd.isna(usable[name]).sum(), cuts[name]))
    groups = usable.pop(chosen)
    return chosen, _filled(groups, usable)


def _why_not_held_out(
    name: str, labels: np.ndarray, values: dict[str, np.ndarray], parts: np.ndarray | None
) -> str:
    """Why these groups cannot be held out, or nothing if they can. A row without a label is a group of its own."""
    codes = pd.factorize(labels)[0]
    units = np.where(codes < 0, len(codes) + np.arange(len(codes)), codes)
    for target, column in values.items():
        known = pd.notna(column)
        count = len(np.unique(units[known]))
        sizes = np.bincount(codes[known & (codes >= 0)], minlength=2)
        are_most_grouped = sizes.sum() > known.sum() / 2
        if count < _LEAST_GROUPS or (len(sizes) < _LEAST_GROUPS and are_most_grouped):
            cure = f" To predict each from the other, add --group {shlex.quote(name)} split.folds=2."
            return (
                f"it has fewer than three values, and the scores hold for these alone.{cure * (count == 2)}"
            )
        if column.dtype == object and are_most_grouped and not count_cut(column[known], labels[known]):
            return f"each class of {target!r} lies within one of its values."
    if parts is not None and (count := count_cut(labels, parts)):
        return f"{count:,} of its values are both learnt from and held out. The scores are not those of new ones."
    return ""


def _filled(groups: np.ndarray, others: dict[str, np.ndarray]) -> np.ndarray:
    """The groups, with their gaps filled from other columns: a tree's rows stay together without a family too."""
    for name, labels in others.items():
        gaps = pd.isna(groups) & pd.notna(labels)
        if gaps.any():
            by_label = pd.Series(groups, dtype=object).groupby(labels)
            inherited = by_label.transform("first").where(by_label.transform("nunique") == 1)
            own = f"{name} " + pd.Series(labels, dtype=object)
            groups = np.where(gaps, inherited.fillna(own), groups)
    return groups


def _scans_of_pixels(table: Table) -> tuple[str, np.ndarray]:
    if table.cells(_PIXEL_SCAN).nunique() < 2:
        raise InputError(
            f"{table.source} holds the pixels of one scan, so none can be held out. Extract more scans. Or draw "
            "several regions of each class and add --group id, for scores that hold within this scan alone."
        )
    table.note(f"The rows are pixels, so each scan is held out whole, by {_PIXEL_SCAN!r}.")
    return table.column(_PIXEL_SCAN), table.groups(_PIXEL_SCAN)


# Batches


@dataclass(frozen=True, eq=False)
class DesignColumn:
    """A column whose values repeat, and which is not known to be a trait."""

    name: str
    levels: np.ndarray  # (rows,) codes; empty cells make one level
    by_name: bool  # its header or its dates say that it belongs to the design


def design_columns(table: Table, targets: Collection[str]) -> list[DesignColumn]:
    """The columns that are named like a part of the design, hold dates or words, or number batches of like size."""
    facts = {name: cells for name, cells in plain_columns(table).items() if name not in _PIXEL_PLACES}
    numbers = {name: lenient_numbers(cells) for name, cells in facts.items() if mostly_numbers(cells)}
    found = {name: _design_column(name, cells, numbers.get(name)) for name, cells in facts.items()}
    measured = [values for name, values in numbers.items() if not found[name] and np.nansum(values % 1) > 0]
    return [
        column
        for column in filter(None, found.values())
        if column.name not in targets
        and (column.by_name or not any(cut_from(column.levels, values) for values in measured))
    ]


def cut_from(levels: np.ndarray, values: np.ndarray) -> bool:
    """Whether the levels are adjoining ranges of these values, as grades are. Batches overlap, or lie apart.

    >>> cut_from(np.array([0, 0, 1, 1]), np.array([1.0, 2.0, 2.1, 4.0]))
    True
    """
    ranges = pd.Series(values).groupby(levels).agg(["min", "max"]).dropna().sort_values(["min", "max"])
    low, high = ranges.to_numpy().T
    gaps = low[1:] - high[:-1]
    return len(ranges) > 1 and bool((gaps >= 0).all() and gaps.mean() < 0.4 * (high - low).mean())


def _design_column(name: str, cells: pd.Series, numbers: np.ndarray | None) -> DesignColumn | None:
    role = role_of(name)
    if role is Role.TRAIT:
        return None
    by_name = role in DESIGN
    if numbers is None:
        labels = pd.Series(to_labels(cells, NO_NAME, lambda _: None))
        labels = labels.str.replace(_TIME_OF_DAY, "", regex=True)
        by_name |= labels.dropna().str.fullmatch(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{2,4}").mean() > 0.5
    else:
        labels = pd.Series(numbers)
        if role is Role.DATE and labels.min() > 1:  # a spreadsheet's days with their hours, or Unix time
            labels = labels // (86_400 if 1e9 < labels.min() < 1e10 else 1)
        sizes = labels.value_counts()
        whole = not (labels % 1 > 0).any()
        by_name |= whole and labels.dropna().between(19_900_101, 20_991_231).all()
        # Other numbers are as a rule traits. A score has rare marks, where batches are of like size.
        like_sizes = sizes.min() >= max(3, 0.6 * sizes.max())
        if not (by_name and whole) and not (like_sizes and (by_name or whole)):
            return None
    levels, distinct = pd.factorize(labels, use_na_sentinel=False)
    return DesignColumn(name, levels, bool(by_name)) if 1 < len(distinct) <= len(levels) / 2 else None
