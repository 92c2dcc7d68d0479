"""Validation: grouped splits, scores, intervals, resampling tests, and the check for unlike spectra."""
