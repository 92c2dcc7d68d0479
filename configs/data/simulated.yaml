# A simulated progeny trial, in place of a table.
defaults: [table, _self_]
_target_: hsinet.datamodules.simulated.SimulatedDataModule
design:
  families: 24
  trees: 8  # per family
  blocks: 2
  bands: 181
  tissues: [heartwood, sapwood]
  unassayed: 0  # the number of families without lab values
  seed: ${seed}
