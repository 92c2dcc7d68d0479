# @package model
defaults: [/protocol/plain/recipe, _self_]
pca: false
