"""What a skilled user would write with rasterio: each plot's cover, and the mean of its green pixels."""

import json
import sys
from pathlib import Path


def main(folder):
    import rasterio
    from rasterio.mask import mask

    with rasterio.open(folder / "mosaic.tif") as mosaic, (folder / "peer.csv").open("w") as table:
        for plot in json.loads((folder / "plots.geojson").read_text())["features"]:
            window = mask(mosaic, [plot["geometry"]], crop=True, filled=False)[0]
            inside = ~window.mask[0]
            red, nir = window.data[2], window.data[4]
            green = inside & ((nir - red) / (nir + red) > 0.4)
            means = [band[green].mean(dtype=float) for band in window.data]
            print(plot["properties"]["id"], green.sum() / inside.sum(), *means, sep=",", file=table)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
