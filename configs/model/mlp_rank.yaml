# @package _global_
# The multilayer perceptron, with a last layer that also learns the order of pairs of rows.
defaults:
  - /training/rank_head
  - mlp
  - _self_

model:
  name: mlp_rank
