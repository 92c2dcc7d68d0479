"""From the user's overrides to checked settings. Hydra composes configs here, and nowhere else."""
