# @package _global_
# Plain networks: ReLU, Adam at 0.001, early stopping, and no augmentation.
defaults:
  - override /augment: none

trainer:
  max_epochs: 300
