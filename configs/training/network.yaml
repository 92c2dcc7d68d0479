# @package model
# What every network's own file starts from.
activation: relu  # or tanh, sigmoid
optimizer: adam  # or rmsprop
lr: 0.001
weight_decay: 0.0
dropout: 0.0
batch_size: 32
patience: 30  # null trains every epoch on all training rows
ensemble: 1  # seeds averaged in each fold
class_weight: null  # or balanced
