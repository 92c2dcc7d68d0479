# @package model
defaults: [/protocol/plain/recipe, _self_]
activation: relu
hidden: [64]
