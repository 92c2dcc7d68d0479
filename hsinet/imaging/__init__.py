"""Image analysis: calibrating scans, finding their regions, and averaging and painting those."""
