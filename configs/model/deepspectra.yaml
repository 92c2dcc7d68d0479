defaults: [/training/reference, _self_]
name: deepspectra
module:
  _target_: hsinet.nn.reference.DeepSpectra
  filters: 8
  positions: 32  # along the spectrum; this sets the stride
  hidden: 16
