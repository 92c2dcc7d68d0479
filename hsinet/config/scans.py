"""Make the settings and the record of an extraction, from the scan flags and what a saved model recorded.

Hydra is slow to import and to run. It is used only if the user's overrides do more than choose one of hsinet's ROIs
(regions of interest).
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
from hsinet.idle import ConfigContext, refuse_idle_settings
from hsinet.imaging.indices import INDICES

File = Path | str
_SAME_NM = 0.01  # wavelengths closer than this, in nm, are the same band: headers round them
_CONFIGS = Path(configs.__file__).parent


@dataclass(frozen=True)
class ScanFlags:
    """The flags and settings that tell a command how to read scans. :func:`hsinet.extract` describes each flag."""

    white: File | None = None
    dark: File | None = None
    mask: File | None = None
    centroids: File | None = None
    overrides: Sequence[str] | None = None
    config_dir: File | None = None
    plots: File | None = None
    plot_id: str | None = None
    method: ScanMethod | None = None  # how a saved model's training scans were read; replaces the defaults

    @property
    def is_roi_chosen(self) -> bool:
        """Whether the user chose the region of interest, with ``roi=`` or with a flag that implies one."""
        return any(override.startswith("roi=") for override in self._overrides_with_implied_roi())

    def plan(self, scans: Sequence[File], maps: bool = False) -> tuple[ExtractSettings, Record]:
        """Compose the settings, find the scans, and refuse any setting that has no effect on those scans.

        Args:
            scans: Files or folders.
            maps: Whether the output is a map of pixels, rather than a table.

        Returns:
            The checked settings, and a new record (the log of an extraction, which lists its scans and settings).
        """
        overrides = self._overrides_with_implied_roi()
        if self.method and not self.is_roi_chosen and self.method.roi in ROI_KINDS.classes:
            overrides.insert(0, f"roi={self.method.roi}")
        builtin_rois = {f"roi={name}" for name in ROI_KINDS.classes}
        needs_hydra = self.config_dir is not None or len(overrides) > 1 or not set(overrides) <= builtin_rois
        if needs_hydra:
            from hsinet.config.compose import compose_settings, parse_overrides, refuse_idle

            config = compose_settings("extract", overrides, self.config_dir)
            typed_keys = {key for key, _ in parse_overrides(self.overrides)}
        else:
            config = copy.deepcopy(default_config(overrides[0].removeprefix("roi=") if overrides else None))
            typed_keys = set()
        config = self._apply_recorded_settings(config, typed_keys)
        sources, notes = find_scans(list(scans), self.white, self.dark, self.mask)
        sources = self._attach_plots(sources, config)
        if self.plot_id is not None:
            if self.plots is None:
                raise InputError(
                    "--plot-id names a field of the polygons. Add --plots FILE, or leave out --plot-id."
                )
            config["roi"]["id_field"] = self.plot_id
        use = _scan_use(config, sources.values(), self.centroids, maps)
        if needs_hydra:
            refuse_idle(self.overrides, [use])
        else:
            typed_rois = [("roi", line.removeprefix("roi=")) for line in as_list(self.overrides)]
            refuse_idle_settings(typed_rois, [use])
        checked = ExtractSettings.from_config(config)
        return checked, Record(checked.recorded(), sources, notes=notes)

    def _attach_plots(self, sources: dict[str, ScanFiles], config: Config) -> dict[str, ScanFiles]:
        """Return the scans with the file of ``--plots`` as their mask. Refuse ``roi=plots`` without that file."""
        has_images = any(source.kind != "spectrometer" for source in sources.values())
        if self.plots is None:
            if config["roi"].get("_target_") == ROI_KINDS.path("plots") and has_images:
                raise InputError("roi=plots needs the plots' polygons. Name their file with --plots.")
            return sources
        plots = Path(self.plots).expanduser().absolute()
        if not plots.exists():
            raise InputError(f"--plots {self.plots} does not exist.")
        if not has_images:
            raise InputError("--plots is for mosaics, and none of these files is an image. Leave it out.")
        return {name: replace(source, mask=plots) for name, source in sources.items()}

    def _apply_recorded_settings(self, config: Config, keys: set[str]) -> Config:
        """Return the config with the saved model's extraction settings, except for the ``keys`` that the user typed.

        The ``roi`` section of ``config`` is changed in place. The model's region of interest (ROI) is not used if the
        user chose another type of ROI.
        """
        if self.method is None or not self.method.settings:
            return config
        stored = dict(self.method.settings)
        roi = stored.pop("roi")
        composed = ROI_KINDS.stored(config["roi"])
        if not self.is_roi_chosen or all(composed.get(key) == roi.get(key) for key in (KIND, CLASS)):
            changed = {key.split(".")[1] for key in keys if key.startswith("roi.")}
            if self.centroids is not None:
                changed |= {"plants"} & config["roi"].keys()  # this setting describes the user's file
            changed |= {"layer"} & config["roi"].keys()  # this setting describes the new file of plots
            if self.method.pixels:  # the names are of painted examples, and not of regions
                changed |= {"names"} & config["roi"].keys()
            kept = ROI_KINDS.with_user_classes(self.config_dir).config(roi, "The model")
            if "_target_" not in kept:
                raise InputError(
                    "The model does not record which region of a scan to read. Choose one, such as roi=whole."
                )
            config["roi"] = kept | {key: config["roi"][key] for key in changed}
        remembered = stored.keys() & {*PLAIN_SETTINGS, *BAND_SETTINGS} - keys
        return config | {key: stored[key] for key in remembered}

    def _overrides_with_implied_roi(self) -> list[str]:
        """Return the overrides, with the ``roi=`` that ``--mask``, ``--plots`` or ``--centroids`` implies."""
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
    """Return the config of ``extract`` for a built-in ROI (None for the default), without importing Hydra."""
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
) -> ConfigContext:
    """Return the config together with facts about the scans, from which rules find settings without an effect.

    ``maps`` says that the output is an image with a value at each pixel, rather than a table.
    """
    kinds = {(source.kind, source.white is not None) for source in sources}
    present = {kind for kind, _ in kinds}
    facts = {
        "cubes": "cube" in present,
        "uncalibrated": ("cube", False) in kinds,
        "images": present != {"spectrometer"},
        "spectrometer": "spectrometer" in present,
        # Whether band_axis applies to any cube, such as a multi-page TIFF.
        "stacks": config["band_axis"] and any(header.band_axis for header in _cube_headers(sources)),
        # False only if roi.min_ndvi is set, but no cube has the bands for the NDVI.
        "ndvi": config["roi"].get("min_ndvi") is None
        or config["band_wavelengths"]
        or any(None not in INDICES["ndvi"].nearest(header.wavelengths) for header in _cube_headers(sources)),
        "centroids": centroids,
        "maps": maps,
    }
    return ConfigContext("extract", config, facts, rules=ExtractSettings.idle_rules)


def _cube_headers(sources: Collection[ScanFiles]) -> Iterator[Header]:
    """Yield the header of each scan that is a readable cube."""
    for source in sources:
        with suppress(InputError, OSError):  # the extraction reports a faulty cube later
            if source.kind == "cube":
                yield open_cube(source.file).header


def model_extraction(model: Any, scans: Sequence[File], flags: ScanFlags, maps: bool = False) -> Extraction:
    """Prepare to read new scans in the way that a saved model's training scans were read.

    The model supplies the region, the settings, the centroids and any corrections from the review. The user's
    ``flags`` take precedence. ``maps`` says that each pixel will be predicted.

    Raises:
        InputError: If ``pixels=`` or ``indices=`` is set, since a prediction uses neither.
    """
    method = _scan_method_of(model, scans, flags, maps)
    # The model's list of wavelengths is not used if a new cube has wavelengths in its header.
    if method and method.settings.get("band_wavelengths"):
        headers = _cube_headers(find_scans(scans, flags.white, flags.dark, flags.mask)[0].values())
        if any("wavelength" in header.fields and not are_numbered(header.wavelengths) for header in headers):
            method = replace(method, settings=method.settings | {"band_wavelengths": None})
    if method and method.settings.get("wavelengths") and not method.centroids:  # centroids fix the range
        parts = model.parts if hasattr(model, "parts") else [model]
        needed = np.concatenate([part.input_check.bands.wavelengths for part in parts])
        method = _widen_wavelength_range(method, needed, scans, flags)
    settings, record = replace(flags, method=method).plan(scans, maps)
    extraction = Extraction(settings, record, None)
    if settings.pixels:
        raise InputError(
            "pixels= is only for training tables. For a prediction at each pixel, use --out map.hdr."
        )
    if settings.indices:
        raise InputError(
            "indices= has no effect on a prediction. Use it with extract, to get columns or maps."
        )
    roi = record.settings["roi"][KIND]
    if any(source.kind != "spectrometer" for source in record.sources.values()):
        record.notes += _method_notes(model.scan_method, roi, flags.is_roi_chosen, maps)
    if method and method.id_pattern and _pattern_fits(method.id_pattern, record):
        record.id_pattern = method.id_pattern
    _reuse_training_choices(extraction, record, method, flags)
    return extraction


def _reuse_training_choices(
    extraction: Extraction, record: Record, method: ScanMethod | None, flags: ScanFlags
) -> None:
    """Give an ``extraction`` the choices that were made for a model's training scans (``method``), in place.

    These are the cluster centres that separate plants from background, and the user's corrections from ``hsinet
    review``. A correction is reused only for a scan with the same name and content, and for the same type of region. A
    note in ``record`` gives the number of reviewed scans that are reused.
    """
    if extraction.has_centroids:
        if method and method.centroids and flags.centroids is None:
            extraction.use_centroids(method.centroids)
        else:
            choose_centroids(extraction, flags.centroids)
    if method and SavedCorrections.from_record(None, Record(method.settings, {})) == extraction.saved:
        for name, source in record.sources.items():
            by_digest = method.corrections.get(source.file.stem, {})
            if by_digest and (digest := content_digest(source)) in by_digest:
                extraction.remembered[name] = by_digest[digest]
    count = sum(corrections.is_reviewed for corrections in extraction.remembered.values())
    if count:
        record.notes.append(
            f"Scans that were reviewed for training, and keep the verdicts and corrections of that review: {count:,}."
        )


def _scan_method_of(model: Any, scans: Sequence[File], flags: ScanFlags, maps: bool) -> ScanMethod | None:
    """Return how to read scans for a model: normally, as its training scans were read.

    If a model of heartwood or sapwood stores no such settings, cubes are read with ``roi=disc``. ``maps`` says that
    each pixel will be predicted.
    """
    method: ScanMethod | None = model.scan_method
    if method and not flags.is_roi_chosen and _takes_whole_scans(model, method, scans, maps):
        return replace(
            method, roi="whole", settings=method.settings | {"roi": {KIND: "whole"}}, corrections={}
        )
    tissues = model.tissues if hasattr(model, "parts") else model.input_check.bands.tissues
    if (method and method.settings) or not {"heartwood", "sapwood"} & {name.casefold() for name in tissues}:
        return method
    sources = find_scans(scans, flags.white, flags.dark, flags.mask)[0]
    return ScanMethod("disc") if all(source.kind == "cube" for source in sources.values()) else method


def _takes_whole_scans(model: Any, method: ScanMethod, scans: Sequence[File], maps: bool) -> bool:
    """Whether all pixels of new scans are used, although the model's training scans had masks or plot polygons.

    With ``maps`` (a prediction at each pixel), that is so if the model was trained on plots or on painted example
    pixels. Without ``maps``, it is so only for a classifier of painted pixels, and only if no new scan has a mask.
    """
    if method.pixels and method.roi == "mask":
        gives_shares = hasattr(model, "parts") and all(part.model.task.classes for part in model.parts)
        return maps or (gives_shares and not any(source.mask for source in find_scans(scans)[0].values()))
    return maps and method.roi == "plots"


def _widen_wavelength_range(
    method: ScanMethod, needed: np.ndarray, scans: Sequence[File], flags: ScanFlags
) -> ScanMethod:
    """Widen the recorded wavelength range until the new scans' bands enclose the ``needed`` wavelengths (nm).

    Another instrument has other bands, and interpolation needs one band beyond each end of the model's range.
    """
    sources = find_scans(scans, flags.white, flags.dark, flags.mask)[0].values()
    for header in _cube_headers(sources):
        with suppress(TypeError, ValueError):  # the extraction reports a faulty setting later
            grid = np.sort(header.wavelengths)
            low, high = method.settings["wavelengths"]
            below = grid[grid <= needed.min() + _SAME_NM]
            above = grid[grid >= needed.max() - _SAME_NM]
            widened = [float(min([low, *below[-1:]])), float(max([high, *above[:1]]))]
            return replace(method, settings=method.settings | {"wavelengths": widened})
    return method


def _method_notes(method: ScanMethod | None, roi: str, chosen: bool, maps: bool) -> list[str]:
    """Return notes on whether the scans are read as the model's training scans were.

    ``roi`` is the region that is used now, and ``chosen`` says that the user named it. ``maps`` says that each pixel
    will be predicted. ``method.pixels`` says that the training rows were single pixels, not means of a region.
    """
    if method is None or not method.settings:
        unknown = f"The model has no record of how its table was extracted, so scans are read with roi={roi}"
        return (
            []
            if chosen
            else [
                f"{unknown} and the default settings. If you gave extract other settings, give them here too."
            ]
        )
    if roi == method.roi:
        own = method.settings["roi"].get(CLASS)
        return [f"Scans are read as for the model's training table, with {own or f'roi={roi}'}."]
    # Another region is normal for a model of pixels: a map predicts pixels, and a mask only chose the training pixels.
    if method.pixels and (maps or method.roi == "mask"):
        return []
    return [f"The model learnt from roi={method.roi}, but these scans are read with roi={roi}."]


def _pattern_fits(pattern: str, record: Record) -> bool:
    """Whether the training table's ``--id-pattern`` matches the file name of every scan that ``record`` lists.

    An invalid pattern gives False, and adds a note to ``record``.
    """
    try:
        return all(
            IdPattern(pattern).parts(Path(source.file)) is not None for source in record.sources.values()
        )
    except InputError as error:
        record.notes.append(f"The training table's --id-pattern is not used. {error}")
        return False
