# Settings of hsinet extract, which turns scans into a table of spectra.
defaults:
  - _self_
  - roi: auto
  - launcher: local

seed: 0
pixels: null  # a number: write that many random pixels of each region as rows, instead of the region's mean
indices: null  # vegetation indices to add as columns or to write as maps, such as [ndvi,pri]

# Cubes
wavelengths: null  # the range to keep, as [lowest, highest] in nm; also applies to spectrometer files
band_wavelengths: null  # the wavelength in nm or the colour of each band, in the file's order
band_axis: null  # first or last: the axis of a TIFF that holds the bands, if the file does not say
scale: null  # the stored value that means a reflectance of 1, if the header does not give it
saturation: null  # the stored value of a saturated detector, if the header does not give it

# Spectrometer files
splice: false  # true removes the jumps in a spectrum where two detectors meet
joins: null  # where the detectors meet, in nm, such as [1000, 1800]; turns splice on; null reads them from the file
