# @package _global_
# A multilayer perceptron. training/recipe.yaml has its other settings.
defaults:
  - /training/network
  - override /preprocess: two_views
  - _self_

model:
  _target_: hsinet.models.mlp.MLP
  name: mlp
  hidden: [64, 64]  # the widths of the dense layers
  ridge_blend: auto
