# @package model
defaults: [/protocol/plain/recipe, _self_]
activation: relu
channels: [8, 16]
stride: 3
hidden: [16]
pool: 2
dropout: 0.2
linear_path: false
