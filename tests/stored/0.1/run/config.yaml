seed: 0
task: auto
data:
  _target_: hsinet.datamodules.table.TableDataModule
  own_tissue: true
  tissues: {}
split:
  _target_: hsinet.evaluation.splits.Splitter
  folds: 5
  repeats: 1
  inner_folds: 5
  rotate: true
preprocess:
  _target_: hsinet.nn.preprocess.Preprocess
  keep: []
  drop: []
  scatter: null
  derivative: null
  window: 11
  order: 2
  scale: true
  components: null
model:
  _target_: hsinet.models.pls.PLS
  name: pls
  components: null
  max_components: 30
  joint: false
  choose_by: rows
trainer:
  accelerator: auto
  max_epochs: 300
  precision: 32-true
  pack_gigabytes: null
launcher:
  _target_: hsinet.workflows.launcher.local
  workers: null
