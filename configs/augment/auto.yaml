# The default augmentation: noise and mixup whose sizes are chosen from the data. none.yaml explains each setting.
defaults: [none, _self_]
noise: auto
mixup: auto
