"""Kinds: the stable names, such as ``pls``, by which stored files refer to classes.

A stored file never holds an import path that hsinet follows unchecked, so opening it cannot run unknown code.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from pydoc import locate
from typing import Any

from hsinet.building import REGISTERED_SOURCES, add_to_import_path
from hsinet.errors import InputError
from hsinet.formats.stored.settings import (
    CLASS,
    KIND,
    OWN,
    VERSION_1_KINDS,
    Settings,
    map_settings,
    replace_targets_by_kinds,
)


@dataclass(frozen=True)
class Kinds:
    """The classes that one type of stored file may name. It converts configs to stored settings, and back.

    Attributes:
        classes: hsinet's own classes, by kind. An import path stands for a class that is imported only when needed.
        config_groups: The subfolders of a ``--config-dir`` whose classes such a file may also name.
        trusted: The settings in those subfolders that name a user's own class.
    """

    classes: Mapping[str, Callable[..., Any] | str]
    config_groups: tuple[str, ...] = ()
    trusted: tuple[Settings, ...] = ()

    def with_user_classes(self, config_dir: Path | str | None) -> "Kinds":
        """Return a copy that also allows the user's classes: those named in ``config_dir`` or passed in Python."""
        found: list[Settings] = [
            {KIND: OWN, CLASS: path} for path in REGISTERED_SOURCES if "model" in self.config_groups
        ]
        if not config_dir:
            return replace(self, trusted=tuple(found))
        import yaml  # only a user's own configs need it

        root = add_to_import_path(config_dir)

        def collect(settings: Settings) -> Settings:
            if settings.get(KIND) == OWN:
                found.append(settings)
            return settings

        for group in self.config_groups:
            for file in (root / group).rglob("*.yaml"):
                map_settings(self.stored(yaml.safe_load(file.read_bytes())), collect)
        return replace(self, trusted=tuple(found))

    def stored(self, config: Any) -> Any:
        """Convert a config to the form in which files store it.

        Each ``_target_`` is replaced by the class's kind (its stable name, such as ``pls``). A node that already has a
        kind stays unchanged.
        """
        return replace_targets_by_kinds(config, self._kinds_by_path)

    @cached_property
    def _kinds_by_path(self) -> dict[str, str]:
        """The kind (a stable name, such as ``pls``) for each import path, of today and of version 1 files."""
        return VERSION_1_KINDS | {self.path(kind): kind for kind in self.classes}

    def config(self, stored: Any, source: object) -> Any:
        """Convert a file's stored settings to a config that is safe to build.

        Raise InputError if the settings could run unknown code. ``source`` names the file in that error.
        """
        if "${" in repr(stored):  # OmegaConf would evaluate it
            raise InputError(
                f"{source} has a setting with ${{...}} in it, which could run code, so it was not opened."
            )
        return map_settings(stored, lambda settings: self._with_target(settings, source))

    def path(self, kind: str) -> str:
        """Return the import path (``_target_``) of the class with this kind (a stable name, such as ``pls``)."""
        return _import_path(self.classes[kind])

    def class_of(self, kind: str) -> Any:
        """Import and return the class with this kind (a stable name, such as ``pls``)."""
        return locate(self.path(kind))

    def kind_of(self, known: type) -> str | None:
        """Return the kind (a stable name, such as ``pls``) of one of hsinet's classes, or None for any other."""
        return self.kind_at(_import_path(known))

    def kind_at(self, path: str) -> str | None:
        """Return the kind (a stable name, such as ``pls``) for an import path, or None if it is not hsinet's."""
        return self._kinds_by_path.get(path)

    def _with_target(self, settings: Settings, source: object) -> Settings:
        """Return one node of stored settings with a ``_target_`` in place of its kind (the class's stable name).

        The kind ``OWN`` marks a user's class. Raise InputError for a class that is neither hsinet's nor in ``trusted``.
        ``source`` names the file in that error.
        """
        if "_target_" in settings:
            raise _unknown_class_error(source, settings["_target_"])
        if KIND not in settings:
            return settings
        kind = str(settings[KIND])
        plain = {key: settings[key] for key in settings if key not in (KIND, CLASS)}
        if kind in self.classes and "_args_" not in settings:
            return plain | {"_target_": self.path(kind)}
        if kind != OWN:
            raise _unknown_class_error(source, kind)
        path = str(settings.get(CLASS))
        named = [trusted for trusted in self.trusted if trusted[CLASS] == path]
        # Hydra's helpers import whatever their argument names, so their arguments must match the user's config too.
        if not named or (path.startswith("hydra.") and settings not in named):
            raise _unknown_class_error(
                source,
                path,
                "If that code is yours, add --config-dir with the folder of configs that names it, or give the class "
                "to hsinet.load as model=.",
            )
        return plain | {"_target_": path}


def _import_path(known: Callable[..., Any] | str) -> str:
    """Return the dotted import path of a class or function. A string is taken to be one already."""
    return known if isinstance(known, str) else f"{known.__module__}.{known.__qualname__}"


def _unknown_class_error(
    source: object, name: object, advice: str = "Create the file again, or upgrade hsinet."
) -> InputError:
    """Return the error for a stored file ``source`` that names a class which hsinet does not trust."""
    return InputError(
        f"{source} names {str(name)[:200]!r}, which is not part of hsinet, so it was not opened. {advice}"
    )
