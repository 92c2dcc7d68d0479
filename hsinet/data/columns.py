"""Guess what each column of a table holds, where the user has not said so.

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
    """What a column holds, judged by its header. Each value lists the header words for that role, without spaces."""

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


# In this order, a group of one kind is usually made of groups of the later kinds.
RELATIVES = (Role.FAMILY, Role.FATHER, Role.PARENT, Role.GENOTYPE, Role.POPULATION)
REPEATS = (Role.PLOT, Role.INDIVIDUAL, Role.SAMPLE)
TIMES = (Role.YEAR, Role.DATE, Role.OCCASION)
DESIGN = (Role.SITE, *TIMES, Role.REPLICATE, Role.BLOCK, Role.ROW, Role.COLUMN, Role.BATCH)

_MAY_BE_TRAITS = (None, Role.MATERIAL, Role.SEX)  # if they hold numbers, as an age does
_ROLES = {word: role for role in Role for word in role.value.split()}
_FILLER = r"id|ids|identifier|no|nr|num|number|code|name|label|\d+|号|编号"
_AMBIGUOUS = {"set", "test", "source", "range", "season"}  # as in "fruit set" and "germination test"
_MEASUREMENT_WORDS = {"per", "n", "to", "in", "by", "within", "is", "mean", "total", "count"}
_IMAGE_WORDS = {"scan", "image", "pixel"}  # "pixel line" is a position in an image, not a breeding line
_ONTOLOGY_TERM = r"\|\w+:\d+"  # as Breedbase ends a trait's name
_TIME_OF_DAY = r"(?<=\d)[ T]\d{1,2}:\d\d.*"
_PIXEL_SCAN = "pixel_scan"  # extract writes this column and the next two when pixels= is set
_PIXEL_POSITIONS = ("pixel_line", "pixel_sample")
_GROUP_NOUNS = "family clone line variety cultivar hybrid cross accession entry genotype provenance animal"
_RECORD_NOUNS = "tree plant seedling ramet animal"
# The words in a trait with two states. Yes and no do not say which state is wanted; the other words do.
_YES = "yes y true t present positive ja oui si sí sim 是"
_NO = "no n false f absent negative nein non não 否"
_GOOD = "alive live living survived healthy resistant tolerant standing pass vivo"
_BAD = "dead died diseased infected sick susceptible lodged fail muerto morto"
_MIN_GROUPS = 3  # one to hold out, and two on which a model can choose its settings


def header_words(header: str) -> list[str]:
    """Split a header into lower-case words, dropping a unit in brackets and words such as "id" and "number".

    >>> header_words("motherTree No. (2021)")
    ['mother', 'tree']
    """
    spaced = re.sub(r"[(\[].*?[)\]]|(?<=[a-z])(?=[A-Z][a-zA-Z]|\d)", " ", header).casefold()
    return [word for word in re.findall(r"[^\W_]+", spaced) if not re.fullmatch(_FILLER, word)]


@lru_cache(maxsize=4096)
def role_of_header(header: str) -> Role | None:
    """Return the :class:`Role` that a column's header suggests, such as family or block, or None.

    >>> [role_of_header(name).name for name in ("Half-sib family", "TreeNo", "date of scan", "heading date")]
    ['FAMILY', 'INDIVIDUAL', 'DATE', 'TRAIT']
    """
    words = header_words(header)
    is_count = re.match(r"(?i)(number|num|no|nr)[\W_]*of[\W_]", header)
    if is_count or re.search(_ONTOLOGY_TERM, header) or _MEASUREMENT_WORDS.intersection(words):
        return Role.TRAIT
    subject = words[: words.index("of")] if "of" in words[1:] else [word for word in words if word != "of"]
    role = _role_of_ending(subject)
    if role in (*RELATIVES, *REPEATS):
        return None if _IMAGE_WORDS.intersection(words) else role
    return Role.TRAIT if any(_ROLES.get(word) is Role.TRAIT for word in words) else role


def is_ambiguous_header(header: str) -> bool:
    """Whether a header that suggests a role, such as "wound site", could also be the name of a trait.

    That is so if it has a word that belongs to no role, or only words with two meanings, such as "season".

    >>> [is_ambiguous_header(name) for name in ("trial site", "seed source", "wound site", "season")]
    [False, False, True, True]
    """
    words = [word for word in header_words(header) if word != "of"]
    is_known = "".join(words) in _ROLES or all(_role_of_ending([word]) for word in words)
    return not is_known or _AMBIGUOUS.issuperset(words)


def parent_side(header: str) -> str | None:
    """Return ``dam`` if a pedigree header names the mother, ``sire`` if it names the father, and otherwise None.

    >>> [parent_side(name) for name in ("Mother ID", "male parent accession", "Parent 1", "family")]
    ['dam', 'sire', 'dam', None]
    """
    key = header_key(header)
    short_names = {"mat": "dam", "♀": "dam", "pat": "sire", "♂": "sire"}
    if key in short_names:
        return short_names[key]
    if numbered := re.fullmatch("(?:id)?(?:parent|par|p)([12])(?:id|name)?", key):
        return "dam" if numbered[1] == "1" else "sire"
    word = re.sub("^id|(accession|id)$", "", "".join(header_words(header)))
    if word in _MOTHERS.split():
        return "dam"
    return "sire" if _ROLES.get(word) is Role.FATHER else None


def guess_group_kind(header: str) -> str | None:
    """Guess from the group column's header what the groups are: ``parents``, ``families``, ``genotypes`` or None."""
    name = header.rpartition(":")[2]
    key = header_key(name)
    role = role_of_header(name)
    if key in ("id", "name") or re.search("cross|pedigree", key):  # a cross of lines is one hybrid
        return "genotypes"
    if role in (Role.FAMILY, Role.FATHER, Role.PARENT):
        # A half-sib, open-pollinated (op) or maternal family has one known parent, so it stands for that parent.
        names_families = re.search("^(?!half|hs|op|mater).*(fam|prog|sib|seedlot|家系)", key)
        return "families" if names_families else "parents"
    return "genotypes" if role in (Role.GENOTYPE, *REPEATS) else None


