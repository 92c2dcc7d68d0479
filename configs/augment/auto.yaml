defaults: [none, _self_]
noise: auto
mixup: auto
