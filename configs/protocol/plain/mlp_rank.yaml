# @package model
defaults: [/protocol/plain/mlp]
