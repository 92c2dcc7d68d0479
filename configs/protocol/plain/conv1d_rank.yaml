# @package model
defaults: [/protocol/plain/conv1d]
