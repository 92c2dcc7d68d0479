"""Choosing families: what spectra and relatives are worth, the decision, and its measures."""
