# @package model
defaults: [/protocol/plain/module, _self_]
activation: relu
hidden: [64]
