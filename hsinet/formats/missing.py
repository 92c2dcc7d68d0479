"""The numbers that stand for "no data" in cubes and spectra, whether a file declares them or not."""

import numpy as np

FILL = -9999  # nothing from here down is a measurement: −32768 and −3.4e38 are fill values too
_FLOAT_FILL = -999  # a whole number of counts or of reflectance × 10,000 could be this by chance
_HUGE = 1e30


def missing_values(stored: np.ndarray, ignore: float | None = None) -> np.ndarray | None:
    """Which values are NaN, infinite, a usual fill value or ``ignore``; None if none is."""
    missing = None
    if stored.dtype.kind == "i" and stored.min(initial=0) <= FILL:
        missing = stored <= FILL
    elif (
        stored.dtype.kind == "f"
        and not _FLOAT_FILL < stored.min(initial=0) <= float(stored.max(initial=0)) < _HUGE
    ):
        missing = ~((stored > FILL) & (stored < np.float32(_HUGE))) | (stored == _FLOAT_FILL)
    if ignore is not None:
        missing = stored == ignore if missing is None else missing | (stored == ignore)
    return missing if missing is not None and missing.any() else None
