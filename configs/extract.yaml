defaults:
  - _self_
  - roi: auto
  - launcher: local

seed: 0
pixels: null  # a row for each of so many pixels per region, drawn at random, in place of its mean
indices: null  # vegetation indices to add as columns or to map, such as [ndvi,pri]

# Cubes
wavelengths: null  # [lowest, highest] nm to keep; also for spectrometer files
band_wavelengths: null  # the nm or the colour of each band, in the file's order
band_axis: null  # first or last, for a TIFF that does not say which axis of its array has the bands
scale: null  # the stored value of reflectance 1, where the header does not give it
saturation: null  # the stored value of a full detector, where the header does not give it

# Spectrometer files
splice: false  # true removes the steps between detectors
joins: null  # nm at which detectors join, such as [1000, 1800], implying splice; null asks the file
