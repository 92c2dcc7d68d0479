# @package model
# What every network's own file starts from.
defaults: [recipe, _self_]
activation: silu  # or relu, tanh, sigmoid
dropout: 0.0
