"""The names that selection/head.py imports from the scaler."""

from hsinet.numerics.scaling import centre_targets
from hsinet.numerics.scaling import inverse_sd as inverse_spread

__all__ = ["centre_targets", "inverse_spread"]
