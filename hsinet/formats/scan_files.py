"""Find the scans among the files and folders that a user names, and pair each with its references and mask."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from hsinet.errors import InputError, first_few
from hsinet.formats.cubes.files import DATA_SUFFIXES, cube_name, find_header, is_cube, open_cube
from hsinet.formats.cubes.tiff import TIFF_SUFFIXES
from hsinet.formats.pictures import PICTURE_SUFFIXES
from hsinet.formats.spectrometers import is_spectrometer_file, is_text_spectrum
from hsinet.formats.spectrometers.spectrum import UNSUPPORTED_FORMATS
from hsinet.formats.text import natural_key

# How makers name references. Each pattern captures the role, and the name of the scan that the reference is for.
_REFERENCE_PATTERNS = (
    r"(?:(?P<scan>.*)[_-])?(?P<role>white|dark)calibration",  # PSI
    r"(?P<role>whitedark|white|dark)ref(?:_(?P<scan>.*))?",  # Specim
    r"(?P<role>white|dark)(?:[_ -]?(?:reference|ref)(?:[_ -](?P<scan>.*))?)?",  # Headwall, and by hand
)
TABLE_SUFFIXES = (
    ".csv", ".tsv", ".tab", ".txt", ".gz", ".bz2", ".xz", ".zip", ".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".pq",
)  # fmt: skip
_TEMPORARY_SUFFIXES = (".tmp", ".part", ".partial", ".filepart", ".crdownload", ".bak")
_MASK_ENDINGS = ("_mask", "-mask", ".mask", "_labels")
_MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".npy", ".hdr")
References = dict[tuple[str, str], Path]  # by role and by the name of their scan ("" for none)


@dataclass(frozen=True)
class ScanFiles:
    """One scan's file, with its white reference, dark reference and mask where it has them."""

    file: Path
    kind: str  # "cube", "photograph" or "spectrometer"
    white: Path | None = None
    dark: Path | None = None
    mask: Path | None = None


def find_scans(
    named: Sequence[Path | str],
    white: Path | str | None = None,
    dark: Path | str | None = None,
    mask: Path | str | None = None,
) -> tuple[dict[str, ScanFiles], list[str]]:
    """Find the scans in files and folders, and pair each with its references and mask.

    Args:
        named: Files, folders or glob patterns.
        white: The white reference for all cubes. By default references are found by their names.
        dark: The dark reference for all cubes, likewise.
        mask: A mask for all scans, or a folder with one mask for each.

    Returns:
        The scans by unique name, with absolute paths, and notes on the files that were skipped.
    """
    given = {
        flag: _existing_path(flag, file)
        for flag, file in {"white": white, "dark": dark, "mask": mask}.items()
    }
    notes: list[str] = []
    files = {}
    for file in (path for name in named for path in _expand_path(Path(name).expanduser(), notes)):
        files[(find_header(file) or file).resolve()] = file
    for file in filter(None, given.values()):
        files.pop((find_header(file) or file).resolve(), None)
    listed = {file: scan_name(file).lower() for file in files.values()}
    present = {(file.parent, name) for file, name in listed.items()}
    references = [file for file, name in listed.items() if reference_role(name) and is_cube(file)]
    derived = [file for file, name in listed.items() if _is_derived(file, name, present, given["mask"])]
    set_aside = {*references, *derived}
    scans = [file for file in listed if file not in set_aside]
    if not scans and references and not any(Path(name).is_dir() for name in named):
        notes.append(
            "Only white or dark references were named, so they are read as samples, without calibration."
        )
        scans = references
    elif set_aside:
        notes.append(
            "These files are references or masks, not samples: "
            f"{first_few(file.name for file in references + derived)}."
        )
    if not scans:
        raise InputError(
            f"There is no cube, photograph or spectrometer file to read in {first_few(map(str, named))}. Check the "
            "path."
        )
    sources = {}
    in_folder = cache(lambda folder: _references_in(folder, references))
    storage = cache(_number_format)
    listing = cache(lambda folder: {entry.name.lower(): entry.name for entry in folder.glob("*")})
    for name, file in zip(unique_names(scans), scans, strict=True):
        kind = _scan_kind(file)
        found = {}
        if kind == "cube" and scans is not references:
            for role in ("white", "dark"):
                found[role] = given[role] or _choose_reference(file, role, *in_folder(file.parent), storage)
        sources[name] = ScanFiles(file, kind, mask=_find_mask(file, given["mask"], listing), **found)
    if (white or dark) and not any(source.kind == "cube" for source in sources.values()):
        raise InputError(
            "--white and --dark apply only to cubes, and none of these files is a cube. Leave out both flags."
        )
    return sources, notes


