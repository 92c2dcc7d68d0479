defaults:
  - _self_
  - data: table
  - split: kfold
  - preprocess: autoscale  # a model may choose another
  - augment: auto  # for networks
  - model: auto
  - training/preprocess
  - trainer: default
  - logger: null
  - callbacks: null
  - launcher: local
  - experiment: null
  - optional protocol: ${experiment}/${model}  # what the experiment sets for the chosen model

seed: 0
callbacks: null  # Lightning callbacks, as in +callbacks.mine._target_=my_code.MyCallback
task: auto  # or regression, or classification for classes coded as numbers
outliers: refuse  # data errors: drop leaves them out, keep uses them, keep:NAME vouches for one trait
