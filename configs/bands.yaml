# hsinet bands: the few bands that a cheap sensor needs.
defaults:
  - _self_
  - data: table
  - split: kfold

# The bands to choose from. Scatter corrections and derivatives would need bands that the sensor lacks.
preprocess:
  keep: []  # ranges in nm, such as [[400,1000]]; empty keeps all
  drop: []
spacing: 10  # nm between two chosen bands at least: a cheap sensor cannot tell nearer ones apart
seed: 0
task: auto  # or regression, or classification for classes coded as numbers
outliers: refuse  # data errors: drop leaves them out, keep uses them, keep:NAME vouches for one trait
