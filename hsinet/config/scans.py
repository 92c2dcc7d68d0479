"""From the flags for scans, and what a saved model remembers, to the settings and the record of an extraction.

Hydra is slow to import and to run. It is used only if the user's overrides do more than choose one of hsinet's ROIs.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from hsinet import configs
from hsinet.building import Config
from hsinet.config import as_list
from hsinet.errors import InputError
from hsinet.extraction.batch import Extraction, choose_centroids
from hsinet.extraction.scan_rows import content_digest
from hsinet.extraction.settings import BAND_SETTINGS, PLAIN_SETTINGS, ROI_KINDS, ExtractSettings
from hsinet.formats.bands import are_numbered
from hsinet.formats.cubes.cube import Header
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.scan_files import IdPattern, ScanFiles, find_scans
from hsinet.formats.stored.extract_record import Record, SavedCorrections
from hsinet.formats.stored.saved_model import ScanMethod
from hsinet.formats.stored.settings import CLASS, KIND
from hsinet.idle import Use, refuse_idle_settings
from hsinet.imaging.indices import INDICES

File = Path | str
_SAME_NM = 0.01
_CONFIGS = Path(configs.__file__).parent


@dataclass(frozen=True)
class ScanFlags:
    """How a command is told to read scans. ``extract`` describes each flag."""

    white: File | None = None
    dark: File | None = None
    mask: File | None = None
    centroids: File | None = None
    overrides: Sequence[str] | None = None
    config_dir: File | None = None
    plots: File | None = None
    plot_id: str | None = None
    method: ScanMethod | None = None  # takes the place of the defaults

    @property
    def names_roi(self) -> bool:
        return any(override.startswith("roi=") for override in self._with_flags_roi())

    def plan(self, scans: Sequence[File], maps: bool = False) -> tuple[ExtractSettings, Record]:
        """Compose the settings and find the scans. A setting that has no effect on them is refused."""
        overrides = self._with_flags_roi()
        if self.method and not self.names_roi and self.method.roi in ROI_KINDS.classes:
            overrides.insert(0, f"roi={self.method.roi}")
        choices = {f"roi={name}" for name in ROI_KINDS.classes}
        needs_hydra = self.config_dir is not None or len(overrides) > 1 or not set(overrides) <= choices
        if needs_hydra:
            from hsinet.config.compose import refuse_idle, settings, typed

            config = settings("extract", overrides, self.config_dir)
            keys = {key for key, _ in typed(self.overrides)}
        else:
            config = copy.deepcopy(default_config(overrides[0].removeprefix("roi=") if overrides else None))
            keys = set()
        config = self._with_remembered(config, keys)
        sources, notes = find_scans(list(scans), self.white, self.dark, self.mask)
        has_images = any(source.kind != "spectrometer" for source in sources.values())
        if self.plots is not None:
            if not (plots := Path(self.plots).expanduser().absolute()).exists():
                raise InputError(f"--plots {self.plots} does not exist.")
            if not has_images:
                raise InputError("--plots is for mosaics, and none of these files is one. Leave it out.")
            sources = {name: replace(source, mask=plots) for name, source in sources.items()}
        elif config["roi"].get("_target_") == ROI_KINDS.path("plots") and has_images:
            raise InputError("roi=plots needs the plots' polygons. Name their file with --plots.")
        if self.plot_id is not None:
            if self.plots is None:
                raise InputError("--plot-id names a field of the polygons. Add --plots, or leave it out.")
            config["roi"]["id_field"] = self.plot_id
        use = _scan_use(config, sources.values(), self.centroids, maps)
        if needs_hydra:
            refuse_idle(self.overrides, [use])
        else:
            refuse_idle_settings(
                [("roi", line.removeprefix("roi=")) for line in as_list(self.overrides)], [use]
            )
        checked = ExtractSettings.of(config)
        return checked, Record(checked.recorded(), sources, notes=notes)

    def _with_remembered(self, config: Config, keys: set[str]) -> Config:
        """The config with the settings of ``method``, except for the ``keys`` that the user typed."""
        if self.method is None or not self.method.settings:
            return config
        stored = dict(self.method.settings)
        roi = stored.pop("roi")
        composed = ROI_KINDS.stored(config["roi"])
        if not self.names_roi or all(composed.get(key) == roi.get(key) for key in (KIND, CLASS)):
            changed = {key.split(".")[1] for key in keys if key.startswith("roi.")}
            if self.centroids is not None:
                changed |= {"plants"} & config["roi"].keys()  # it describes a file of centroids
            changed |= {"layer"} & config["roi"].keys()  # it describes a file of plots
            if self.method.pixels:  # the names are of painted examples, and not of regions
                changed |= {"names"} & config["roi"].keys()
            kept = ROI_KINDS.trusting(self.config_dir).config(roi, "The model")
            if "_target_" not in kept:
                raise InputError("The model names no kind of roi. Name one with roi=.")
            config["roi"] = kept | {key: config["roi"][key] for key in changed}
        remembered = stored.keys() & {*PLAIN_SETTINGS, *BAND_SETTINGS} - keys
        return config | {key: stored[key] for key in remembered}

    def _with_flags_roi(self) -> list[str]:
        """The overrides, with the ROI that ``--mask``, ``--plots`` or ``--centroids`` implies."""
        given = as_list(self.overrides)
        for flag, file, roi in (
            ("--mask", self.mask, "roi=mask"),
            ("--plots", self.plots, "roi=plots"),
            ("--centroids", self.centroids, "roi=seedlings"),
        ):
            chosen = [override for override in given if override.startswith("roi=")]
            if file is not None and chosen and chosen[-1] != roi:
                raise InputError(f"{flag} is for {roi}, not {chosen[-1]}. Leave one of them out.")
            if file is not None and not chosen:
                given.insert(0, roi)
        return given


@cache
def default_config(roi: str | None) -> Config:
    """What Hydra composes from ``configs/extract.yaml`` with this ROI, or with the default one."""
    config = yaml.safe_load((_CONFIGS / "extract.yaml").read_bytes())
    _self, *defaults = config.pop("defaults")
    chosen = {group: name for default in defaults for group, name in default.items()}
    for group, name in (chosen | ({"roi": roi} if roi else {})).items():
        text = (_CONFIGS / group / f"{name}.yaml").read_text("utf-8")
        content = yaml.safe_load(text)
        config |= content if text.startswith("# @package _global_") else {group: content}
    return config


def _scan_use(
    config: Config, sources: Collection[ScanFiles], centroids: File | None, maps: bool = False
) -> Use:
    """What decides which of the settings for scans have an effect."""
    kinds = {(source.kind, source.white is not None) for source in sources}
    present = {kind for kind, _ in kinds}
    facts = {
        "cubes": "cube" in present,
        "uncalibrated": ("cube", False) in kinds,
        "images": present != {"spectrometer"},
        "spectrometer": "spectrometer" in present,
        "stacks": config["band_axis"] and any(header.band_axis for header in _headers(sources)),
        "ndvi": config["roi"].get("min_ndvi") is None
        or config["band_wavelengths"]
        or any(None not in INDICES["ndvi"].nearest(header.wavelengths) for header in _headers(sources)),
        "centroids": centroids,
        "maps": maps,
    }
    return Use("extract", config, facts, rules=ExtractSettings.idle_rules)


def _headers(sources: Collection[ScanFiles]) -> Iterator[Header]:
    for source in sources:
        with suppress(InputError, OSError):  # the extraction names a faulty cube
            if source.kind == "cube":
                yield open_cube(source.file).header


def model_extraction(model: Any, scans: Sequence[File], flags: ScanFlags, maps: bool = False) -> Extraction:
    """The scans, ready to be read with the model's region, settings, centroids and corrections. Flags prevail."""
    method = _remembered_method(model, scans, flags, maps)
    if method and method.settings.get("band_wavelengths"):
        headers = _headers(find_scans(scans, flags.white, flags.dark, flags.mask)[0].values())
        if any("wavelength" in header.fields and not are_numbered(header.wavelengths) for header in headers):
            method = replace(method, settings=method.settings | {"band_wavelengths": None})
    if method and method.settings.get("wavelengths") and not method.centroids:  # they end with the range
        parts = model.parts if hasattr(model, "parts") else [model]
        needed = np.concatenate([part.input_check.bands.wavelengths for part in parts])
        method = _with_wider_range(method, needed, scans, flags)
    settings, record = replace(flags, method=method).plan(scans, maps)
    extraction = Extraction(settings, record, None)
    if settings.pixels:
        raise InputError("pixels= draws rows to train on. For a prediction at each pixel, use --out map.hdr.")
    if settings.indices:
        raise InputError(
            "indices= has no effect on a prediction. Give it to extract, for columns or for maps."
        )
    roi = record.settings["roi"][KIND]
    if any(source.kind != "spectrometer" for source in record.sources.values()):
        record.notes += _method_notes(model.scan_method, roi, flags.names_roi, maps)
    if method and method.id_pattern and _pattern_fits(method.id_pattern, record):
        record.id_pattern = method.id_pattern
    if extraction.has_centroids:
        if method and method.centroids and flags.centroids is None:
            extraction.use_centroids(method.centroids)
        else:
            choose_centroids(extraction, flags.centroids)
    if method and SavedCorrections.of(None, Record(method.settings, {})) == extraction.saved:
        for name, source in record.sources.items():
            made = method.corrections.get(source.file.stem, {})
            if made and (digest := content_digest(source)) in made:
                extraction.remembered[name] = made[digest]
    if count := sum(corrections.by_hand for corrections in extraction.remembered.values()):
        record.notes.append(
            f"Scans that keep the verdicts and corrections that they had in training: {count:,}."
        )
    return extraction


