"""Numerics that several packages share: scaling, PCA, row masks, threads and repeatable arithmetic."""
