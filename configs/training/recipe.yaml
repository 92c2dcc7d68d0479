# @package model
# How hsinet's networks and your own modules are trained.
loss: null  # squared error or cross-entropy; or mae, huber, or a _target_
optimizer: adam  # or rmsprop, sgd, or a _target_
scheduler: auto  # warmup_cosine; or null, cosine, linear, plateau, or a _target_
lr: auto  # 0.01; 0.003 without a scheduler; 0.001 if dense layers meet the bands themselves
weight_decay: auto  # from the error of a ridge regression on inner folds
steps: 750  # unless trainer.max_epochs is set; it grows with the root of the rows beyond 1,000
batch_size: 64
patience: auto  # null under steps, else 30; null trains every epoch on all training rows
ensemble: 3  # seeds averaged in each fold
class_weight: null  # or balanced
init_from: null  # a run folder, whose network this one starts from
freeze: false  # true keeps all its layers but the last; a count keeps the first so many
pca: true  # start from 96 partly whitened principal components; convolutions get them as a spectrum
tune: false  # true tries lr 0.003 and 0.03, with and without noise and decay, on an inner fold; given settings stay
ridge_blend: false  # true blends numbers with a ridge regression; auto does so on up to 300 training rows
augment: ${oc.select:augment,null}
