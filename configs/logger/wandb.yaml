_target_: lightning.pytorch.loggers.WandbLogger
project: hsinet
name: null  # null names each run after the model and the swept values, as in "mlp model.lr=0.01"
offline: false
