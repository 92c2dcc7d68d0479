# @package model
defaults: [/protocol/plain/module, /protocol/eucalyptus/recipe]
