"""Trials and their mixed models: designs, relatives, variances, heritability and BLUPs."""
