# @package model
# What the reference architectures start from: as module.yaml, with a smaller budget and whitened inputs.
defaults:
  - recipe
  - _self_
  - optional /protocol@_here_: ${experiment}/module
  - override /preprocess@_global_.preprocess: two_views

_target_: hsinet.models.own_module.OwnModule
steps: 500
batch_size: 32
ensemble: 2
pca: true  # whitened spectra suit networks that flatten, and harm those that pool
tune: true
module:
  _partial_: true
