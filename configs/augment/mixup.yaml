defaults: [auto, _self_]
mixup: 0.5
