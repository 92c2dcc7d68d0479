"""From batches of scans to a table of spectra or pixel maps, and the session that reviews their masks."""
