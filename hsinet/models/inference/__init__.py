"""A fitted model in use: checks on new spectra, and answers with their intervals."""
