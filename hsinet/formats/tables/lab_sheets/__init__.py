"""Lab sheets: matching their rows to scans, and joining their columns to a table."""
