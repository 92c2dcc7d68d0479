"""From the files and folders that a user names to the scans among them, each with its references."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from hsinet.errors import InputError, some
from hsinet.formats.cubes.files import DATA_SUFFIXES, cube_name, header_of, is_cube, open_cube
from hsinet.formats.cubes.tiff import TIFF_SUFFIXES
from hsinet.formats.pictures import PICTURE_SUFFIXES
from hsinet.formats.spectrometers import is_spectrometer_file, is_text_spectrum
from hsinet.formats.spectrometers.spectrum import UNREAD
from hsinet.formats.text import natural_key

# Each habit gives the role, and the name of the scan that the reference was taken for.
_REFERENCES = (
    r"(?:(?P<scan>.*)[_-])?(?P<role>white|dark)calibration",  # PSI
    r"(?P<role>whitedark|white|dark)ref(?:_(?P<scan>.*))?",  # Specim
    r"(?P<role>white|dark)(?:[_ -]?(?:reference|ref)(?:[_ -](?P<scan>.*))?)?",  # Headwall, and by hand
)
TABLE_SUFFIXES = (
    ".csv", ".tsv", ".tab", ".txt", ".gz", ".bz2", ".xz", ".zip", ".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".pq",
)  # fmt: skip
_DRAFT_SUFFIXES = (".tmp", ".part", ".partial", ".filepart", ".crdownload", ".bak")
_MASK_ENDINGS = ("_mask", "-mask", ".mask", "_labels")
_MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".npy", ".hdr")
References = dict[tuple[str, str], Path]  # by role and by the scan that they name


@dataclass(frozen=True)
class ScanFiles:
    """One scan and the files that go with it."""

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
    """The scans by unique name, with absolute paths, and notes on what was passed over."""
    given = {
        flag: _existing(flag, file) for flag, file in {"white": white, "dark": dark, "mask": mask}.items()
    }
    notes: list[str] = []
    files = {}
    for file in (path for name in named for path in _expanded(Path(name).expanduser(), notes)):
        files[(header_of(file) or file).resolve()] = file
    for file in filter(None, given.values()):
        files.pop((header_of(file) or file).resolve(), None)
    listed = {file: scan_name(file).lower() for file in files.values()}
    present = {(file.parent, name) for file, name in listed.items()}
    references = [file for file, name in listed.items() if reference_role(name) and is_cube(file)]
    derived = [file for file, name in listed.items() if _is_derived(file, name, present, given["mask"])]
    set_aside = {*references, *derived}
    scans = [file for file in listed if file not in set_aside]
    if not scans and references and not any(Path(name).is_dir() for name in named):
        notes.append("Only references were named, so they are read as they are, without calibration.")
        scans = references
    elif set_aside:
        notes.append(
            f"References and masks are not samples: {some(file.name for file in references + derived)}."
        )
    if not scans:
        raise InputError(
            f"There is no cube, photograph or spectrometer file to read in {some(map(str, named))}."
        )
    sources = {}
    in_folder = cache(lambda folder: _references_in(folder, references))
    storage = cache(_storage)
    listing = cache(lambda folder: {entry.name.lower(): entry.name for entry in folder.glob("*")})
    for name, file in zip(unique_names(scans), scans, strict=True):
        kind = _kind(file)
        found = {}
        if kind == "cube" and scans is not references:
            for role in ("white", "dark"):
                found[role] = given[role] or _reference_for(file, role, *in_folder(file.parent), storage)
        sources[name] = ScanFiles(file, kind, mask=_mask_for(file, given["mask"], listing), **found)
    if (white or dark) and not any(source.kind == "cube" for source in sources.values()):
        raise InputError("--white and --dark are for cubes, and none of these files is one. Leave them out.")
    return sources, notes


def scan_name(file: Path) -> str:
    header = header_of(file)
    return cube_name(header) if header else file.stem


def reference_role(name: str) -> tuple[str, str] | None:
    """For a reference's name, "white", "dark" or "whitedark", and the scan that it names ("" for none)."""
    for habit in _REFERENCES:
        if found := re.fullmatch(habit, name.lower()):
            return found["role"], found["scan"] or ""
    return None


