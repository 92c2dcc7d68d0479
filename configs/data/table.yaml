_target_: hsinet.datamodules.table.TableDataModule
own_tissue: true  # predict heartwood_lignin from the heartwood's bands alone
tissues: {}  # other targets' tissues, such as +data.tissues.heartwood=[HWL,HWC]
unlabelled: false  # true also gives your own training_step the training groups' rows without a target
