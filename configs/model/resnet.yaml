defaults: [/training/reference, _self_]
name: resnet
module:
  _target_: hsinet.nn.reference.ResNet
  channels: 8
  positions: 32  # the number of positions along the spectrum that the convolution gives; this sets its stride
  blocks: 2
