# Settings of hsinet benchmark, which compares models on the same folds.
defaults:
  - _self_
  - sweep

benchmark:
  # The models to compare if --model is not given. Those that cannot predict the targets are left out.
  models: [auto, pls, kernel_ridge, lda, random_forest, extra_trees, mlp, conv1d]
  reference: pls  # this model is always included, and every other is tested against it; null for no reference
  # Files of configs/preprocess. Every model chooses among their treatments of the spectra, inside each fold.
  inputs: [autoscale, two_views]  # null gives each model its own default preprocessing
