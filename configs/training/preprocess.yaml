# @package model
# Every model is given the chosen preprocessing, so that hydra.utils.instantiate(cfg.model) builds it whole.
preprocess: ${preprocess}
