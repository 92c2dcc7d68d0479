# @package model
defaults: [/protocol/plain/mlp, /protocol/eucalyptus/recipe]
