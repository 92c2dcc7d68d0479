"""From the flags and overrides for scans to the settings and the record of an extraction."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hsinet.building import Config
from hsinet.commands.settings.compose import settings
from hsinet.commands.settings.idle import refuse_idle
from hsinet.commands.settings.uses import Use
from hsinet.errors import InputError
from hsinet.extraction.settings import ExtractSettings
from hsinet.formats.scan_files import ScanFiles, find_scans
from hsinet.formats.stored.extract_record import Record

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

    def plan(self, scans: Sequence[File], maps: bool = False) -> tuple[ExtractSettings, Record]:
        """Compose the settings and find the scans. A setting that has no effect on them is refused."""
        config = settings("extract", self._with_flags_roi(), self.config_dir)
        sources, notes = find_scans(list(scans), self.white, self.dark, self.mask)
        refuse_idle(self.overrides, [scan_use(config, sources.values(), self.centroids, maps)])
        typed = ExtractSettings.of(config)
        return typed, Record(typed.recorded(), sources, notes=notes)

    def for_tissues(self, tissues: Iterable[str]) -> "ScanFlags":
        """The flags for reading cubes into a model of these tissues: heartwood or sapwood implies ``roi=disc``."""
        chosen = (
            self.mask or self.centroids or any(override.startswith("roi=") for override in self._listed())
        )
        wood = {"heartwood", "sapwood"} & {tissue.casefold() for tissue in tissues}
        return replace(self, overrides=["roi=disc", *self._listed()]) if wood and not chosen else self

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
