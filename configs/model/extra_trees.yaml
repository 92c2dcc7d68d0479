# Extremely randomised trees.
_target_: hsinet.models.forests.Forest
name: extra_trees
thresholds: random  # random or best: how each split's threshold is chosen
trees: 500
min_leaf: 3  # the smallest number of rows in a leaf
features: 0.6  # the share of the bands that each split tries, or sqrt for the square root of their number
bootstrap: false  # true grows each tree on a resample of whole groups
class_weight: null  # balanced gives each class the same total weight
joint: false  # true grows one forest for all numeric targets
