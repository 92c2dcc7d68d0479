_target_: lightning.pytorch.loggers.MLFlowLogger
experiment_name: hsinet
run_name: null  # null names each run after the model and the swept values, as in "mlp model.lr=0.01"
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,"sqlite:///mlflow.db"}
