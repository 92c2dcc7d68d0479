# Predict every target from the spectra of all tissues, side by side.
defaults: [table, _self_]
_target_: hsinet.datamodules.table.PairedTissuesDataModule
own_tissue: false
