"""Suites: several models on several tables, over several seeds."""
