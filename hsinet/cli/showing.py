"""``--show-config``, which every command with a config file has, and the answers to Hydra's own flags."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Annotated, Any

import typer

from hsinet.cli.scans import files_and_settings
from hsinet.errors import InputError

_FLAG = typer.Option(
    "--show-config", expose_value=False, help="Print the settings that would be used, and stop."
)
_SWEEP = (
    "To try several values, use hsinet sweep, as in: hsinet sweep TABLE --target COL model=mlp model.lr=0.01,0.001. "
    "It scores the choice on groups that had no say in it."
)
_HYDRAS = {
    "--multirun": _SWEEP,
    "-m": _SWEEP,
    "--cfg": "Use --show-config.",
    "--resolve": "Use --show-config.",
}


def add_flag(name: str, command: Any) -> None:
    if (files("hsinet.configs") / f"{name}.yaml").is_file():
        holder = typer.Typer(add_completion=False)
        holder.command()(_with_flag)
        command.params.append(typer.main.get_command(holder).params[0])


def _with_flag(show_config: Annotated[bool, _FLAG] = False) -> None:
    """Typer makes a flag only from a function's signature."""


def explain_unknown(flag: str | None) -> None:
    if flag in _HYDRAS:
        raise InputError(f"There is no {flag}. {_HYDRAS[flag]}")


def show_config(name: str, values: Mapping[str, Any], arguments: Sequence[str]) -> None:
    """Print the settings, and end the program. ``values`` holds the flags, and ``arguments`` the other words."""
    from hsinet.config.space import shown_config

    if values.get("suite"):
        raise InputError(
            "--show-config shows one table's settings. Leave out --suite, and type those of a table."
        )
    overrides = files_and_settings(list(arguments))[1]
    print(shown_config(name, overrides, values.get("model") or (), values.get("config_dir")), end="")
    raise typer.Exit
