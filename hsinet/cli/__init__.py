"""The ``hsinet`` program: flags in, one command called. Nothing heavy is imported until a command runs.

A module here that has a Typer ``app`` is found by itself, and its commands join the program's.
"""

import atexit
import gc
import os
import pkgutil
import sys
from collections import Counter
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup

import hsinet
from hsinet.cli import scans, showing
from hsinet.errors import InputError


class _Commands(TyperGroup):
    """The program's commands. Each is also a Python function, and they are listed in the order of those."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name, command in self.commands.items():
            showing.add_flag(name, command)

    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(self.commands, key=hsinet.__all__.index)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Also refuses a flag or a setting that is given twice. Typer and Hydra would keep the last."""
        name, command, words = super().resolve_command(ctx, args)
        if command is not None:
            parser = command.make_parser(command.context_class(command, ctx, name))
            try:
                values, _, given = parser.parse_args(list(words))
            except Exception as error:
                showing.explain_unknown(getattr(error, "option_name", None))
                raise
            for parameter, count in Counter(given).items():
                if parameter.nargs == -1 and isinstance(listed := values[str(parameter.name)], tuple):
                    _refuse_repeated(scans.files_and_settings(list(listed))[1])
                elif count > 1 and not parameter.multiple and not getattr(parameter, "is_flag", False):
                    raise InputError(
                        f"{parameter.opts[0]} takes one value, and was given {count} times. Keep one."
                    )
            if values.get("show_config") and not values.get("help"):
                typed = (
                    values.get(str(one.name)) for one in command.params if one.param_type_name == "argument"
                )
                listed = [
                    word for value in typed for word in (value if isinstance(value, tuple) else [value])
                ]
                showing.show_config(str(name), values, [word for word in listed if isinstance(word, str)])
        return name, command, words


def _refuse_repeated(settings: list[str]) -> None:
    earlier: dict[str, str] = {}
    for setting in settings:
        key = setting.lstrip("+").partition("=")[0]
        if earlier.setdefault(key, setting) != setting:
            raise InputError(
                f"{key} is set twice: {earlier[key]} and {setting}. Keep one. "
                "To try several values, give them to hsinet sweep with commas between."
            )


app = typer.Typer(
    cls=_Commands,
    help="From hyperspectral scans to families worth keeping, validated on families the model never saw.\n\n"
    "Flags name your files and columns. Settings (key=value, such as model=pls) choose the method.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in pkgutil.iter_modules(__path__, f"{__name__}."):
    if commands := getattr(import_module(module.name), "app", None):
        app.add_typer(commands)


@app.callback()
def _speak() -> None:
    from hsinet import progress

    progress.speak()


def main() -> None:
    """Run a command. A user's mistake or a failing disk ends in a few lines and status 2."""
    # Importing PyTorch and Lightning makes a million lasting objects. Searching them for garbage, again and
    # again and once more at exit, would take about a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # large tensors on huge pages, as NumPy's are
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
