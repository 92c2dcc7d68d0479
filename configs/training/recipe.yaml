# @package model
# How hsinet's networks and your own modules are trained.
loss: null  # null is squared error or cross-entropy; or mae, huber, or a _target_
optimizer: adam  # or rmsprop, sgd, or a _target_
scheduler: auto  # auto is warmup_cosine; or null, cosine, linear, plateau, or a _target_
lr: auto  # the learning rate; auto is 0.01, or 0.003 without a scheduler, or 0.001 for dense layers directly on bands
weight_decay: auto  # auto derives it from the error of a ridge regression on inner folds
steps: 750  # used unless trainer.max_epochs is set; above 1,000 rows, they grow with the square root of the rows
batch_size: 64
# Stop after this many epochs without improvement; null never stops; auto is 30 with max_epochs, else null.
patience: auto
ensemble: 3  # the number of networks, with different seeds, that are averaged in each fold
class_weight: null  # balanced makes each class count equally in the loss
init_from: null  # a run folder with a trained network to start from (fine-tuning)
freeze: false  # with init_from: true trains only the last layer; a number leaves that many first layers unchanged
pca: true  # use 96 partly whitened principal components; convolutions get the spectrum rebuilt from them
tune: false  # true tries lr 0.003 and 0.03, with and without noise and decay, on an inner fold; only auto values vary
ridge_blend: false  # true blends numeric predictions with a ridge regression; auto does so up to 300 training rows
augment: ${oc.select:augment,null}
