"""The reports: each command's HTML page, its plots, and its answer in words."""
