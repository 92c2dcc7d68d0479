# @package _global_
# The convolutional network, with a last layer that also learns the order of pairs of rows.
defaults:
  - /training/rank_head
  - conv1d
  - _self_

model:
  name: conv1d_rank