def scan_name(file: Path) -> str:
    """Return a scan's file name without its suffixes: ``a`` for ``a.png``, ``a.hdr`` and ``a.bil.hdr``."""
    header = find_header(file)
    return cube_name(header) if header else file.stem


def reference_role(name: str) -> tuple[str, str] | None:
    """Parse the name of a reference scan. Returns None if ``name`` is not that of a reference.

    Otherwise returns its role ("white", "dark" or "whitedark") and the name of the scan that it is for, or "".
    """
    for pattern in _REFERENCE_PATTERNS:
        if found := re.fullmatch(pattern, name.lower()):
            return found["role"], found["scan"] or ""
    return None


def is_mask(file: Path) -> bool:
    """Whether a file is named like a scan's mask."""
    is_image = file.suffix.lower() in _MASK_SUFFIXES or find_header(file) is not None
    return is_image and scan_name(file).lower().endswith(_MASK_ENDINGS)


def may_hold_spectra(file: Path, takes_pictures: bool) -> bool:
    """Whether a file could be a table, a cube or a spectrometer's file.

    A photograph is accepted only if ``takes_pictures`` is true.
    """
    suffix = file.suffix.lower()
    if suffix in PICTURE_SUFFIXES and suffix not in TIFF_SUFFIXES:
        return takes_pictures
    if suffix in _TEMPORARY_SUFFIXES:
        return False
    known = (*TABLE_SUFFIXES, *TIFF_SUFFIXES, *DATA_SUFFIXES, *UNSUPPORTED_FORMATS, ".hdr")
    return suffix in known or is_spectrometer_file(file) or is_text_spectrum(file)


def reference_key(name: str) -> str:
    """Return a scan's name as it appears in its references' names: in lower case, without a final ``_data``."""
    return re.sub(r"[_-]data$", "", name.lower())


def unique_names(files: Sequence[Path]) -> list[str]:
    """Return a different name for each file: its stem, with its suffix or parent folders added where two are equal."""
    names = [scan_name(file) for file in files]
    siblings = Counter((file.parent, name) for file, name in zip(files, names, strict=True))
    names = [
        file.name if siblings[file.parent, name] > 1 else name
        for file, name in zip(files, names, strict=True)
    ]
    for depth in range(max((len(file.parents) for file in files), default=0)):
        counts = Counter(names)
        if len(counts) == len(names):
            break
        for i, file in enumerate(files):
            if counts[names[i]] > 1 and depth < len(file.parents) - 1:
                names[i] = f"{file.parents[depth].name}/{names[i]}"
    return names


