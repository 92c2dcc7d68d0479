# @package _global_
# One row per seedling (Neuwirthová et al. 2026).
wavelengths: [449.5, 900]  # the paper's "450 nm" band lies at 449.66
roi:
  _target_: hsinet.imaging.seedlings.Seedlings
  # The positions: auto, scots_pine, [rows, columns], or {A1: [first line, end line, first sample, end sample]}.
  sections: auto
  threshold: 0.15  # only pixels with at least this MCARI1 (a greenness index) are clustered
  iterations: 10  # of the clustering
  refine: true  # remove specks, and add edge pixels that are at least half plant; false gives the paper's mask
  misfit: 0.2  # flag a pixel whose distance from every centroid exceeds this share of its spectrum's norm
  min_pixels: 20  # a position with fewer plant pixels counts as empty
  groups: 10  # the number of tissue groups
  clusters: 40  # the number of centroids to learn, if --centroids is not given
  plants: null  # in a text file of centroids, the number of leading rows that are plant
