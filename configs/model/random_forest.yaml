_target_: hsinet.models.forests.Forest
name: random_forest
thresholds: best
trees: 500
min_leaf: 1
features: sqrt  # or the share of the bands tried at each split
bootstrap: true  # draws whole groups, and gives classes an out-of-bag accuracy
class_weight: balanced  # or null
joint: false  # true grows one forest for all numeric targets
