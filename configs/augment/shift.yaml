defaults: [auto, _self_]
shift: 0.3