def _remembered_method(model: Any, scans: Sequence[File], flags: ScanFlags, maps: bool) -> ScanMethod | None:
    """What the model remembers, or else ``roi=disc`` for cubes if it has spectra of heartwood or sapwood."""
    method: ScanMethod | None = model.scan_method
    if method and not flags.names_roi and _takes_whole_scans(model, method, scans, maps):
        return replace(
            method, roi="whole", settings=method.settings | {"roi": {KIND: "whole"}}, corrections={}
        )
    tissues = model.tissues if hasattr(model, "parts") else model.input_check.bands.tissues
    if (method and method.settings) or not {"heartwood", "sapwood"} & {name.casefold() for name in tissues}:
        return method
    sources = find_scans(scans, flags.white, flags.dark, flags.mask)[0]
    return ScanMethod("disc") if all(source.kind == "cube" for source in sources.values()) else method


def _takes_whole_scans(model: Any, method: ScanMethod, scans: Sequence[File], maps: bool) -> bool:
    """Whether new scans need no masks or polygons, though the training scans had them.

    Painted masks only gave examples to learn from. For the shares of classes, they are still the regions if any
    scan has one beside it.
    """
    if method.pixels and method.roi == "mask":
        gives_shares = hasattr(model, "parts") and all(part.model.task.classes for part in model.parts)
        return maps or (gives_shares and not any(source.mask for source in find_scans(scans)[0].values()))
    return maps and method.roi == "plots"


