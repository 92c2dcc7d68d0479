# @package model
defaults: [/protocol/plain/recipe]
