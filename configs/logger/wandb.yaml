_target_: lightning.pytorch.loggers.WandbLogger
project: hsinet
name: null  # the model and what is swept, as in "mlp model.lr=0.01"
offline: false
