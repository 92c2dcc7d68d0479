# @package _global_
defaults:
  - /training/network
  - override /preprocess: two_views
  - _self_

model:
  _target_: hsinet.models.mlp.MLP
  name: mlp
  hidden: [64, 64]
  ridge_blend: auto
