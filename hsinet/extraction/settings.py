"""The settings of ``extract``: how they are checked, stored beside a table (in its *record*), and read back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hsinet.building import Config
from hsinet.errors import InputError, check_choice, check_integer, check_number
from hsinet.formats.bands import SHORTEST_NM
from hsinet.formats.cubes.band_names import wavelength_from_name
from hsinet.formats.stored.settings import KIND, Settings
from hsinet.idle import IdleRule
from hsinet.imaging.indices import index_names
from hsinet.kinds import Kinds
from hsinet.parallel.launcher import LAUNCHER_KINDS

#: The ways to find regions in a scan, as a record names them. Only the one in use is imported.
ROI_KINDS = Kinds(
    {
        "auto": "hsinet.imaging.foreground.SampleOrWhole",
        "disc": "hsinet.imaging.discs.roi.DiscRoi",
        "foreground": "hsinet.imaging.foreground.Foreground",
        "mask": "hsinet.imaging.masks.Mask",
        "objects": "hsinet.imaging.objects.roi.Objects",
        "plots": "hsinet.extraction.plots.Plots",
        "seedlings": "hsinet.imaging.seedlings.Seedlings",
        "whole": "hsinet.imaging.regions.Whole",
    },
    ("roi",),
)
# A record holds these only if they are set, so that it still equals a record from an earlier release.
BAND_SETTINGS = ("band_axis", "band_wavelengths")
# Every record holds these.
PLAIN_SETTINGS = ("seed", "wavelengths", "scale", "saturation", "splice", "joins")


@dataclass(frozen=True)
class ExtractSettings:
    """The checked settings of ``extract``, which ``configs/extract.yaml`` explains.

    ``roi`` and ``launcher`` are still configs, from which the objects are built later.
    """

    roi: Config
    launcher: Config
    seed: int
    wavelengths: list[float] | None
    scale: float | None
    saturation: float | None
    splice: bool
    joins: list[float] | None
    pixels: int | None = None
    indices: list[str] | None = None
    band_axis: str | None = None
    band_wavelengths: list[float | str] | None = None
    # Each rule refuses settings that the user typed but that would have no effect.
    idle_rules = (
        IdleRule(
            "roi roi.* pixels",
            lambda use: use.lacks("images"),
            "on spectrometer files, which have no pixels.",
            unless="roi=auto roi=whole pixels=null",
        ),
        IdleRule(
            "pixels", lambda use: use.has("maps"), "on maps, which use every pixel.", unless="pixels=null"
        ),
        IdleRule(
            "scale saturation",
            lambda use: use.lacks("cubes"),
            "except on cubes.",
            unless="scale=null saturation=null",
        ),
        IdleRule(
            "band_wavelengths",
            lambda use: use.lacks("images"),
            "on spectrometer files.",
            unless="band_wavelengths=null",
        ),
        IdleRule(
            "band_axis",
            lambda use: use.lacks("stacks"),
            "except on TIFFs of several pages.",
            unless="band_axis=null",
        ),
        IdleRule(
            "scale",
            lambda use: use.lacks("uncalibrated"),
            "on scans that have a white reference.",
            unless="scale=null",
        ),
        IdleRule(
            "splice joins",
            lambda use: use.lacks("spectrometer"),
            "except on spectrometer files.",
            unless="splice=false joins=null",
        ),
        IdleRule(
            "splice=false", lambda use: use["joins"] is not None, "with joins, which implies splice=true."
        ),
        IdleRule(
            "seed",
            lambda use: (use.has("centroids") or use["roi.clusters"] is None) and use["pixels"] is None,
            "unless roi=seedlings learns its centroids, or pixels= samples pixels.",
        ),
        IdleRule(
            "launcher launcher.*",
            lambda use: use.has("maps"),
            "on maps, which are made one after another.",
            unless="launcher=local",
        ),
        IdleRule(
            "roi.clusters",
            lambda use: use.has("centroids"),
            "with --centroids, since the centroids are then read and not learnt.",
        ),
        IdleRule(
            "roi.plants",
            lambda use: use.lacks("centroids"),
            "without a file of centroids. Add --centroids.",
            unless="roi.plants=null",
        ),
    )

    @classmethod
    def from_config(cls, config: Config) -> "ExtractSettings":
        """Check the composed config of ``extract``, and return its settings. Raises ``InputError`` for a bad value."""
        for name in ("scale", "saturation"):
            if config[name] is not None:
                check_number(name, config[name], least=1e-12)
        for name in ("wavelengths", "joins"):
            values = config[name]
            has_right_length = isinstance(values, list) and (name == "joins" or len(values) == 2)
            if values is not None and not (
                has_right_length and values == sorted(check_number(name, nm) for nm in values)
            ):
                raise InputError(
                    f"{name}={values} must be rising wavelengths in nm, such as '{name}=[1000,1800]'."
                )
        check_choice("splice", config["splice"], (True, False))
        check_integer("seed", config["seed"], least=0)
        pixels = None if config.get("pixels") is None else check_integer("pixels", config["pixels"])
        return cls(
            config["roi"],
            config["launcher"],
            **{name: config[name] for name in PLAIN_SETTINGS},
            pixels=pixels,
            indices=index_names(config["indices"]) if config.get("indices") else None,
            band_axis=check_choice("band_axis", config.get("band_axis"), (None, "first", "last")),
            band_wavelengths=_check_band_wavelengths(config.get("band_wavelengths")),
        )

    def recorded(self) -> Settings:
        """These settings in the form that is stored beside a table.

        A class is stored by its short name, such as ``disc``, and not by its import path. Optional settings that are
        unset are left out.
        """
        stored = {name: getattr(self, name) for name in PLAIN_SETTINGS}
        stored["roi"] = ROI_KINDS.stored(self.roi)
        stored["launcher"] = LAUNCHER_KINDS.stored(self.launcher)
        for name in ("pixels", "indices", *BAND_SETTINGS):
            if getattr(self, name):
                stored[name] = getattr(self, name)
        return stored


def _check_band_wavelengths(bands: object) -> list[float | str] | None:
    """Check that the setting ``band_wavelengths`` lists distinct wavelengths or colour names. Returns it as a list."""
    if bands is None:
        return None
    listed: list[Any] = bands if isinstance(bands, list) else [bands]
    nm = [wavelength_from_name(band) if isinstance(band, str) else band for band in listed]
    are_wavelengths = all(isinstance(value, int | float) and SHORTEST_NM <= value < 1e6 for value in nm)
    if not (nm and are_wavelengths and len(set(nm)) == len(nm)):
        raise InputError(
            f"band_wavelengths={bands} must give each band its own wavelength in nm or its colour, as in "
            "'band_wavelengths=[475,560,668,717,842]' or 'band_wavelengths=[blue,green,red,rededge,nir]'."
        )
    return listed


def settings_from_record(stored: Settings, file: Path, config_dir: Path | str | None) -> ExtractSettings:
    """Check the settings that ``extract`` stored in ``file``, and return them in a form that is safe to build.

    The launcher (where the work runs) is always replaced by the local one, because a cluster's settings contain
    addresses to connect to and commands to run. ``config_dir`` has the configs of the user's own classes that may be
    built.
    """
    if not (
        isinstance(stored, dict)
        and all(name in stored for name in PLAIN_SETTINGS)
        and all(isinstance(stored.get(name), dict) and stored[name] for name in ("roi", "launcher"))
    ):
        raise InputError(f"{file} lacks some settings. Delete it and extract again with --overwrite.")
    launcher = LAUNCHER_KINDS.with_user_classes(config_dir).config(stored["launcher"], file)
    workers = launcher.get("workers") if stored["launcher"].get(KIND) == "local" else None
    roi = ROI_KINDS.with_user_classes(config_dir).config(stored["roi"], file)
    if "_target_" not in roi:
        raise InputError(
            f"{file} does not say which roi was used. Delete it and extract again with --overwrite."
        )
    return ExtractSettings.from_config(
        stored | {"roi": roi, "launcher": {"_target_": LAUNCHER_KINDS.path("local"), "workers": workers}}
    )
