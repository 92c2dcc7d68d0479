outliers: refuse  # or drop, or keep: slips in the new lab values and spectra
