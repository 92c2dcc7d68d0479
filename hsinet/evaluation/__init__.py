"""Validation: grouped splits, scores, intervals, tests, suspect samples and skill within batches."""
