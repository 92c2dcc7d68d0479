"""The settings of ``extract``, and their way into a record and out of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hsinet.building import Config
from hsinet.errors import InputError, number, one_of, whole
from hsinet.formats.bands import SHORTEST_NM
from hsinet.formats.cubes.band_names import named_wavelength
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
# Records hold these only where they are set, so that those of earlier releases still agree.
BAND_SETTINGS = ("band_axis", "band_wavelengths")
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
    indices: list[str] | None = None
    band_axis: str | None = None
    band_wavelengths: list[float | str] | None = None
    idle_rules = (
        IdleRule(
            "roi roi.* pixels",
            lambda use: use.lacks("images"),
            "on spectrometer files, which have no pixels.",
            unless="roi=auto roi=whole pixels=null",
        ),
        IdleRule(
            "pixels", lambda use: use.has("maps"), "on maps, which have every pixel.", unless="pixels=null"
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
            "unless roi=seedlings learns its centroids, or pixels= draws some.",
        ),
        IdleRule(
            "launcher launcher.*",
            lambda use: use.has("maps"),
            "on maps, which are drawn one by one.",
            unless="launcher=local",
        ),
        IdleRule(
            "roi.clusters", lambda use: use.has("centroids"), "with --centroids, since none are learnt."
        ),
        IdleRule(
            "roi.plants",
            lambda use: use.lacks("centroids"),
            "without a file of centroids. Add --centroids.",
            unless="roi.plants=null",
        ),
    )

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
            indices=index_names(config["indices"]) if config.get("indices") else None,
            band_axis=one_of("band_axis", config.get("band_axis"), (None, "first", "last")),
            band_wavelengths=_band_wavelengths(config.get("band_wavelengths")),
        )

    def recorded(self) -> Settings:
        """The settings as a record holds them."""
        built = {"roi": ROI_KINDS.stored(self.roi), "launcher": LAUNCHER_KINDS.stored(self.launcher)}
        return (
            {name: getattr(self, name) for name in PLAIN_SETTINGS}
            | built
            | {
                name: getattr(self, name)
                for name in ("pixels", "indices", *BAND_SETTINGS)
                if getattr(self, name)
            }
        )


def _band_wavelengths(bands: object) -> list[float | str] | None:
    if bands is None:
        return None
    listed: list[Any] = bands if isinstance(bands, list) else [bands]
    nm = [named_wavelength(band) if isinstance(band, str) else band for band in listed]
    are_light = all(isinstance(value, int | float) and SHORTEST_NM <= value < 1e6 for value in nm)
    if not (nm and are_light and len(set(nm)) == len(nm)):
        raise InputError(
            f"band_wavelengths={bands} must give each band its own wavelength in nm or its colour, as in "
            "'band_wavelengths=[475,560,668,717,842]' or 'band_wavelengths=[blue,green,red,rededge,nir]'."
        )
    return listed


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
