# @package _global_
defaults:
  - /training/network
  - override /preprocess: two_views
  - _self_

model:
  _target_: hsinet.models.mlp.MLP
  name: mlp
  hidden: [64, 64]
  pca: true  # start from 96 principal components, or preprocess.components, partly whitened
