"""NumPy scripts that make the same checks as hsinet: for ``predict``, for a map, and for ``extract`` of whole scans.

Each works in blocks that fit the cache, and the map in float32. ``threads`` spreads the blocks or scans over cores.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from spectral.io import envi

FULL = 65535
CAMERA_CEILINGS = (4095, 16383)
NO_NAME = ["", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "-", "--", ".", "?"]
TOTALS = "total|sum|mean|average|avg|min|max|median|count|sd|std"
CODES = (-99, -999, -9999, -99999, 999, 9999, 99999)


def each(work, items, threads):
    if threads == 1:
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def predict(frame, first_band, weights, intercept, margin, domain, threads=1):
    """Values, intervals and the distance from the training spectra. Refuses totals, twin ids, gaps and codes."""
    import pandas as pd

    for name, cells in frame.iloc[:, :first_band].select_dtypes("str").items():
        if cells.str.contains(TOTALS, case=False).any():
            raise ValueError(f"{name} may name a row of totals")
    ids = frame["id"].str.strip()
    lower = ids.str.lower()
    if (distinct := lower.nunique()) < len(ids) and distinct < ids.nunique():
        raise ValueError("ids differ only in case")
    spectra = frame.iloc[:, first_band:].to_numpy()
    directions = np.column_stack([domain.axes / domain.std[:, None], weights])
    step = 2**18 // spectra.shape[1]

    def block(start):
        x = spectra[start : start + step]
        centred = x - domain.mean
        products = centred @ directions
        squares = products[:, :-1] ** 2
        t2 = squares @ (1 / domain.variances)
        q = np.square(centred, out=centred) @ domain.std**-2 - squares.sum(1)
        faintness = np.linalg.norm(domain.mean) / (25 * np.sqrt(np.einsum("rb,rb->r", x, x)))
        distance = np.maximum(np.maximum(t2 / domain.limits[0], q / domain.limits[1]), faintness)
        # A gap or a code puts its row far outside, so only such rows are searched.
        far = x[~(distance <= 1)]
        if not np.isfinite(far).all() or np.isin(far, CODES).any():
            raise ValueError("a spectrum has a gap or a code for a missing value")
        return products[:, -1], distance

    values, distance = map(
        np.concatenate, zip(*each(block, range(0, len(spectra), step), threads), strict=True)
    )
    values += intercept + domain.mean @ weights
    columns = {"value": values, "low": values - margin, "high": values + margin}
    return pd.DataFrame(
        {"id": ids.mask(lower.isin(NO_NAME)), **columns, "outside": distance > 1, "distance": distance}
    )


def opened(header):
    """A cube (lines, samples, bands), and the value that its header gives for no data, or None."""
    image = envi.open(header)
    ignore = image.metadata.get("data ignore value")
    return np.asarray(image.open_memmap(interleave="bip")), ignore and float(ignore)


def references(folder):
    """Dark and gain (samples, bands). The gain is NaN where the detector is dead or the white is saturated."""
    white, dark = (opened(folder / f"{role}REF.hdr")[0] for role in ("WHITE", "DARK"))
    level = dark.mean(0, dtype=np.float32)
    signal = white.mean(0, dtype=np.float32) - level
    signal[(signal <= 0) | (white >= FULL).all(0)] = np.nan
    return level, 1 / signal


def unusable(raw, ignore):
    """Which stored pixels (..., bands) are saturated or have no data; None if none is."""
    peak, found = raw.max(), None
    if peak == FULL or peak in CAMERA_CEILINGS:
        found = (raw == peak).any(-1)
    if ignore is not None:
        found = (raw == ignore).any(-1) | (False if found is None else found)
    return found


def pls_map(folder, weights, intercept, domain, threads=1):
    """The value and ``outside`` at each pixel. The limits allow for the noise between neighbouring pixels."""
    cube, ignore = opened(folder / "scan0.hdr")
    dark, gain = references(folder)
    mean, inverse_std, axes, weights = (
        a.astype(np.float32) for a in (domain.mean, 1 / domain.std, domain.axes, weights)
    )
    inverse_variances = (1 / domain.variances).astype(np.float32)
    faintest = (np.linalg.norm(mean) / 25) ** 2

    def statistics(x, centre):
        z = x - centre
        z *= inverse_std
        squares = np.square(axes.T @ z.T)
        return inverse_variances @ squares, np.einsum("sb,sb->s", z, z) - squares.sum(0)

    steps = np.diff((cube[:: len(cube) // 8 + 1] - dark) * gain, axis=1).reshape(-1, len(mean)) / np.sqrt(2)
    limits = domain.limits + 4 * np.nanquantile(statistics(steps, 0), 0.75, axis=1)
    layers = np.empty((*cube.shape[:2], 2), np.float32)

    def line(number):
        x = cube[number].astype(np.float32)
        x -= dark
        x *= gain
        t2, q = statistics(x, mean)
        layers[number, :, 0] = x @ weights + intercept
        layers[number, :, 1] = (t2 > limits[0]) | (q > limits[1]) | (np.einsum("sb,sb->s", x, x) < faintest)
        if (left_out := unusable(cube[number], ignore)) is not None:
            layers[number, left_out] = np.nan

    each(line, range(len(cube)), threads)
    envi.save_image(str(folder / "peer.hdr"), layers, force=True)


def whole(folder, threads=1):
    """Each scan's mean, without saturated pixels, those of no data, and dead elements. Lines are added first."""
    dark, gain = references(folder)

    def mean(header):
        cube, ignore = opened(header)
        total = np.zeros_like(dark, np.int64)
        count = np.full((len(dark), 1), len(cube))
        for start in range(0, len(cube), 40):
            raw = cube[start : start + 40]
            if (left_out := unusable(raw, ignore)) is not None:
                raw = raw * ~left_out[..., None]
                count[:, 0] -= left_out.sum(0)
            total += raw.sum(0, dtype=np.uint32)
        return np.nansum((total - count * dark) * gain, 0) / (count * np.isfinite(gain)).sum(0)

    np.savetxt(folder / "peer.csv", each(mean, sorted(folder.glob("scan*.hdr")), threads), delimiter=",")


if __name__ == "__main__":
    whole(Path(sys.argv[1]), int(sys.argv[2]))
