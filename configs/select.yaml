# hsinet select: rank families or trees from lab values, relatives and spectra, validated on unseen families.
defaults:
  - blup
  - split: kfold
  - preprocess: autoscale
  - model: pls  # the anchor, tt_pls: PLS on each trait's own tissue
  - training/preprocess
  - trainer: default
  - launcher: local
  - _self_
  - experiment: null

traits: joint  # or separate
unit: auto  # families, or individuals for forward selection; with --parent, crosses or parents
keep: 0.2  # the share to select, rounded up; from 1 up, a count
max_per_family: null  # the most individuals to keep of one family
index_sd: phenotypic  # a weight is per this standard deviation; blups is the slash pine paper's
assumed_share: 0.6  # with one row a line and no relatives, the genetic share of what spectra do not predict
level: 0.95  # of the intervals in ranking.csv and gain.csv
split:
  repeats: 5
  inner_folds: 4
model:
  choose_by: groups
  max_components: 20
data:
  tissues: {}  # of traits whose names do not say, such as +data.tissues.heartwood=[HWL,HWC]

blups: refit  # the training targets are estimated inside each fold; fixed takes them from all trees
stack: trees  # the head learns from trees; families is the paper's way
head:
  loss: squared  # or logistic
  temperature: 0.5
  alphas: [0.1, 1, 10, 100, 1000]
  etas: [0]
  ranks: [2, 4, null]  # null is one for each trait
  rank_weight: 0.35
gate:
  partitions: 3
  trust: 10  # a prior, counted in families, that the head's weight is 1
  most: 1.0  # the head's greatest weight
  improved: 0  # the weight is 0 unless so many partitions improve
  gain: null  # and unless the mean relative gain in RMSE is this much

# Either list takes the learners below, and any model's name: 'library=[tt_pls,both_pls,mlp]'.
library: [tt_pls, both_pls, derivative_pls, pooled_pls, pooled_derivative_pls, pooled_snv_pls]
comparators: [tt_pls, tt_pls_5, both_pls, pls2, kernel_ridge]

# A learner is the anchor but for what it says. `model` names another model, and `settings` are the model's.
# `tissues` is own, all (side by side) or pooled (one calibration for heartwood_lignin and sapwood_lignin).
# With pooled_only, the learner is left out of a trial that has no such pair.
learners:
  tt_pls: {}
  tt_pls_3: {settings: {components: 3}}
  tt_pls_5: {settings: {components: 5}}
  derivative_pls: {preprocess: {derivative: 1, window: null}}
  derivative_pls_3: {preprocess: {derivative: 1, window: 11}, settings: {components: 3}}
  both_pls: {tissues: all}
  pooled_pls: {tissues: pooled, settings: {choose_by: rows}}
  pooled_derivative_pls: {tissues: pooled_only, settings: {choose_by: rows}, preprocess: {derivative: 1, window: null}}
  pooled_snv_pls: {tissues: pooled_only, settings: {choose_by: rows}, preprocess: {scatter: snv, scale: false}}
  pls2: {tissues: all, settings: {joint: true}}
  derivative_pls2_3:
    {tissues: all, preprocess: {derivative: 1, window: 11}, settings: {joint: true, components: 3}}
  family_spectra: {model: family_spectra, settings: {components: 4, ridge: 10}}
  extra_trees: {model: extra_trees, tissues: all, settings: {joint: true}}
  kernel_ridge: {model: kernel_ridge, settings: {alpha: 1, gamma: auto, landmarks: 256}}
