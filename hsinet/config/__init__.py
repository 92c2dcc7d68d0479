"""Settings: composing them with Hydra, checking them, and the spaces that sweeps search."""
