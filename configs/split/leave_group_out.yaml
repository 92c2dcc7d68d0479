# Hold out one group at a time.
defaults: [kfold, _self_]
folds: null