def _role_of_ending(words: list[str]) -> Role | None:
    """Return the role (family, block, ...) that the longest known ending of a header's ``words`` suggests, or None.

    A plural ("families") and a word joined to "id" ("treeid") are also recognised.
    """
    for start in range(len(words)):
        ending = "".join(words[start:])
        bare = re.sub(f"^id|(?:{_FILLER})$", "", ending)
        for word in (ending, bare, bare.removesuffix("s")):
            if word in _ROLES and not (start and word in _AMBIGUOUS):
                return _ROLES[word]
    return Role.DATE if words and words[-1].endswith("date") and words[-1] != "candidate" else None


def columns_with_role(table: Table, *roles: Role) -> list[str]:
    """Return the headers that suggest one of ``roles``, such as family or block, in the order of ``roles``."""
    names = [name for role in roles for name in table.facts if role_of_header(name) is role]
    return [name for name in names if _has_scalar_cells(table.facts[name])]


def scalar_columns(table: Table) -> dict[str, pd.Series]:
    """Return the non-spectral columns by header, except those whose cells are lists or dicts (as in Parquet)."""
    return {name: cells for name, cells in table.facts.items() if _has_scalar_cells(cells)}


def _has_scalar_cells(cells: pd.Series) -> bool:
    """Whether a column holds single values, and not lists or dicts. Only the first 10,000 rows are checked."""
    return cells.dtype != object or cells.iloc[:10_000].dropna().map(pd.api.types.is_hashable).all()


def trait_columns(table: Table) -> list[str]:
    """Return the headers of the likely traits: columns named like a trait, and other numeric columns.

    A numeric column is left out if its header names something else, such as a family, a block or a date.
    """
    names = [name for name in scalar_columns(table) if header_words(name) and name not in _PIXEL_POSITIONS]
    numeric = [
        name for name in names if role_of_header(name) in _MAY_BE_TRAITS and mostly_numbers(table.facts[name])
    ]
    return [name for name in names if role_of_header(name) is Role.TRAIT or name in numeric]


