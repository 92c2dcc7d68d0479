# @package _global_
# The Eucalyptus paper's CNN. It is trained like the MLP, with narrower dense layers.
defaults: [/protocol/plain/conv1d, /protocol/eucalyptus/recipe, _self_]

sweep:
  params:
    - model.activation=relu,tanh,sigmoid
    - model.hidden=[16],[16,16]
    - model.optimizer=adam,rmsprop
    - model.batch_size=10,20,40
