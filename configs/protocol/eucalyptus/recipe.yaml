# @package model
batch_size: 10
patience: null
