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
outliers: refuse  # slips such as 0 for missing or 238 for 23.8; drop leaves them out, keep uses them
