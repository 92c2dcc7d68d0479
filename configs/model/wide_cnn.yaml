defaults: [/training/reference, _self_]
name: wide_cnn
module:
  _target_: hsinet.nn.reference.WideCNN
  filters: 4
  positions: 32  # the number of positions along the spectrum that the convolution gives; this sets its stride
  span: 4  # the width of a kernel, as a multiple of the stride
