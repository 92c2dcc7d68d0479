defaults: [auto, _self_]
slope: 0.1
