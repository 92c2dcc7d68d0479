# @package model
# The base file of the reference architectures. It is like module.yaml, with less training and whitened inputs.
defaults:
  - recipe
  - _self_
  - optional /protocol@_here_: ${experiment}/module
  - override /preprocess@_global_.preprocess: two_views

_target_: hsinet.models.own_module.OwnModule
steps: 500
batch_size: 32
ensemble: 2
pca: true  # whitened spectra help networks that flatten their features, and harm networks that pool them
tune: true
module:
  _partial_: true
