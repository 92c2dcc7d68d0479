"""A classifier that learnt from pixels, on regions: the share of each region's pixels that it puts in each class.

The mean spectrum of a plant that is one third diseased belongs to neither class, so it is never classified.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from hsinet.errors import InputError
from hsinet.extraction.batch import Extraction
from hsinet.extraction.maps import PixelMap, class_layers, is_painted, pixel_model_for
from hsinet.extraction.plots import Plots
from hsinet.extraction.table import Extracted
from hsinet.formats.tables import Table
from hsinet.imaging.scan import Scan
from hsinet.inference.predictor import Predictor
from hsinet.progress import progress

_OUTSIDE = "outside_share"


def classifies_pixels(model: object) -> bool:
    """Whether a loaded model learnt classes from single pixels."""
    if not (isinstance(model, Predictor) and model.scan_method and model.scan_method.pixels):
        return False
    return any(part.model.task.classes for part in model.parts)


def add_shares(model: Predictor, extraction: Extraction, extracted: Extracted) -> None:
    """Give the extraction's table a column for each class's share, and one for the share outside."""
    classifier = replace(model, parts=[part for part in model.parts if part.model.task.classes])
    names = [name for name in extraction.record.sources if name not in extraction.record.failures]
    shares = []
    with progress("Classifying pixels", len(names)) as advance:
        for name in names:
            shares.append(_scan_shares(classifier, extraction, name))
            advance(1)
    headers = [header for columns in _share_columns(model).values() for header in columns]
    columns = pd.DataFrame(np.concatenate(shares), columns=[*headers, _OUTSIDE])
    extracted.table = pd.concat(
        [extracted.table.drop(columns=columns.columns, errors="ignore"), columns], axis=1
    )
    extracted.notes.append(
        "The model learnt from pixels, so it gives each class's share of a region's pixels."
    )
    if is_painted(model):
        extracted.notes.append(
            f"Pixels that are unlike every painted class, such as soil, are in no share: {_OUTSIDE} counts them. "
            "If plants are among them, paint more examples."
        )


def predict_regions(model: Predictor, table: Table, level: float) -> pd.DataFrame:
    """As ``model.predict``, but with the commonest class and the shares, if ``add_shares`` made the table's."""
    if _OUTSIDE not in table.facts:
        if is_painted(model) and "dead_pixels" in table.facts:
            raise InputError(
                f"{table.source} holds mean spectra, and the model classifies single pixels. Give predict the "
                "scans, or the table as extract left it, beside its .scans folder."
            )
        return model.predict(table, level)
    classes = {task.targets[0]: task.classes for part in model.parts if (task := part.model.task).classes}
    columns: dict[str, object] = {"id": pd.array(table.ids, "str")}
    for target, headers in _share_columns(model).items():
        shares = table.facts[headers].to_numpy(float, na_value=np.nan)
        is_empty = np.isnan(shares[:, 0])
        columns[target] = np.where(is_empty, None, np.array(classes[target], object)[shares.argmax(axis=1)])
        columns |= dict(zip(headers, shares.T, strict=True))
    outside = table.facts[_OUTSIDE].to_numpy(float, na_value=np.nan)
    columns |= {_OUTSIDE: outside, "outside": is_empty if is_painted(model) else ~(outside <= 0.5)}
    predictions = pd.DataFrame(columns)
    if numeric := [target for target in model.targets if target not in classes]:
        parts = [part for part in model.parts if not part.model.task.classes]
        of_means = replace(model, parts=parts, targets=numeric).predict(table, level)
        predictions["outside"] |= of_means.pop("outside")
        predictions = pd.concat([predictions, of_means.drop(columns="id")], axis=1)
    return predictions


def _share_columns(model: Predictor) -> dict[str, list[str]]:
    """For each target of classes, the headers of its shares. They name the target if there are several."""
    tasks = [part.model.task for part in model.parts if part.model.task.classes]
    return {
        task.targets[0]: [
            f"share_{task.targets[0]}_{name}" if len(tasks) > 1 else f"share_{name}" for name in task.classes
        ]
        for task in tasks
    }


def _scan_shares(model: Predictor, extraction: Extraction, name: str) -> np.ndarray:
    """(regions, classes of all targets + 1) the shares, and last that outside. NaN for a region without a spectrum."""
    has_spectrum = np.isfinite(extraction.rows(name).spectra).any(axis=(1, 2))
    has_spectrum &= extraction.record.sources[name].kind != "spectrometer"
    classes = sum(part.model.task.outputs for part in model.parts)
    counts = np.zeros((len(has_spectrum), classes + 1))
    pixels = np.zeros(len(has_spectrum))
    pixel_model = None
    for scan, regions in _region_images(extraction, name) if has_spectrum.any() else ():
        pixel_model = pixel_model or pixel_model_for(model, scan, regions >= 0)[0]
        pixel_map = PixelMap(scan, regions >= 0, pixel_model, None, is_painted(model))
        for lines in scan.spans():
            values = pixel_map(lines)
            is_usable = np.isfinite(values[..., -1])
            values = values[is_usable]
            under = regions[lines][is_usable]
            pixels += np.bincount(under, minlength=len(pixels))
            counts[:, -1] += np.bincount(under, values[:, -1], len(pixels))
            has_class = np.isfinite(values[:, 0])
            for layers in class_layers(pixel_model).values():
                np.add.at(
                    counts, (under[has_class], layers.start + values[has_class, layers].argmax(axis=1)), 1
                )
    classified = pixels - counts[:, -1] if is_painted(model) else pixels
    with np.errstate(invalid="ignore"):
        return np.column_stack([counts[:, :-1] / classified[:, None], counts[:, -1] / pixels])


def _region_images(extraction: Extraction, name: str) -> Iterator[tuple[Scan, np.ndarray]]:
    """Parts of a scan, each with (lines, samples) the row of each pixel's region, or −1."""
    source = extraction.record.sources[name]
    scan = extraction.scan(name)
    roi = extraction.recipe.roi_for(source)
    if isinstance(roi, Plots):
        plots = roi.field(scan)
        plots.measure()
        for part, used in plots.used_pixels():
            if used.any():
                yield part.scan, np.where(used, part.plot, -1)
        return
    found = extraction.recipe.segment(source, scan, extraction.corrections(name))
    labels = [label for region in found.regions for label in region.tissues.values()]
    row_of_label = np.full(max(int(found.labels.max()), *labels) + 1, -1, np.int32)
    for row, region in enumerate(found.regions):
        row_of_label[list(region.tissues.values())] = row
    row_of_label[0] = -1
    yield scan, row_of_label[found.labels]
