# Settings of hsinet select, which ranks families or trees from lab values, relatives and spectra.
defaults:
  - blup
  - split: kfold
  - preprocess: autoscale
  - model: pls  # the anchor (tt_pls), which is PLS on each trait's own tissue
  - training/preprocess
  - trainer: default
  - launcher: local
  - _self_
  - experiment: null

traits: joint  # joint fits the covariances between traits; separate fits each trait alone
unit: auto  # what is ranked: families or individuals; with --parent, crosses or parents
keep: 0.2  # the share to select, rounded up to a whole candidate; a value of 1 or more is a count
max_per_family: null  # the largest number of individuals to keep from one family
index_sd: phenotypic  # weights are per standard deviation of: phenotypic values, or blups as in the slash pine paper
assumed_share: 0.6  # with one row per line and no relatives: the assumed genetic share of what spectra do not predict
level: 0.95  # the confidence level of the intervals in ranking.csv and gain.csv
split:
  repeats: 5
  inner_folds: 4
model:
  choose_by: groups
  max_components: 20
data:
  tissues: {}  # the tissue of traits whose names do not give it, such as +data.tissues.heartwood=[HWL,HWC]

blups: refit  # refit estimates the training targets inside each fold; fixed estimates them once from all trees
stack: trees  # the rows that the head is trained on: trees, or families as in the paper
head:  # the model that combines the base learners' predictions
  loss: squared  # the loss on pairs: squared or logistic
  temperature: 0.5  # the scale of the logistic loss, in standard deviations
  alphas: [0.1, 1, 10, 100, 1000]  # the ridge penalties to try
  etas: [0]  # the weights of the loss on pairs to try
  ranks: [2, 4, null]  # the ranks of the weight matrix to try; null is the number of traits
  rank_weight: 0.35  # when choosing among them, the weight of wrongly ordered pairs beside the RMSE
gate:  # chooses the head's weight in a blend with the anchor
  partitions: 3  # the number of inner partitions on which the weight is judged
  trust: 10  # the strength, in families, of a prior that the head's weight is 1
  most: 1.0  # the largest weight that the head may get
  improved: 0  # the weight is 0 unless the head improves at least this many partitions
  gain: null  # the weight is also 0 unless the head lowers the RMSE by at least this share

# `library` lists the base learners that feed the head, and `comparators` the models that it is compared with.
# Both take the learners below, and any model's name: 'library=[tt_pls,both_pls,mlp]'.
library: [tt_pls, both_pls, derivative_pls, pooled_pls, pooled_derivative_pls, pooled_snv_pls]
comparators: [tt_pls, tt_pls_5, both_pls, pls2, kernel_ridge]

# Each learner lists how it differs from the anchor: another `model`, the model's `settings`, or `preprocess`.
# `tissues` is own, all (side by side) or pooled (one calibration for heartwood_lignin and sapwood_lignin).
# pooled_only is like pooled, but leaves the learner out if the trial has no such pair of traits.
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
