# @package _global_
# The Scots pine paper's protocol: plain LDA on 80/20 splits. Add model=random_forest for its forest.
defaults:
  - override /model: lda
  - override /split: holdout

task: classification
preprocess:
  keep: [[450, 900]]