def material_columns(table: Table) -> list[str]:
    """Return the headers of the columns that say what material was measured, such as the species or the tissue.

    A trait's true values may differ tenfold between materials, so such a difference is no data error. The date
    counts as a material too, if the same plants were measured repeatedly as they grew.
    """
    is_repeated = bool(grouping_columns(table, (Role.INDIVIDUAL, Role.PLOT)))
    return columns_with_role(table, Role.MATERIAL, Role.SPECIES, *(TIMES if is_repeated else ()))


def target_values(table: Table, name: str) -> np.ndarray:
    """Return the column ``name`` with shape (rows,): floats for a numeric trait, or text for classes."""
    return table.numbers(name) if table.is_numeric(name) else table.classes(name)


def assay_columns(table: Table) -> list[str]:
    """Guess which columns hold lab values for only some of the rows, for commands that were given no target.

    The candidates are the traits, and the columns added by ``--join`` whose headers do not suggest a name or a part of
    the design. Returns the headers of the candidates that are at least half empty, or else of the joined candidates
    that have any empty cell.
    """
    joined = [name for name in table.joined if role_of_header(name) in (Role.TRAIT, *_MAY_BE_TRAITS)]
    shares = {name: table.facts[name].notna().mean() for name in [*trait_columns(table), *joined]}
    mostly_empty = [name for name in shares if 0 < shares[name] <= 0.5]
    return mostly_empty or [name for name in joined if 0 < shares[name] < 1]


