"""From the flags and overrides for scans to the settings and the record of an extraction."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hsinet.building import Config
from hsinet.config.compose import settings, typed
from hsinet.config.idle import Use, refuse_idle
from hsinet.errors import InputError
from hsinet.extraction.settings import PLAIN_SETTINGS, ROI_KINDS, ExtractSettings
from hsinet.formats.scan_files import ScanFiles, find_scans
from hsinet.formats.stored.extract_record import Record
from hsinet.formats.stored.saved_model import ScanMethod
from hsinet.formats.stored.settings import CLASS, KIND

File = Path | str


@dataclass(frozen=True)
class ScanFlags:
    """How a command is told to read scans. ``extract`` describes each flag."""

    white: File | None = None
    dark: File | None = None
    mask: File | None = None
    centroids: File | None = None
    overrides: Sequence[str] | None = None
    config_dir: File | None = None
    method: ScanMethod | None = None  # takes the place of the defaults

    @property
    def names_roi(self) -> bool:
        return any(override.startswith("roi=") for override in self._with_flags_roi())

    def plan(self, scans: Sequence[File], maps: bool = False) -> tuple[ExtractSettings, Record]:
        """Compose the settings and find the scans. A setting that has no effect on them is refused."""
        config = self._config()
        sources, notes = find_scans(list(scans), self.white, self.dark, self.mask)
        refuse_idle(self.overrides, [scan_use(config, sources.values(), self.centroids, maps)])
        checked = ExtractSettings.of(config)
        return checked, Record(checked.recorded(), sources, notes=notes)

    def _config(self) -> Config:
        """The defaults, then the settings of ``method``, then what the user typed."""
        given, method = self._with_flags_roi(), self.method
        if method and not self.names_roi and method.roi in ROI_KINDS.classes:
            given.insert(0, f"roi={method.roi}")
        config = settings("extract", given, self.config_dir)
        if method is None or not method.settings:
            return config
        keys, stored = {key for key, _ in typed(self.overrides)}, dict(method.settings)
        roi, composed = stored.pop("roi"), ROI_KINDS.stored(config["roi"])
        if not self.names_roi or all(composed.get(key) == roi.get(key) for key in (KIND, CLASS)):
            changed = {key.split(".")[1] for key in keys if key.startswith("roi.")}
            if self.centroids is not None:
                changed |= {"plants"} & config["roi"].keys()  # it describes a file of centroids
            kept = ROI_KINDS.trusting(self.config_dir).config(roi, "The model")
            if "_target_" not in kept:
                raise InputError("The model names no kind of roi. Name one with roi=.")
            config["roi"] = kept | {key: config["roi"][key] for key in changed}
        return config | {key: stored[key] for key in PLAIN_SETTINGS if key in stored and key not in keys}

    def _listed(self) -> list[str]:
        return [self.overrides] if isinstance(self.overrides, str) else list(self.overrides or ())

    def _with_flags_roi(self) -> list[str]:
        """``--mask`` implies ``roi=mask``, and ``--centroids`` implies ``roi=seedlings``."""
        given = self._listed()
        for flag, file, roi in (
            ("--mask", self.mask, "roi=mask"),
            ("--centroids", self.centroids, "roi=seedlings"),
        ):
            chosen = [override for override in given if override.startswith("roi=")]
            if file is not None and chosen and chosen[-1] != roi:
                raise InputError(f"{flag} is for {roi}, not {chosen[-1]}. Leave one of them out.")
            if file is not None and not chosen:
                given.insert(0, roi)
        return given


def scan_use(config: Config, sources: Iterable[ScanFiles], centroids: File | None, maps: bool = False) -> Use:
    """What decides which of the settings for scans have an effect."""
    kinds = {(source.kind, source.white is not None) for source in sources}
    present = {kind for kind, _ in kinds}
    facts = {
        "cubes": "cube" in present,
        "uncalibrated": ("cube", False) in kinds,
        "images": present != {"spectrometer"},
        "spectrometer": "spectrometer" in present,
    }
    return Use("extract", config, facts | {"centroids": centroids, "maps": maps})
