defaults: [/training/reference, _self_]
name: gru
module:
  _target_: hsinet.nn.reference.GRU
  patches: 8
  width: 16
