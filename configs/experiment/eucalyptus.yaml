# @package _global_
# The protocol of the Eucalyptus paper. benchmark runs all of it. sweep tries the MLP's 36 settings (add
# model=conv1d for the CNN's). train fits the paper's best setting.
defaults:
  - override /model: mlp
  - override /preprocess: savgol2
  - override /augment: none
  - override /split: holdout

task: classification
preprocess:
  window: 37
trainer:
  max_epochs: 500
sweep:
  params:
    - model.activation=relu,tanh,sigmoid
    - model.hidden=[64],[64,64]  # one or two dense layers; the paper gives no widths
    - model.optimizer=adam,rmsprop
    - model.batch_size=10,20,40
  judging_folds: 1  # with ten splits, this makes ten fits per setting
  classes_by: accuracy
benchmark:
  models: [mlp, conv1d, pls]
