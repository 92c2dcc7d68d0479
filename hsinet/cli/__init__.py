"""The ``hsinet`` program: flags in, one command called. Nothing heavy is imported until a command runs."""

import atexit
import gc
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from hsinet import configs, progress
from hsinet.cli import lab, scans, training, trials
from hsinet.cli.flags import files_and_settings
from hsinet.errors import InputError

_SWEEP = (
    "To try several values, use hsinet sweep, as in: hsinet sweep TABLE --target COL model=mlp model.lr=0.01,0.001. "
    "It scores the choice on groups that had no say in it."
)
_HYDRA_FLAGS = {
    "--multirun": _SWEEP,
    "-m": _SWEEP,
    "--cfg": "Use --show-config.",
    "--resolve": "Use --show-config.",
}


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


class _Commands(TyperGroup):
    """The program's commands, with what they all do before they run."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Find the command, refuse what was given twice, and answer ``--show-config``."""
        name, command, words = super().resolve_command(ctx, args)
        if command is None:
            return name, command, words
        if Path(configs.__file__).with_name(f"{name}.yaml").is_file():
            command.params.append(_show_config_flag())
        parser = command.make_parser(command.context_class(command, ctx, name))
        try:
            values, _, given = parser.parse_args(list(words))
        except Exception as error:
            if (flag := getattr(error, "option_name", None)) in _HYDRA_FLAGS:
                raise InputError(f"There is no {flag}. {_HYDRA_FLAGS[flag]}") from None
            raise
        arguments: list[str] = []
        for parameter, count in Counter(given).items():
            if parameter.param_type_name == "argument":
                value = values[str(parameter.name)]
                listed = value if isinstance(value, tuple) else [value]
                arguments += [word for word in listed if isinstance(word, str)]
            elif count > 1 and not parameter.multiple and not getattr(parameter, "is_flag", False):
                raise InputError(
                    f"{parameter.opts[0]} takes one value, and was given {count} times. Keep one."
                )
        settings = files_and_settings(arguments)[1]
        _refuse_repeated(settings)
        if values.get("show_config") and not values.get("help"):
            _show_config(str(name), values, settings)
        return name, command, words


def _refuse_repeated(settings: list[str]) -> None:
    """Refuse a setting that is given twice. Hydra would keep the last."""
    earlier: dict[str, str] = {}
    for setting in settings:
        key = setting.lstrip("+").partition("=")[0]
        if earlier.setdefault(key, setting) != setting:
            raise InputError(
                f"{key} is set twice: {earlier[key]} and {setting}. Keep one. "
                "To try several values, give them to hsinet sweep with commas between."
            )


def _show_config_flag() -> Any:
    """``--show-config``. Typer makes a flag only from a function's signature."""
    option = typer.Option(
        "--show-config", expose_value=False, help="Print the settings that would be used, and stop."
    )
    holder = typer.Typer(add_completion=False)

    @holder.command()
    def with_flag(show_config: Annotated[bool, option] = False) -> None: ...

    return typer.main.get_command(holder).params[0]


def _show_config(command: str, values: dict[str, Any], settings: list[str]) -> None:
    """Print the settings, and end the program. ``values`` holds the flags."""
    from hsinet.config.space import shown_config

    if values.get("suite"):
        raise InputError(
            "--show-config shows one table's settings. Leave out --suite, and type those of a table."
        )
    print(shown_config(command, settings, values.get("model") or (), values.get("config_dir")), end="")
    raise typer.Exit


app = typer.Typer(
    cls=_Commands,
    callback=progress.speak,
    help="From hyperspectral scans to families worth keeping, validated on families the model never saw.\n\n"
    "Flags name your files and columns. Settings (key=value, such as model=pls) choose the method.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _commands in (scans, training, lab, trials):
    app.add_typer(_commands.app)