class IdPattern:
    """A pattern that splits file names into columns, as ``--id-pattern`` gives it.

    In ``{family}_{tree}_*``, each ``{name}`` becomes a column and ``*`` skips any text. ``{id}`` gives the id. A
    pattern with slashes also matches folder names. A pattern with named groups is a regular expression.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.columns = {}
        expression = text
        if "(?P<" not in text:
            pieces = re.split(r"\{([^{}]+)\}", text)
            self.columns = {f"part{i}": name for i, name in enumerate(pieces[1::2])}
            pieces[::2] = [re.sub(r"(\\\*)+", "[^/]*", re.escape(piece)) for piece in pieces[::2]]
            pieces[1::2] = [f"(?P<{group}>[^/]+?)" for group in self.columns]
            expression = "(?:^|/)" + "".join(pieces) + "$"
        try:
            self.expression = re.compile(expression)
        except re.error as error:
            raise InputError(
                f"--id-pattern {text!r} is not a regular expression ({error}). Correct it, or use the simple form, "
                "as in '{family}_{id}'."
            ) from None
        self.columns = self.columns or {name: name for name in self.expression.groupindex}
        if not self.columns or len(set(self.columns.values())) < len(self.columns):
            raise InputError(f"--id-pattern {text!r} must name each part once, as in '{{family}}_{{id}}'.")

    def parts(self, file: Path) -> dict[str, str]:
        """Split a file's name by the pattern, and return the text for each column.

        A name that does not fit the pattern is refused.
        """
        folders = file.parent.parts[len(file.parent.parts) - self.text.count("/") :]
        for name in (scan_name(file), file.name):
            if found := self.expression.search("/".join([*folders, name])):
                return {column: found[group] or "" for group, column in self.columns.items()}
        raise InputError(
            f"The name of {file} does not fit --id-pattern {self.text!r}. Rename it, or change the pattern."
        )


def darks_beside(white: Path) -> list[tuple[str, Path]]:
    """Return the role and path of the dark references that belong to the white reference ``white``, in its folder.

    The role ``whitedark`` (the dark scan for the white reference itself) comes before the role ``dark``.
    """
    _, scan = reference_role(scan_name(white)) or ("", "")
    found = _darks_in(white.parent, white.parent.stat().st_mtime_ns) if white.is_file() else {}
    return [(role, found[role, scan]) for role in ("whitedark", "dark") if (role, scan) in found]


@lru_cache(maxsize=8)
def _darks_in(folder: Path, changed: int) -> References:
    """Find a folder's dark references. ``changed`` (the folder's modification time) is only a cache key."""
    files = filter(is_cube, sorted(folder.glob("*[dD][aA][rR][kK]*")))
    return {role: find_header(file) or file for file in files if (role := reference_role(scan_name(file)))}


def _existing_path(flag: str, file: Path | str | None) -> Path | None:
    """Return the absolute path that was given for ``--flag``, or None if none was. A missing file is refused."""
    if file is None:
        return None
    if not Path(file).expanduser().exists():
        raise InputError(f"--{flag} {file} does not exist. Check the path.")
    return Path(os.path.abspath(Path(file).expanduser()))  # noqa: PTH100


def _scan_kind(file: Path) -> str:
    """Classify a scan's file as "cube", "photograph" or "spectrometer"."""
    if is_cube(file):
        return "cube"
    if file.suffix.lower() in PICTURE_SUFFIXES:
        return "photograph"
    suffix = file.suffix.lower()
    lacks_header = suffix in DATA_SUFFIXES and not find_header(file) and not is_text_spectrum(file)
    # A cube's data file without its header is still called a cube. An .sli file is a spectral library.
    return "cube" if lacks_header and suffix != ".sli" else "spectrometer"


def _expand_path(named: Path, notes: list[str]) -> Iterator[Path]:
    """Yield the scans that a file, folder or glob pattern stands for, and append the skipped files to ``notes``.

    A folder gives its cubes and spectrometer files. If it has none, it gives its most common other kind of file:
    pictures, text spectra or other programs' files.
    """
    path = Path(os.path.abspath(named))  # noqa: PTH100  (a link keeps its own name and neighbours)
    if not path.exists() and (matches := sorted(glob.glob(str(named)))):  # noqa: PTH207  (no shell on Windows)
        for match in matches:
            yield from _expand_path(Path(match), notes)
        return
    if not path.is_dir():
        yield path
        return
    kinds = defaultdict(list)
    for file in sorted(path.rglob("*"), key=natural_key):
        if not file.is_file() or any(part.startswith(".") for part in file.relative_to(path).parts):
            continue
        suffix = file.suffix.lower()
        if file.with_name(f".{file.stem}.hdr.hsinet").is_file():  # this marks a map that predict wrote
            kinds["other"].append(file)
        elif suffix == ".hdr":
            kinds["measured"].append(file)
        elif find_header(file):
            continue
        elif suffix in PICTURE_SUFFIXES:
            kinds["measured" if is_cube(file) else "picture"].append(file)
        elif suffix == ".mat" or suffix in UNSUPPORTED_FORMATS:
            kinds["foreign"].append(file)  # these are often only side products of the scans
        else:  # a data file without its header is reported as a failed scan, and not skipped
            lacks_header = suffix in DATA_SUFFIXES and suffix not in ("", ".dat", ".bin")
            kinds["measured" if lacks_header or is_spectrometer_file(file) else "other"].append(file)
    if not kinds["measured"]:
        for file in kinds.pop("other", []):
            kinds["text" if is_text_spectrum(file) else "other"].append(file)
        kinds["measured"] = kinds.pop(max(("picture", "text", "foreign"), key=lambda kind: len(kinds[kind])))
    measured = kinds.pop("measured")
    yield from measured
    others = [file for files in kinds.values() for file in files]
    if masks := list(filter(is_mask, others)):
        scans = {(file.parent, scan_name(file).lower()) for file in measured}
        used = {mask for mask in masks if _is_mask_of(mask, scan_name(mask).lower(), scans)}
        others = [file for file in others if file not in used]
    if others:
        notes.append(
            f"These files in {named} are not read as scans: {first_few(file.name for file in others)}."
        )


