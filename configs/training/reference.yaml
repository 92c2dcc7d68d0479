# @package model
# What the reference architectures start from: the recipe of your own module, with a smaller budget.
defaults: [module, _self_]
steps: 500
batch_size: 32
ensemble: 2
pca: true  # whitened spectra suit networks that flatten, and harm those that pool
