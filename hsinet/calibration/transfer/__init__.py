"""Moving a calibration to another instrument, by way of a few standards."""