def is_mask(file: Path) -> bool:
    """Whether a file is named like a scan's mask."""
    is_image = file.suffix.lower() in _MASK_SUFFIXES or header_of(file) is not None
    return is_image and scan_name(file).lower().endswith(_MASK_ENDINGS)


def may_hold_spectra(file: Path, takes_pictures: bool) -> bool:
    """Whether a file's name is that of a table, a cube or a spectrometer's file; or of a picture, if those count."""
    suffix = file.suffix.lower()
    if suffix in PICTURE_SUFFIXES and suffix not in TIFF_SUFFIXES:
        return takes_pictures
    if suffix in _DRAFT_SUFFIXES:
        return False
    known = (*TABLE_SUFFIXES, *TIFF_SUFFIXES, *DATA_SUFFIXES, *UNREAD, ".hdr")
    return suffix in known or is_spectrometer_file(file) or is_text_spectrum(file)


def reference_key(name: str) -> str:
    """A scan's name as its references give it."""
    return re.sub(r"[_-]data$", "", name.lower())


def unique_names(files: Sequence[Path]) -> list[str]:
    """Each file's stem; where two share one, with the suffix or as many folders as tell them apart."""
    names = [scan_name(file) for file in files]
    siblings = Counter((file.parent, name) for file, name in zip(files, names, strict=True))
    names = [
        file.name if siblings[file.parent, name] > 1 else name
        for file, name in zip(files, names, strict=True)
    ]
    for depth in range(max((len(file.parents) for file in files), default=0)):
        if len(counts := Counter(names)) == len(names):
            break
        for i, file in enumerate(files):
            if counts[names[i]] > 1 and depth < len(file.parents) - 1:
                names[i] = f"{file.parents[depth].name}/{names[i]}"
    return names


class IdPattern:
    """A pattern that splits file names into columns.

    ``{family}_{tree}_*``: each ``{name}`` becomes a column, ``{id}`` the id, and ``*`` skips any text.

    A pattern with slashes takes in folders too. One with named groups is a regular expression instead.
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
            raise InputError(f"--id-pattern {text!r} is not a regular expression: {error}.") from None
        self.columns = self.columns or {name: name for name in self.expression.groupindex}
        if not self.columns or len(set(self.columns.values())) < len(self.columns):
            raise InputError(f"--id-pattern {text!r} must name each part once, as in '{{family}}_{{id}}'.")

    def parts(self, file: Path) -> dict[str, str]:
        folders = file.parent.parts[len(file.parent.parts) - self.text.count("/") :]
        for name in (scan_name(file), file.name):
            if found := self.expression.search("/".join([*folders, name])):
                return {column: found[group] or "" for group, column in self.columns.items()}
        raise InputError(
            f"The name of {file} does not fit --id-pattern {self.text!r}. Rename it, or change the pattern."
        )


def darks_beside(white: Path) -> list[tuple[str, Path]]:
    """The darks that are named like a white reference, with their roles: ``whitedark`` first, then ``dark``."""
    _, scan = reference_role(scan_name(white)) or ("", "")
    found = _darks_in(white.parent, white.parent.stat().st_mtime_ns) if white.is_file() else {}
    return [(role, found[role, scan]) for role in ("whitedark", "dark") if (role, scan) in found]


@lru_cache(maxsize=8)
def _darks_in(folder: Path, changed: int) -> References:
    files = filter(is_cube, sorted(folder.glob("*[dD][aA][rR][kK]*")))
    return {role: header_of(file) or file for file in files if (role := reference_role(scan_name(file)))}


def _existing(flag: str, file: Path | str | None) -> Path | None:
    if file is None:
        return None
    if not Path(file).expanduser().exists():
        raise InputError(f"--{flag} {file} does not exist.")
    return Path(os.path.abspath(Path(file).expanduser()))  # noqa: PTH100


def _kind(file: Path) -> str:
    if is_cube(file):
        return "cube"
    if file.suffix.lower() in PICTURE_SUFFIXES:
        return "photograph"
    lost = file.suffix.lower() in DATA_SUFFIXES and not header_of(file) and not is_text_spectrum(file)
    return "cube" if lost and file.suffix.lower() != ".sli" else "spectrometer"


def _expanded(named: Path, notes: list[str]) -> Iterator[Path]:
    """A file as it is. Of a folder, its cubes and spectrometer files; failing those, its commonest other kind."""
    path = Path(os.path.abspath(named))  # noqa: PTH100  (a link keeps its own name and neighbours)
    if not path.exists() and (matches := sorted(glob.glob(str(named)))):  # noqa: PTH207  (no shell on Windows)
        for match in matches:
            yield from _expanded(Path(match), notes)
        return
    if not path.is_dir():
        yield path
        return
    kinds = defaultdict(list)
    for file in sorted(path.rglob("*"), key=natural_key):
        if not file.is_file() or any(part.startswith(".") for part in file.relative_to(path).parts):
            continue
        suffix = file.suffix.lower()
        if file.with_name(f".{file.stem}.hdr.hsinet").is_file():  # the receipt of a map that predict wrote
            kinds["other"].append(file)
        elif suffix == ".hdr":
            kinds["measured"].append(file)
        elif header_of(file):
            continue
        elif suffix in PICTURE_SUFFIXES:
            kinds["measured" if is_cube(file) else "picture"].append(file)
        elif suffix == ".mat" or suffix in UNREAD:  # these lie beside scans as often as they are scans
            kinds["foreign"].append(file)
        else:  # a data file that has lost its header is a scan that fails, not one to pass over
            lost = suffix in DATA_SUFFIXES and suffix not in ("", ".dat", ".bin")
            kinds["measured" if lost or is_spectrometer_file(file) else "other"].append(file)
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
    if passed := [file.name for file in others]:
        notes.append(f"Passed over in {named}: {some(passed)}.")


def _is_mask_of(file: Path, name: str, scans: set[tuple[Path, str]]) -> bool:
    """Whether a file's ``name`` is that of a mask for one of the ``scans``. Names are in lower case."""
    return any(name.endswith(end) and (file.parent, name.removesuffix(end)) in scans for end in _MASK_ENDINGS)


