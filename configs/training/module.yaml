# @package model
# What the file of your own torch.nn.Module starts from. It adds a name, and module._target_ with its settings.
defaults:
  - recipe
  - _self_
  - optional /protocol@_here_: ${experiment}/module
  - override /preprocess@_global_.preprocess: two_views

_target_: hsinet.models.own_module.OwnModule
name: module
pca: auto  # components for a module of dense layers, and for any other the spectrum as it is
tune: true
module:
  _partial_: true
