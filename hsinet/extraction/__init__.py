"""Turn batches of scans into a table of spectra or into pixel maps, and keep the state of a review of their masks."""
