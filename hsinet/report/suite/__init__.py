"""The report on a suite, and its tables and figures for a paper."""
