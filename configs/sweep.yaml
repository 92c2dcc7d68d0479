# Settings of hsinet sweep, which searches for a model's best settings.
defaults:
  - _self_
  - train

sweep:
  search: auto  # grid, random or tpe; auto is grid, or random if a setting has an interval
  trials: 30  # how many combinations of values random and tpe try
  # Stop poor networks early; 3 keeps the best third after 1/9 of the epochs, and a third of those after 1/3.
  halving: null
  judging_folds: 2  # the number of inner folds on which each outer fold's settings are compared
  classes_by: brier  # the score that compares settings for classes: brier or accuracy
  params: []  # the overrides to sweep, if a config file lists them instead of the command line
