"""What a scan's file name says: its id, the parts that a pattern picks out, and whether it is a reference."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hsinet.errors import InputError
from hsinet.formats.cubes.files import cube_name, header_of

# Each habit gives the role, and the name of the scan that the reference was taken for.
_REFERENCES = (
    r"(?:(?P<scan>.*)[_-])?(?P<role>white|dark)calibration",  # PSI
    r"(?P<role>whitedark|white|dark)ref(?:_(?P<scan>.*))?",  # Specim
    r"(?P<role>white|dark)(?:[_ -]?(?:reference|ref)(?:[_ -](?P<scan>.*))?)?",  # Headwall, and by hand
)


def scan_name(file: Path) -> str:
    header = header_of(file)
    return cube_name(header) if header else file.stem


def reference_role(name: str) -> tuple[str, str] | None:
    """For a reference's name, "white", "dark" or "whitedark", and the scan that it names ("" for none)."""
    for habit in _REFERENCES:
        if found := re.fullmatch(habit, name.lower()):
            return found["role"], found["scan"] or ""
    return None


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
        self.text, self.columns = text, {}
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
