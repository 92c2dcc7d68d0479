"""Hyperspectral cubes on disk: one layout, and a reader for each maker's header."""
