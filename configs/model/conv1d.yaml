# @package _global_
# A convolutional network along the spectrum. training/recipe.yaml has its other settings.
defaults:
  - /training/network
  - override /preprocess: two_views
  - _self_

model:
  _target_: hsinet.models.conv1d.Conv1D
  name: conv1d
  channels: [8, 8]  # the number of filters in each convolution
  kernel_size: 9  # in bands
  stride: 2
  hidden: []  # the widths of dense layers, which are applied at each position
  pool: 1  # the width of the final max pooling
  linear_path: true  # true also passes the spectrum directly to the last layer
  batch_size: 32
  steps: 1000
  ensemble: 2
