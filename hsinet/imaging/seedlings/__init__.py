"""Seedlings in pots and trays: which pixels are plant, and which plant they belong to."""

from hsinet.imaging.seedlings.roi import Seedlings

__all__ = ["Seedlings"]
