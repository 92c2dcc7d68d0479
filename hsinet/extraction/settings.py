"""The settings of ``extract``, and their way into a record and out of it."""

from dataclasses import dataclass
from pathlib import Path

from hsinet.building import Config
from hsinet.errors import InputError, number, one_of, whole
from hsinet.formats.stored.settings import KIND, Settings
from hsinet.kinds import Kinds
from hsinet.parallel.launcher import LAUNCHER_KINDS

#: The ways to find regions in a scan, as a record names them. Only the one in use is imported.
ROI_KINDS = Kinds(
    {
        "auto": "hsinet.imaging.foreground.SampleOrWhole",
        "disc": "hsinet.imaging.discs.roi.DiscRoi",
        "foreground": "hsinet.imaging.foreground.Foreground",
        "mask": "hsinet.imaging.masks.Mask",
        "seedlings": "hsinet.imaging.seedlings.Seedlings",
        "whole": "hsinet.imaging.regions.Whole",
    },
    ("roi",),
)
PLAIN_SETTINGS = ("seed", "wavelengths", "scale", "saturation", "splice", "joins")


@dataclass(frozen=True)
class ExtractSettings:
    """How scans become rows, as ``configs/extract.yaml`` describes. ``roi`` and ``launcher`` are built later."""

    roi: Config
    launcher: Config
    seed: int
    wavelengths: list[float] | None
    scale: float | None
    saturation: float | None
    splice: bool
    joins: list[float] | None
    pixels: int | None = None

    @classmethod
    def of(cls, config: Config) -> "ExtractSettings":
        for name in ("scale", "saturation"):
            if config[name] is not None:
                number(name, config[name], least=1e-12)
        for name in ("wavelengths", "joins"):
            values = config[name]
            counted = isinstance(values, list) and (name == "joins" or len(values) == 2)
            if values is not None and not (counted and values == sorted(number(name, nm) for nm in values)):
                raise InputError(
                    f"{name}={values} must be rising wavelengths in nm, such as '{name}=[1000,1800]'."
                )
        one_of("splice", config["splice"], (True, False))
        whole("seed", config["seed"], least=0)
        pixels = None if config.get("pixels") is None else whole("pixels", config["pixels"])
        return cls(
            config["roi"],
            config["launcher"],
            **{name: config[name] for name in PLAIN_SETTINGS},
            pixels=pixels,
        )

    def recorded(self) -> Settings:
        """The settings as a record holds them."""
        built = {"roi": ROI_KINDS.stored(self.roi), "launcher": LAUNCHER_KINDS.stored(self.launcher)}
        return (
            {name: getattr(self, name) for name in PLAIN_SETTINGS}
            | built
            | ({"pixels": self.pixels} if self.pixels else {})
        )


def reopened(stored: Settings, file: Path, config_dir: Path | str | None) -> ExtractSettings:
    """A record's settings, in a form that is safe to build.

    Its scans are always read here: a cluster's settings hold addresses to connect to and commands to run.
    """
    if not (
        isinstance(stored, dict)
        and all(name in stored for name in PLAIN_SETTINGS)
        and all(isinstance(stored.get(name), dict) and stored[name] for name in ("roi", "launcher"))
    ):
        raise InputError(f"{file} lacks some settings. Delete it and extract again with --overwrite.")
    launcher = LAUNCHER_KINDS.trusting(config_dir).config(stored["launcher"], file)
    workers = launcher.get("workers") if stored["launcher"].get(KIND) == "local" else None
    roi = ROI_KINDS.trusting(config_dir).config(stored["roi"], file)
    if "_target_" not in roi:
        raise InputError(f"{file} names no kind of roi. Delete it and extract again with --overwrite.")
    return ExtractSettings.of(
        stored | {"roi": roi, "launcher": {"_target_": LAUNCHER_KINDS.path("local"), "workers": workers}}
    )