def _is_mask_of(file: Path, name: str, scans: set[tuple[Path, str]]) -> bool:
    """Whether ``file``, whose lower-case stem is ``name``, is the mask of one of ``scans`` (folder, name)."""
    return any(name.endswith(end) and (file.parent, name.removesuffix(end)) in scans for end in _MASK_ENDINGS)


def _is_derived(file: Path, name: str, present: set[tuple[Path, str]], mask: Path | None) -> bool:
    """Whether a file is not a sample of its own, but a mask or a Specim IQ camera's reflectance copy of a listed scan.

    ``name`` is the file's stem in lower case, ``present`` has the folder and name of every listed file, and ``mask`` is
    the path given as ``--mask``.
    """
    if _is_mask_of(file, name, present):
        return True
    if name.startswith("reflectance_"):
        return (file.parent.parent / "capture", name.removeprefix("reflectance_")) in present
    return file.parent == mask and any(folder != mask for folder, _ in present)


def _references_in(folder: Path, listed: list[Path]) -> tuple[References, set[str]]:
    """Return the white and dark references in a folder, and the names of its other cubes.

    A cube named only ``white`` or ``dark`` is a reference only if it is in ``listed``, the files that the user named.
    """
    references, scans = {}, set()
    named = {find_header(file) or file for file in listed}
    for file in sorted(folder.glob("*")):
        suffix = file.suffix.lower()
        if suffix != ".hdr" and (suffix not in TIFF_SUFFIXES or find_header(file) or not is_cube(file)):
            continue
        name = scan_name(file)
        role = reference_role(name)
        if not role:
            scans.add(reference_key(name))
        elif name.lower() not in ("white", "dark") or file in named:
            references[role] = file
    return references, scans


def _choose_reference(
    file: Path, role: str, references: References, scans: set[str], storage: Callable[[Path], object]
) -> Path | None:
    """Choose a scan's white or dark reference (``role``) among those of its folder; None if there is no clear choice.

    It is the reference named after this scan, or else the only one that is not named after another of ``scans``.
    ``storage`` gives a cube's number type and scale factor.
    """
    if paired := references.get((role, reference_key(scan_name(file)))):
        return paired
    shared = [
        found for (its_role, scan), found in references.items() if its_role == role and scan not in scans
    ]
    if len(shared) != 1:
        return None
    # A calibrated copy may lie beside the raw references. It has another number type or scale, and must not be
    # calibrated again.
    scan_storage = storage(file)
    reference_storage = storage(shared[0])
    return (
        shared[0] if scan_storage == reference_storage or None in (scan_storage, reference_storage) else None
    )


def _number_format(file: Path) -> object:
    """Return a cube's number type and scale factor, or None for a faulty cube, which is reported when it is read."""
    try:
        header = open_cube(file).header
    except (InputError, OSError):
        return None
    return header.dtype, header.scale


def _find_mask(file: Path, mask: Path | None, listing: Callable[[Path], dict[str, str]]) -> Path | None:
    """Return a scan's mask: the file ``mask``, or else a file named after the scan, or else None.

    That file is looked for in the folder ``mask``, or by default beside the scan. ``listing`` maps a folder to its
    file names, by their lower-case form.
    """
    if mask and not mask.is_dir():
        return mask
    folder = mask or file.parent
    name = scan_name(file)
    endings = _MASK_ENDINGS if folder == file.parent else (*_MASK_ENDINGS, "")
    for ending in endings:
        for suffix in _MASK_SUFFIXES:
            if found := listing(folder).get(f"{name}{ending}{suffix}".lower()):
                return folder / found
    return None
