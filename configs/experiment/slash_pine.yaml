# @package _global_
# The protocol of the slash pine paper, for select. Name the lignin traits with --lower.
heritability:
  interval: within_families
model:
  components: 5
traits: separate
index_sd: blups
blups: fixed
stack: families
head:
  etas: [0, 0.1, 0.25, 0.5, 1]
  ranks: [2, 3, 4, 6]
gate:
  trust: 0
  most: 0.75
  improved: 2
  gain: 0.005
library:
  [tt_pls, tt_pls_3, derivative_pls_3, both_pls, pls2, derivative_pls2_3, family_spectra, extra_trees, kernel_ridge]
comparators: [tt_pls, both_pls, pls2, kernel_ridge]
learners:
  kernel_ridge: {settings: {landmarks: 1500}}
