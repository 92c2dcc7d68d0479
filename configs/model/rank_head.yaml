# A linear model that also learns the order of pairs of rows.
_target_: hsinet.models.rank_head.RankHead
name: rank_head
loss: squared  # the loss on pairs: squared or logistic
eta: 0.5  # the weight of the loss on pairs, relative to the squared error
alpha: null  # the ridge penalty; null chooses it on inner folds
rank: null  # the largest rank of the weight matrix that the targets share; null is the number of targets
temperature: 0.5  # the scale of the logistic loss, in standard deviations of a target