def _with_wider_range(
    method: ScanMethod, needed: np.ndarray, scans: Sequence[File], flags: ScanFlags
) -> ScanMethod:
    """On another instrument's grid, the remembered range takes in the next band beyond each end of the model's."""
    sources = find_scans(scans, flags.white, flags.dark, flags.mask)[0].values()
    for header in _headers(sources):
        with suppress(TypeError, ValueError):  # the extraction names a faulty setting
            grid = np.sort(header.wavelengths)
            low, high = method.settings["wavelengths"]
            below, above = grid[grid <= needed.min() + _SAME_NM], grid[grid >= needed.max() - _SAME_NM]
            widened = [float(min([low, *below[-1:]])), float(max([high, *above[:1]]))]
            return replace(method, settings=method.settings | {"wavelengths": widened})
    return method


def _method_notes(method: ScanMethod | None, roi: str, chosen: bool, maps: bool) -> list[str]:
    if method is None or not method.settings:
        unknown = f"The model has no record of how its table was extracted, so scans are read with roi={roi}"
        return [] if chosen else [f"{unknown} and the default settings. Add any others that you used."]
    if roi == method.roi:
        own = method.settings["roi"].get(CLASS)
        return [f"Scans are read as for the model's training table, with {own or f'roi={roi}'}."]
    if method.pixels and (maps or method.roi == "mask"):
        return []
    return [f"The model learnt from roi={method.roi}, and this is roi={roi}."]


def _pattern_fits(pattern: str, record: Record) -> bool:
    try:
        return all(
            IdPattern(pattern).parts(Path(source.file)) is not None for source in record.sources.values()
        )
    except InputError as error:
        record.notes.append(f"The training table's --id-pattern is not used. {error}")
        return False
