# @package model
# The base file for your own torch.nn.Module. Your file adds a name, and module._target_ with its settings.
defaults:
  - recipe
  - _self_
  - optional /protocol@_here_: ${experiment}/module
  - override /preprocess@_global_.preprocess: two_views

_target_: hsinet.models.own_module.OwnModule
name: module
pca: auto  # auto gives principal components to a module of dense layers, and the spectrum to any other module
tune: true
module:
  _partial_: true
