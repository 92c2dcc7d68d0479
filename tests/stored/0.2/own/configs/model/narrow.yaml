defaults: [/training/module, _self_]
name: narrow
module:
  _target_: stored_nets.Narrow
  width: 3
