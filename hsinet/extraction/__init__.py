"""From batches of scans to a table of spectra, and the session that reviews their masks."""
