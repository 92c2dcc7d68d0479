defaults: [/training/reference, _self_]
name: wide_cnn
module:
  _target_: hsinet.nn.reference.WideCNN
  filters: 4
  positions: 32  # along the spectrum; this sets the stride
  span: 4  # a kernel's width, in strides
