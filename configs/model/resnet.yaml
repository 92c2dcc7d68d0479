defaults: [/training/reference, _self_]
name: resnet
module:
  _target_: hsinet.nn.reference.ResNet
  channels: 8
  positions: 32  # along the spectrum; this sets the stride
  blocks: 2
