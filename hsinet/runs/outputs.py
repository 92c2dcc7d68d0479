"""A file at ``--out`` is replaced unasked only if it is exactly what the same command wrote there."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hsinet.errors import InputError
from hsinet.formats.atomic import checksum, claim, destination, flush, naming, replacing
from hsinet.runs.folder import check_outside_runs

FORMAT_VERSION = 1


class Output:
    """The file that a command writes, with any that go beside it. Their checksums stay in a hidden receipt.

    Make it before the work starts, so that a refusal is quick::

        output = Output(out, "sample", overwrite, inputs=[table])
        ...
        with output.writing() as draft:
            write_table(picks, draft)

    Args:
        out: The file that the user named.
        command: What writes it. One command never replaces another's file unasked.
        overwrite: Replace any file but an input, or one that a run wrote.
        inputs: What the command reads. Those that are not paths are passed over.
    """

    def __init__(self, out: Path | str, command: str, overwrite: bool, inputs: Iterable[object] = ()) -> None:
        self.path, self._command, self._overwrite = Path(out), command, overwrite
        self._inputs = [Path(file) for file in inputs if isinstance(file, str | Path) and Path(file).exists()]
        self._receipt = self.path.parent / f".{self.path.name}.hsinet"
        destination(out)
        self.check([self.path])

    def check(self, files: Iterable[Path]) -> None:
        """Refuse if one of these files, which lie beside ``out``, may not be replaced."""
        written = self._written()
        for file in filter(os.path.lexists, files):
            if file.is_dir():
                raise InputError(f"{file} is a folder. Name a file with --out.")
            if file.exists() and any(map(file.samefile, self._inputs)):
                raise InputError(f"{file} is an input of this command. Choose another --out.")
            check_outside_runs(file)
            if self._overwrite:
                continue
            plain = file.is_file() and not file.is_symlink()
            if plain and (not file.stat().st_size or checksum(file) in written.get(file.name, ())):
                continue
            reason = "was changed after" if file.name in written else "exists, with no record that"
            raise InputError(
                f"{file} {reason} {self._command} wrote it. Choose another --out, or add --overwrite."
            )

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield ``out``'s name in a hidden folder. What is written there moves out if the block ends well."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        drafts = self.path.with_name(f".{self.path.name}.partial")
        with naming(self.path), claim(self.path):
            shutil.rmtree(drafts, ignore_errors=True)
            drafts.mkdir()
            try:
                yield drafts / self.path.name
                self._publish(sorted(drafts.iterdir(), key=lambda draft: draft.name == self.path.name))
            finally:
                shutil.rmtree(drafts, ignore_errors=True)

    def _publish(self, drafts: list[Path]) -> None:
        for draft in drafts:
            flush(draft)
        old, new = self._written(), {draft.name: [checksum(draft)] for draft in drafts}
        self.check(self.path.with_name(name) for name in new)  # they may have been edited meanwhile
        # Both are recorded first, so that after a kill between two moves every file is still known.
        self._record(old | {name: old.get(name, []) + new[name] for name in new})
        for draft in drafts:
            draft.replace(self.path.with_name(draft.name))
        self._record(old | new)

    def _written(self) -> dict[str, list[str]]:
        """Checksums by file name. A receipt that is missing, damaged or newer vouches for nothing."""
        with suppress(AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError):
            receipt = json.loads(self._receipt.read_bytes())
            if (receipt["format_version"], receipt["command"]) == (FORMAT_VERSION, self._command):
                return {name: list(checksums) for name, checksums in receipt["files"].items()}
        return {}

    def _record(self, files: dict[str, list[str]]) -> None:
        receipt = {"format_version": FORMAT_VERSION, "command": self._command, "files": files}
        with replacing(self._receipt) as draft:
            draft.write_text(json.dumps(receipt, indent=1) + "\n", encoding="utf-8")
