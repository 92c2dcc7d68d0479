"""Searches over settings, their inner validation, and the journal that lets them resume."""
