defaults: [/training/reference, _self_]
name: deepspectra
module:
  _target_: hsinet.nn.reference.DeepSpectra
  filters: 8
  positions: 32  # the number of positions along the spectrum that the convolution gives; this sets its stride
  hidden: 16
