# One row per polygon of --plots, on a georeferenced mosaic.
_target_: hsinet.extraction.plots.Plots
soil: drop  # drop averages only the green plants; keep averages every pixel of a plot
min_ndvi: 0.4  # pixels with a higher NDVI are green plants, and the others are soil
layer: null  # the layer that holds the plots, if a GeoPackage or a zip file has several
