defaults:
  - _self_
  - sweep

benchmark:
  # Without --model: those of these that suit the targets.
  models: [auto, pls, kernel_ridge, lda, random_forest, extra_trees, mlp, conv1d]
  reference: pls  # always takes part, and every model is tested against it; null for none
  # Files of configs/preprocess. Every model is offered their treatments, and chooses inside each fold.
  inputs: [autoscale, two_views]  # null leaves each model its own default
