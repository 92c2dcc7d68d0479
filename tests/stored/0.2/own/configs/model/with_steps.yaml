defaults: [/training/module, _self_]
name: with_steps
module:
  _target_: stored_nets.NarrowWithSteps
  width: 3
