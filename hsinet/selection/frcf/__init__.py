"""FRCF-MTR: its base learners, their cross-fitting, the head and gate that stack them, and its outer folds."""
