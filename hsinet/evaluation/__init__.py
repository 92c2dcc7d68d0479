"""Validation: grouped splits, scores, intervals, resampling tests, and checks for slips and unlike spectra."""
