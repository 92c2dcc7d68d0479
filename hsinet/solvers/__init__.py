"""Fits that need no gradient: PLS, ridge paths, discriminants, the blend and trees."""
