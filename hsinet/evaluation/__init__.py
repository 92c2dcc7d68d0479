"""Model validation: grouped splits, scores, intervals, significance tests, outliers and scores within batches."""
