"""Working with a calibration: validation on new lab values, the choice of samples and bands, instrument transfer."""
