defaults: [auto, _self_]
offset: 0.1
