"""Searches over settings, their inner validation, and the journal (saved fits) that lets them resume."""
