_target_: lightning.pytorch.loggers.MLFlowLogger
experiment_name: hsinet
run_name: null  # the model and what is swept, as in "mlp model.lr=0.01"
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,"sqlite:///mlflow.db"}
