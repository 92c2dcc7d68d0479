"""The ``hsinet`` program, which parses flags and calls one command. Slow imports wait until a command runs."""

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
from hsinet.cli.flags import split_files_and_settings
from hsinet.errors import InputError

_SWEEP_ADVICE = (
    "To try several values, use hsinet sweep, as in: hsinet sweep TABLE --target COL model=mlp model.lr=0.01,0.001. "
    "The sweep scores the best value on groups that were not used to choose it."
)
_ADVICE_BY_HYDRA_FLAG = {
    "--multirun": _SWEEP_ADVICE,
    "-m": _SWEEP_ADVICE,
    "--cfg": "Use --show-config.",
    "--resolve": "Use --show-config.",
}


def main() -> None:
    """Run the command line. An input error or a file error prints a short message and exits with status 2."""
    # Importing PyTorch and Lightning creates a million long-lived objects. Repeated garbage collections over
    # them, and one more at exit, would take about a second.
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
    """The group of all commands. It checks the arguments before a command runs."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Find the command, refuse a flag or setting that is given twice, and handle ``--show-config``.

        A command that has a config file gets the ``--show-config`` flag here. With that flag, the settings are printed
        and the program exits.
        """
        name, command, words = super().resolve_command(ctx, args)
        if command is None:
            return name, command, words
        if Path(configs.__file__).with_name(f"{name}.yaml").is_file():
            command.params.append(_show_config_flag())
        parser = command.make_parser(command.context_class(command, ctx, name))
        try:
            values, _, given = parser.parse_args(list(words))
        except Exception as error:
            flag = getattr(error, "option_name", "")
            if flag in _ADVICE_BY_HYDRA_FLAG:
                raise InputError(f"There is no {flag} flag. {_ADVICE_BY_HYDRA_FLAG[flag]}") from None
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
        settings = split_files_and_settings(arguments)[1]
        _refuse_repeated_settings(settings)
        if values.get("show_config") and not values.get("help"):
            _show_config(str(name), values, settings)
        return name, command, words


def _refuse_repeated_settings(settings: list[str]) -> None:
    """Refuse a setting that is given twice with different values. Hydra would silently keep the last."""
    earlier: dict[str, str] = {}
    for setting in settings:
        key = setting.lstrip("+").partition("=")[0]
        if earlier.setdefault(key, setting) != setting:
            raise InputError(
                f"{key} is set twice: {earlier[key]} and {setting}. Keep one. "
                "To try several values, use hsinet sweep with commas between them, as in model.lr=0.01,0.001."
            )


def _show_config_flag() -> Any:
    """Return the ``--show-config`` option. Typer builds options only from a function, hence the dummy command."""
    option = typer.Option(
        "--show-config", expose_value=False, help="Print the settings that would be used, and stop."
    )
    holder = typer.Typer(add_completion=False)

    @holder.command()
    def with_flag(show_config: Annotated[bool, option] = False) -> None: ...

    return typer.main.get_command(holder).params[0]


def _show_config(command: str, values: dict[str, Any], settings: list[str]) -> None:
    """Print a command's resolved settings as YAML, and exit. ``values`` holds the parsed flags."""
    from hsinet.config.space import config_as_yaml

    if values.get("suite"):
        raise InputError(
            "--show-config shows the settings for one table. Leave out --suite, and type that table's settings."
        )
    print(config_as_yaml(command, settings, values.get("model") or (), values.get("config_dir")), end="")
    raise typer.Exit


app = typer.Typer(
    cls=_Commands,
    callback=progress.log_to_stderr,
    help="Predict traits from hyperspectral scans, and rank the families of a breeding trial. "
    "Models are validated on families that they never saw.\n\n"
    "Flags (such as --target) name your files and columns. Settings (key=value, such as model=pls) choose the "
    "method.\n\nTo start, run: hsinet demo",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _commands in (scans, training, lab, trials):
    app.add_typer(_commands.app)
