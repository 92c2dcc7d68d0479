"""Image analysis: calibrating scans, finding their regions of interest (ROIs), and averaging their pixels."""
