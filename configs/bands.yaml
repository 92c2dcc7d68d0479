# Settings of hsinet bands, which chooses the few wavelengths that a cheap sensor needs.
defaults:
  - _self_
  - data: table
  - split: kfold

# The range to choose from. There is no scatter correction or derivative: they need bands that the sensor lacks.
preprocess:
  keep: []  # ranges in nm to use, such as [[400,1000]]; empty uses all bands
  drop: []  # ranges in nm to leave out
spacing: 10  # the smallest distance between two chosen bands, in nm; a cheap sensor cannot separate closer ones
seed: 0
task: auto  # auto, regression or classification; use classification if classes are coded as numbers
outliers: refuse  # data errors: refuse stops, drop leaves them out, keep uses them, keep:NAME uses those of one trait
