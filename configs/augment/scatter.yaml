defaults: [auto, _self_]
scatter: 0.02
