"""Kinds: the names under which stored files ask for classes. Each package keeps the closed list of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from pydoc import locate
from typing import Any

from hsinet.building import GIVEN_CODE, importable
from hsinet.errors import InputError
from hsinet.formats.stored.settings import CLASS, KIND, OWN, VERSION_1_KINDS, Settings, rewritten, with_kinds


@dataclass(frozen=True)
class Kinds:
    """What one sort of stored file may name. It turns configs into stored settings, and back.

    Attributes:
        classes: hsinet's own classes, by kind. A ``_target_`` stands for one that is imported only when needed.
        config_groups: The folders of a ``--config-dir`` whose classes such a file may name too.
        trusted: The settings, in those folders, that name a class of the user's own.
    """

    classes: Mapping[str, Callable[..., Any] | str]
    config_groups: tuple[str, ...] = ()
    trusted: tuple[Settings, ...] = ()

    def trusting(self, config_dir: Path | str | None) -> "Kinds":
        """These kinds, and the classes that the user's own configs name or that were handed over in Python."""
        found: list[Settings] = [
            {KIND: OWN, CLASS: path} for path in GIVEN_CODE if "model" in self.config_groups
        ]
        if not config_dir:
            return replace(self, trusted=tuple(found))
        import yaml  # only a user's own configs need it

        root = importable(config_dir)

        def collect(settings: Settings) -> Settings:
            if settings.get(KIND) == OWN:
                found.append(settings)
            return settings

        for file in (file for group in self.config_groups for file in (root / group).rglob("*.yaml")):
            rewritten(self.stored(yaml.safe_load(file.read_bytes())), collect)
        return replace(self, trusted=tuple(found))

    def stored(self, config: Any) -> Any:
        """A config as a file may hold it. Settings that are stored already stay as they are."""
        return with_kinds(config, self._kinds_by_path)

    @cached_property
    def _kinds_by_path(self) -> dict[str, str]:
        return VERSION_1_KINDS | {self.path(kind): kind for kind in self.classes}

    def config(self, stored: Any, source: object) -> Any:
        """Stored settings as a config that is safe to build. ``source`` names their file in a refusal."""
        if "${" in repr(stored):  # OmegaConf would evaluate it
            raise InputError(f"{source} has a setting with ${{...}} in it, so it was not opened.")
        return rewritten(stored, lambda settings: self._with_target(settings, source))

    def path(self, kind: str) -> str:
        """Where a kind's class lives today, as a ``_target_``."""
        return _path(self.classes[kind])

    def class_of(self, kind: str) -> Any:
        return locate(self.path(kind))

    def kind_of(self, known: type) -> str | None:
        """The kind of one of hsinet's own classes, and None for any other."""
        return self.kind_at(_path(known))

    def kind_at(self, path: str) -> str | None:
        """As :meth:`kind_of`, for the dotted name of a class."""
        return self._kinds_by_path.get(path)

    def _with_target(self, settings: Settings, source: object) -> Settings:
        if "_target_" in settings:
            raise _foreign(source, settings["_target_"])
        if KIND not in settings:
            return settings
        kind = str(settings[KIND])
        plain = {key: settings[key] for key in settings if key not in (KIND, CLASS)}
        if kind in self.classes and "_args_" not in settings:
            return plain | {"_target_": self.path(kind)}
        if kind != OWN:
            raise _foreign(source, kind)
        path = str(settings.get(CLASS))
        named = [trusted for trusted in self.trusted if trusted[CLASS] == path]
        # Hydra's own helpers fetch whatever their argument names, so they are trusted only with the user's argument.
        if not named or (path.startswith("hydra.") and settings not in named):
            raise _foreign(
                source,
                path,
                "If that code is yours, add --config-dir with the folder of configs that names it, or give the class "
                "to hsinet.load as model=.",
            )
        return plain | {"_target_": path}


def _path(known: Callable[..., Any] | str) -> str:
    return known if isinstance(known, str) else f"{known.__module__}.{known.__qualname__}"


def _foreign(source: object, name: object, cure: str = "Make it again, or upgrade hsinet.") -> InputError:
    return InputError(
        f"{source} names {str(name)[:200]!r}, which is not part of hsinet, so it was not opened. {cure}"
    )
