# One row per polygon of --plots, on a georeferenced mosaic.
_target_: hsinet.extraction.plots.Plots
soil: drop  # or keep, to average every pixel of a plot
min_ndvi: 0.4  # pixels above this are green plants, and the others soil
layer: null  # the plots' layer, if a GeoPackage or a zip has several