def has_decimals(cells: pd.Series) -> bool:
    """Whether most of a column's distinct values are numbers with decimals, as measurements are."""
    distinct = pd.Series(cells.iloc[:10_000].dropna().unique()[:200]).astype(str)
    return bool(distinct.str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").mean() > 0.5)


def to_numbers_or_nan(cells: pd.Series) -> np.ndarray:
    """Convert a column to floats, shape (rows,), with NaN instead of an error for a cell that is not a number."""
    if not pd.api.types.is_numeric_dtype(cells):
        cells = pd.to_numeric(cells.astype(str).str.replace(",", "."), errors="coerce")
    values = cells.to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def parse_field_positions(cells: pd.Series) -> np.ndarray | None:
    """Convert field row or column labels such as 7, R07 or G to numeric positions, shape (rows,).

    An empty cell gives NaN. Returns None if the labels are of any other form.

    >>> parse_field_positions(pd.Series(["R2", "R10", None])), parse_field_positions(pd.Series(["B", "AA"]))
    (array([ 2., 10., nan]), array([ 2., 27.]))
    """
    codes, distinct = pd.factorize(cells)
    numbers = to_numbers_or_nan(pd.Series(distinct))
    # If most labels are plain numbers, the other labels become NaN.
    if 2 * np.isnan(numbers).sum() < len(numbers):
        return np.append(numbers, np.nan)[codes]
    names = pd.Series([as_text(cell).casefold() for cell in distinct], dtype=str)
    names = names[~names.isin(MISSING)]
    numbered = names.str.extract(r"^(\D*)([0-9]{1,9})$")
    if numbered[1].notna().all() and numbered[0].nunique() == 1:
        places = numbered[1].astype(float)
    elif len(names) and names.str.fullmatch("[a-z]{1,2}").all():
        places = names.map(_letters_to_number)
    else:
        return None
    return np.append(places.reindex(range(len(distinct))).to_numpy(float), np.nan)[codes]


def _letters_to_number(letters: str) -> int:
    """Convert lower-case letters to a number as a spreadsheet counts its columns: a is 1 and aa is 27."""
    return sum((ord(letter) - ord("a") + 1) * 26**power for power, letter in enumerate(letters[::-1]))


def encode_binary_traits(table: Table, traits: Collection[str], lowered: Collection[str] = ()) -> Table:
    """Return the table with two-state traits, such as yes/no or alive/dead, converted to 1 and 0.

    Yes is always 1. The good state (alive, resistant) is 1 too, unless the trait is in ``lowered``, the traits that
    the user wants less of. There the bad state is 1, so that less "mortality" means fewer dead plants.
    """
    for name in map(table.column, traits):
        if table.is_numeric(name):
            continue
        states = (_BAD, _GOOD) if name in lowered else (_GOOD, _BAD)
        for words_for_one, words_for_zero in ((_YES, _NO), states):
            values = _encode_binary_trait(table, name, words_for_one.split(), words_for_zero.split())
            if values is not None:
                table = replace(table, facts=table.facts.assign(**{name: values}))
                break
    return table


def _encode_binary_trait(
    table: Table, name: str, words_for_one: list[str], words_for_zero: list[str]
) -> np.ndarray | None:
    """Convert a column of words to 1, 0 and NaN, shape (rows,), and add a note that explains the coding.

    Returns None unless most filled cells hold one of the given words. If most do, any other word is refused.
    """
    codes, distinct = pd.factorize(table.cells(name))
    words = [as_text(cell).casefold() for cell in distinct] + [""]  # an empty cell has the code -1
    value_of_word = dict.fromkeys(words_for_one, 1.0) | dict.fromkeys(words_for_zero, 0.0)
    values = np.array([value_of_word.get(word, np.nan) for word in words])[codes]
    is_missing = np.array([word in MISSING for word in words])[codes]
    is_other_word = np.isnan(values) & ~is_missing
    if np.count_nonzero(~np.isnan(values)) <= is_other_word.sum():
        return None
    one = next((word for word in words if word in words_for_one), words_for_one[0])
    zero = next((word for word in words if word in words_for_zero), words_for_zero[0])
    if is_other_word.any():
        row = int(is_other_word.argmax())
        raise InputError(
            f"{table.where(row)}: {name!r} holds {as_text(distinct[codes[row]])!r}, which is neither "
            f"{one!r} nor {zero!r}. Type one of these two words, or leave the cell empty."
        )
    table.note(
        f"In {name!r}, {one!r} counts as 1 and {zero!r} as 0, so a mean of this trait is the share of {one!r}."
    )
    return values


@dataclass(frozen=True)
class TrialNouns:
    """The nouns that messages use for a trial's groups (family, line, ...) and measured units (tree, plot, ...)."""

    group: str = "family"
    record: str = "tree"

    @classmethod
    def from_table(cls, table: Table, group: str, of_crosses: bool = False) -> "TrialNouns":
        """Choose the nouns from the table's headers.

        Args:
            table: The trial's table.
            group: The header of the groups' column.
            of_crosses: Whether each group is a cross of two parents.

        >>> from hsinet.formats.tables import read_table
        >>> words = TrialNouns.from_table(read_table(pd.DataFrame({"Variety ID": ["a"]})), "Variety ID")
        >>> words.groups, words.records
        ('varieties', 'plots')
        """
        header = group.rpartition(":")[2]
        default_noun = "genotype" if guess_group_kind(header) == "genotypes" else "family"
        noun = _last_noun(header, _GROUP_NOUNS) or default_noun
        if of_crosses and noun != "hybrid":
            noun = "cross"
        record_nouns = [_last_noun(name, _RECORD_NOUNS) or "individual" for name in individual_columns(table)]
        if record_nouns:
            return cls(noun, record_nouns[0])
        # No column names single plants. The unit is then a plot for crop lines and crosses, or if each row is a plot.
        is_sown = of_crosses or noun not in ("family", "clone", "provenance")
        if is_sown or any(table.facts[name].is_unique for name in columns_with_role(table, Role.PLOT)):
            return cls(noun, "plot")
        return cls(noun, "tree")

    @property
    def groups(self) -> str:
        """The plural of the word for a group, such as "families"."""
        return re.sub("y$", "ie", self.group) + ("es" if self.group.endswith("s") else "s")

    @property
    def records(self) -> str:
        """The plural of the word for one measured unit, such as "trees"."""
        return self.record + "s"

    def substitute_nouns(self, text: str) -> str:
        """Replace "family" and "tree" in a message by this trial's nouns. Quoted text is left unchanged.

        >>> TrialNouns("line", "plot").substitute_nouns("Families differ in 'tree' for each family's trees.")
        "Lines differ in 'tree' for each line's plots."
        """
        replacements = {
            "family": self.group,
            "families": self.groups,
            "tree": self.record,
            "trees": self.records,
        }
        replacements |= {word.capitalize(): other.capitalize() for word, other in replacements.items()}
        text = re.sub(r"(?<!\w)'[^']*'|[A-Za-z_]+", lambda word: replacements.get(word[0], word[0]), text)
        return re.sub(r"\b([Aa]) (?=(entry|accession|animal|individual)\b)", r"\1n ", text)


def individual_columns(table: Table) -> list[str]:
    """Return the headers of the columns that identify single trees, plants or animals."""
    return [name for name in columns_with_role(table, Role.INDIVIDUAL) if not is_ambiguous_header(name)]


def _last_noun(header: str, nouns: str) -> str | None:
    """Return the last word of a header that is among the space-separated ``nouns``, in the singular, or None."""
    singular = [re.sub("ies$", "y", word) for word in reversed(header_words(header))]
    return next((noun for word in singular for noun in nouns.split() if word in (noun, noun + "s")), None)


def _count_split_units(units: np.ndarray, parts: np.ndarray) -> int:
    """Count the units, such as families, whose rows lie in more than one part, such as a fold. Both are (rows,)."""
    return int((pd.Series(parts).groupby(units).nunique() > 1).sum())


# Groups


def grouping_columns(table: Table, roles: Collection[Role] = (*RELATIVES, *REPEATS)) -> list[str]:
    """Return the headers that have one of ``roles`` and a repeated value, and so could group the rows.

    By default larger kinds of group come first: families before plots.
    """
    found = []
    for name in columns_with_role(table, *roles):
        cells = table.facts[name]
        distinct = cells.nunique()
        filled = cells.count()
        # A header can mislead: CV may be a cultivar, or a coefficient of variation.
        is_measurement = distinct > filled / 2 and has_decimals(cells)
        if distinct < filled and not is_measurement:
            found.append(name)
    return found


def relatives_column(table: Table) -> str | None:
    """Return the header of a column that divides the rows into several groups of relatives, or None.

    If there are several such columns, families and parents are preferred to genotypes, and genotypes to populations.
    """
    names = [name for name in grouping_columns(table, RELATIVES) if table.facts[name].nunique() > 1]
    return names[0] if names else None


def read_groups_leniently(table: Table, name: str) -> np.ndarray:
    """Return each row's group, shape (rows,), from a column that the user did not choose.

    ``table.groups`` raises InputError for a name that might be a code for "unknown". This function never does: it keeps
    such a name as a group.
    """
    try:
        return table.groups(name)
    except InputError:
        return to_labels(table.facts[name], MISSING)


def find_group(
    table: Table, values: dict[str, np.ndarray], parts: np.ndarray | None = None
) -> tuple[str | None, np.ndarray | None]:
    """Choose the column whose groups are held out together in validation, when the user named none.

    The table's notes say why other columns were not chosen.

    Args:
        table: The table to search.
        values: Each target's values (rows,) by header: floats, or text for classes.
        parts: (rows,) the user's own folds, if there are any.

    Returns:
        The header and each row's group (rows,), or (None, None) if no column is suitable. A row with an empty cell
            takes its group from the next suitable column, or else has None.
    """
    # Without targets, every row counts as measured.
    is_measured = np.any([np.full(len(table), not values), *map(pd.notna, values.values())], 0)
    usable: dict[str, np.ndarray] = {}
    for name in grouping_columns(table):
        if name in values:
            continue
        if any(
            role_of_header(name) != role_of_header(other) and pd.notna(usable[other]).all()
            for other in usable
        ):
            break  # a wider kind of group already covers every row
        labels = read_groups_leniently(table, name)
        if role_of_header(name) in REPEATS and table.ids is not None:
            numbers_repeat_scans = _count_split_units(table.ids, labels)
            if numbers_repeat_scans or (
                pd.notna(table.ids).all() and not _count_split_units(labels, table.ids)
            ):
                continue  # the column says no more than the ids do
        if not pd.Series(labels[is_measured]).dropna().duplicated().any():
            continue
        reason = _reason_against_group(name, np.where(is_measured, labels, np.array(None)), values, parts)
        if reason:
            table.note(f"{name!r} is not used as the group: {reason}")
        else:
            usable[name] = labels
    if not usable:
        return _group_pixels_by_scan(table) if table.find(_PIXEL_SCAN) and parts is None else (None, None)

    # Among the columns of the widest kind, prefer one that splits no group of another, and then the fullest.
    widest_role = role_of_header(next(iter(usable)))
    candidates = [name for name in usable if role_of_header(name) is widest_role]
    splits = {
        name: sum(_count_split_units(usable[other], usable[name]) for other in candidates if other != name)
        for name in candidates
    }
    chosen = min(candidates, key=lambda name: (splits[name] > 0, pd.isna(usable[name]).sum(), splits[name]))
    groups = usable.pop(chosen)
    return chosen, _fill_missing_groups(groups, usable)


def _reason_against_group(
    name: str, labels: np.ndarray, values: dict[str, np.ndarray], parts: np.ndarray | None
) -> str:
    """Return the reason why the column ``name`` cannot group the rows for validation, or "" if it can.

    ``labels`` (rows,) are its groups; a row without a label is a group of its own. ``values`` are the targets by
    header, and ``parts`` (rows,) the user's own folds or None.
    """
    codes = pd.factorize(labels)[0]
    units = np.where(codes < 0, len(codes) + np.arange(len(codes)), codes)
    for target, column in values.items():
        known = pd.notna(column)
        count = len(np.unique(units[known]))
        sizes = np.bincount(codes[known & (codes >= 0)], minlength=2)
        are_most_grouped = sizes.sum() > known.sum() / 2
        # Validation needs one group to hold out, and two on which the model can choose its settings.
        if count < _MIN_GROUPS or (len(sizes) < _MIN_GROUPS and are_most_grouped):
            reason = "it has fewer than three values, so the scores apply only to the groups in this table."
            if count == 2:
                reason += (
                    f" To predict each group from the other, add --group {shlex.quote(name)} split.folds=2."
                )
            return reason
        if (
            column.dtype == object
            and are_most_grouped
            and not _count_split_units(column[known], labels[known])
        ):
            return f"each class of {target!r} lies within one of its groups, so a held-out class could not be learnt."
    if parts is not None and (count := _count_split_units(labels, parts)):
        return (
            f"{count:,} of its groups have both training rows and held-out rows. So the scores do not show how well "
            "new groups are predicted."
        )
    return ""


def _fill_missing_groups(groups: np.ndarray, others: dict[str, np.ndarray]) -> np.ndarray:
    """Fill the missing ``groups`` (rows,) from other label columns, so that a tree without a family stays together.

    A row takes the group of the other rows with its label. If they have none, or several, the label is its group.
    """
    for name, labels in others.items():
        gaps = pd.isna(groups) & pd.notna(labels)
        if gaps.any():
            by_label = pd.Series(groups, dtype=object).groupby(labels)
            inherited = by_label.transform("first").where(by_label.transform("nunique") == 1)
            label_as_group = f"{name} " + pd.Series(labels, dtype=object)
            groups = np.where(gaps, inherited.fillna(label_as_group), groups)
    return groups


def _group_pixels_by_scan(table: Table) -> tuple[str, np.ndarray]:
    """Return the header and labels (rows,) that group a table of pixels by scan, and add a note.

    Raises InputError if all pixels are from one scan.
    """
    if table.cells(_PIXEL_SCAN).nunique() < 2:
        raise InputError(
            f"{table.source} holds the pixels of one scan, so no scan can be held out for validation. Extract more "
            "scans. Or draw several regions of each class and add --group id: the scores then apply only to this scan."
        )
    table.note(f"The rows are pixels, so validation holds out whole scans (the column {_PIXEL_SCAN!r}).")
    return table.column(_PIXEL_SCAN), table.groups(_PIXEL_SCAN)


# Batches


@dataclass(frozen=True, eq=False)
class DesignColumn:
    """A column that may describe the design, such as a site, date or batch: its values repeat and it is no trait."""

    name: str
    levels: np.ndarray  # (rows,) codes; empty cells make one level
    by_name: bool  # whether its header, or the dates in it, show that it belongs to the design


def design_columns(table: Table, targets: Collection[str]) -> list[DesignColumn]:
    """Find the columns that may describe the design, such as sites, dates and batches.

    They are named like a part of the design, hold dates or repeated words, or number batches of similar size. The
    ``targets``, and grades that were made by binning a measurement, are left out.
    """
    facts = {name: cells for name, cells in scalar_columns(table).items() if name not in _PIXEL_POSITIONS}
    numbers = {name: to_numbers_or_nan(cells) for name, cells in facts.items() if mostly_numbers(cells)}
    found = {name: _design_column(name, cells, numbers.get(name)) for name, cells in facts.items()}
    measured = [values for name, values in numbers.items() if not found[name] and np.nansum(values % 1) > 0]
    return [
        column
        for column in filter(None, found.values())
        if column.name not in targets
        and (column.by_name or not any(is_binned_from(column.levels, values) for values in measured))
    ]


def is_binned_from(levels: np.ndarray, values: np.ndarray) -> bool:
    """Whether ``levels`` (rows,) look like bins of ``values`` (rows,), as grades made from a measurement do.

    The ranges of such levels touch each other. The ranges of batches overlap, or lie far apart.

    >>> is_binned_from(np.array([0, 0, 1, 1]), np.array([1.0, 2.0, 2.1, 4.0]))
    True
    """
    ranges = pd.Series(values).groupby(levels).agg(["min", "max"]).dropna().sort_values(["min", "max"])
    low, high = ranges.to_numpy().T
    gaps = low[1:] - high[:-1]
    return len(ranges) > 1 and bool((gaps >= 0).all() and gaps.mean() < 0.4 * (high - low).mean())


def _design_column(name: str, cells: pd.Series, numbers: np.ndarray | None) -> DesignColumn | None:
    """Return one column as a :class:`DesignColumn`, or None if it is a trait or its values rarely repeat.

    ``numbers`` (rows,) are the cells as floats, or None for a column of text.
    """
    role = role_of_header(name)
    if role is Role.TRAIT:
        return None
    by_name = role in DESIGN
    if numbers is None:
        labels = pd.Series(to_labels(cells, NO_NAME))
        labels = labels.str.replace(_TIME_OF_DAY, "", regex=True)
        by_name |= labels.dropna().str.fullmatch(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{2,4}").mean() > 0.5
    else:
        labels = pd.Series(numbers)
        if role is Role.DATE and labels.min() > 1:  # reduce a spreadsheet's dates, or Unix seconds, to days
            labels = labels // (86_400 if 1e9 < labels.min() < 1e10 else 1)
        sizes = labels.value_counts()
        are_integers = not (labels % 1 > 0).any()
        # Integers such as 20210315 are dates.
        by_name |= are_integers and labels.dropna().between(19_900_101, 20_991_231).all()
        # Other numbers are usually traits. A score has some rare values, whereas batches have similar sizes.
        has_similar_sizes = sizes.min() >= max(3, 0.6 * sizes.max())
        if not (by_name and are_integers) and not (has_similar_sizes and (by_name or are_integers)):
            return None
    levels, distinct = pd.factorize(labels, use_na_sentinel=False)
    return DesignColumn(name, levels, bool(by_name)) if 1 < len(distinct) <= len(levels) / 2 else None