def _is_derived(file: Path, name: str, present: set[tuple[Path, str]], mask: Path | None) -> bool:
    """A scan's mask, or the Specim IQ's own reflectance of a capture that is here too."""
    if _is_mask_of(file, name, present):
        return True
    if name.startswith("reflectance_"):
        return (file.parent.parent / "capture", name.removeprefix("reflectance_")) in present
    return file.parent == mask and any(folder != mask for folder, _ in present)


def _references_in(folder: Path, listed: list[Path]) -> tuple[References, set[str]]:
    """A folder's references, and its scans' keys. A bare ``white`` or ``dark`` counts only if listed."""
    references, scans = {}, set()
    named = {header_of(file) or file for file in listed}
    for file in sorted(folder.glob("*")):
        suffix = file.suffix.lower()
        if suffix != ".hdr" and (suffix not in TIFF_SUFFIXES or header_of(file) or not is_cube(file)):
            continue
        name = scan_name(file)
        if not (role := reference_role(name)):
            scans.add(reference_key(name))
        elif name.lower() not in ("white", "dark") or file in named:
            references[role] = file
    return references, scans


def _reference_for(
    file: Path, role: str, references: References, scans: set[str], storage: Callable[[Path], object]
) -> Path | None:
    """The reference that names this scan, or else the folder's only one that names no other scan."""
    if paired := references.get((role, reference_key(scan_name(file)))):
        return paired
    shared = [
        found for (its_role, scan), found in references.items() if its_role == role and scan not in scans
    ]
    if len(shared) != 1:
        return None
    # A calibrated copy may lie beside the raw references. It is stored otherwise, and is not calibrated again.
    ours, theirs = storage(file), storage(shared[0])
    return shared[0] if ours == theirs or None in (ours, theirs) else None


def _storage(file: Path) -> object:
    """A cube's number type and scale factor. None if it is faulty, which is said when it is read."""
    try:
        header = open_cube(file).header
    except (InputError, OSError):
        return None
    return header.dtype, header.scale


def _mask_for(file: Path, mask: Path | None, listing: Callable[[Path], dict[str, str]]) -> Path | None:
    if mask and not mask.is_dir():
        return mask
    folder, name = mask or file.parent, scan_name(file)
    endings = _MASK_ENDINGS if folder == file.parent else (*_MASK_ENDINGS, "")
    tried = (name + ending + suffix for ending in endings for suffix in _MASK_SUFFIXES)
    return next((folder / found for guess in tried if (found := listing(folder).get(guess.lower()))), None)
