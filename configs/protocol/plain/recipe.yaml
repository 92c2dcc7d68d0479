# @package model
scheduler: null
lr: 0.001
weight_decay: 0.0
batch_size: 32
patience: 30
ensemble: 1
pca: false
tune: false
ridge_blend: false
