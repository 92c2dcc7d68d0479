# @package model
# Passes the chosen preprocessing to the model, so that hydra.utils.instantiate(cfg.model) builds a complete model.
preprocess: ${preprocess}
