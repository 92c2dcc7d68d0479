"""Saving and loading fitted models, and applying them to tables and pixels. It imports neither Lightning nor Hydra."""
