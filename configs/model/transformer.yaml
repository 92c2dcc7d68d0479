defaults: [/training/reference, _self_]
name: transformer
module:
  _target_: hsinet.nn.reference.Transformer
  patches: 8
  width: 16
  heads: 2
  blocks: 1
