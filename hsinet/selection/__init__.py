"""Choosing families: FRCF-MTR's base learners, head and gate, the decision, and its measures."""
