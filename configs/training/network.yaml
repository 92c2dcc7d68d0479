# @package model
# The base file of hsinet's own networks.
defaults: [recipe, _self_]
activation: silu  # or relu, tanh, sigmoid
dropout: 0.0
