# @package model
# What every network's own file starts from.
activation: relu  # or tanh, sigmoid
loss: null  # squared error or cross-entropy; or mae, huber, or a _target_
optimizer: adam  # or rmsprop, sgd, or a _target_
scheduler: null  # or cosine, linear, plateau, or a _target_
lr: 0.001
weight_decay: 0.0
dropout: 0.0
batch_size: 32
patience: 30  # null trains every epoch on all training rows
ensemble: 1  # seeds averaged in each fold
class_weight: null  # or balanced
