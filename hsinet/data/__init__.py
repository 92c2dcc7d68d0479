"""What a table means: the role of each column, which rows are one sample, and which values are data errors."""
