# @package model
# What the file of your own torch.nn.Module starts from. It adds a name, and module._target_ with its settings.
_target_: hsinet.models.own_module.OwnModule
name: module
module:
  _partial_: true
loss: null  # squared error or cross-entropy; or mae, huber, or a _target_
optimizer: adam  # or rmsprop, sgd, or a _target_
scheduler: null  # or cosine, linear, plateau, or a _target_
lr: 0.001
weight_decay: 0.0
batch_size: 32
patience: 30  # null trains every epoch on all training rows
ensemble: 1  # seeds averaged in each fold
class_weight: null  # or balanced
