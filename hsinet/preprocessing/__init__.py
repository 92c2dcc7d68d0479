"""Preprocessing of spectra inside a model: its steps, the views of the ``auto`` model, and augmentation."""
