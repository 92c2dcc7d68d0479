# @package _global_
defaults:
  - /training/network
  - override /preprocess: two_views
  - _self_

model:
  _target_: hsinet.models.conv1d.Conv1D
  name: conv1d
  channels: [8, 8]
  kernel_size: 9
  stride: 2
  hidden: []  # dense layers, applied at each position
  pool: 1
  linear_path: true  # the last layer sees the spectrum too
  batch_size: 32
  steps: 1000
  ensemble: 2
