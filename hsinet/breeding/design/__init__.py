"""A table's design columns: read, turned into a model, and checked for what the model lacks."""
