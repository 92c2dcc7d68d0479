"""The settings of ``extract`` on their way into a record, and out of it."""

from pathlib import Path

from hsinet.building import Config
from hsinet.errors import InputError
from hsinet.formats.stored.settings import KIND, Settings
from hsinet.imaging.discs.roi import DiscRoi
from hsinet.imaging.foreground import Foreground
from hsinet.imaging.masks import Mask
from hsinet.imaging.regions import Whole
from hsinet.imaging.seedlings import Seedlings
from hsinet.kinds import Kinds
from hsinet.parallel.launcher import LAUNCHER_KINDS

#: The ways to find regions in a scan, as a record names them.
ROI_KINDS = Kinds(
    {"disc": DiscRoi, "foreground": Foreground, "mask": Mask, "seedlings": Seedlings, "whole": Whole},
    ("roi",),
)
_PLAIN = ("seed", "wavelengths", "scale", "saturation", "splice", "joins")


def recorded(config: Config) -> Settings:
    """The settings as a record holds them."""
    return {
        name: (LAUNCHER_KINDS if name == "launcher" else ROI_KINDS).stored(value)
        for name, value in config.items()
    }


def reopened(stored: Settings, file: Path, config_dir: Path | str | None) -> Config:
    """A record's settings as a config that is safe to build.

    Its scans are always read here: a cluster's settings hold addresses to connect to and commands to run.
    """
    if not (
        isinstance(stored, dict)
        and all(name in stored for name in _PLAIN)
        and all(isinstance(stored.get(name), dict) and stored[name] for name in ("roi", "launcher"))
    ):
        raise InputError(f"{file} lacks some settings. Delete it and extract again with --overwrite.")
    launcher = LAUNCHER_KINDS.trusting(config_dir).config(stored["launcher"], file)
    workers = launcher.get("workers") if stored["launcher"].get(KIND) == "local" else None
    roi = ROI_KINDS.trusting(config_dir).config(stored["roi"], file)
    if "_target_" not in roi:
        raise InputError(f"{file} names no kind of roi. Delete it and extract again with --overwrite.")
    return stored | {"roi": roi, "launcher": {"_target_": LAUNCHER_KINDS.path("local"), "workers": workers}}
