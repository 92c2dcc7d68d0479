"""REML for any design: sparse mixed-model equations, and a rotation for markers."""
