# Cross-validation that holds out whole groups.
_target_: hsinet.evaluation.splits.Splitter
folds: 5
repeats: 1  # how often to repeat it, with other random folds
inner_folds: 5  # folds within the training rows, on which a model chooses its own settings
rotate: true  # true holds out each fold in turn; false holds out only one fold per repeat
