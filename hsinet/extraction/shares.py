"""Apply a pixel classifier to regions: the result is the share of each region's pixels in each class.

The mean spectrum of a plant that is one third diseased belongs to neither class, so it is never classified.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from hsinet.errors import InputError
from hsinet.extraction.batch import Extraction
from hsinet.extraction.maps import PixelMap, adapt_model_to_scan, class_layers, trained_on_painted_pixels
from hsinet.extraction.plots import Plots
from hsinet.extraction.table import Extracted
from hsinet.formats.tables import Table
from hsinet.imaging.scan import Scan
from hsinet.inference.predictor import Predictor
from hsinet.progress import progress

_OUTSIDE_SHARE = "outside_share"


def classifies_pixels(model: object) -> bool:
    """Whether a loaded model is a classifier that was trained on single pixels, and not on mean spectra."""
    if not (isinstance(model, Predictor) and model.scan_method and model.scan_method.pixels):
        return False
    # Each part of a model predicts either some numeric targets, or one target with classes.
    return any(part.model.task.classes for part in model.parts)


def add_shares(model: Predictor, extraction: Extraction, extracted: Extracted) -> None:
    """Classify every pixel of the extraction's regions, and add the share of each class to ``extracted.table``.

    The column ``outside_share`` gives the share of pixels that are unlike the training spectra. Notes for the
    user are added to ``extracted.notes``.
    """
    # Keep only the parts of the model that predict classes.
    classifier = replace(model, parts=[part for part in model.parts if part.model.task.classes])
    names = [name for name in extraction.record.sources if name not in extraction.record.failures]
    shares = []
    with progress("Classifying pixels", len(names)) as advance:
        for name in names:
            shares.append(_scan_shares(classifier, extraction, name))
            advance(1)
    headers = [header for columns in _share_columns(model).values() for header in columns]
    columns = pd.DataFrame(np.concatenate(shares), columns=[*headers, _OUTSIDE_SHARE])
    extracted.table = pd.concat(
        [extracted.table.drop(columns=columns.columns, errors="ignore"), columns], axis=1
    )
    extracted.notes.append(
        "The model was trained on single pixels, so each region gets the share of its pixels in each class."
    )
    if trained_on_painted_pixels(model):
        extracted.notes.append(
            "Pixels that are unlike every painted class, such as soil, get no class. Their share is in the column "
            f"{_OUTSIDE_SHARE}. If plants are among them, paint more examples and train again."
        )


def predict_regions(model: Predictor, table: Table, level: float) -> pd.DataFrame:
    """Predict each row of a table. A row with class shares from ``add_shares`` gets the class with the most pixels.

    The shares are then returned too, and numeric targets are predicted from the mean spectra. A table without shares
    goes to ``model.predict``. ``level`` is the coverage of the prediction intervals.
    """
    if _OUTSIDE_SHARE not in table.facts:
        # extract writes the column dead_pixels only in a table of mean spectra.
        if trained_on_painted_pixels(model) and "dead_pixels" in table.facts:
            raise InputError(
                f"{table.source} holds mean spectra, but the model classifies single pixels. Give predict the "
                "scans, or the unedited table from extract with its .scans folder beside it."
            )
        return model.predict(table, level)
    tasks = [part.model.task for part in model.parts]
    classes = {task.targets[0]: task.classes for task in tasks if task.classes}
    columns: dict[str, object] = {"id": pd.array(table.ids, "str")}
    for target, headers in _share_columns(model).items():
        shares = table.facts[headers].to_numpy(float, na_value=np.nan)
        is_empty = np.isnan(shares[:, 0])
        columns[target] = np.where(is_empty, None, np.array(classes[target], object)[shares.argmax(axis=1)])
        columns |= dict(zip(headers, shares.T, strict=True))
    outside = table.facts[_OUTSIDE_SHARE].to_numpy(float, na_value=np.nan)
    # A row is flagged as outside if it has no shares, or if over half of its pixels are unlike the training
    # spectra. A model of painted pixels flags only the first case.
    columns |= {
        _OUTSIDE_SHARE: outside,
        "outside": is_empty if trained_on_painted_pixels(model) else ~(outside <= 0.5),
    }
    predictions = pd.DataFrame(columns)
    if numeric := [target for target in model.targets if target not in classes]:
        parts = [part for part in model.parts if not part.model.task.classes]
        numeric_predictions = replace(model, parts=parts, targets=numeric).predict(table, level)
        predictions["outside"] |= numeric_predictions.pop("outside")
        predictions = pd.concat([predictions, numeric_predictions.drop(columns="id")], axis=1)
    return predictions


def _share_columns(model: Predictor) -> dict[str, list[str]]:
    """For each classification target, the headers of the columns that give each class's share of pixels.

    A header is ``share_CLASS``, or ``share_TARGET_CLASS`` if there are several such targets.
    """
    tasks = [part.model.task for part in model.parts if part.model.task.classes]
    return {
        task.targets[0]: [
            f"share_{task.targets[0]}_{name}" if len(tasks) > 1 else f"share_{name}" for name in task.classes
        ]
        for task in tasks
    }


def _scan_shares(model: Predictor, extraction: Extraction, name: str) -> np.ndarray:
    """Classify the pixels of the scan ``name``, and return each region's share of pixels in each class.

    The result is (regions, classes of all targets + 1). The last column is the share of pixels that are unlike the
    training spectra. A scan without spectra gets NaN, as does a region without usable pixels.
    """
    has_spectrum = np.isfinite(extraction.rows(name).spectra).any(axis=(1, 2))
    has_spectrum &= extraction.record.sources[name].kind != "spectrometer"
    classes = sum(part.model.task.outputs for part in model.parts)
    counts = np.zeros((len(has_spectrum), classes + 1))
    pixels = np.zeros(len(has_spectrum))
    pixel_model = None
    images = _region_images(extraction, name) if has_spectrum.any() else ()
    for scan, regions in images:
        pixel_model = pixel_model or adapt_model_to_scan(model, scan, regions >= 0)[0]
        pixel_map = PixelMap(scan, regions >= 0, pixel_model, None, trained_on_painted_pixels(model))
        for lines in scan.line_slices():
            values = pixel_map(lines)
            is_usable = np.isfinite(values[..., -1])
            values = values[is_usable]
            region = regions[lines][is_usable]
            pixels += np.bincount(region, minlength=len(pixels))
            counts[:, -1] += np.bincount(region, values[:, -1], len(pixels))
            has_class = np.isfinite(values[:, 0])
            for layers in class_layers(pixel_model).values():
                predicted_class = layers.start + values[has_class, layers].argmax(axis=1)
                np.add.at(counts, (region[has_class], predicted_class), 1)
    # A model of painted pixels gives no class to outliers, so they are left out of the class shares.
    classified = pixels - counts[:, -1] if trained_on_painted_pixels(model) else pixels
    with np.errstate(invalid="ignore"):
        return np.column_stack([counts[:, :-1] / classified[:, None], counts[:, -1] / pixels])


def _region_images(extraction: Extraction, name: str) -> Iterator[tuple[Scan, np.ndarray]]:
    """Yield the scan ``name`` with a (lines, samples) image of each pixel's table row, or −1 if it is in no region.

    A field's mosaic is too large for one such image. It is yielded in parts, one for each piece of a plot.
    """
    source = extraction.record.sources[name]
    scan = extraction.scan(name)
    roi = extraction.reader.roi_for_scan(source)
    if isinstance(roi, Plots):
        plots = roi.field(scan)
        plots.measure()
        for part, used in plots.used_pixels():
            if used.any():
                yield part.scan, np.where(used, part.plot, -1)
        return
    segmentation = extraction.reader.segment(source, scan, extraction.corrections(name))
    labels = [label for region in segmentation.regions for label in region.tissues.values()]
    row_of_label = np.full(max(int(segmentation.labels.max()), *labels) + 1, -1, np.int32)
    for row, region in enumerate(segmentation.regions):
        row_of_label[list(region.tissues.values())] = row
    row_of_label[0] = -1
    yield scan, row_of_label[segmentation.labels]
