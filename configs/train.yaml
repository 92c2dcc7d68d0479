# Settings of hsinet train. Each entry under defaults chooses a file from the folder of that name.
defaults:
  - _self_
  - data: table
  - split: kfold
  - preprocess: autoscale  # a model's file may choose another default
  - augment: auto  # for networks
  - model: auto
  - training/preprocess
  - trainer: default
  - logger: null
  - callbacks: null
  - launcher: local
  - experiment: null
  - optional protocol: ${experiment}/${model}  # the experiment's settings for the chosen model

seed: 0
callbacks: null  # Lightning callbacks, as in +callbacks.mine._target_=my_code.MyCallback
task: auto  # auto, regression or classification; use classification if classes are coded as numbers
outliers: refuse  # data errors: refuse stops, drop leaves them out, keep uses them, keep:NAME uses those of one trait
