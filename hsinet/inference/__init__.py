"""A saved model in use, on tables and pixels. Nothing here imports Lightning or Hydra."""
