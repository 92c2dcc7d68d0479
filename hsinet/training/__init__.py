"""Training: the Lightning engine, packs (fits that train together), epochs, optimisers and cross-validation."""
