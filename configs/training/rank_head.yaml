# @package model
# The pairwise-rank head as a network's last layer.
head:
  _target_: hsinet.nn.rank_head.LowRankHead
  loss: logistic  # the loss on pairs: logistic or squared
  eta: 0.5  # the weight of the loss on pairs, relative to the squared error
  alpha: 0.0  # the ridge penalty on the head's weights
  rank: null  # the largest rank of the weight matrix that the targets share; null is the number of targets
  temperature: 0.5  # the scale of the logistic loss, in standard deviations of a target
