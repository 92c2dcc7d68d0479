seed: 0
callbacks: null
task: auto
outliers: refuse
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
  _target_: hsinet.preprocessing.pipeline.Preprocess
  keep: []
  drop: []
  scatter: null
  detrend: null
  derivative: null
  window: 11
  order: 2
  scale: true
  max_bands: null
  components: null
augment:
  _target_: hsinet.preprocessing.augmentation.Augment
  noise: auto
  offset: 0.0
  slope: 0.0
  scatter: 0.0
  shift: 0.0
  mixup: auto
model:
  _target_: hsinet.models.pls.PLS
  name: pls
  components: null
  max_components: 30
  joint: false
  choose_by: rows
trainer:
  accelerator: auto
  max_epochs: null
  precision: 32-true
  pack_gigabytes: null
  gradient_clip_val: null
  cuda_graphs: true
launcher:
  _target_: hsinet.parallel.launcher.local
  workers: null
