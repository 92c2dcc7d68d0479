# A random forest.
_target_: hsinet.models.forests.Forest
name: random_forest
thresholds: best  # best or random: how each split's threshold is chosen
trees: 500
min_leaf: 1  # the smallest number of rows in a leaf
features: sqrt  # how many bands each split tries: sqrt for the square root of their number, or a share such as 0.3
bootstrap: true  # grow each tree on a resample of whole groups; for classes, this gives an out-of-bag accuracy
class_weight: balanced  # balanced gives each class the same total weight; null does not
joint: false  # true grows one forest for all numeric targets
