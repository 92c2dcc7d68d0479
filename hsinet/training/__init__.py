"""All of training: the engine and its Lightning module, packs, epochs, optimisers, graphs and cross-validation."""
