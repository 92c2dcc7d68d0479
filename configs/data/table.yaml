# Your own table.
_target_: hsinet.datamodules.table.TableDataModule
own_tissue: true  # predict a target such as heartwood_lignin only from the bands of its tissue
tissues: {}  # the tissue of targets whose names do not give it, such as +data.tissues.heartwood=[HWL,HWC]
unlabelled: false  # true also passes rows without a target, from the training groups, to your own training_step
